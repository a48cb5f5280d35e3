"""Running sums. Along a sharded axis only each line's exact total travels."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.array import ShardedArray
from ..core.types import DTypeLike
from ..engine.plans import apply
from ..engine.scans import Scan
from ..engine.specs import operation
from ..engine.teams import Team
from ..kernels.backend.devices import Array, as_complex, as_real, module_of
from ..kernels.reduce.dispatch import sum_dtype
from ..kernels.reduce.running_sums import exact_cumsum
from .elementwise import where
from .reductions import readable_as, result_dtype
from .shaping import flattened
from .shifting import pad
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
def cumsum(
    a: ShardedArray, axis: int | None = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None
) -> ShardedArray:
    """Running sums, each of them exact and rounded once. Along a sharded axis the ranks exchange their totals.

    Parameters
    ----------
    a, axis, dtype, out
        As in `numpy.cumsum`.

    Examples
    --------
    >>> spmd.print(np.cumsum(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), axis=1))
    [[ 3.  4.  8.]
     [ 1.  6. 15.]]
    """
    if axis is None or not a.ndim:
        a, axis = flattened(a), axis or 0
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    a = a.astype(np.float64) if a.dtype.kind in "biu" and dtype.kind == "f" else readable_as(a, dtype)
    return written_to(out, apply(_CUMSUM, (normalize_axis_index(axis, a.ndim), dtype), a))


@operation(np.nancumsum, runs=_CUMSUM, waits=True)
def nancumsum(
    a: ShardedArray, axis: int | None = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None
) -> ShardedArray:
    """Exact running sums in which NaN counts as zero.

    Parameters
    ----------
    a, axis, dtype, out
        As in `numpy.nancumsum`.

    Examples
    --------
    >>> spmd.print(np.nancumsum(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]])))
    [ 3.  3.  7.  8. 13. 13.]
    """
    return cumsum(where(a == a, a, a.dtype.type(0)), axis, dtype, out)


@operation(np.cumulative_sum, runs=_CUMSUM, waits=True)
def cumulative_sum(
    x: ShardedArray,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    include_initial: bool = False,
) -> ShardedArray:
    """Running sums, each of them exact and rounded once, which may start with a zero.

    Parameters
    ----------
    x, axis, dtype, out, include_initial
        As in `numpy.cumulative_sum`.

    Examples
    --------
    >>> spmd.print(np.cumulative_sum(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), include_initial=True))
    [ 0.  3.  4.  8.  9. 14.]
    """
    if axis is None and x.ndim > 1:
        raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
    sums = cumsum(x, axis, result_dtype(sum_dtype(x.dtype), dtype, out))
    return written_to(out, pad(sums, {axis or 0: (1, 0)}) if include_initial else sums)
