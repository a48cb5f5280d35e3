"""Finds the ranks of the job, and starts MPI only if there are several."""

from __future__ import annotations

import os
import sys
import threading
from contextvars import ContextVar
from functools import cache
from typing import Any

from ..kernels.backend.launchers import ALONE, Launch, this_launch
from .errors import CollectiveError
from .group import Group

simulated_world: ContextVar[Group | None] = ContextVar("simulated_world", default=None)

#: Holds the process that is the rank, and which rank of which job that is.
_RANK_PROCESS = "SPMD_RANK_PROCESS"
_IMPORTING_PROCESS = os.getpid()
_starting = threading.Lock()


def _identity(launch: Launch) -> str:
    return f"{launch.rank} of {launch.size} in {launch.job}"


def claim_the_rank() -> None:
    """Child processes inherit the launcher's variables, and learn from this that they are no ranks."""
    if (launch := own_launch()) != ALONE:
        os.environ[_RANK_PROCESS] = f"{os.getpid()} {_identity(launch)}"


def is_a_ranks_child() -> bool:
    process, _, identity = os.environ.get(_RANK_PROCESS, "").partition(" ")
    return bool(process) and process != str(os.getpid()) and identity == _identity(this_launch())


def own_launch() -> Launch:
    return ALONE if is_a_ranks_child() else this_launch()


def running_mpi() -> Any:
    """mpi4py's `MPI`, if anyone has started it. A forked child cannot use its parent's."""
    mpi = sys.modules.get("mpi4py.MPI")
    if not mpi or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return None if os.getpid() != _IMPORTING_PROCESS and is_a_ranks_child() else mpi


def may_have_other_ranks() -> bool:
    if mpi := running_mpi():
        return bool(mpi.COMM_WORLD.size > 1)
    launch = own_launch()
    return launch.size != 1 and not launch.is_torch


def group_for(comm: Any = None) -> Group:
    """The ranks of an mpi4py communicator; by default, of the whole job."""
    if comm is None:
        return simulated_world.get() or _world()
    from .transports.mpi import group_of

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
