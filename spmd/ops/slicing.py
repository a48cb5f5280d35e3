"""Reading and assigning with slices, integers, `None` and `...`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from operator import itemgetter
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import as_assigned, as_element
from ..core.types import ArrayLike
from ..engine.plans import apply, apply_to_two
from ..engine.steps import Moving, Reshaping, Step
from ..engine.views import Assign, Assignment, View, Viewing
from ..rules import Layout
from ..rules.planner import Segment, is_local, unmoved
from ..rules.reshaping import sliced
from .writing import WRITE

#: A slice as its start, stop and step, since that can be hashed.
Ends = tuple[int | None, int | None, int | None]
BasicKey = tuple[int | Ends | EllipsisType | None, ...]

WHOLE: Ends = (None, None, None)
REVERSED: Ends = (None, None, -1)


def ends_of(part: slice) -> Ends:
    start, stop, step = part.start, part.stop, part.step
    if (start is None or type(start) is int) and (stop is None or type(stop) is int) and step is None:
        return start, stop, None
    # Nothing that equals an integer without being one may share its plan.
    start, stop, step = [None if end is None else operator.index(end) for end in (start, stop, step)]
    return start, stop, step


def spelled_out[Entry](key: Sequence[Entry], ndim: int, indexed: int) -> list[Entry | Ends]:
    """With slices in the place of `...` and at the end, for a key that indexes so many axes itself."""
    places = [place for place, each in enumerate(key) if each is Ellipsis]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > ndim:
        raise IndexError(f"too many indices for array: array is {ndim}-dimensional, but {indexed} were indexed")
    place = places[0] if places else len(key)
    return [*key[:place], *[WHOLE] * (ndim - indexed), *key[place + 1 :]]


def check_index(index: int, shape: tuple[int, ...], axis: int) -> None:
    if not -shape[axis] <= index < shape[axis]:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {shape[axis]}")


class _Selection(NamedTuple):
    """A key as a rising range for each axis, then flips, then dropped and new axes."""

    ranges: list[range]
    flips: list[int]
    #: For each axis of the result, the array's axis, or None.
    axes: list[int | None]

    @property
    def dropped(self) -> list[int]:
        return [axis for axis in range(len(self.ranges)) if axis not in self.axes]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else len(self.ranges[axis]) for axis in self.axes)

    def key_for(self, ranges: Sequence[range]) -> tuple[int | slice | EllipsisType | None, ...]:
        """NumPy's key that does the same with other ranges, such as a block's."""
        entries: list[int | slice | None] = []
        for axis, chosen in enumerate(ranges):
            if axis not in self.axes:
                entries.append(chosen.start)
            else:
                entries.append(_as_slice(chosen[::-1] if axis in self.flips else chosen))
        for place in reversed(range(len(self.axes))):
            if self.axes[place] is None:
                following = next((axis for axis in self.axes[place:] if axis is not None), len(ranges))
                entries.insert(following, None)
        return (*entries, ...)


def _selection(shape: tuple[int, ...], key: BasicKey) -> _Selection:
    found = _Selection([], [], [])
    for each in spelled_out(key, len(shape), sum(each not in (None, ...) for each in key)):
        axis = len(found.ranges)
        if each is None:
            found.axes.append(None)
        elif isinstance(each, int):
            check_index(each, shape, axis)
            found.ranges.append(range(each % shape[axis], each % shape[axis] + 1))
        elif isinstance(each, tuple):
            chosen = range(shape[axis])[slice(*each)]
            if chosen.step < 0:
                found.flips.append(axis)
            found.ranges.append(chosen[::-1] if chosen.step < 0 else chosen)
            found.axes.append(axis)
    return found


def _as_slice(chosen: range) -> slice:
    return slice(chosen.start, chosen.stop if chosen.stop >= 0 else None, chosen.step) if chosen else slice(0, 0)


def _own_ranges(form: Form, ranges: Sequence[range]) -> tuple[Layout, list[range]]:
    """The layout in which each chosen element stays on its rank, and where this rank's are in its block."""
    layout, own = sliced(form.layout, ranges), []
    for chosen, part, held in zip(ranges, layout.box(form.rank), form.box):
        own.append(range(chosen[part].start - held.start, chosen[part].stop - held.start, chosen.step))
    return layout, own


def _window(form: Form, ranges: Sequence[range]) -> Viewing:
    layout, own = _own_ranges(form, ranges)
    ghost = form.ghost[*map(_as_slice, ranges), ...]  # type: ignore[arg-type]
    return Viewing(ghost, layout, itemgetter((*map(_as_slice, own), ...)))


