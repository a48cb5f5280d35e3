"""The part of a file's variable that an array is stored in, and its division along the variable's chunks."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from math import prod
from types import EllipsisType
from typing import NamedTuple, SupportsIndex

from ..kernels.backend.shapes import ceil_div
from ..kernels.loops.tiling import slabs
from .shared_file import Box

Index = SupportsIndex | slice | EllipsisType
At = Index | tuple[Index, ...]


class Axis(NamedTuple):
    length: int
    #: The unit that no two ranks may write to at once.
    chunk: int
    grows: bool


def plain_indices(at: At) -> list[int | slice | EllipsisType]:
    """With Python's integers, so that equal indices print alike."""

    def integer(index: object) -> int:
        if isinstance(index, bool) or not isinstance(index, SupportsIndex) or getattr(index, "shape", None):
            raise TypeError(f"at= takes integers, slices and `...`, not {type(index).__name__}")
        return operator.index(index)

    def plain(index: Index) -> int | slice | EllipsisType:
        if isinstance(index, slice):
            return slice(*(None if end is None else integer(end) for end in (index.start, index.stop, index.step)))
        return ... if index is ... else integer(index)

    return [plain(index) for index in (at if isinstance(at, tuple) else (at,))]


def _one_for_each_axis(at: At, ndim: int) -> list[int | slice]:
    indices = plain_indices(at)
    given = [index for index in indices if not isinstance(index, EllipsisType)]
    if len(indices) > len(given) + 1:
        raise IndexError("at= can have only one `...`")
    if len(given) > ndim:
        raise IndexError(f"at= has {len(given)} indices, but the variable has {ndim} axes")
    place = indices.index(...) if ... in indices else len(given)
    return [*given[:place], *[slice(None)] * (ndim - len(given)), *given[place:]]


def _at_integer(index: int, axis: Axis) -> range:
    if index < -axis.length or (index >= axis.length and not axis.grows):
        raise IndexError(f"at= has the index {index} for an axis of length {axis.length}")
    start = index + axis.length if index < 0 else index
    return range(start, start + 1)


def _at_slice(index: slice, axis: Axis, wanted: int) -> range:
    """On an axis that grows, a slice may reach past the end. Without a stop it takes the `wanted` length."""
    present = range(axis.length)[index]
    if not axis.grows:
        return present
    start = present.start if index.start is None or index.start < 0 else index.start
    if index.stop is None and present.step > 0:
        return range(start, start + wanted * present.step, present.step)
    stop = present.stop if index.stop is None or index.stop < 0 else index.stop
    return range(start, stop, present.step)


class Selection:
    """Where `variable[at]` lies, for an array of this shape that is reversed along `reversed_axes`."""

    def __init__(self, at: At, axes: Sequence[Axis], shape: tuple[int, ...]) -> None:
        indices, wanted = _one_for_each_axis(at, len(axes)), iter(shape)
        ranges = [
            _at_slice(index, axis, next(wanted, 0)) if isinstance(index, slice) else _at_integer(index, axis)
            for index, axis in zip(indices, axes)
        ]
        self._kept = [number for number, index in enumerate(indices) if isinstance(index, slice)]
        if (found := tuple(len(ranges[number]) for number in self._kept)) != shape:
            raise ValueError(f"cannot store an array of shape {shape} in a variable, or part of one, of shape {found}")
        self.is_scalar = not axes
        # File libraries write only forwards.
        self.reversed_axes = [axis for axis, number in enumerate(self._kept) if ranges[number].step < 0]
        self.ranges = [each[::-1] if each.step < 0 else each for each in ranges]
        self._chunked = [(self.ranges[number], axes[number].chunk) for number in self._kept]

    def place_of(self, box: Box) -> list[range]:
        """The indices, on each axis of the variable, of a box of the array."""
        place = list(self.ranges)
        for number, part in zip(self._kept, box):
            place[number] = place[number][part]
        return place

    def aligned(self, axis: int, cut: int) -> int:
        """The first cut from this one on that divides no chunk."""
        indices, chunk = self._chunked[axis]
        if not 0 < cut < len(indices):
            return min(cut, len(indices))
        next_chunk = (indices[cut - 1] // chunk + 1) * chunk
        return min(ceil_div(next_chunk - indices.start, indices.step), len(indices))

    def slabs(self, box: Box, limit: int) -> Iterator[Box]:
        """Boxes of whole chunks, with about `limit` elements, that tile an aligned one."""
        lengths = [part.stop - part.start for part in box]
        if 0 in lengths:
            return
        units = [min(ceil_div(chunk, indices.step), n) for (indices, chunk), n in zip(self._chunked, lengths)]

        def edge(axis: int, count: int) -> int:
            return min(self.aligned(axis, box[axis].start + count * units[axis]), box[axis].stop)

        for counted in slabs(list(map(ceil_div, lengths, units)), range(len(box)), limit // prod(units)):
            slab = tuple(slice(edge(axis, part.start), edge(axis, part.stop)) for axis, part in enumerate(counted))
            if all(part.start < part.stop for part in slab):
                yield slab
