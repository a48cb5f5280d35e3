"""Running sums. Along a sharded axis only each line's exact total travels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..collectives.algorithms import in_common_window, sum_of_earlier
from ..core.array import ShardedArray
from ..engine.moves import layout_of, moved
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_complex
from ..kernels.reduce.dispatch import sum_dtype
from ..kernels.reduce.reducer import Tally
from ..kernels.reduce.running_sums import exact_cumsum
from ..rules import catalog, infer
from ..rules.grid import ranks_along
from .axes import parts_of
from .reductions import readable_as, result_dtype
from .shaping import ravel
from .ufuncs import written_to

# With shorter stretches of a line on each rank, the totals would outweigh the elements.
_SHORTEST_STRETCH = 32
_FEW_LINES = 1 << 12


def _scanned(a: ShardedArray, axis: int, dtype: np.dtype) -> ShardedArray:
    mesh, layout, xp = a._mesh, layout_of(a), a._mesh._xp
    if dtype.kind == "c":
        return ShardedArray(
            mesh, layout, as_complex(xp.ascontiguousarray(_scanned(parts_of(a), axis, np.finfo(dtype).dtype)._block))
        )
    ranks = ranks_along(mesh.shape, layout.sharded_by[axis], mesh.rank)
    if len(ranks) > 1 and layout.largest_block[axis] < _SHORTEST_STRETCH and a.size > _FEW_LINES * a.shape[axis]:
        return moved(_scanned(moved(a, infer(catalog.along((axis,), a.ndim), layout).output), axis, dtype), layout)
    call = f"cumsum to {dtype} along axis {axis} of {layout}"

    def before(words: Array) -> Array:
        mesh._group.open(call, xp is not np)
        return sum_of_earlier(mesh._group, words, ranks)

    def earlier(totals: Tally) -> Tally:
        words, window = in_common_window(mesh._group, call, totals)
        return Tally(before(words), window)

    if dtype.kind == "f":
        return ShardedArray(mesh, layout, exact_cumsum(a._block, axis, dtype, earlier if len(ranks) > 1 else None))
    block = a._block.cumsum(axis, dtype) if a._block.size else xp.empty(a._block.shape, dtype)
    if len(ranks) > 1:
        last = block[*(slice(None),) * axis, -1:]
        block += before(last if block.shape[axis] else last.sum(axis, dtype, keepdims=True))
    return ShardedArray(mesh, layout, block)


@operation(np.cumsum, (np.add, "accumulate"), rule="prefix scan", waits=True)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ShardedArray:
    if axis is None or not a.ndim:
        a, axis = a if a.ndim == 1 else ravel(a), axis or 0
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    a = a.astype(np.float64) if a.dtype.kind in "biu" and dtype.kind == "f" else readable_as(a, dtype)
    return written_to(out, _scanned(a, normalize_axis_index(axis, a.ndim), dtype))


@operation(np.nancumsum, rule="prefix scan", waits=True)
def nancumsum(a: ShardedArray, axis: int | None = None, dtype: Any = None, out: Any = None) -> ShardedArray:
    return cumsum(np.where(a == a, a, a.dtype.type(0)), axis, dtype, out)


@operation(np.cumulative_sum, rule="prefix scan", waits=True)
def cumulative_sum(
    x: ShardedArray, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> ShardedArray:
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    sums = cumsum(x, axis, result_dtype(sum_dtype(x.dtype), dtype, out))
    return written_to(out, np.pad(sums, {axis or 0: (1, 0)}) if include_initial else sums)
