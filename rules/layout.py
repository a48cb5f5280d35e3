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
    """Where every element of an array lives.

    Where several mesh axes shard one array axis, the pieces are numbered in C order over them. Equal layouts are the
    same object, so comparing and hashing them costs nothing. Each parameter is an attribute too.

    Parameters
    ----------
    shape
        The shape of the whole array.
    mesh
        The shape of the mesh.
    placements
        One for each mesh axis, padded with `Replicate()`. By default mesh axis i shards array axis i.
    cuts
        For each array axis, the boundaries of its pieces from 0 to its length. None means those of `np.array_split`.

    Examples
    --------
    >>> spmd.rules.Layout((5, 4), (2,), [spmd.Shard(0)]).cuts
    ((0, 3, 5), (0, 4))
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
        """The layout in which each rank holds a block of a given shape.

        Parameters
        ----------
        shapes
            The shape of each rank's block, in rank order.
        mesh
            The shape of the mesh.
        placements
            How the blocks join.

        Examples
        --------
        >>> spmd.rules.Layout.from_blocks([(1,), (4,)], (2,), [spmd.Shard(0)])
        Layout((5,), (2,), [Shard(0)], cuts=((0, 1, 5),))
        """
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
        """The layout in which one rank holds a whole array, and the others hold empty blocks.

        Parameters
        ----------
        shape
            The shape of the array, with at least one axis.
        mesh
            The shape of the mesh.
        rank
            The rank that holds it.

        Examples
        --------
        >>> spmd.rules.Layout.on_one_rank((5,), (3,), 1).cuts
        ((0, 0, 5, 5),)
        """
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
        """Which piece of an axis a rank holds.

        Parameters
        ----------
        axis
            An axis of the array.
        coords
            The rank's coordinates in the mesh.

        Examples
        --------
        >>> spmd.rules.Layout((8, 9), (2, 3)).piece(1, (0, 2))
        2
        """
        mesh_axes = self.sharded_by[axis]
        return ravel([coords[index] for index in mesh_axes], [self.mesh[index] for index in mesh_axes])

    def box(self, rank: int) -> tuple[slice, ...]:
        """Where a rank's block sits in the whole array.

        Parameters
        ----------
        rank
            A rank of the mesh.

        Examples
        --------
        >>> spmd.rules.Layout((5, 4), (2,)).box(1)
        (slice(3, 5, None), slice(0, 4, None))
        """
        return _box(self, rank)

    def block_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of a rank's block.

        Parameters
        ----------
        rank
            A rank of the mesh.

        Examples
        --------
        >>> spmd.rules.Layout((5, 4), (2,)).block_shape(1)
        (2, 4)
        """
        return _block_shape(self, rank)

    @cached_property
    def largest_block(self) -> tuple[int, ...]:
        """The length of the longest piece of each axis."""
        return tuple(max(stop - start for start, stop in pairwise(cuts)) for cuts in self.cuts)

    @cached_property
    def largest_size(self) -> int:
        """How many elements the largest block has."""
        return prod(self.largest_block)

    @cached_property
    def partial_axes(self) -> tuple[int, ...]:
        """The mesh axes whose placement is a `Partial`."""
        return tuple(axis for axis, placement in enumerate(self.placements) if isinstance(placement, Partial))

    @cached_property
    def replicated_axes(self) -> tuple[int, ...]:
        """The mesh axes whose placement is `Replicate()`."""
        return tuple(axis for axis, placement in enumerate(self.placements) if placement == Replicate())

    @cached_property
    def partial_op(self) -> str | None:
        """The reduction that is pending, if any."""
        return next((placement.op for placement in self.placements if isinstance(placement, Partial)), None)

    def with_cuts(self, changes: Mapping[int, Sequence[int]]) -> Layout:
        """The same placements, with other cuts, and so perhaps other lengths, on some axes.

        Parameters
        ----------
        changes
            The new cuts, by array axis.

        Examples
        --------
        >>> spmd.rules.Layout((4,), (2,)).with_cuts({0: (0, 1, 7)})
        Layout((7,), (2,), [Shard(0)], cuts=((0, 1, 7),))
        """
        cuts = [changes.get(axis, old) for axis, old in enumerate(self.cuts)]
        return Layout([bounds[-1] for bounds in cuts], self.mesh, self.placements, cuts)

    def with_placements(self, placements: Iterable[Placement]) -> Layout:
        """The same shape, with other placements. An axis keeps its cuts if the same mesh axes shard it.

        Parameters
        ----------
        placements
            The new placements.

        Examples
        --------
        >>> spmd.rules.Layout((5, 4), (2,)).with_placements([spmd.Shard(1)]).cuts
        ((0, 5), (0, 2, 4))
        """
        even = Layout(self.shape, self.mesh, placements)
        kept = [axis for axis, mesh_axes in enumerate(even.sharded_by) if mesh_axes == self.sharded_by[axis]]
        return even.with_cuts({axis: self.cuts[axis] for axis in kept})

    def with_axes(self, axes: Sequence[int | None]) -> Layout:
        """The layout of some of these axes. Mesh axes that sharded the others replicate.

        Parameters
        ----------
        axes
            The array axes to keep, in their new order. None adds one of length 1.

        Examples
        --------
        >>> spmd.rules.Layout((5, 4), (2,)).with_axes([1, None, 0])
        Layout((4, 1, 5), (2,), [Shard(2)])
        """
        placements = list(self.placements)
        for mesh_axis, placement in enumerate(self.placements):
            if isinstance(placement, Shard):
                placements[mesh_axis] = Shard(axes.index(placement.axis)) if placement.axis in axes else Replicate()
        cuts = [(0, 1) if axis is None else self.cuts[axis] for axis in axes]
        return Layout([bounds[-1] for bounds in cuts], self.mesh, placements, cuts)

    def unsharded(self, axes: Sequence[int]) -> Layout:
        """This layout with some array axes whole. Mesh axes that sharded them replicate.

        Parameters
        ----------
        axes
            The array axes to make whole.

        Examples
        --------
        >>> spmd.rules.Layout((5, 4), (2, 2)).unsharded([0])
        Layout((5, 4), (2, 2), [Replicate(), Shard(1)])
        """
        return self.with_placements(
            [Replicate() if isinstance(each, Shard) and each.axis in axes else each for each in self.placements]
        )

    def resolved(self) -> Layout:
        """This layout with `Replicate()` for every `Partial`.

        Examples
        --------
        >>> spmd.rules.Layout((4,), (2,), [spmd.Partial("sum")]).resolved()
        Layout((4,), (2,), [Replicate()])
        """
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
