"""One exact sum over many calls."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..collectives.algorithms import in_common_window
from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import sharing_ranks, with_value
from ..engine.moves import common_mesh, layout_of, moved
from ..engine.operands import all_sharded
from ..engine.reduces import checked_axes, combine_among
from ..engine.specs import operation
from ..kernels.floats.digits import Window
from ..kernels.linalg.matmul import matmul_tally
from ..kernels.reduce import terms
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.reducer import Tally
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout, catalog, infer
from .axes import expand_dims
from .products import matmul, matmul_blocks


class Accumulator:
    """A sum that is rounded only in `result()`, so it does not matter how its terms were split into calls.

    All terms have one result shape and dtype. `add` sends nothing. A float result takes about 100 bytes an
    element until then.
    """

    _stream: Any = None

    def __init__(self) -> None:
        self._mesh: Mesh | None = None
        self._kind: tuple[tuple[int, ...], np.dtype] | None = None
        #: This rank's unrounded floats, for each layout in which results have come.
        self._tallies: dict[Layout, Tally] = {}
        self._integers: ShardedArray | None = None

    def __repr__(self) -> str:
        return f"Accumulator(shape={self._kind[0]}, dtype={self._kind[1]})" if self._kind else "Accumulator(empty)"

    def _check(self, mesh: Mesh, shape: tuple[int, ...], dtype: np.dtype) -> None:
        common_mesh(self._mesh or mesh, mesh)
        if self._kind and self._kind != (shape, dtype):
            raise (ValueError if dtype == self._kind[1] else TypeError)(
                f"this accumulator holds {self._kind[1]} sums of shape {self._kind[0]}, not {dtype} of shape {shape}"
            )
        self._mesh, self._kind = mesh, (shape, dtype)

    def _add_tally(self, layout: Layout, tally: Tally) -> None:
        self._tallies[layout] = self._tallies[layout].plus(tally) if layout in self._tallies else tally

    def _add_integers(self, sums: ShardedArray) -> None:
        self._check(sums._mesh, sums.shape, sums.dtype)
        self._integers = sums if self._integers is None else self._integers + sums

    @operation(rule="ab->b sum(a)", waits=True)
    def add(self, x: ShardedArray, axis: Any = None) -> None:
        """Adds the terms of `x.sum(axis)`. With `axis=()` it adds `x` element by element."""
        (x,) = all_sharded(x)
        axes, dtype = checked_axes(axis, x.ndim), sum_dtype(x.dtype)
        if dtype.kind not in "fc":
            return self._add_integers(x.sum(axes))
        output = infer(catalog.reduction("sum", (x.ndim,), axes), layout_of(x)).output
        self._check(x._mesh, output.shape, dtype)
        self._add_tally(output, reducer_for("sum", dtype, dtype, axes).absorb(x._block, full=False))

    @operation(rule=catalog.MATMUL, waits=True)
    def add_matmul(self, a: Any, b: Any) -> None:
        """Adds the products that make up `a @ b`."""
        a, b = all_sharded(a, b)
        dtype = np.result_type(a.dtype, b.dtype)
        if dtype.kind not in "fc":
            return self._add_integers(matmul(a, b))
        left, right, output, _ = matmul_blocks(
            expand_dims(a, 0) if a.ndim == 1 else a, expand_dims(b, 1) if b.ndim == 1 else b, dtype
        )
        ndim = len(output.shape)
        output = output.with_axes([*range(ndim - 2), *[ndim - 2] * (a.ndim > 1), *[ndim - 1] * (b.ndim > 1)])
        self._check(a._mesh, output.shape, dtype)
        self._add_tally(output, matmul_tally(left, right, np.finfo(dtype).dtype))

    def _words(self) -> tuple[ShardedArray, Window]:
        """All ranks' sums as integers, with a last axis for the words of each element."""
        assert self._mesh and self._kind
        mesh, parts = self._mesh, 2 if self._kind[1].kind == "c" else 1
        window = Window(
            min(each.window.low for each in self._tallies.values()),
            max(each.window.high for each in self._tallies.values()),
        )
        window = in_common_window(mesh._group, repr(self), Tally(np.zeros((0, window.words), np.int64), window)).window
        total: Any = 0
        for layout, tally in self._tallies.items():
            combine = combine_among(mesh, f"the words of {self} in {layout}", sharing_ranks(layout, mesh.rank))
            words = combine(tally.widened(window).words.reshape(-1), lambda pieces: pieces.sum(axis=0))
            ndim = len(layout.shape)
            wide = layout.resolved().with_axes([*range(ndim), None]).with_cuts({ndim: (0, parts * window.words)})
            total = total + ShardedArray(mesh, wide, words.reshape(wide.block_shape(mesh.rank)))
        return total, window

    def _add_words(self, words: ShardedArray, window: Window, dtype: np.dtype) -> None:
        """The inverse of `_words`."""
        words = moved(words, layout_of(words).unsharded([words.ndim - 1]))
        self._check(words._mesh, words.shape[:-1], dtype)
        tally = Tally(words._block.reshape(-1, window.words), window).carried()
        self._add_tally(words._layout.with_axes(range(words.ndim - 1)), tally)

    @operation(waits=True)
    def result(self) -> ShardedArray:
        """The sum so far, rounded once. More may be added afterwards."""
        if not self._mesh or not self._kind:
            raise ValueError("nothing has been added to this accumulator, so its result has no shape yet")
        if self._integers is not None:
            return self._integers.copy()
        mesh, dtype = self._mesh, self._kind[1]
        if len(self._tallies) > 1:
            words, window = self._words()
            self._tallies.clear()
            self._add_words(words, window, dtype)
        ((layout, tally),) = self._tallies.items()
        call = f"the result of {self} in {layout}"
        summing = ExactSum(terms.elements(np.dtype(np.float64)), dtype, ())
        tally = in_common_window(mesh._group, call, tally)
        values = summing.finish_among(combine_among(mesh, call, sharing_ranks(layout, mesh.rank)), tally)
        return with_value(mesh, layout, summing.shaped(values, layout.block_shape(mesh.rank)))
