"""A rank that has ended says so by MPI's name service, for those that have no private channel to it yet."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from mpi4py import MPI

from ...kernels.compiler.cache import digest
from .process import own_launch


@cache
def _job() -> str:
    """Jobs may share a name service, so one that has no name of its own does not use it."""
    return own_launch().job


def _name(world_rank: int) -> str:
    return f"spmd-{digest(_job())}-{world_rank}-has-ended"


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    """Not every launcher has a name service, and the program may have made MPI's errors fatal."""
    handlers = [(comm, comm.Get_errhandler()) for comm in (MPI.COMM_SELF, MPI.COMM_WORLD)]
    for comm, _ in handlers:
        comm.Set_errhandler(MPI.ERRORS_RETURN)
    try:
        with suppress(MPI.Exception, OSError, ValueError):
            yield
    finally:
        for comm, handler in handlers:
            comm.Set_errhandler(handler)
            handler.Free()


def _start_of_this_process() -> float:
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def announce_the_end() -> None:
    if _job():
        with _ignoring_errors():
            MPI.Publish_name(_name(MPI.COMM_WORLD.rank), str(time.time()))


def has_ended(world_rank: int) -> bool:
    if _job():
        with _ignoring_errors():
            # An earlier job may have had the same name.
            return float(MPI.Lookup_name(_name(world_rank))) > _start_of_this_process()
    return False
