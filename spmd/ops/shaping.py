"""Reshapes, and arrays that are joined or broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.views import as_snapshot, ghost_of
from ..engine.moves import layout_of, move, moved
from ..engine.operands import all_sharded, as_operand, checked_out
from ..engine.routes import Rows, fetch
from ..engine.specs import operation
from ..kernels.backend.formats import checked_dtype
from ..rules import Layout
from ..rules.grid import even_cuts
from ..rules.reshaping import along_longest_axis, plan_reshape
from .axes import expand_dims, with_ndim
from .creation import checked_shape, global_indices
from .ufuncs import copyto, written_to

# A block of this many elements is no burden, however unevenly the ranks are loaded.
_SMALL_BLOCK = 1 << 12


def _reshaped(a: ShardedArray, shape: tuple[int, ...]) -> ShardedArray:
    """May share a's memory."""
    mesh, layout = a._mesh, layout_of(a)
    if a.size <= 1:
        whole = moved(a, layout.unsharded(range(a.ndim)))._block.reshape(shape)
        return moved(ShardedArray(mesh, Layout(shape, mesh.shape, []), whole), along_longest_axis(layout, shape))
    aligned, flat, recut, output = plan_reshape(layout, shape)
    if max(aligned.largest_size, output.largest_size) > 2 * layout.largest_size + _SMALL_BLOCK:
        # A short first axis would leave the array to a few ranks, so each fetches its own elements.
        positions = global_indices(mesh, along_longest_axis(layout, shape))
        indices = [positions // prod(a.shape[axis + 1 :]) % length for axis, length in enumerate(a.shape)]
        return fetch(Rows(a, range(a.ndim), indices))
    block = move(mesh, a._block, layout, aligned).reshape(flat.block_shape(mesh.rank))
    return ShardedArray(mesh, output, move(mesh, block, flat, recut).reshape(output.block_shape(mesh.rank)))


@lru_cache(maxsize=1024)
def _with_length_filled_in(old: tuple[int, ...], new: tuple[int, ...]) -> tuple[int, ...]:
    return np.broadcast_to(0, old).reshape(new).shape


@operation(np.reshape, rule="planned move")
def reshape(a: ShardedArray, shape: Any, order: str = "C", *, copy: bool | None = None) -> ShardedArray:
    shape = _with_length_filled_in(a.shape, checked_shape(shape))
    if order == "F":
        return reshape(a.T, shape[::-1], copy=copy).T
    if order != "C":
        raise unsupported(f"order={order!r}, which depends on the order in memory,", 'use "C" or "F"')
    result = _reshaped(a, shape)
    if not copy:
        with suppress(ValueError):
            return as_snapshot(a, result, ghost_of(a).reshape(shape, copy=False))
        if copy is False:
            raise ValueError("Unable to avoid creating a copy while reshaping.")
    return result.copy() if a._mesh._xp.may_share_memory(result._block, a._block) else result


@operation(np.ravel, rule="planned move")
def ravel(a: ShardedArray, order: str = "C") -> ShardedArray:
    flags = ghost_of(a).flags
    return reshape(a, -1, order, copy=None if (flags.f_contiguous if order == "F" else flags.c_contiguous) else True)


@operation(np.broadcast_to, rule="1b->ab")
def broadcast_to(array: ShardedArray, shape: Any, subok: bool = False) -> ShardedArray:
    ghost = np.broadcast_to(ghost_of(array), checked_shape(shape), subok=True)
    full = with_ndim(array, ghost.ndim)
    stretched = [axis for axis, length in enumerate(ghost.shape) if length != full.shape[axis]]
    source = moved(full, layout_of(full).unsharded(stretched))
    layout = source._layout.with_cuts({axis: (0, ghost.shape[axis]) for axis in stretched})
    block = array._mesh._xp.broadcast_to(source._block, layout.block_shape(array._mesh.rank))
    return as_snapshot(array, ShardedArray(array._mesh, layout, block), ghost, read_only=True)


@operation(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[ShardedArray, ...]:
    arrays = all_sharded(*args)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(array if array.shape == shape else broadcast_to(array, shape) for array in arrays)


@operation(np.concatenate, rule="planned move")
def concatenate(
    arrays: Sequence[Any], axis: int | None = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> ShardedArray:
    operands = [as_operand(each) for each in arrays]
    if out is not None:
        if dtype is not None:
            raise TypeError("concatenate takes out= or dtype=, not both")
        dtype = checked_out(out).dtype
    if dtype is None:
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
    dtype = checked_dtype(dtype)
    if axis is None:
        # NumPy itself decides what becomes of a Python number.
        operands = [
            each if hasattr(each, "dtype") else np.concatenate([each], None, dtype=dtype, casting=casting)
            for each in operands
        ]
    parts = all_sharded(*operands)
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        listed = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"all the input array dimensions except for axis {axis} must match exactly: got {listed}")
    ends = list(accumulate((part.shape[axis] for part in parts), initial=0))
    mesh = parts[0]._mesh
    lead = max(map(layout_of, parts), key=lambda layout: (-len(layout.replicated_axes), prod(layout.shape)))
    layout = lead.with_cuts({axis: even_cuts(ends[-1], len(lead.cuts[axis]) - 1)})
    result = ShardedArray(mesh, layout, mesh._xp.empty(layout.block_shape(mesh.rank), dtype))
    for part, start, stop in zip(parts, ends, ends[1:]):
        copyto(result[(slice(None),) * axis + (slice(start, stop),)], part, casting)
    return written_to(out, result)


@operation(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0, out: Any = None, **options: Any) -> ShardedArray:
    parts = all_sharded(*arrays)
    if len({part.shape for part in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([expand_dims(part, axis) for part in parts], axis, out, **options)


@operation(np.vstack)
def vstack(tup: Sequence[Any], **options: Any) -> ShardedArray:
    return concatenate([with_ndim(part, 2) for part in all_sharded(*tup)], **options)


@operation(np.hstack)
def hstack(tup: Sequence[Any], **options: Any) -> ShardedArray:
    parts = [with_ndim(part, 1) for part in all_sharded(*tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), **options)


@operation(np.column_stack)
def column_stack(tup: Sequence[Any]) -> ShardedArray:
    return concatenate([with_ndim(part, 2).T if part.ndim < 2 else part for part in all_sharded(*tup)], 1)
