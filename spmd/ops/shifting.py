"""Rolls, flips, padding and halos: moves under a map for each axis. Only elements that change rank are sent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form, order_of_a_copy
from ..core.operands import Opaque, all_sharded, as_element, as_sharded, block_of, mesh_of, token_of
from ..core.types import ArrayLike, AxisLike
from ..engine.moves import Move, Movement
from ..engine.plans import apply
from ..engine.specs import operation
from ..engine.steps import Moving
from ..kernels.backend.devices import Array, as_plain_operand
from ..rules import Layout
from ..rules.grid import unravel
from ..rules.planner import Maps, Segment
from .shaping import broadcast_to, concatenate, flattened, reshaped
from .slicing import INDEX, flipped

_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
Widths = tuple[tuple[int, int], ...]
#: One width, a pair, a pair for each axis, or a dict of either by axis.
PadWidth = ArrayLike | dict[int, int | tuple[int, int]]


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


def _widths(width: PadWidth, ndim: int) -> Widths:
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


def _bordering(form: Form, widths: Widths, mode: str, every_piece: bool) -> Movement:
    layout, maps, fills = _bordered(form.layout, form.rank, widths, mode, every_piece)

    def fill(block: Array, constants: Opaque[np.ndarray | None]) -> None:
        # Axis by axis, as in NumPy, so that a later axis has the last word in the corners.
        for border, origin, place in fills:
            if origin:
                block[border] = block[origin]
            elif constants.value is None:
                block[border] = 0
            else:
                block[border] = form.backend.fill_value(constants.value[place])

    return Movement(layout, [Moving(form, form.layout, layout, maps)], order=order_of_a_copy(form, "A"), finish=fill)


_BORDER = Move("pad", _bordering, guarantee="device")


def _with_borders(x: ShardedArray, width: PadWidth, mode: str, constants: ArrayLike, every_piece: bool) -> ShardedArray:
    if mode not in _MODES:
        raise unsupported(f"mode {mode!r}, unlike {', '.join(_MODES)},")
    mesh_of([x])
    values = Opaque(None)
    if type(constants) is not int or constants:
        # On every rank, also one with no border, so that a value that does not fit raises on all.
        table = np.array([[as_element(each, x.dtype) for each in pair] for pair in _pairs(constants, x.ndim)], x.dtype)
        values = Opaque(table, token_of(table))
    return apply(_BORDER, (_widths(width, x.ndim), mode, every_piece), x, values)


@operation(runs=_BORDER)
def halo(x: ShardedArray, width: PadWidth, mode: str = "wrap", *, constant_values: ArrayLike = 0) -> Array:
    """A plain array: this rank's block inside `width` elements of its surroundings, corners included.

    It is this rank's part of `np.pad(whole, width, mode)`, and `width` takes the same forms.
    """
    return block_of(_with_borders(x, width, mode, constant_values, every_piece=True))


@operation(np.pad, runs=_BORDER)
def pad(array: ShardedArray, pad_width: PadWidth, mode: str = "constant", **options: ArrayLike) -> ShardedArray:
    if options.keys() - {"constant_values"} and options != {"reflect_type": "even"}:
        raise unsupported(f"numpy.pad with {options}")
    if "constant_values" in options and mode != "constant":
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': constant_values")
    return _with_borders(array, pad_width, mode, options.get("constant_values", 0), every_piece=False)


def _rolling(form: Form, shifts: tuple[int, ...]) -> Movement:
    maps = tuple(tuple(_segments(0, -shift, n - shift, n, "wrap")) for n, shift in zip(form.shape, shifts))
    return Movement(form.layout, [Moving(form, form.layout, form.layout, maps)], order=order_of_a_copy(form, "K"))


_ROLL = Move("roll", _rolling, guarantee="device")


@operation(np.roll, runs=_ROLL)
def roll(a: ShardedArray, shift: int | Sequence[int], axis: AxisLike = None) -> ShardedArray:
    if axis is None:
        return reshaped(roll(flattened(a), shift, 0), a.shape).redistribute(like=a)
    shifts = [0] * a.ndim
    if type(shift) is int and type(axis) is int:
        shifts[normalize_axis_index(axis, a.ndim)] = shift
    else:
        for amount, along in np.broadcast(shift, normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)):
            shifts[along] += int(amount)
    return apply(_ROLL, (tuple(shifts),), a)


@operation(np.flip, runs=INDEX)
def flip(m: ShardedArray, axis: AxisLike = None) -> ShardedArray:
    return flipped(m, range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim))


@operation(np.diff, guarantee="device")
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> ShardedArray:
    if n == 0:
        return a
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    mesh = all_sharded(a, *(each for each in (prepend, append) if each is not None))[0].mesh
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
