"""Routing by global index: brings rows from the ranks that hold them, or takes rows there."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.views import about_to_write
from ..kernels.backend.devices import Array, as_unsigned, to_host
from ..rules import Layout, Placement, Replicate, Shard, catalog
from ..rules.grid import ranks_along
from .moves import layout_of
from .operands import Operand, blocks_in, inferred, mesh_of


class Rows:
    """The rows of `x` that integer arrays for some of its `axes` pick. They have axes (*index axes, *other axes)."""

    def __init__(self, x: ShardedArray, axes: Sequence[int], indices: Sequence[Operand]) -> None:
        self.x, self.axes, self.indices = x, tuple(axes), indices
        self.mesh: Mesh = mesh_of([x, *indices])
        self.source = layout_of(x)
        self.others = [axis for axis in range(x.ndim) if axis not in axes]
        try:
            self.given = inferred(catalog.elementwise(len(indices)), self.mesh, indices)[1]
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing {error}") from None
        #: The mesh axes along which a row may have to travel.
        self.routed = tuple(sorted(mesh_axis for axis in axes for mesh_axis in self.source.sharded_by[axis]))

    def index_layout(self, spread: bool, in_order: bool = False) -> Layout:
        """Each index is on one of the ranks that route, `in_order` of their ranks if asked.

        Among replicas of `x` the indices stay as they are if they may be `spread`, and are replicated otherwise.
        """
        shape, placements = self.given.shape, list[Placement]()
        for mesh_axis, (of_x, own) in enumerate(zip(self.source.placements, self.given.placements)):
            if mesh_axis not in self.routed:
                placements.append(own if spread and of_x == Replicate() else Replicate())
            elif in_order:
                placements.append(Shard(next((axis for axis, length in enumerate(shape) if length > 1), 0)))
            else:
                placements.append(own if isinstance(own, Shard) else Shard(int(np.argmax(shape))))
        return self.given.with_placements(placements)

    def row_layout(self, index_layout: Layout) -> Layout:
        rest, ndim = self.source.with_axes(self.others), len(index_layout.shape)
        placements = [
            Shard(ndim + of_rest.axis) if isinstance(of_rest, Shard) else of_index
            for of_rest, of_index in zip(rest.placements, index_layout.placements)
        ]
        return Layout(index_layout.shape + rest.shape, rest.mesh, placements, index_layout.cuts + rest.cuts)

    def own_rows(self, index_layout: Layout, values: ShardedArray) -> Array:
        """This rank's part of `values`, which broadcast to the rows, with one first axis."""
        layout, mesh = self.row_layout(index_layout), self.mesh
        shape, ndim = layout.block_shape(mesh.rank), len(index_layout.shape)
        (block,) = blocks_in(mesh, layout, [values])
        return mesh._xp.broadcast_to(block, shape).reshape(prod(shape[:ndim]), *shape[ndim:])

    @property
    def block(self) -> Array:
        """This rank's block of `x`, with the indexed axes first."""
        return self.x._block.transpose(*self.axes, *self.others)


