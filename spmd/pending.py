"""What a Partial array holds until it is resolved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from .array import ShardedArray
from .collectives import CollectiveError
from .collectives.merging import Share, allreduce, combine_agreed, merge, piece_reducer, piece_share
from .kernels.devices import Array, checked_dtype
from .kernels.exact import ExactSum
from .mesh import Mesh
from .registry import operation
from .rules import Layout
from .rules.grid import ranks_along

#: Called with each array that has just got its values.
SETTLED_HOOKS: list[Callable[[ShardedArray], None]] = []


class Pending:
    """A value that each rank has already: Partial only in name, as after a move from Replicate."""

    __slots__ = ("block", "dtype")
    state = "pending"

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

    __slots__ = ("call", "serial", "shape", "share")

    def __init__(self, call: str, serial: int, share: Share, shape: tuple[int, ...]) -> None:
        self.call, self.serial, self.share, self.shape, self.dtype = (call, serial, share, shape, share.reducer.dtype)

    def settle(self, array: ShardedArray) -> None:
        (values,) = merge(array._mesh._group, self.call, [self.share], self.serial)
        _fill(array, self.share.reducer.shaped(values, self.shape))


class PendingSums(PendingTally):
    """Too many exact sums to travel with a header. A rank holds cascades if they lost nothing, or else a tally."""

    __slots__ = ("cascades",)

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
    """Plain pieces from `from_local`, which are read only when the array is resolved."""

    __slots__ = ("call", "largest", "op", "ranks", "serial")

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


def sharing_ranks(layout: Layout, rank: int) -> Sequence[int]:
    """The ranks whose contributions make up this rank's block."""
    return ranks_along(layout.mesh, layout.partial_axes, rank)


def _fill(array: ShardedArray, block: Array) -> None:
    array._block, array._layout, array._pending = block, array._layout.resolved(), None
    for hook in SETTLED_HOOKS:
        hook(array)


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
    waiting = {id(array): array for array in arrays if isinstance(array, ShardedArray) and array._pending}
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
