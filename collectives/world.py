"""Finds the ranks of the job, and starts MPI only if there are several."""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from .errors import CollectiveError
from .group import Group
from .transports.process import is_a_ranks_child, own_launch, running_mpi

if TYPE_CHECKING:
    from mpi4py import MPI

simulated_world: ContextVar[Group | None] = ContextVar("simulated_world", default=None)

_starting = threading.Lock()


def group_for(comm: MPI.Comm | None = None) -> Group:
    """The ranks of an mpi4py communicator; by default, of the whole job."""
    if comm is None:
        return simulated_world.get() or _world()
    from .mpi_groups import group_of

    return group_of(comm)


@cache
def _world() -> Group:
    # Two threads may both get here first.
    with _starting:
        return _started_world()


@cache
def _started_world() -> Group:
    launch, mpi = own_launch(), running_mpi()
    if launch.is_torch and not (mpi and mpi.COMM_WORLD.size == launch.size):
        raise CollectiveError(
            f"this is one of {launch.size} processes that torchrun or a launcher like it has started, and MPI cannot "
            "join them into one job: start the script with `spmd run`, or with mpiexec"
        )
    if launch.size == 1 and not mpi:
        return Group(None)
    from mpi4py import MPI

    if launch.least_size > 1 and MPI.COMM_WORLD.size == 1:
        raise CollectiveError(
            f"the launcher started {launch.least_size} or more processes, but each is rank 0 of 1 to "
            f"{MPI.get_vendor()[0]}, the MPI library that mpi4py loaded. The launcher belongs to another MPI: start "
            "the script with `spmd run`, or with this library's own mpiexec"
        )
    return group_for(MPI.COMM_WORLD)


def _forget_the_world() -> None:
    if is_a_ranks_child():
        _world.cache_clear()
        _started_world.cache_clear()


os.register_at_fork(after_in_child=_forget_the_world)