def _flipping(form: Form, layout: Layout, axes: Sequence[int]) -> tuple[Layout, Step]:
    maps = tuple((Segment(0, n, n - 1, -1),) if axis in axes else unmoved(n) for axis, n in enumerate(layout.shape))
    target = layout
    if not is_local(layout, layout, maps):
        target = layout.with_cuts(
            {axis: [layout.shape[axis] - cut for cut in layout.cuts[axis][::-1]] for axis in axes}
        )
    return target, Moving(form, layout, target, maps)


def _indexing(form: Form, key: BasicKey) -> Viewing:
    selection = _selection(form.shape, key)
    (layout, own), dropped = _own_ranges(form, selection.ranges), selection.dropped
    ghost, is_scalar = form.ghost[selection.key_for(selection.ranges)], not selection.axes and ... not in key
    if all(len(layout.cuts[axis]) == 2 for axis in (*selection.flips, *dropped)):
        return Viewing(ghost, layout.with_axes(selection.axes), itemgetter(selection.key_for(own)), (), is_scalar)
    steps: list[Step] = []
    if selection.flips:
        layout, flipping = _flipping(form, layout, selection.flips)
        steps.append(flipping)
    gathered, output = layout.unsharded(dropped), layout.with_axes(selection.axes)
    steps += [Moving(form, layout, gathered), Reshaping(form, gathered, output)]
    return Viewing(ghost, output, itemgetter((*map(_as_slice, own), ...)), steps, is_scalar)


INDEX = View("x[key]", _indexing, rule="view, planned move or routing")


def flipped(x: ShardedArray, axes: Sequence[int]) -> ShardedArray:
    return apply(INDEX, ((*(REVERSED if axis in axes else WHOLE for axis in range(x.ndim)), ...),), x)


def forward_view(x: ShardedArray, key: BasicKey) -> tuple[ShardedArray, list[int]]:
    """For a key with no integers: a view of its elements that moves none, and the axes on which they are in reverse."""
    if key.count(WHOLE) == len(key):
        return x, []
    selection = _selection(x.shape, key)
    rising = (None if axis is None else ends_of(_as_slice(selection.ranges[axis])) for axis in selection.axes)
    return apply(INDEX, ((*rising, ...),), x), [selection.axes.index(axis) for axis in selection.flips]


def extra_axes(given: tuple[int, ...], shape: tuple[int, ...]) -> int:
    """How many leading axes of length 1 a value loses, to be assigned to a place of `shape`."""
    extra = max(len(given) - len(shape), 0)
    if set(given[:extra]) - {1} or any(own not in (1, wanted) for own, wanted in zip(given[::-1], shape[::-1])):
        raise ValueError(f"could not broadcast input array from shape {given} into shape {shape}")
    return extra


def _assigning(target: Form, value: Form, key: BasicKey, is_sequence: bool) -> Assignment:
    selection = _selection(target.shape, key)
    # Only an array may have more axes than its place, and only if that is not one element.
    if value.ndim > len(selection.axes) and (is_sequence or not (selection.axes or ... in key)):
        raise ValueError("setting an array element with a sequence")
    arranging: list[int | Ends | None] = [0] * extra_axes(value.shape, selection.shape)
    last = None
    for axis in selection.axes[max(len(selection.axes) - value.ndim, 0) :]:
        if axis is None:
            arranging.append(0)
            continue
        arranging += [] if last is None else [None] * (axis - last - 1)
        arranging.append(REVERSED if axis in selection.flips else WHOLE)
        last = axis
    arranging += [] if last is None else [None] * (target.ndim - last - 1)
    window = _window(target, selection.ranges)
    if arranging.count(WHOLE) == len(arranging):
        return Assignment(window)
    return Assignment(window, _indexing(value, (*arranging, ...)))


ASSIGN = Assign("x[key] = value", _assigning, WRITE)


def assign_plain(x: ShardedArray, key: BasicKey, value: ArrayLike) -> None:
    is_sequence = isinstance(value, (list, tuple))
    is_element = is_sequence and len(key) == x.ndim and all(type(each) is int for each in key)
    if is_element or isinstance(value, (int, float, complex, np.generic)):
        value = as_element(value, x.dtype)  # type: ignore[arg-type]
    else:
        value = as_assigned(value, x.dtype)
    apply_to_two(ASSIGN, (key, is_sequence), x, value)
