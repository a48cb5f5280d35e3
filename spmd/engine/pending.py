"""The kinds of pending result, and how each is finished."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..collectives.algorithms import Merging, Share, allreduce, combine_agreed, piece_reducer, piece_share
from ..collectives.group import Group
from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.operands import form_on
from ..core.pending import Pending, pending_array
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import checked_dtype
from ..kernels.reduce.reducer import Tally
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout
from .teams import sharing_ranks


class PendingTally(Pending):
    """This rank's unrounded share of a reduction."""

    def __init__(self, merging: Merging, tally: Tally) -> None:
        self._merging, self._tally, self.call = merging, tally, merging.call

    def share(self) -> Share | None:
        return self._merging.share(self._tally)

    def values(self, group: Group, lineage: int) -> Array:
        return self._merging.result(group, self._tally, lineage)


class PendingSums(PendingTally):
    """Too many exact sums to travel with a header. A rank holds cascades if they lost nothing, or else a tally."""

    def __init__(self, merging: Merging, summing: ExactSum, tally: Tally, cascades: Array | None) -> None:
        super().__init__(merging, tally)
        self._summing, self._cascades = summing, cascades

    def share(self) -> None:
        return None

    def values(self, group: Group, lineage: int) -> Array:
        summing, cascades = self._summing, self._cascades
        (has_tallies,) = group.agree(self.call, lineage, np.array([cascades is None]), np.logical_or)
        if cascades is not None:
            if not has_tallies:
                combine = combine_agreed(group, self.call, self._merging.ranks)
                return summing.shaped(summing.finish_cascades(combine, cascades), self._merging.shape)
            self._tally, self._cascades = summing.tally_of(cascades), None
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
    return pending_array(mesh, form, lineage, _PendingPieces(layout, piece, sharing_ranks(layout, mesh.rank)))
