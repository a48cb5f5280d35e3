"""The reshard planner: a move is the intersection of source and target boxes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from .grid import ravel, unravel
from .layout import Cuts, Layout

Box = tuple[slice, ...]


class Transfer(NamedTuple):
    """A box of this rank's block that goes to `peer` or comes from it."""

    peer: int
    box: Box


class Plan(NamedTuple):
    """One rank's part in a move. The part that it keeps is a transfer to and from itself.

    Parameters
    ----------
    sends
        Each has a `peer`, and the `box` of the source block that goes to it.
    receives
        Each has a `peer`, and the `box` of the target block that comes from it.
    """

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


class Segment(NamedTuple):
    """Along one axis, `length` target elements from `target` on come from `source`, `source + step` and so on."""

    target: int
    length: int
    source: int
    step: int = 1

    def reading(self, start: int, stop: int) -> tuple[int, int]:
        """Which of its elements come from between `start` and `stop`."""
        if self.step > 0:
            first, end = start - self.source, stop - self.source
        else:
            first, end = self.source - stop + 1, self.source - start + 1
        return max(-(-first // abs(self.step)), 0), min(-(-end // abs(self.step)), self.length)


#: For each axis, where the target's elements come from. Those that no segment covers get nothing.
Maps = tuple[tuple[Segment, ...], ...]
_Meetings = Callable[[slice, Cuts, Sequence[Segment]], Iterator[tuple[int, slice]]]


def unmoved(length: int) -> tuple[Segment, ...]:
    return (Segment(0, length, 0),)


@lru_cache(maxsize=1024)
def plan_move(source: Layout, target: Layout, rank: int, maps: Maps | None = None) -> Plan:
    """What one rank sends and receives when an array changes its layout.

    Parameters
    ----------
    source
        The layout that the array has, with no `Partial`.
    target
        The layout that it is to have, on the same mesh and with no `Partial`.
    rank
        The rank whose part is planned.
    maps
        For each axis, the segments that say where the target's elements come from; by default the same index.

    Examples
    --------
    >>> sharded = spmd.rules.Layout((4,), (2,), [spmd.Shard(0)])
    >>> plan = spmd.rules.plan_move(sharded, sharded.unsharded([0]), rank=0)
    >>> [(peer, part.start, part.stop) for peer, (part,) in plan.receives]
    [(0, 0, 2), (1, 2, 4)]
    """
    if source.mesh != target.mesh or (maps is None and source.shape != target.shape):
        raise ValueError(f"a move keeps the shape and the mesh: cannot go from {source} to {target}")
    if source.partial_axes or target.partial_axes:
        raise ValueError("a Partial is resolved, not moved: plan between `layout.resolved()` layouts")
    maps = maps or tuple(map(unmoved, source.shape))
    # Of several replicas, the one in line with the receiver sends, which spreads the load.
    aligned = source.replicated_axes
    sends = _transfers(source, target, rank, aligned, maps, _outgoing)
    return Plan(tuple(sends), tuple(_transfers(target, source, rank, aligned, maps, _incoming)))


def _transfers(
    mine: Layout, theirs: Layout, rank: int, aligned: tuple[int, ...], maps: Maps, meetings: _Meetings
) -> Iterator[Transfer]:
    """Where `rank`'s block in `mine` meets blocks of `theirs` that share its `aligned` coordinates."""
    mesh = mine.mesh
    here = unravel(rank, mesh)
    free_axes = tuple(axis for axis in theirs.replicated_axes if axis not in aligned)
    per_axis = []
    for held, cuts, mesh_axes, segments in zip(mine.box(rank), theirs.cuts, theirs.sharded_by, maps):
        sizes = [mesh[axis] for axis in mesh_axes]
        located = (
            (tuple(zip(mesh_axes, unravel(piece, sizes))), part) for piece, part in meetings(held, cuts, segments)
        )
        per_axis.append(
            [
                (position, part)
                for position, part in located
                if not aligned or all(coord == here[axis] for axis, coord in position if axis in aligned)
            ]
        )
    coords = list(here)
    for meeting in product(*per_axis):
        for position, _ in meeting:
            for axis, coord in position:
                coords[axis] = coord
        box = tuple([part for _, part in meeting])
        for replica in product(*(range(mesh[axis]) for axis in free_axes)):
            for axis, coord in zip(free_axes, replica):
                coords[axis] = coord
            yield Transfer(ravel(coords, mesh), box)


def _outgoing(held: slice, target_cuts: Cuts, segments: Sequence[Segment]) -> Iterator[tuple[int, slice]]:
    """Each target piece that takes elements of `held`, and which of them, in the order that it takes them."""
    for segment in segments:
        first, end = segment.reading(held.start, held.stop)
        origin, step = segment.source - held.start, segment.step
        while first < end:
            piece = bisect_right(target_cuts, segment.target + first) - 1
            until = min(target_cuts[piece + 1] - segment.target, end)
            stop = origin + until * step
            yield piece, slice(origin + first * step, stop if stop >= 0 else None, step)
            first = until


def _incoming(held: slice, source_cuts: Cuts, segments: Sequence[Segment]) -> Iterator[tuple[int, slice]]:
    """Each source piece that gives elements of `held`, and which of them."""
    for segment in segments:
        origin = segment.target - held.start
        first, end = max(-origin, 0), min(held.stop - segment.target, segment.length)
        while first < end:
            piece = bisect_right(source_cuts, segment.source + first * segment.step) - 1
            until = min(segment.reading(*source_cuts[piece : piece + 2])[1], end)
            yield piece, slice(origin + first, origin + until)
            first = until


@lru_cache(maxsize=1024)
def is_local(source: Layout, target: Layout, maps: Maps | None = None) -> bool:
    """Whether no rank needs another's data. With `maps`, both layouts have the same placements."""
    if maps is None:
        return source is target or not any(_arriving(source, target))
    return all(
        giver == piece
        for source_cuts, target_cuts, segments in zip(source.cuts, target.cuts, maps)
        for piece, ends in enumerate(pairwise(target_cuts))
        for giver, _ in _incoming(slice(*ends), source_cuts, segments)
    )


@lru_cache(maxsize=1024)
def elements_moved(source: Layout, target: Layout) -> int:
    """How many elements all ranks together receive from other ranks in this move."""
    return 0 if source is target else sum(_arriving(source, target))


def _arriving(source: Layout, target: Layout) -> Iterator[int]:
    for rank in range(prod(source.mesh)):
        overlap = zip(source.box(rank), target.box(rank))
        kept = prod(max(0, min(old.stop, new.stop) - max(old.start, new.start)) for old, new in overlap)
        yield prod(target.block_shape(rank)) - kept
