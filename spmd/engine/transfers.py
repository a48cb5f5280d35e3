"""Brings blocks from one layout into another, as planned ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from math import prod
from types import EllipsisType
from typing import Any

import numpy as np

from ..collectives.group import LONGEST_DATA_NOTE, Group, parcel_partners
from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.mesh import Mesh, group_of
from ..kernels.backend.devices import Array, Backend
from ..kernels.backend.shapes import Box, Shape
from ..rules import Layout, plan_move
from ..rules.planner import Maps, is_local
from .plans import Input

#: Peers, each with a box of this rank's block.
_Messages = Sequence[tuple[int, Box]]


class Transfer:
    """This rank's part in a move, with the elements that `maps` names. Ranks agree on its `call` first, if any."""

    def __init__(
        self, source: Layout, target: Layout, dtype: np.dtype, rank: int, backend: Backend, maps: Maps | None
    ) -> None:
        self._dtype, self._backend, self._shape = dtype, backend, target.block_shape(rank)
        sends, receives = plan_move(source, target, rank, maps)
        kept = ([(*box, ...) for peer, box in each if peer == rank] for each in (sends, receives))
        self._copies = list(zip(*kept))
        self._sends = [each for each in sends if each.peer != rank]
        self._receives = [each for each in receives if each.peer != rank]
        self.call = None
        if not is_local(source, target, maps):
            self.call = f"a move of {dtype.name} from {source} to {target}" + (f" by {maps}" if maps else "")
        #: To be read only: where no rank needs another's elements, it is a view.
        self.moved: Callable[[Mesh, Array], Array] = self.copied
        is_view = self.call is None and maps is None and len(self._copies) == 1
        if is_view:
            self.moved = _viewing(self._copies[0][0])
        #: Whether only the name of the layout changes, as it does on one rank.
        self.keeps_block = is_view and source.box(rank) == target.box(rank)
        if self.call:
            partners = parcel_partners(rank, prod(source.mesh))
            leaving, self._later_sends = _split_off_parcels(self._sends, partners, source.block_shape(rank), dtype)
            landing, self._later_receives = _split_off_parcels(self._receives, partners, self._shape, dtype)
            self._parcels = [(peer, leaving.get(peer), landing.get(peer)) for peer in leaving | landing]

    def copied(self, mesh: Mesh, block: Array) -> Array:
        new = self._with_own_part(block)
        if self.call:
            self._exchange(group_of(mesh), block, self._sends, new, self._receives)
        return new

    def copied_with_header(self, group: Group, block: Array, call: str, lineage: int) -> Array:
        """For the CPU. It opens the collective, so that a small border needs no message of its own."""
        new, parcels = self._with_own_part(block), {}
        for peer, leaving, landing in self._parcels:
            parcels[peer] = block[leaving] if leaving else None, new[landing] if landing else None
        group.agree(call, lineage, parcels=parcels)
        if self._later_sends or self._later_receives:
            self._exchange(group, block, self._later_sends, new, self._later_receives)
        return new

    def _with_own_part(self, block: Array) -> Array:
        new = self._backend.xp.empty(self._shape, self._dtype)
        for origin, place in self._copies:
            new[place] = block[origin]
        return new

    def _exchange(self, group: Group, old: Array, sends: _Messages, new: Array, receives: _Messages) -> None:
        leaving, landing = [], []
        for peer, box in sends:
            leaving.append((peer, old[box]))
        for peer, box in receives:
            landing.append((peer, new[box]))
        group.exchange(leaving, landing, self._backend.is_gpu)

    def parts(self, mesh: Mesh, block: Array) -> list[tuple[Box, Array]]:
        """The new block as boxes with their values, so that what this rank had already is not copied."""
        parts = [(place[:-1], block[origin]) for origin, place in self._copies]
        if self.call:
            shapes = ([each.stop - each.start for each in box] for _, box in self._receives)
            arrived = [self._backend.xp.empty(shape, self._dtype) for shape in shapes]
            sends = [(peer, block[box]) for peer, box in self._sends]
            receives = [(peer, part) for (peer, _), part in zip(self._receives, arrived)]
            group_of(mesh).exchange(sends, receives, self._backend.is_gpu)
            parts += [(box, part) for (_, box), part in zip(self._receives, arrived)]
        return parts


def _split_off_parcels(
    messages: _Messages, partners: set[int], block_shape: Shape, dtype: np.dtype
) -> tuple[dict[int, Box], _Messages]:
    """The first small box for each partner, and the other messages. Sender and receiver pick the same one."""

    def is_small(box: Box) -> bool:
        size = prod(len(range(length)[part]) for length, part in zip(block_shape, box))
        return size * dtype.itemsize <= LONGEST_DATA_NOTE

    parcels: dict[int, Box] = {}
    others = []
    for peer, box in messages:
        if box and peer in partners and peer not in parcels and is_small(box):
            parcels[peer] = box
        else:
            others.append((peer, box))
    return parcels, others


def _viewing(key: tuple[slice | EllipsisType, ...]) -> Callable[[Mesh, Array], Array]:
    return lambda mesh, block: block[key]


_transfer = lru_cache(maxsize=4096)(Transfer)


def transfer(like: Form, source: Layout, target: Layout, maps: Maps | None = None) -> Transfer:
    """For the dtype, rank and device of `like`."""
    return _transfer(source, target, like.dtype, like.rank, like.backend, maps)


def joint_call(calls: Iterable[str | None]) -> str | None:
    return ", and ".join(filter(None, calls)) or None


class Fetch:
    """Brings operands into the layouts in which a local function needs them, with one header for all."""

    def __init__(self, inputs: Sequence[Input], layouts: Sequence[Layout], in_parts: int | None = None) -> None:
        """The operand with the index `in_parts` becomes the list that `Transfer.parts` gives."""
        self._steps: list[tuple[int, Callable[[Mesh, Array], Any]]] = []
        #: The operand whose move opens the collective.
        self._opener: tuple[int, Transfer] | None = None
        calls = []
        for index, ((form, kind), layout) in enumerate(zip(inputs, layouts)):
            if kind is np.ndarray:
                self._steps.append((index, _cutting(layout.box(form.rank), form.backend)))
            elif kind is ShardedArray and (form.layout is not layout or index == in_parts):
                moving = transfer(form, form.layout, layout)
                if moving.call and index != in_parts and not (self._opener or form.backend.is_gpu):
                    self._opener = index, moving
                elif index == in_parts or not moving.keeps_block:
                    self._steps.append((index, moving.parts if index == in_parts else moving.moved))
                calls.append(moving.call)
        self._call = joint_call(calls)
        self.is_needed = bool(self._steps or self._opener)

    def run(self, mesh: Mesh, blocks: list[Array], lineage: int) -> None:
        """Replaces the blocks in the list."""
        if not self._call:
            return self._take_steps(mesh, blocks)
        with (group := group_of(mesh)).turn:
            if self._opener:
                index, moving = self._opener
                blocks[index] = moving.copied_with_header(group, blocks[index], self._call, lineage)
            else:
                group.agree(self._call, lineage)
            if self._steps:
                self._take_steps(mesh, blocks)

    def _take_steps(self, mesh: Mesh, blocks: list[Array]) -> None:
        for index, step in self._steps:
            blocks[index] = step(mesh, blocks[index])


def _cutting(box: Box, backend: Backend) -> Callable[[Mesh, Array], Array]:
    key: tuple[slice | EllipsisType, ...] = (*box, ...)
    return lambda mesh, whole: backend.adopt(whole[key])
