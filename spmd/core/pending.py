"""Results that wait for a collective. The engine knows how to finish each kind."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, cast

from ..collectives import CollectiveError
from ..collectives.algorithms import Share, merge
from ..collectives.group import Group
from ..kernels.backend.devices import Array
from .array import ShardedArray, Source
from .family import NO_FAMILY
from .forms import Form

if TYPE_CHECKING:
    from .mesh import Mesh

#: What a pending array has for a block.
NO_BLOCK = cast(Array, None)
#: Called with each array that has just got its values.
SETTLED_HOOKS: list[Callable[[ShardedArray], None]] = []


class Pending(Source):
    #: Views that were taken meanwhile, which get their values with the array.
    views: Sequence[weakref.ref[ShardedArray]] = ()
    #: What its collective is called.
    call = ""
    sends = True

    def values(self, group: Group, lineage: int) -> Array:
        """A collective: this rank's block."""
        raise NotImplementedError

    def share(self) -> Share | None:
        """This rank's part, if it can be merged in one round with those of other results."""
        return None

    def prepare(self, array: ShardedArray) -> None:
        group = array._mesh._group
        with group.turn:
            if array._source is self:
                _fill(array, self.values(group, array._lineage), self.views)

    def prepare_alone(self, array: ShardedArray) -> bool:
        raise CollectiveError(
            f"this array is {list(array.placements)}, so no rank has its values yet: "
            "call `spmd.resolve(x)` on all ranks first"
        )

    def describe(self, array: ShardedArray) -> str:
        return "pending"


class _Known(Pending):
    """A value that each rank has already: Partial only in name, as after a move from Replicate."""

    sends = False

    def __init__(self, block: Array) -> None:
        self._block = block

    def prepare(self, array: ShardedArray) -> None:
        _fill(array, self._block, self.views)


class PendingView(Pending):
    """`take` of the block of a `base` that is still pending, so that taking a view sends nothing."""

    def __init__(self, base: ShardedArray, take: Callable[[Array], Array]) -> None:
        self.base, self.take = base, take

    def prepare(self, array: ShardedArray) -> None:
        if self.base._source is not None:
            self.base._source.prepare(self.base)
        if array._source is self:
            _fill(array, self.take(self.base._block), self.views)


def pending_array(mesh: Mesh, form: Form, lineage: int, pending: Pending) -> ShardedArray:
    array = object.__new__(ShardedArray)
    array._mesh, array._form, array._block = mesh, form, NO_BLOCK
    array._lineage, array._source, array._family = lineage, pending, NO_FAMILY
    return array


def with_value(mesh: Mesh, form: Form, block: Array, lineage: int) -> ShardedArray:
    """An array that is Partial or not, from this rank's block of its final values."""
    if form.layout.partial_axes:
        return pending_array(mesh, form, lineage, _Known(block))
    return ShardedArray(mesh, form, block, lineage)


def _fill(array: ShardedArray, block: Array, views: Sequence[weakref.ref[ShardedArray]]) -> None:
    array._block, array._form, array._source = block, array._form.resolved, None
    for hook in SETTLED_HOOKS:
        hook(array)
    for reference in views:
        view = reference()
        # The tracer resolves stand-ins that share an array's `Pending`, but not its views.
        if view is not None and type(view._source) is PendingView and view._source.base is array:
            view._source.prepare(view)


def resolve_together(values: Sequence[object]) -> None:
    """Resolves the pending results among the values, small ones in one round of messages."""
    waiting: dict[int, ShardedArray] = {}
    for value in values:
        if type(value) is ShardedArray and isinstance(value._source, Pending):
            while type(value._source) is PendingView:
                value = value._source.base
            waiting[id(value)] = value
    by_group: dict[Group, list[tuple[ShardedArray, str, Share]]] = {}
    for array in waiting.values():
        pending = cast(Pending, array._source)
        if len(waiting) > 1 and (share := pending.share()):
            by_group.setdefault(array._mesh._group, []).append((array, pending.call, share))
        else:
            pending.prepare(array)
    for group, members in by_group.items():
        arrays, calls, shares = zip(*members)
        # One result has the header that `float(x)` would give it.
        lineage = arrays[0]._lineage if len(arrays) == 1 else hash(tuple(array._lineage for array in arrays))
        with group.turn:
            merged = merge(group, ", with ".join(calls), shares, lineage)
        for array, share, finished in zip(arrays, shares, merged):
            views = cast(Pending, array._source).views
            _fill(array, share.reducer.shaped(finished, array._form.block_shape), views)
