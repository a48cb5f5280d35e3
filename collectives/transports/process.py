"""This process's place in its job: whether it is a rank, whether MPI runs in it, and how it ends all ranks."""

from __future__ import annotations

import os
import sys
import time
from types import ModuleType

from ...kernels.backend.launchers import ALONE, Launch, this_launch

#: Holds the process that is the rank, and which rank of which job that is.
_RANK_PROCESS = "SPMD_RANK_PROCESS"
_IMPORTING_PROCESS = os.getpid()
# MPICH's launcher drops what it has not yet read when a rank aborts.
_SECONDS_TO_FORWARD_OUTPUT = 0.25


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


def running_mpi() -> ModuleType | None:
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


def end_the_job(cause: str, status: int = 1) -> None:
    """Ends every rank. MPI starts if need be, since a launcher may not notice a rank that ends before that."""
    mpi, launch = running_mpi(), own_launch()
    rank, size = (mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size) if mpi else (launch.rank, launch.size or "several")
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        # One write, so that the ranks' lines do not mix and none is lost to the abort.
        os.write(2, f"spmd: rank {rank} of {size} failed:\n{cause}".encode(errors="replace"))
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
        from mpi4py import MPI

        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(status)
    finally:
        os._exit(status)
