"""The reshard planner: a move is the intersection of source and target boxes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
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
    """One rank's part in a move. The part that it keeps is a transfer to and from itself."""

    sends: tuple[Transfer, ...]
    receives: tuple[Transfer, ...]


@lru_cache(maxsize=1024)
def plan_move(source: Layout, target: Layout, rank: int) -> Plan:
    """What `rank` sends from its `source` block and receives into its `target` block."""
    if (source.shape, source.mesh) != (target.shape, target.mesh):
        raise ValueError(f"a move keeps the shape and the mesh: cannot go from {source} to {target}")
    if source.partial_axes or target.partial_axes:
        raise ValueError("a Partial is resolved, not moved: plan between `layout.resolved()` layouts")
    # Of several replicas, the one in line with the receiver sends, which spreads the load.
    aligned = source.replicated_axes
    return Plan(tuple(_transfers(source, target, rank, aligned)), tuple(_transfers(target, source, rank, aligned)))


def _transfers(mine: Layout, theirs: Layout, rank: int, aligned: tuple[int, ...]) -> Iterator[Transfer]:
    """Where `rank`'s block in `mine` meets blocks of `theirs` that share its `aligned` coordinates."""
    mesh = mine.mesh
    here = unravel(rank, mesh)
    free_axes = tuple(axis for axis in theirs.replicated_axes if axis not in aligned)
    per_axis = []
    for held, cuts, mesh_axes in zip(mine.box(rank), theirs.cuts, theirs.sharded_by):
        sizes = [mesh[axis] for axis in mesh_axes]
        located = ((tuple(zip(mesh_axes, unravel(piece, sizes))), part) for piece, part in _overlaps(held, cuts))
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


def _overlaps(held: slice, cuts: Cuts) -> Iterator[tuple[int, slice]]:
    """Each piece that shares elements with `held`, and which of `held`'s elements those are."""
    start = held.start
    while start < held.stop:
        piece = bisect_right(cuts, start) - 1
        stop = min(cuts[piece + 1], held.stop)
        yield piece, slice(start - held.start, stop - held.start)
        start = stop


@lru_cache(maxsize=1024)
def elements_moved(source: Layout, target: Layout) -> int:
    """How many elements all ranks together receive from other ranks in this move."""
    if source is target:
        return 0
    moved = 0
    for rank in range(prod(source.mesh)):
        overlap = zip(source.box(rank), target.box(rank))
        kept = prod(max(0, min(old.stop, new.stop) - max(old.start, new.start)) for old, new in overlap)
        moved += prod(target.block_shape(rank)) - kept
    return moved