def _split(array: Array, counts: Sequence[int]) -> list[Array]:
    return [array[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


class Route:
    """Pairs each rank's indices with the ranks that hold those rows. An index out of range raises on all ranks."""

    def __init__(self, rows: Rows, layout: Layout) -> None:
        self._mesh = mesh = rows.mesh
        xp, shape = mesh._xp, layout.block_shape(mesh.rank)
        self._ranks = ranks_along(mesh.shape, rows.routed, mesh.rank)
        blocks = [xp.asarray(block).astype(np.int64, copy=False) for block in blocks_in(mesh, layout, rows.indices)]
        blocks, is_local = self._checked(rows, layout, blocks)
        indices = [xp.broadcast_to(block, shape).reshape(-1) for block in blocks]
        self._order = None
        if not is_local:
            indices = self._connect(rows, indices)
        starts = [rows.source.box(mesh.rank)[axis].start for axis in rows.axes]
        #: For each indexed axis, the places in this rank's block that the ranks ask for, in rank order.
        self.places = tuple(index - start if start else index for index, start in zip(indices, starts))

    def _checked(self, rows: Rows, layout: Layout, blocks: list[Array]) -> tuple[list[Array], bool]:
        """The indices from 0 up, and whether every rank asks only for its own rows."""
        box, counts = rows.source.box(self._mesh.rank), 0 not in layout.block_shape(self._mesh.rank)
        # The largest index, the complement of the least, and whether any is another rank's.
        own = np.full((len(blocks), 3), np.iinfo(np.int64).min)
        for ends, block, axis in zip(own, blocks, rows.axes) if counts else ():
            if box[axis].start or (high := int(as_unsigned(block).max())) >= box[axis].stop:
                high, low = int(block.max()), int(block.min())
            else:
                low = 0
            ends[:] = high, ~low, low < box[axis].start or high >= box[axis].stop
        call = f"indexing axes {rows.axes} of {rows.source} by {layout}"
        (merged,) = self._mesh._group.agree(call, [(own, np.maximum)])
        for index, (axis, (high, not_low, _)) in enumerate(zip(rows.axes, merged.tolist())):
            length = rows.source.shape[axis]
            if high >= length or not_low >= length:
                worst = high if high >= length else ~not_low
                raise IndexError(f"index {worst} is out of bounds for axis {axis} with size {length}")
            if not_low >= 0:
                blocks[index] = blocks[index] + (blocks[index] < 0) * length
        return blocks, len(self._ranks) == 1 or merged[:, 2].max() <= 0

    def _connect(self, rows: Rows, indices: list[Array]) -> list[Array]:
        mesh, xp = self._mesh, self._mesh._xp
        count = len(self._ranks)
        places = np.arange(count, dtype=np.min_scalar_type(count)).reshape([mesh.shape[axis] for axis in rows.routed])
        by_axis = [rows.routed.index(mesh_axis) for axis in rows.axes for mesh_axis in rows.source.sharded_by[axis]]
        piece: Array = 0
        for axis, index in zip(rows.axes, indices):
            if len(cuts := rows.source.cuts[axis]) > 2:
                piece = piece * (len(cuts) - 1) + xp.searchsorted(xp.asarray(cuts[1:-1]), index, "right")
        owners = xp.asarray(places.transpose(by_axis).ravel())[piece]
        self._order = xp.argsort(owners, kind="stable")
        asked = to_host(xp.bincount(owners, minlength=len(self._ranks))) if len(owners) else np.zeros(places.size, int)
        served = np.empty_like(asked)
        mesh._group.exchange(list(zip(self._ranks, asked[:, None])), list(zip(self._ranks, served[:, None])), False)
        self._asked, self._served = asked.tolist(), served.tolist()
        return [self.deliver(index) for index in indices]

    def _exchange(self, rows: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        out = self._mesh._xp.empty((sum(received), *rows.shape[1:]), rows.dtype.newbyteorder("="))
        sends, receives = list(zip(self._ranks, _split(rows, sent))), list(zip(self._ranks, _split(out, received)))
        self._mesh._group.exchange(sends, receives, self._mesh._xp is not np)
        return out

    def deliver(self, rows: Array) -> Array:
        """From a row for each of this rank's indices, one for each of its `places`."""
        return rows if self._order is None else self._exchange(rows.take(self._order, 0), self._asked, self._served)

    def answer(self, rows: Array) -> Array:
        """The inverse of `deliver`."""
        if self._order is None:
            return rows
        arrived = self._exchange(rows, self._served, self._asked)
        out = self._mesh._xp.empty_like(arrived)
        out[self._order] = arrived
        return out


def fetch(rows: Rows) -> ShardedArray:
    index_layout = rows.index_layout(spread=True)
    route, layout, block = Route(rows, index_layout), rows.row_layout(index_layout), rows.block
    plain = len(rows.axes) == 1 and block.flags.c_contiguous and block.size
    picked = block.take(route.places[0], 0) if plain else block[route.places]
    return ShardedArray(rows.mesh, layout, route.answer(picked).reshape(layout.block_shape(rows.mesh.rank)))


def assign(rows: Rows, values: ShardedArray) -> None:
    """Of several values for one row, the last in C order stays."""
    layout, xp = rows.index_layout(spread=False, in_order=True), rows.mesh._xp
    own = rows.own_rows(layout, values)
    route = Route(rows, layout)
    arrived, places = route.deliver(own), route.places
    about_to_write(rows.x)
    if xp is not np and len(arrived):
        # A GPU's threads would race.
        flat = xp.ravel_multi_index(places, rows.block.shape[: len(places)])
        last = len(flat) - 1 - xp.unique(flat[::-1], return_index=True)[1]
        arrived, places = arrived[last], tuple(index[last] for index in places)
    rows.block[places] = arrived
