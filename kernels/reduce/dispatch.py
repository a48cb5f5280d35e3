"""Picks the reducer for an operation and a dtype."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from ..backend.devices import Array, backend_of
from ..backend.formats import SINGLE, format_of
from ..backend.shapes import Axes, kept_shape
from ..loops.casts import cast
from . import terms
from .extremes import Extreme
from .products import ExactProduct
from .reducer import Reducer, Tally
from .sums import ExactSum

OPS = ("sum", "prod", "max", "min", "any", "all")
_UFUNCS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_LOWERED = {"any": "max", "all": "min"}


class IntegerReducer(Reducer):
    """Integers and truth values reduce exactly in any order, so the array library does the work."""

    def __init__(self, op: str, dtype: np.dtype, axes: Axes) -> None:
        if dtype.kind == "b":
            op = "any" if op in ("sum", "max", "any") else "all"
        self._op, self.dtype, self.axes = op, dtype, axes
        self.merge = _UFUNCS[_LOWERED.get(op, op)]
        self._word = np.dtype(np.uint8) if dtype.kind == "b" else dtype
        self.full_bytes = self.usual_bytes = dtype.itemsize

    def reduce(self, *operands: Array) -> Array:
        array, backend = operands[0], backend_of(operands[0])
        xp = backend.xp
        if self._op == "sum" and array.dtype.kind == "b" and len(self.axes) == array.ndim and not backend.is_gpu:
            return np.array(np.count_nonzero(array)).astype(self.dtype)
        if self._op in ("sum", "prod"):
            return xp.asarray(getattr(array, self._op)(self.axes, self.dtype))
        if self._op in ("max", "min") and not array.size:
            limits = np.iinfo(self.dtype)
            identity = limits.min if self._op == "max" else limits.max
            return xp.full(kept_shape(array.shape, self.axes), identity, self.dtype)
        if backend.flushes_subnormals and array.dtype.kind in "fc" and format_of(array.dtype) is SINGLE:
            array = cast(array, self.dtype)
        if backend.is_gpu and array.dtype.kind == "b" and array.size:
            # CuPy's `max` and `min` of bytes are quicker than its `any` and `all`.
            return getattr(array.view(np.uint8), _LOWERED[self._op])(self.axes).view(bool)
        return xp.asarray(getattr(array, self._op)(self.axes))

    def absorb(self, operands: Sequence[Array], full: bool) -> Tally:
        return Tally(self.reduce(*operands).ravel().view(self._word)[:, None])

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return tally.words.reshape(-1).view(self.dtype)


@cache
def sum_dtype(dtype: np.dtype) -> np.dtype:
    """NumPy's dtype for a sum or a product."""
    return np.dtype({"b": np.int64, "i": np.int64, "u": np.uint64}.get(dtype.kind, dtype))


@lru_cache(maxsize=1024)
def reducer_for(op: str, source: np.dtype, dtype: np.dtype, axes: Axes, divisor: int | None = None) -> Reducer:
    """Reduces elements of `source` to results of `dtype`. Only a sum to a float can have a divisor."""
    if dtype.kind in "biu":
        return IntegerReducer(op, dtype, axes)
    if op == "sum":
        return ExactSum(terms.elements(format_of(source).dtype if source.kind == "c" else source), dtype, axes, divisor)
    if op == "prod" and dtype.kind == "f":
        return ExactProduct(source, dtype, axes)
    if op in ("max", "min") and dtype.kind == "f":
        return Extreme(dtype, axes, largest=op == "max")
    raise TypeError(f"{op} of {dtype} is not supported: gather the values on all ranks, and call `np.{op}` on them")
