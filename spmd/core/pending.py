"""What a Partial array holds until it is resolved."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from ..collectives import CollectiveError
from ..collectives.algorithms import Share, allreduce, combine_agreed, merge, piece_reducer, piece_share
from ..engine.specs import operation
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import checked_dtype
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout
from ..rules.grid import ranks_along
from .array import ShardedArray
from .mesh import Mesh

#: Called with each array that has just got its values.
SETTLED_HOOKS: list[Callable[[ShardedArray], None]] = []


class Pending:
    """A value that each rank has already: Partial only in name, as after a move from Replicate."""

    state = "pending"
    #: Views that were taken meanwhile, which get their values with the array.
    views: Sequence[weakref.ref[ShardedArray]] = ()

    def __init__(self, block: Array) -> None:
        self.block, self.dtype = block, block.dtype

    def refusal(self, array: ShardedArray) -> Exception:
        return CollectiveError(
            f"this array is {list(array.placements)}, so no rank has its values yet: "
            "call `spmd.resolve(x)` on all ranks first"
        )

    def settle(self, array: ShardedArray) -> None:
        """A collective: turns the array's Partial placements into Replicate."""
        _fill(array, self.block)


class PendingTally(Pending):
    """This rank's unrounded share of a reduction."""

    def __init__(self, call: str, serial: int, share: Share, shape: tuple[int, ...]) -> None:
        self.call, self.serial, self.share, self.shape, self.dtype = (call, serial, share, shape, share.reducer.dtype)

    def settle(self, array: ShardedArray) -> None:
        (values,) = merge(array._mesh._group, self.call, [self.share], self.serial)
        _fill(array, self.share.reducer.shaped(values, self.shape))


class PendingSums(PendingTally):
    """Too many exact sums to travel with a header. A rank holds cascades if they lost nothing, or else a tally."""

    def __init__(self, call: str, serial: int, share: Share, shape: tuple[int, ...], cascades: Array | None) -> None:
        super().__init__(call, serial, share, shape)
        self.cascades = cascades

    def settle(self, array: ShardedArray) -> None:
        group, summing = array._mesh._group, cast(ExactSum, self.share.reducer)
        if not group.agree(self.call, [(np.array([self.cascades is None]), np.logical_or)], self.serial)[0][0]:
            values = summing.finish_cascades(combine_agreed(group, self.call, self.share.ranks), self.cascades)
            return _fill(array, summing.shaped(values, self.shape))
        if self.cascades is not None:
            self.share, self.cascades = self.share._replace(tally=summing.tally_of(self.cascades)), None
        super().settle(array)


class PendingPieces(Pending):
    """Plain pieces, which are read when the array is resolved, so nobody else may hold them."""

    def __init__(self, mesh: Mesh, layout: Layout, block: Array, dtype: np.dtype) -> None:
        self.block, self.dtype, self.op = block, dtype, str(layout.partial_op)
        self.call, self.serial = f"the {self.op} of {dtype} pieces in {layout}", mesh._group.next_serial()
        self.ranks, self.largest = sharing_ranks(layout, mesh.rank), layout.largest_size

    def _piece(self) -> Array:
        return self.block.astype(self.block.dtype.newbyteorder("="), copy=False)

    def settle(self, array: ShardedArray) -> None:
        group = array._mesh._group
        _fill(array, allreduce(group, self.call, self.op, self._piece(), self.ranks, self.largest, self.serial))

    def as_tally(self) -> PendingTally | None:
        share = piece_share(self.op, self._piece(), self.ranks, self.largest)
        return share and PendingTally(self.call, self.serial, share, self.block.shape)


class PendingView(Pending):
    """`function` of the block of a `base` that is still pending, so that taking a view sends nothing."""

    def __init__(self, base: ShardedArray, function: Callable[[Array], Array]) -> None:
        self.base, self.function = base, function
        self.dtype = function(np.empty((0,) * base.ndim, base.dtype)).dtype

    def settle(self, array: ShardedArray) -> None:
        block = self.base._resolved_block()
        if array._pending:
            _fill(array, self.function(block))


def pending_view(base: ShardedArray, layout: Layout, function: Callable[[Array], Array]) -> ShardedArray:
    view, pending = ShardedArray(base._mesh, layout, None, PendingView(base, function)), cast(Pending, base._pending)
    pending.views = [*(each for each in pending.views if each() is not None), weakref.ref(view)]
    return view


def _source(array: ShardedArray) -> ShardedArray:
    while type(array._pending) is PendingView:
        array = array._pending.base
    return array


def sharing_ranks(layout: Layout, rank: int) -> Sequence[int]:
    """The ranks whose contributions make up this rank's block."""
    return ranks_along(layout.mesh, layout.partial_axes, rank)


def _fill(array: ShardedArray, block: Array) -> None:
    views = cast(Pending, array._pending).views
    array._block, array._layout, array._pending = block, array._layout.resolved(), None
    for hook in SETTLED_HOOKS:
        hook(array)
    for reference in views:
        view = reference()
        # The tracer resolves stand-ins that share an array's `Pending`, but not its views.
        if view is not None and type(view._pending) is PendingView and view._pending.base is array:
            view._resolved_block()


def with_value(mesh: Mesh, layout: Layout, block: Array) -> ShardedArray:
    """An array in `layout`, Partial or not, from this rank's block of its final values."""
    return (
        ShardedArray(mesh, layout, None, Pending(block)) if layout.partial_axes else ShardedArray(mesh, layout, block)
    )


def pieces_of(mesh: Mesh, layout: Layout, block: Array) -> ShardedArray:
    """The Partial array of which `block` is this rank's piece."""
    dtype = piece_reducer(str(layout.partial_op), checked_dtype(block.dtype)).dtype
    array = ShardedArray(mesh, layout, None, PendingPieces(mesh, layout, block, dtype))
    array._is_result = False
    return array


@operation(rule="reducer merge")
def resolve(*arrays: Any) -> tuple[Any, ...]:
    """Resolves pending results in place, small ones in one round of messages, and returns its arguments."""
    sources = [_source(array) for array in arrays if isinstance(array, ShardedArray) and array._pending]
    waiting = {id(array): array for array in sources}
    if len(waiting) == 1:
        waiting.popitem()[1]._resolved_block()
        return arrays
    by_group: dict[Any, list[tuple[ShardedArray, PendingTally]]] = {}
    for array in waiting.values():
        pending = array._pending
        tally = pending.as_tally() if isinstance(pending, PendingPieces) else pending
        if type(tally) is PendingTally:
            by_group.setdefault(array._mesh._group, []).append((array, tally))
        else:
            array._resolved_block()
    for group, members in by_group.items():
        # One result has the header that `float(x)` would give it.
        first, *others = (tally for _, tally in members)
        call = first.call + "".join(f", with {tally.call} (number {tally.serial})" for tally in others)
        merged = merge(group, call, [tally.share for _, tally in members], first.serial)
        for (array, tally), values in zip(members, merged):
            _fill(array, tally.share.reducer.shaped(values, tally.shape))
    return arrays
