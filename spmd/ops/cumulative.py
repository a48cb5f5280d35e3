"""Running sums. Along a sharded axis only each line's exact total travels."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.array import ShardedArray
from ..engine.plans import apply
from ..engine.scans import Scan
from ..engine.specs import operation
from ..engine.teams import Team
from ..kernels.backend.devices import Array, as_complex, as_real, module_of
from ..kernels.reduce.dispatch import sum_dtype
from ..kernels.reduce.running_sums import exact_cumsum
from .reductions import readable_as, result_dtype
from .shaping import flattened
from .writing import written_to


def _running_sums(team: Team, block: Array, axis: int, dtype: np.dtype) -> Array:
    xp = module_of(block)
    if dtype.kind == "c":
        return as_complex(xp.ascontiguousarray(_running_sums(team, as_real(block), axis, np.finfo(dtype).dtype)))
    if dtype.kind == "f":
        return exact_cumsum(block, axis, dtype, team.tally_of_earlier if team.size > 1 else None)
    sums = block.cumsum(axis, dtype) if block.size else xp.empty(block.shape, dtype)
    if team.size > 1:
        last = sums[*(slice(None),) * axis, -1:]
        sums += team.sum_of_earlier(last if sums.shape[axis] else last.sum(axis, dtype, keepdims=True))
    return sums


_CUMSUM = Scan("cumsum", _running_sums, guarantee="device")


@operation(np.cumsum, (np.add, "accumulate"), runs=_CUMSUM, method="cumsum", waits=True)
def cumsum(a: Any, axis: int | None = None, dtype: Any = None, out: Any = None) -> ShardedArray:
    if axis is None or not a.ndim:
        a, axis = flattened(a), axis or 0
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    a = a.astype(np.float64) if a.dtype.kind in "biu" and dtype.kind == "f" else readable_as(a, dtype)
    return written_to(out, apply(_CUMSUM, (normalize_axis_index(axis, a.ndim), dtype), a))


@operation(np.nancumsum, runs=_CUMSUM, waits=True)
def nancumsum(a: ShardedArray, axis: int | None = None, dtype: Any = None, out: Any = None) -> ShardedArray:
    return cumsum(np.where(a == a, a, a.dtype.type(0)), axis, dtype, out)


@operation(np.cumulative_sum, runs=_CUMSUM, waits=True)
def cumulative_sum(
    x: ShardedArray, *, axis: int | None = None, dtype: Any = None, out: Any = None, include_initial: bool = False
) -> ShardedArray:
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    sums = cumsum(x, axis, result_dtype(sum_dtype(x.dtype), dtype, out))
    return written_to(out, np.pad(sums, {axis or 0: (1, 0)}) if include_initial else sums)
