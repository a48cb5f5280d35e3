"""The ranks that share a piece of work, and the few things that a local function may ask of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from ..collectives.algorithms import combine_agreed, in_common_window, sum_of_earlier
from ..core.mesh import Mesh, group_of
from ..kernels.backend.devices import Array, backend_for
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.reducer import Tally
from ..rules import Layout
from ..rules.grid import ranks_along


def sharing_ranks(layout: Layout, rank: int) -> Sequence[int]:
    """The ranks whose contributions make up this rank's block."""
    return ranks_along(layout.mesh, layout.partial_axes, rank)


class Team:
    """Some `ranks` of a mesh. All teams of the mesh take the same steps, but each may `combine` as often as it needs."""

    def __init__(self, mesh: Mesh, call: str, ranks: Sequence[int], lineage: int) -> None:
        self._group, self._is_gpu = group_of(mesh), backend_for(mesh.device).is_gpu
        self._call, self._ranks, self._lineage = call, ranks, lineage
        self.size, self.leads = len(ranks), mesh.rank == ranks[0]

    def _open(self) -> None:
        self._group.open(self._call, self._is_gpu, self._lineage)

    @cached_property
    def combine(self) -> Combine:
        """Its first use is a collective, unless no rank shares its work."""
        if self.size == 1:
            return alone
        self._open()
        return combine_agreed(self._group, self._call, self._ranks)

    def in_common_window(self, tally: Tally) -> Tally:
        return in_common_window(self._group, self._call, tally, self._lineage)

    def sum_of_earlier(self, integers: Array) -> Array:
        """The sum over the ranks that precede this one."""
        self._open()
        return sum_of_earlier(self._group, integers, self._ranks)

    def tally_of_earlier(self, tally: Tally) -> Tally:
        words, window = self.in_common_window(tally)
        return Tally(self.sum_of_earlier(words), window)


@contextmanager
def team_of(mesh: Mesh, call: str, ranks: Sequence[int], lineage: int) -> Iterator[Team]:
    with group_of(mesh).turn:
        yield Team(mesh, call, ranks, lineage)
