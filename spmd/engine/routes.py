"""Route: the values decide where elements go. Integer indices pick rows on other ranks, or a mask keeps some."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod

import numpy as np

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import Form
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh, group_of
from ..core.operands import from_block
from ..core.views import note_write
from ..kernels.backend.devices import Array, backend_of, to_host
from ..kernels.backend.formats import INT64
from ..kernels.backend.shapes import Axes
from ..rules import Layout, Placement, Replicate, Shard
from ..rules.grid import ranks_along, unravel
from .maps import broadcasting_to, check_writable, inferred, site_of
from .plans import Input, Primitive, Site
from .teams import Team
from .transfers import Fetch

#: For each indexed axis, the places in a rank's block that all ranks ask for, in rank order.
Places = tuple[Array, ...]
_UINT64 = np.dtype(np.uint64)
_LEAST = int(np.iinfo(np.int64).min)


class Route(Primitive):
    """Its one option is the axes of the first operand that the following integer arrays index.

    The rows that they pick have the axes (*index axes, *other axes). A local function sees the first operand's block
    with the indexed axes first.
    """

    def __init__(self, name: str, guarantee: Guarantee) -> None:
        super().__init__(name, guarantee, "routing")


class Pick(Route):
    """`local(block, places)` gives the rows."""

    def __init__(self, name: str, local: Callable[[Array, Places], Array], *, guarantee: Guarantee) -> None:
        super().__init__(name, guarantee)
        self.local = local

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        return _PickPlan(self, inputs, *options)


class Put(Route):
    """The last operand broadcasts to the rows, and `local(team, block, places, rows)` writes them.

    Unless the writes `commute`, each rank gets all rows for its block, in C order, and is a team of its own.
    """

    def __init__(
        self, name: str, local: Callable[[Team, Array, Places, Array], None], *, commute: bool, guarantee: Guarantee
    ) -> None:
        super().__init__(name, guarantee)
        self.local, self.commute = local, commute

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        return _PutPlan(self, inputs, *options)


def _broadcast_indices(indices: Sequence[Input]) -> Layout:
    try:
        return inferred(None, indices).output
    except ValueError as error:
        raise IndexError(f"shape mismatch: indexing {error}") from None


class _Rows:
    """Where the indices and their rows lie. Each index is on one of the ranks that route, `in_order` if asked.

    Among replicas of the array, the indices stay as they are if they may be `spread`, and are replicated otherwise.
    """

    def __init__(self, form: Form, axes: Axes, given: Layout, spread: bool, in_order: bool = False) -> None:
        self.form, self.axes, source = form, axes, form.layout
        others = [axis for axis in range(form.ndim) if axis not in axes]
        self.starts = [form.box[axis].start for axis in axes]
        self.axes_first = (*axes, *others)
        #: The mesh axes along which a row may have to travel.
        self.routed = tuple(sorted(mesh_axis for axis in axes for mesh_axis in source.sharded_by[axis]))
        self.ranks = ranks_along(source.mesh, self.routed, form.rank)
        placements: list[Placement] = []
        for mesh_axis, (of_array, own) in enumerate(zip(source.placements, given.placements)):
            if mesh_axis not in self.routed:
                placements.append(own if spread and of_array == Replicate() else Replicate())
            elif in_order:
                placements.append(Shard(next((axis for axis, length in enumerate(given.shape) if length > 1), 0)))
            else:
                placements.append(own if isinstance(own, Shard) else Shard(int(np.argmax(given.shape))))
        self.index_layout = indices = given.with_placements(placements)
        self.index_shape = indices.block_shape(form.rank)
        rest = source.with_axes(others)
        placements = [
            Shard(len(indices.shape) + of_rest.axis) if isinstance(of_rest, Shard) else of_index
            for of_rest, of_index in zip(rest.placements, indices.placements)
        ]
        self.layout = Layout(indices.shape + rest.shape, rest.mesh, placements, indices.cuts + rest.cuts)
        self.call = f"indexing axes {axes} of {source} by {indices}"


def _split(array: Array, counts: Sequence[int]) -> list[Array]:
    return [array[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]


class _Pairing:
    """Pairs each rank's indices with the ranks that hold those rows. An index out of range raises on all ranks."""

    def __init__(self, rows: _Rows, mesh: Mesh, blocks: Sequence[Array], lineage: int) -> None:
        self._rows, self._group, self._xp = rows, group_of(mesh), rows.form.backend.xp
        self._order: Array | None = None
        indices, shape = [], rows.index_shape
        for block in blocks:
            indices.append(block.astype(INT64, copy=False))
        is_local = self._check(indices, lineage)
        for place, index in enumerate(indices):
            indices[place] = (index if index.shape == shape else self._xp.broadcast_to(index, shape)).ravel()
        if not is_local:
            indices = self._connect(indices)
        if any(rows.starts):
            indices = [index - start if start else index for index, start in zip(indices, rows.starts)]
        self.places = tuple(indices)

    def _ends(self, block: Array, own: slice) -> tuple[int, int, int]:
        """The largest index, the complement of the least, and whether any is another rank's."""
        if 0 in self._rows.index_shape:
            return _LEAST, _LEAST, 0
        # Seen as unsigned, a negative index is too large, so one pass checks both ends.
        if not own.start and (high := int(block.view(_UINT64).max())) < own.stop:
            return high, ~0, 0
        high, low = int(block.max()), int(block.min())
        return high, ~low, low < own.start or high >= own.stop

    def _check(self, blocks: list[Array], lineage: int) -> bool:
        """Counts the indices from 0 up, and says whether every rank asks only for its own rows."""
        rows, form = self._rows, self._rows.form
        ends = [self._ends(block, form.box[axis]) for block, axis in zip(blocks, rows.axes)]
        if self._group.size > 1:
            ends = self._group.agree(rows.call, lineage, np.array(ends), np.maximum).tolist()
        for index, (axis, (high, not_low, _)) in enumerate(zip(rows.axes, ends)):
            length = form.shape[axis]
            if high >= length or not_low >= length:
                worst = high if high >= length else ~not_low
                raise IndexError(f"index {worst} is out of bounds for axis {axis} with size {length}")
            if not_low >= 0:
                blocks[index] = blocks[index] + (blocks[index] < 0) * length
        return len(rows.ranks) == 1 or not any(is_foreign for _, _, is_foreign in ends)

    def _connect(self, indices: list[Array]) -> list[Array]:
        rows, xp, source, count = self._rows, self._xp, self._rows.form.layout, len(self._rows.ranks)
        places = np.arange(count, dtype=np.min_scalar_type(count)).reshape([source.mesh[axis] for axis in rows.routed])
        by_axis = [rows.routed.index(mesh_axis) for axis in rows.axes for mesh_axis in source.sharded_by[axis]]
        piece: Array | int = 0
        for axis, index in zip(rows.axes, indices):
            if len(cuts := source.cuts[axis]) > 2:
                piece = piece * (len(cuts) - 1) + xp.searchsorted(xp.asarray(cuts[1:-1]), index, "right")
        owners = xp.asarray(places.transpose(by_axis).ravel())[piece]
        self._order = xp.argsort(owners, kind="stable")
        asked = to_host(xp.bincount(owners, minlength=count)) if len(owners) else np.zeros(count, int)
        served = np.empty_like(asked)
        self._group.exchange(list(zip(rows.ranks, asked[:, None])), list(zip(rows.ranks, served[:, None])), False)
        self._asked, self._served = asked.tolist(), served.tolist()
        return [self.deliver(index) for index in indices]

    def _exchange(self, rows: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        out, ranks = self._xp.empty((sum(received), *rows.shape[1:]), rows.dtype.newbyteorder("=")), self._rows.ranks
        sends, receives = list(zip(ranks, _split(rows, sent))), list(zip(ranks, _split(out, received)))
        self._group.exchange(sends, receives, self._rows.form.backend.is_gpu)
        return out

    def deliver(self, rows: Array) -> Array:
        """From a row for each of this rank's indices, one for each of its `places`."""
        return rows if self._order is None else self._exchange(rows.take(self._order, 0), self._asked, self._served)

    def answer(self, rows: Array) -> Array:
        """The inverse of `deliver`."""
        if self._order is None:
            return rows
        arrived = self._exchange(rows, self._served, self._asked)
        out = self._xp.empty_like(arrived)
        out[self._order] = arrived
        return out


class _PickPlan(Plan):
    def __init__(self, primitive: Pick, inputs: tuple[Input, ...], axes: Axes) -> None:
        form, indices = inputs[0].form, inputs[1:]
        self._primitive, self._rows = primitive, _Rows(form, axes, _broadcast_indices(indices), spread=True)
        self._fetch = Fetch(inputs, [form.layout, *broadcasting_to(self._rows.index_layout, indices)])
        # NumPy puts the index axes first in memory, and keeps the order of the others.
        count, others = len(self._rows.index_shape), self._rows.axes_first[len(axes) :]
        order = (*range(count), *(count + others.index(axis) for axis in form.order if axis in others))
        self._form = form.new(self._rows.layout, form.dtype, None if form.is_in_c_order else order)
        self.salt = primitive.salt((axes,), self._form)

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        primitive, rows = self._primitive, self._rows
        check_guarantee(primitive.name, primitive.guarantee)
        with group_of(mesh).turn:
            self._fetch.run(mesh, blocks, lineage)
            pairing = _Pairing(rows, mesh, blocks[1:], lineage)
            picked = pairing.answer(primitive.local(blocks[0].transpose(rows.axes_first), pairing.places))
        return ShardedArray(mesh, self._form, picked.reshape(self._form.block_shape), lineage)


class _PutPlan(Plan):
    def __init__(self, primitive: Put, inputs: tuple[Input, ...], axes: Axes) -> None:
        form, indices, given = inputs[0].form, inputs[1:-1], _broadcast_indices(inputs[1:-1])
        check_writable(form)
        self._primitive, self.salt = primitive, primitive.salt((axes,), form)
        # Ranks with few bins for their terms add them up at home, and only the bins travel.
        bins = prod(form.shape[axis] for axis in axes)
        at_home = primitive.commute and bins * prod(form.layout.mesh) <= prod(given.shape)
        working = form.new(form.layout.unsharded(axes), form.dtype) if at_home else form
        self._back = None
        if working.layout is not form.layout:
            self._back = Fetch([Input(working, ShardedArray)], [form.layout])
        self._rows = rows = _Rows(working, axes, given, spread=at_home, in_order=not primitive.commute)
        layouts = *broadcasting_to(rows.index_layout, indices), *broadcasting_to(rows.layout, inputs[-1:])
        self._fetch = Fetch(inputs, [working.layout, *layouts])
        pairs = enumerate(zip(working.layout.placements, rows.index_layout.placements))
        spread_over = tuple(axis for axis, (own, index) in pairs if own == Replicate() and isinstance(index, Shard))
        self._team = ranks_along(form.layout.mesh, spread_over, form.rank)
        self._call = f"{primitive.name} of {inputs[-1].form.dtype} into {form.dtype} in {working.layout}"

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        primitive, rows = self._primitive, self._rows
        check_guarantee(primitive.name, primitive.guarantee)
        backend, target, shape = rows.form.backend, blocks[0], rows.layout.block_shape(rows.form.rank)
        with Team(mesh, self._call, self._team, lineage) as team:
            self._fetch.run(mesh, blocks, lineage)
            pairing, count = _Pairing(rows, mesh, blocks[1:-1], lineage), len(rows.index_shape)
            own = backend.xp.broadcast_to(blocks[-1], shape).reshape(prod(shape[:count]), *shape[count:])
            primitive.local(team, blocks[0].transpose(rows.axes_first), pairing.places, pairing.deliver(own))
            if self._back:
                self._back.run(mesh, blocks, lineage)
                backend.write(target, blocks[0])
        note_write(operands[0], lineage)
        return operands[0]


def _taken(block: Array, places: Places) -> Array:
    is_plain = len(places) == 1 and block.flags.c_contiguous and block.size
    return block.take(places[0], 0) if is_plain else block[places]


def _assigned(team: Team, block: Array, places: Places, rows: Array) -> None:
    backend_of(block).write_rows(block, places, rows)


PICK_ROWS = Pick("indexing", _taken, guarantee="device")
#: Of several values for one row, the last in C order stays.
ASSIGN_ROWS = Put("assignment", _assigned, commute=False, guarantee="device")


class Select(Route):
    """Its option is a number of leading axes, which later operands share with the first.

    `local(site, *blocks)` gives blocks whose first axis has what this rank keeps of those, in C order.
    """

    def __init__(self, name: str, local: Callable[..., list[Array]], *, guarantee: Guarantee) -> None:
        super().__init__(name, guarantee)
        self.local = local

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        (ndim,), first = options, inputs[0].form.layout
        # Of those axes only the first is sharded, so that the ranks hold them in C order.
        in_rows = first.with_placements(
            [Shard(0) if isinstance(each, Shard) and each.axis < ndim else each for each in first.placements]
        )
        layouts = (in_rows, *(in_rows.with_axes(range(ndim)) for _ in inputs[1:]))
        return _SelectPlan(self, site_of(inputs, layouts, in_rows.with_axes([0, *range(ndim, len(first.shape))])))


@lru_cache(maxsize=256)
def _with_counts(layout: Layout, by_rank: tuple[int, ...]) -> Layout:
    counts = {layout.piece(0, unravel(rank, layout.mesh)): count for rank, count in enumerate(by_rank)}
    return layout.with_cuts({0: list(accumulate((counts[piece] for piece in sorted(counts)), initial=0))})


class _SelectPlan(Plan):
    def __init__(self, primitive: Select, site: Site) -> None:
        self._primitive, self._site, self._fetch = primitive, site, Fetch(site.inputs, site.layouts)
        self.salt, self._call = primitive.salt((), site.inputs[0].form), f"a selection from {site.layouts[0]}"

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        primitive, output = self._primitive, self._site.output
        check_guarantee(primitive.name, primitive.guarantee)
        self._fetch.run(mesh, blocks, lineage)
        kept = primitive.local(self._site, *blocks)
        counts = [len(kept[0])]
        if len(output.cuts[0]) > 2:
            counts = group_of(mesh).share_count(self._call, len(kept[0]), lineage)
        layout = _with_counts(output, tuple(counts))
        arrays = (from_block(mesh, layout, block, hash((lineage, index))) for index, block in enumerate(kept))
        return tuple(arrays)  # type: ignore[return-value]
