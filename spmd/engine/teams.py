"""The ranks that share a piece of work, and the few things that a local function may ask of them."""

from __future__ import annotations

from collections.abc import Sequence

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
    """Some `ranks` of a mesh. All its teams take the same steps, but each may `combine` as often as it needs.

    It is used in a `with` block, which holds the turn.
    """

    def __init__(self, mesh: Mesh, call: str, ranks: Sequence[int], lineage: int) -> None:
        self._group, self._is_gpu = group_of(mesh), backend_for(mesh.device).is_gpu
        self._call, self._ranks, self._lineage = call, ranks, lineage
        self.size, self.leads = len(ranks), mesh.rank == ranks[0]
        self._combine: Combine | None = alone if self.size == 1 else None

    def __enter__(self) -> Team:
        self._group.turn.acquire()
        return self

    def __exit__(self, *error: object) -> None:
        self._group.turn.release()

    def _open(self) -> None:
        self._group.open(self._call, self._is_gpu, self._lineage)

    @property
    def combine(self) -> Combine:
        """Its first use is a collective, unless no rank shares its work."""
        if self._combine is None:
            self._open()
            self._combine = combine_agreed(self._group, self._call, self._ranks)
        return self._combine

    def in_common_window(self, tally: Tally) -> Tally:
        return in_common_window(self._group, self._call, tally, self._lineage)

    def sum_of_earlier(self, integers: Array) -> Array:
        """The sum over the ranks that precede this one."""
        self._open()
        return sum_of_earlier(self._group, integers, self._ranks)

    def tally_of_earlier(self, tally: Tally) -> Tally:
        tally = self.in_common_window(tally)
        return Tally(self.sum_of_earlier(tally.words), tally.window)
