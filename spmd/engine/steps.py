"""The steps of which moves and remote views are made. Each can be undone, for a write to a view."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np

from ..core.forms import Form
from ..core.mesh import Mesh
from ..core.operands import from_block
from ..kernels.backend.devices import Array
from ..rules import Layout
from ..rules.planner import Maps
from ..rules.reshaping import along_longest_axis, plan_reshape
from .alignment import aligned
from .plans import apply
from .routes import PICK_ROWS
from .transfers import Transfer, transfer

# A block of this many elements is no burden, however unevenly the ranks are loaded.
_SMALL_BLOCK = 1 << 12


class Step(Protocol):
    @property
    def call(self) -> str | None:
        """The collective on which the ranks have to agree first, if any sends."""

    def moved(self, mesh: Mesh, block: Array) -> Array:
        """The next block, which may be a view of this one."""

    @property
    def inverse(self) -> Step: ...


class Moving:
    """Only `maps` that undo themselves, as a flip's do, have an inverse."""

    def __init__(self, like: Form, source: Layout, target: Layout, maps: Maps | None = None) -> None:
        self._backwards = like, target, source, maps
        self._transfer: Transfer = transfer(like, source, target, maps)
        self.call, self.moved = self._transfer.call, self._transfer.moved

    @cached_property
    def inverse(self) -> Moving:
        return Moving(*self._backwards)


class Reshaping:
    """Between layouts whose blocks hold the same elements in the same order."""

    call = None

    def __init__(self, like: Form, source: Layout, target: Layout) -> None:
        self._backwards, self._shape = (like, target, source), target.block_shape(like.rank)

    def moved(self, mesh: Mesh, block: Array) -> Array:
        return block.reshape(self._shape)

    @cached_property
    def inverse(self) -> Reshaping:
        return Reshaping(*self._backwards)


def positions_in(form: Form, strides: Sequence[int], first: int = 0) -> Array:
    """For each element of this rank's block, `first` plus its global index times the strides."""
    xp = form.backend.xp
    positions = xp.full((), first, np.int64)
    for own, stride in zip(form.box, strides):
        positions = positions[..., None] + xp.arange(own.start, own.stop) * stride
    return positions


class _Rerouting:
    """A reshape between any two layouts, in which each rank asks for its own elements."""

    def __init__(self, like: Form, source: Layout, target: Layout) -> None:
        self._backwards, self._source, self._target = (like, target, source), source, like.new(target, like.dtype)
        self.call = f"a reshape of {like.dtype} from {source} to {target}"

    def moved(self, mesh: Mesh, block: Array) -> Array:
        old, new, target = self._source.shape, self._target.shape, self._target.layout
        positions = positions_in(self._target, [prod(new[axis + 1 :]) for axis in range(len(new))])
        indices = (positions // prod(old[axis + 1 :]) % length for axis, length in enumerate(old))
        operands = from_block(mesh, self._source, block, 0), *(from_block(mesh, target, each, 0) for each in indices)
        picked = apply(PICK_ROWS, (tuple(range(len(old))),), *operands)
        return aligned(target, [picked]).blocks[0]

    @cached_property
    def inverse(self) -> _Rerouting:
        return _Rerouting(*self._backwards)


def reshape_steps(form: Form, shape: tuple[int, ...]) -> tuple[Layout, list[Step]]:
    """The layout of a reshape in C order, and the way there."""
    layout = form.layout
    if form.size <= 1:
        whole, reshaped = layout.unsharded(range(form.ndim)), Layout(shape, layout.mesh, [])
        output = along_longest_axis(layout, shape)
        return output, [Moving(form, layout, whole), Reshaping(form, whole, reshaped), Moving(form, reshaped, output)]
    ready, flat, recut, output = plan_reshape(layout, shape)
    if max(ready.largest_size, output.largest_size) > 2 * layout.largest_size + _SMALL_BLOCK:
        # A short first axis would leave the array to a few ranks.
        output = along_longest_axis(layout, shape)
        return output, [_Rerouting(form, layout, output)]
    steps: list[Step] = [] if ready is layout else [Moving(form, layout, ready)]
    if recut is flat:
        return output, [*steps, Reshaping(form, ready, output)]
    return output, [*steps, Reshaping(form, ready, flat), Moving(form, flat, recut), Reshaping(form, recut, output)]
