"""Rolls, flips, padding and halos: moves under a map for each axis. Only elements that change rank are sent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form, order_of_a_copy
from ..core.operands import Opaque, all_sharded, as_element, as_sharded, block_of, needs_a_sharded_array, token_of
from ..core.types import ArrayLike, AxisLike
from ..engine.moves import Move, Movement
from ..engine.plans import apply, apply_to_two
from ..engine.specs import operation
from ..engine.steps import Moving
from ..kernels.backend.devices import Array, as_plain_operand
from ..rules import Layout
from ..rules.grid import unravel
from ..rules.planner import Maps, Segment
from .shaping import broadcast_to, concatenate, flattened, reshaped
from .slicing import INDEX, flipped
from .ufuncs import ufunc_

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


def _pairs(values: ArrayLike, ndim: int) -> np.ndarray:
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
_ZEROS: Opaque[np.ndarray | None] = Opaque(None)


def _with_borders(x: ShardedArray, width: PadWidth, mode: str, constants: ArrayLike, every_piece: bool) -> ShardedArray:
    if mode not in _MODES:
        raise unsupported(f"mode {mode!r}, unlike {', '.join(_MODES)},")
    if type(x) is not ShardedArray:
        raise needs_a_sharded_array()
    values = _ZEROS
    if type(constants) is not int or constants:
        # On every rank, also one with no border, so that a value that does not fit raises on all.
        table = np.array([[as_element(each, x.dtype) for each in pair] for pair in _pairs(constants, x.ndim)], x.dtype)
        values = Opaque(table, token_of(table))
    return apply_to_two(_BORDER, (_widths(width, x.ndim), mode, every_piece), x, values)


@operation(runs=_BORDER)
def halo(x: ShardedArray, width: PadWidth, mode: str = "wrap", *, constant_values: ArrayLike = 0) -> Array:
    """A plain array: this rank's block inside `width` elements of its surroundings, corners included.

    It is this rank's part of `np.pad(whole, width, mode)`. Only the borders are sent.

    Parameters
    ----------
    x
        A sharded array.
    width
        One width, a pair for before and after, a pair for each axis, or a dict of either by axis.
    mode
        What lies beyond the whole array: `"wrap"`, `"constant"`, `"edge"`, `"reflect"` or `"symmetric"`.
    constant_values
        As in `numpy.pad`.

    Examples
    --------
    >>> x = spmd.distribute([1.0, 4.0, 9.0, 16.0])
    >>> around = spmd.halo(x, 1)
    >>> spmd.print(spmd.from_local(around[2:] - around[:-2], x.mesh, x.placements))
    [-12.   8.  12.  -8.]
    """
    return with_halo(x, width, mode, constant_values)


def with_halo(x: ShardedArray, width: PadWidth, mode: str, constants: ArrayLike = 0) -> Array:
    return block_of(_with_borders(x, width, mode, constants, every_piece=True))


@operation(np.pad, runs=_BORDER)
def pad(
    array: ShardedArray,
    pad_width: PadWidth,
    mode: str = "constant",
    *,
    constant_values: ArrayLike | None = None,
    reflect_type: str = "even",
    stat_length: None = None,
    end_values: None = None,
) -> ShardedArray:
    """A copy with borders, which go to the ranks that hold the array's ends.

    Parameters
    ----------
    array, pad_width, constant_values
        As in `numpy.pad`.
    mode
        `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`.
    reflect_type
        Only `"even"`.
    stat_length, end_values
        Refused, as are the modes that take them.

    Examples
    --------
    >>> x = spmd.distribute([1.0, 2.0, 3.0])
    >>> spmd.print(np.pad(x, 1), np.pad(x, (2, 1), "wrap"))
    [0. 1. 2. 3. 0.] [2. 3. 1. 2. 3. 1.]
    """
    if reflect_type != "even":
        raise unsupported(f"numpy.pad with reflect_type={reflect_type!r}")
    if stat_length is not None or end_values is not None:
        raise unsupported("numpy.pad with stat_length= or end_values=")
    if constant_values is not None and mode != "constant":
        raise ValueError(f"unsupported keyword arguments for mode '{mode}': constant_values")
    return _with_borders(array, pad_width, mode, 0 if constant_values is None else constant_values, every_piece=False)


def _rolling(form: Form, shifts: tuple[int, ...]) -> Movement:
    maps = tuple(tuple(_segments(0, -shift, n - shift, n, "wrap")) for n, shift in zip(form.shape, shifts))
    return Movement(form.layout, [Moving(form, form.layout, form.layout, maps)], order=order_of_a_copy(form, "K"))


_ROLL = Move("roll", _rolling, guarantee="device")


@operation(np.roll, runs=_ROLL)
def roll(a: ShardedArray, shift: int | Sequence[int], axis: AxisLike = None) -> ShardedArray:
    """A copy in the same layout, shifted around the ends. Along an axis, only elements that change rank are sent.

    Parameters
    ----------
    a, shift, axis
        As in `numpy.roll`.

    Examples
    --------
    >>> spmd.print(np.roll(spmd.distribute(np.arange(6.0).reshape(2, 3)), 1, axis=1))
    [[2. 0. 1.]
     [5. 3. 4.]]
    """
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
    """A view with the elements in reverse along some axes. Along a sharded one, its elements may be on other ranks.

    Parameters
    ----------
    m, axis
        As in `numpy.flip`.

    Examples
    --------
    >>> spmd.print(np.flip(spmd.distribute(np.arange(6.0).reshape(2, 3)), axis=1))
    [[2. 1. 0.]
     [5. 4. 3.]]
    """
    return flipped(m, range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim))


@operation(np.diff, guarantee="device")
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> ShardedArray:
    """The differences of neighbours along an axis, as a subtraction of two shifted slices.

    Parameters
    ----------
    a, n, axis, prepend, append
        As in `numpy.diff`.

    Examples
    --------
    >>> x = spmd.distribute([1.0, 4.0, 9.0, 16.0])
    >>> spmd.print(np.diff(x), np.diff(x, 2, prepend=0))
    [3. 5. 7.] [2. 2. 2.]
    """
    if n == 0:
        return a  # type: ignore[return-value]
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
        a = ufunc_(subtract, a[*others, 1:], a[*others, :-1])
    return a
