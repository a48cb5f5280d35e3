"""Matrix products as one exact dot product for each entry, which suits small or thin matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..backend.devices import Array, module_of
from ..reduce.reducer import Reducer, Tally
from ..reduce.sums import ExactSum
from ..reduce.terms import products


class MatrixDots(Reducer):
    """`a @ b` in a real `dtype`, for matrices or stacks of them that broadcast. The result has `ndim` axes."""

    merge = np.add

    def __init__(self, dtype: np.dtype, ndim: int) -> None:
        self._dots = ExactSum(products(dtype), dtype, (ndim,))
        self.dtype, self.axes = dtype, self._dots.axes
        self.full_bytes, self.usual_bytes = self._dots.full_bytes, self._dots.usual_bytes

    def _factors(self, operands: Sequence[Array]) -> Sequence[Array]:
        a, b = operands
        return module_of(a).broadcast_arrays(a[..., :, None, :], b.swapaxes(-1, -2)[..., None, :, :])

    def reduce(self, *operands: Array) -> Array:
        return self._dots.reduce(*self._factors(operands))

    def absorb(self, *operands: Array, full: bool) -> Tally:
        return self._dots.absorb(*self._factors(operands), full=full)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return self._dots.finish(tally, first_row)

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        return self._dots.shaped(values, shape)
