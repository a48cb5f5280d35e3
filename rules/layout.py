"""Where every element of an array lives."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import prod
from weakref import WeakValueDictionary

from .grid import even_cuts, ravel, unravel
from .placements import Partial, Placement, Replicate, Shard, complete

Cuts = tuple[int, ...]

_known: WeakValueDictionary[tuple, Layout] = WeakValueDictionary()
_known_lock = threading.Lock()


class Layout:
    """An array's shape, a mesh's shape, one placement per mesh axis, and the cuts.

    `cuts[axis]` holds the boundaries of that axis's pieces, from 0 to its length; `None` means even
    cuts. Where several mesh axes shard one array axis, the pieces are numbered in C order over them.
    Equal layouts are the same object, so comparing and hashing them costs nothing.
    """

    shape: tuple[int, ...]
    mesh: tuple[int, ...]
    placements: tuple[Placement, ...]
    cuts: tuple[Cuts, ...]
    #: For each array axis, the mesh axes that shard it.
    sharded_by: tuple[tuple[int, ...], ...]

    def __new__(
        cls,
        shape: Sequence[int],
        mesh: Sequence[int],
        placements: Iterable[Placement] | None = None,
        cuts: Sequence[Sequence[int] | None] | None = None,
    ) -> Layout:
        self = super().__new__(cls)
        self.shape, self.mesh = tuple(shape), tuple(mesh)
        if any(length < 0 for length in self.shape):
            raise ValueError(f"negative dimensions are not allowed: {self.shape}")
        if any(size < 1 for size in self.mesh):
            raise ValueError(f"every mesh axis needs at least one rank: {self.mesh}")
        self.placements = complete(placements, len(self.mesh), len(self.shape))
        self.sharded_by = tuple(
            tuple(index for index, placement in enumerate(self.placements) if placement == Shard(axis))
            for axis in range(len(self.shape))
        )
        if cuts is None:
            cuts = [None] * len(self.shape)
        if len(cuts) != len(self.shape):
            raise ValueError(f"cuts need one entry per array axis: got {len(cuts)} for shape {self.shape}")
        self.cuts = tuple(self._checked_cuts(axis, given) for axis, given in enumerate(cuts))
        with _known_lock:
            return _known.setdefault((self.mesh, self.placements, self.cuts), self)

    def _checked_cuts(self, axis: int, given: Sequence[int] | None) -> Cuts:
        length, pieces = self.shape[axis], prod(self.mesh[index] for index in self.sharded_by[axis])
        if given is None:
            return even_cuts(length, pieces)
        cuts = tuple(given)
        if len(cuts) != pieces + 1 or cuts[0] != 0 or cuts[-1] != length or list(cuts) != sorted(cuts):
            raise ValueError(f"axis {axis} needs {pieces + 1} rising cuts from 0 to {length}: got {cuts}")
        return cuts

    @classmethod
    def from_blocks(
        cls, shapes: Sequence[Sequence[int]], mesh: Sequence[int], placements: Iterable[Placement] | None
    ) -> Layout:
        """The layout in which rank r holds a block of shape `shapes[r]`."""
        pattern = cls([0] * len(shapes[0]), mesh, placements)
        cuts = []
        for axis in range(len(pattern.shape)):
            holders: dict[int, int] = {}
            for rank, shape in enumerate(shapes):
                first = holders.setdefault(pattern.piece(axis, unravel(rank, mesh)), rank)
                if shape[axis] != shapes[first][axis]:
                    raise ValueError(
                        f"blocks {tuple(shapes[first])} on rank {first} and {tuple(shape)} on rank {rank} "
                        f"do not fit {list(pattern.placements)}: they need the same length on axis {axis}"
                    )
            cuts.append((0, *accumulate(shapes[holders[piece]][axis] for piece in sorted(holders))))
        return cls([bounds[-1] for bounds in cuts], mesh, pattern.placements, cuts)

    @classmethod
    def on_one_rank(cls, shape: Sequence[int], mesh: Sequence[int], rank: int) -> Layout:
        """The layout in which `rank` holds a whole array of at least one axis."""
        cuts = [0] * (rank + 1) + [shape[0]] * (prod(mesh) - rank)
        return cls(shape, mesh, [Shard(0)] * len(mesh), [cuts, *[None] * (len(shape) - 1)])

    def __repr__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        is_even = all(cuts == even_cuts(cuts[-1], len(cuts) - 1) for cuts in self.cuts)
        return f"Layout({self.shape}, {self.mesh}, {list(self.placements)}{'' if is_even else f', cuts={self.cuts}'})"

    def __reduce__(self) -> tuple:
        return Layout, (self.shape, self.mesh, self.placements, self.cuts)

    def piece(self, axis: int, coords: Sequence[int]) -> int:
        """Which piece of `axis` the rank at `coords` holds."""
        mesh_axes = self.sharded_by[axis]
        return ravel([coords[index] for index in mesh_axes], [self.mesh[index] for index in mesh_axes])

    def box(self, rank: int) -> tuple[slice, ...]:
        """Where `rank`'s block sits in the whole array."""
        return _box(self, rank)

    def block_shape(self, rank: int) -> tuple[int, ...]:
        return _block_shape(self, rank)

    @cached_property
    def largest_block(self) -> tuple[int, ...]:
        return tuple(max(stop - start for start, stop in pairwise(cuts)) for cuts in self.cuts)

    @cached_property
    def largest_size(self) -> int:
        return prod(self.largest_block)

    @cached_property
    def partial_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, placement in enumerate(self.placements) if isinstance(placement, Partial))

    @cached_property
    def replicated_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, placement in enumerate(self.placements) if placement == Replicate())

    @cached_property
    def partial_op(self) -> str | None:
        return next((placement.op for placement in self.placements if isinstance(placement, Partial)), None)

    def with_cuts(self, changes: Mapping[int, Sequence[int]]) -> Layout:
        """The same placements, with other cuts, and so other lengths, on some axes."""
        cuts = [changes.get(axis, old) for axis, old in enumerate(self.cuts)]
        return Layout([bounds[-1] for bounds in cuts], self.mesh, self.placements, cuts)

    def with_placements(self, placements: Iterable[Placement]) -> Layout:
        """An axis keeps its cuts if the same mesh axes shard it."""
        even = Layout(self.shape, self.mesh, placements)
        kept = [axis for axis, mesh_axes in enumerate(even.sharded_by) if mesh_axes == self.sharded_by[axis]]
        return even.with_cuts({axis: self.cuts[axis] for axis in kept})

    def with_axes(self, axes: Sequence[int | None]) -> Layout:
        """These of its axes, in this order; None adds one of length 1. Mesh axes that sharded others replicate."""
        placements = [
            (Shard(axes.index(each.axis)) if each.axis in axes else Replicate()) if isinstance(each, Shard) else each
            for each in self.placements
        ]
        cuts = [(0, 1) if axis is None else self.cuts[axis] for axis in axes]
        return Layout([bounds[-1] for bounds in cuts], self.mesh, placements, cuts)

    def unsharded(self, axes: Sequence[int]) -> Layout:
        """With Replicate on the mesh axes that shard `axes`."""
        return self.with_placements(
            [Replicate() if isinstance(each, Shard) and each.axis in axes else each for each in self.placements]
        )

    def resolved(self) -> Layout:
        """This layout with Replicate for every Partial."""
        return _resolved(self) if self.partial_axes else self


@lru_cache(maxsize=4096)
def _box(layout: Layout, rank: int) -> tuple[slice, ...]:
    coords = unravel(rank, layout.mesh)
    pieces = (layout.piece(axis, coords) for axis in range(len(layout.shape)))
    return tuple(slice(cuts[piece], cuts[piece + 1]) for cuts, piece in zip(layout.cuts, pieces))


@lru_cache(maxsize=4096)
def _block_shape(layout: Layout, rank: int) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in _box(layout, rank))


@lru_cache(maxsize=1024)
def _resolved(layout: Layout) -> Layout:
    placements = [Replicate() if isinstance(each, Partial) else each for each in layout.placements]
    return Layout(layout.shape, layout.mesh, placements, layout.cuts)
