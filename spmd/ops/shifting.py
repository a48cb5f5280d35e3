"""Rolls, flips, padding and halos: moves under a map for each axis. Only elements that change rank are sent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.views import as_snapshot, ghost_of
from ..engine.moves import layout_of, move_mapped
from ..engine.operands import all_sharded, as_element, as_sharded, mesh_of
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_operand, to_module
from ..rules import Layout
from ..rules.grid import unravel
from ..rules.planner import Maps, Segment, is_local, unmoved
from .shaping import broadcast_to, concatenate, ravel, reshape

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
Widths = tuple[tuple[int, int], ...]


def _segments(target: int, start: int, stop: int, length: int, mode: str) -> Iterator[Segment]:
    """Where indices `start` to `stop` of the extended axis come from. They go to `target` and on."""
    if mode in ("constant", "edge"):
        if (inside := min(stop, length) - max(start, 0)) > 0:
            yield Segment(target + max(-start, 0), inside, max(start, 0))
        return
    run = length - 1 if mode == "reflect" and length > 1 else length
    while start < stop:
        turn, offset = divmod(start, run)
        count = min(run - offset, stop - start)
        backward = mode != "wrap" and turn % 2
        yield Segment(target, count, length - 1 - offset, -1) if backward else Segment(target, count, offset)
        target, start = target + count, start + count


class _Borders(NamedTuple):
    layout: Layout
    maps: Maps
    #: What is left to a rank itself, in order: a box, and another box to copy or an axis and side for a constant.
    fills: list[tuple[tuple, tuple | None, tuple[int, int]]]


def _own_fills(start: int, stop: int, length: int, mode: str) -> Iterator[tuple[slice, slice | None, int]]:
    """For a rank that holds indices `start` to `stop` of an extended axis, and has those inside the array."""
    for side, (first, end) in enumerate([(start, min(stop, 0)), (max(start, length), stop)]):
        if first >= end:
            continue
        if mode in ("constant", "edge"):
            edge = side * (length - 1) - start
            yield slice(first - start, end - start), slice(edge, edge + 1) if mode == "edge" else None, side
            continue
        for target, count, source, step in _segments(first - start, first, end, length, mode):
            past = source - start + count * step
            yield slice(target, target + count), slice(source - start, past if past >= 0 else None, step), side


@lru_cache(maxsize=1024)
def _bordered(layout: Layout, rank: int, widths: Widths, mode: str, every_piece: bool) -> _Borders:
    """Adds borders to `every_piece`, or only to the ends. Along an axis that is not cut, a rank fills its own."""
    coords, new_cuts, maps, fills = unravel(rank, layout.mesh), {}, [], []
    for axis, (length, cuts, (before, after)) in enumerate(zip(layout.shape, layout.cuts, widths)):
        if (before or after) and not length and mode != "constant":
            raise ValueError(f"can't extend empty axis {axis} using modes other than 'constant'")
        if every_piece:
            spans = [(start - before, stop + after) for start, stop in pairwise(cuts)]
        else:
            inner = (-before if cut == 0 else cut + after * (cut == length) for cut in cuts[1:-1])
            spans = list(pairwise([-before, *inner, length + after]))
        new_cuts[axis] = list(accumulate((stop - start for start, stop in spans), initial=0))
        is_own = len(spans) == 1 or mode in ("constant", "edge")
        listed = (
            _segments(target, *span, length, "constant" if is_own else mode)
            for target, span in zip(new_cuts[axis], spans)
        )
        maps.append(tuple(chain.from_iterable(listed)))
        others = (slice(None),) * axis
        for target, source, side in _own_fills(*spans[layout.piece(axis, coords)], length, mode) if is_own else ():
            fills.append(((*others, target), source and (*others, source), (axis, side)))
    return _Borders(layout.with_cuts(new_cuts), tuple(maps), fills)


def _pairs(values: Any, ndim: int) -> np.ndarray:
    return np.broadcast_to(as_plain_operand(values), (ndim, 2))


def _widths(width: Any, ndim: int) -> Widths:
    if type(width) is int and width >= 0:
        return ((width, width),) * ndim
    if isinstance(width, dict):
        by_axis = {normalize_axis_index(axis, ndim): each for axis, each in width.items()}
        width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(ndim)]
    pairs = _pairs(width, ndim)
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"widths must be integers, not {pairs.dtype}")
    if (pairs < 0).any():
        raise ValueError(f"widths must not be negative: {width}")
    return tuple(map(tuple, pairs.tolist()))


def _with_borders(x: ShardedArray, width: Any, mode: str, constants: Any, every_piece: bool) -> tuple[Layout, Array]:
    if mode not in _MODES:
        raise unsupported(f"mode {mode!r}, unlike {', '.join(_MODES)},")
    mesh, source = x._mesh, layout_of(x)
    target, maps, fills = _bordered(source, mesh.rank, _widths(width, x.ndim), mode, every_piece)
    is_zero = type(constants) is int and not constants
    if not is_zero:
        # On every rank, also one with no border, so that a value that does not fit raises on all.
        constants = [[as_element(each, x.dtype) for each in pair] for pair in _pairs(constants, x.ndim)]
    block = move_mapped(mesh, x._block, source, target, maps)
    # Axis by axis, as in NumPy, so that a later axis has the last word in the corners.
    for border, origin, (axis, side) in fills:
        if origin:
            block[border] = block[origin]
        elif is_zero:
            block[border] = 0
        else:
            block[border] = _constant(constants[axis][side], block.dtype, mesh._xp)
    return target, block


def _constant(value: Any, dtype: np.dtype, xp: Any) -> Any:
    value = np.asarray(value).astype(dtype)
    # Copying from the host would wait for the GPU, but CuPy's own fill loses the sign of a zero.
    return to_module(value, xp) if value == 0 and any(value.tobytes()) else value[()]


@operation(rule="planned move")
def halo(x: ShardedArray, width: Any, mode: str = "wrap", *, constant_values: Any = 0) -> Array:
    """A plain array: this rank's block inside `width` elements of its surroundings, corners included.

    It is this rank's part of `np.pad(whole, width, mode)`, and `width` takes the same forms.
    """
    mesh_of([x])
    return _with_borders(x, width, mode, constant_values, every_piece=True)[1]


@operation(np.pad, rule="planned move")
def pad(array: ShardedArray, pad_width: Any, mode: str = "constant", **options: Any) -> ShardedArray:
    if options.keys() - {"constant_values"} and options != {"reflect_type": "even"}:
        raise unsupported(f"numpy.pad with {options}")
    if "constant_values" in options and mode != "constant":
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': constant_values")
    constants = options.get("constant_values", 0)
    return ShardedArray(array._mesh, *_with_borders(array, pad_width, mode, constants, every_piece=False))


@lru_cache(maxsize=1024)
def _rolled(shape: tuple[int, ...], shifts: tuple[int, ...]) -> Maps:
    return tuple(tuple(_segments(0, -shift, length - shift, length, "wrap")) for length, shift in zip(shape, shifts))


@operation(np.roll, rule="planned move")
def roll(a: ShardedArray, shift: Any, axis: Any = None) -> ShardedArray:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape).redistribute(like=a)
    shifts, layout = [0] * a.ndim, layout_of(a)
    for amount, along in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
        shifts[along] += int(amount)
    return ShardedArray(
        a._mesh, layout, move_mapped(a._mesh, a._block, layout, layout, _rolled(a.shape, tuple(shifts)))
    )


def reversing(axes: Sequence[int], ndim: int) -> tuple:
    return (*(slice(None, None, -1 if axis in axes else 1) for axis in range(ndim)), ...)


def flipped(x: ShardedArray, axes: Sequence[int]) -> ShardedArray:
    """May share x's memory."""
    source = layout_of(x)
    maps = tuple((Segment(0, n, n - 1, -1),) if axis in axes else unmoved(n) for axis, n in enumerate(x.shape))
    if is_local(source, source, maps):
        return ShardedArray(x._mesh, source, x._block[reversing(axes, x.ndim)])
    target = source.with_cuts({axis: [x.shape[axis] - cut for cut in source.cuts[axis][::-1]] for axis in axes})
    return ShardedArray(x._mesh, target, move_mapped(x._mesh, x._block, source, target, maps))


@operation(np.flip, rule="planned move")
def flip(m: ShardedArray, axis: Any = None) -> ShardedArray:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return as_snapshot(m, flipped(m, axes), ghost_of(m)[reversing(axes, m.ndim)])


@operation(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> ShardedArray:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    mesh = all_sharded(a, *(each for each in (prepend, append) if each is not None))[0]._mesh
    a = as_sharded(mesh, a)
    if not a.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    axis = normalize_axis_index(axis, a.ndim)
    if prepend is not None or append is not None:
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [as_sharded(mesh, each) for each in (prepend, a, append) if each is not None]
        a = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    subtract, others = np.not_equal if a.dtype == bool else np.subtract, (slice(None),) * axis
    for _ in range(n):
        a = subtract(a[*others, 1:], a[*others, :-1])
    return a
