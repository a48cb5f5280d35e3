"""Finds the ranks of the job, and starts MPI only if there are several."""

from __future__ import annotations

import atexit
import os
import sys
import time
import traceback
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from types import TracebackType
from typing import Any

from ..kernels.threads import JOB_SIZE_VARIABLES
from .errors import CollectiveError
from .group import Group

simulated_world: ContextVar[Group | None] = ContextVar("simulated_world", default=None)

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_RANK_PROCESS = "SPMD_RANK_PROCESS"
# MPICH's launcher drops what it has not yet read when a rank aborts.
_SECONDS_TO_FORWARD_OUTPUT = 0.25


def _first_set(names: tuple[str, ...]) -> str | None:
    return next((name for name in names if os.environ.get(name)), None)


def _launched_size() -> int:
    name = _first_set(JOB_SIZE_VARIABLES)
    return int(os.environ[name]) if name else 1


def _running_mpi() -> Any:
    """mpi4py's `MPI`, if anyone has started it."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _job_size() -> int:
    """A rank's child processes inherit the launcher's variables, but must not start MPI unasked."""
    if mpi := _running_mpi():
        return int(mpi.COMM_WORLD.size)
    return _launched_size() if os.environ.get(_RANK_PROCESS) == str(os.getpid()) else 1


def group_for(comm: Any = None) -> Group:
    """The ranks of an mpi4py communicator; by default, of the whole job."""
    if comm is None:
        return simulated_world.get() or _world()
    from .mpi import group_of

    return group_of(comm)


@cache
def _world() -> Group:
    launched = _launched_size()
    if launched == 1 and "PMIX_RANK" not in os.environ and not _running_mpi():
        return Group(None)
    from mpi4py import MPI

    if launched > 1 and MPI.COMM_WORLD.size == 1:
        raise CollectiveError(
            f"the launcher started {launched} processes ({_first_set(JOB_SIZE_VARIABLES)}={launched}), but each is "
            f"rank 0 of 1 to {MPI.get_vendor()[0]}, the MPI library that mpi4py loaded. The launcher belongs to "
            "another MPI: start the script with `spmd run`, or with this library's own mpiexec"
        )
    return group_for(MPI.COMM_WORLD)


def watch_for_the_end() -> None:
    """Without this, the other ranks would wait for ever for a rank that has failed or ended."""
    if _launched_size() > 1:
        os.environ.setdefault(_RANK_PROCESS, str(os.getpid()))
    atexit.register(_leave, os.getpid())
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if _job_size() == 1:
            return usual_hook(kind, error, trace)
        end_the_job("".join(traceback.format_exception(kind, error, trace)))

    sys.excepthook = hook


def end_the_job(cause: str, status: int = 1) -> None:
    """Ends every rank. MPI starts if need be, since a launcher may not notice a rank that ends before that."""
    mpi = _running_mpi()
    rank = mpi.COMM_WORLD.rank if mpi else os.environ.get(_first_set(_RANK_VARIABLES) or "", "?")
    try:
        sys.stdout.flush()
        sys.stderr.flush()
        # One write, so that the ranks' lines do not mix and none is lost to the abort.
        os.write(2, f"spmd: rank {rank} of {_job_size()} failed:\n{cause}".encode(errors="replace"))
        time.sleep(_SECONDS_TO_FORWARD_OUTPUT)
        from mpi4py import MPI

        if not MPI.Is_finalized():
            MPI.COMM_WORLD.Abort(status)
    finally:
        os._exit(status)


def _leave(process: int) -> None:
    """Starts MPI if need be, since launchers do not notice a rank that ends well before MPI has started."""
    if process == os.getpid() and _job_size() > 1:
        with suppress(ImportError, RuntimeError):
            from .mpi import leave

            leave()
