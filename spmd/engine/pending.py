"""The kinds of pending result, and how each is finished."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..collectives.algorithms import Share, allreduce, combine_agreed, merge, piece_reducer, piece_share
from ..collectives.group import Group
from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.operands import form_on
from ..core.pending import Pending, pending_result
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import checked_dtype
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout
from .teams import sharing_ranks


class PendingTally(Pending):
    """This rank's unrounded share of a reduction."""

    def __init__(self, call: str, share: Share, shape: tuple[int, ...]) -> None:
        self.call, self._share, self._shape = call, share, shape

    def share(self) -> Share | None:
        return self._share

    def values(self, group: Group, lineage: int) -> Array:
        (values,) = merge(group, self.call, [self._share], lineage)
        return self._share.reducer.shaped(values, self._shape)


class PendingSums(PendingTally):
    """Too many exact sums to travel with a header. A rank holds cascades if they lost nothing, or else a tally."""

    def __init__(self, call: str, share: Share, shape: tuple[int, ...], cascades: Array | None) -> None:
        super().__init__(call, share, shape)
        self._cascades = cascades

    def share(self) -> None:
        return None

    def values(self, group: Group, lineage: int) -> Array:
        summing = self._share.reducer
        assert isinstance(summing, ExactSum)
        has_tally = np.array([self._cascades is None])
        if not group.agree(self.call, [(has_tally, np.logical_or)], lineage)[0][0]:
            combine = combine_agreed(group, self.call, self._share.ranks)
            return summing.shaped(summing.finish_cascades(combine, self._cascades), self._shape)
        if self._cascades is not None:
            self._share, self._cascades = self._share._replace(tally=summing.tally_of(self._cascades)), None
        return super().values(group, lineage)


class _PendingPieces(Pending):
    def __init__(self, layout: Layout, piece: Array, ranks: Sequence[int]) -> None:
        self._piece, self._op, self._ranks, self._largest = piece, str(layout.partial_op), ranks, layout.largest_size
        self.call = f"the {self._op} of {piece.dtype} pieces in {layout}"

    def share(self) -> Share | None:
        return piece_share(self._op, self._piece, self._ranks, self._largest)

    def values(self, group: Group, lineage: int) -> Array:
        return allreduce(group, self.call, self._op, self._piece, self._ranks, self._largest, lineage)


def pieces_of(mesh: Mesh, layout: Layout, piece: Array, lineage: int) -> ShardedArray:
    """The Partial array of which this rank has a `piece`. That is read later, so nobody else may hold it."""
    piece = piece.astype(checked_dtype(piece.dtype), copy=False)
    form = form_on(mesh, layout, piece_reducer(str(layout.partial_op), piece.dtype).dtype)
    return pending_result(mesh, form, _PendingPieces(layout, piece, sharing_ranks(layout, mesh.rank)), lineage)
