"""The group of each MPI communicator, and an orderly end for its ranks. Importing this module starts MPI."""

from __future__ import annotations

import os
import threading
import weakref
from functools import cache
from typing import NoReturn, cast

from mpi4py import MPI

from .errors import CollectiveError
from .group import Group
from .transports.mpi import MpiTransport
from .transports.name_service import announce_the_end, has_ended
from .transports.process import running_mpi
from .transports.waiting import is_done_within, report_a_slow_exit, wait

_SECONDS_FOR_OTHERS_TO_END = 3

#: A communicator keeps its group under this key. A duplicate does not inherit it, so it is a channel of its own.
_GROUP_KEY = MPI.Comm.Create_keyval()
_transports: list[MpiTransport] = []
#: Those whose communicator has been freed, and whose group is no longer in use.
_unused: list[MpiTransport] = []
_freeing = threading.Lock()


def _free_unused_transports() -> None:
    """MPI has only a few thousand communicators."""
    with _freeing:
        for transport in list(_unused):
            transport.say_goodbye()
            if transport.has_parted():
                _unused.remove(transport)
                _transports.remove(transport)
                transport.free()


def group_of(comm: MPI.Comm) -> Group:
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
    if not running_mpi():
        _refuse()
    if (group := comm.Get_attr(_GROUP_KEY)) is None:
        _free_unused_transports()
        _transports.append(transport := MpiTransport(comm))
        comm.Set_attr(_GROUP_KEY, group := Group(transport))
        weakref.finalize(group, _unused.append, transport).atexit = False
    return cast(Group, group)


def _refuse(*arguments: object) -> NoReturn:
    raise CollectiveError(
        "MPI does not run in this process: a child of a rank cannot join collectives, nor can a rank after "
        "`MPI.Finalize()`. Pass a child plain arrays, such as `x.local` or `x.gather()`"
    )


def _refuse_in_a_child() -> None:
    for transport in _transports:
        transport.swap = transport.exchange = _refuse  # type: ignore[assignment, method-assign]


def leave(has_failed: bool = False) -> bool:
    """Tells the other ranks that this one has ended, and waits until they have too; after a failure only briefly.

    It says whether they have.
    """
    if MPI.Is_finalized():
        return True
    world = _say_goodbye()

    def neighbours_have_ended() -> bool:
        return all([transport.has_parted() for transport in _transports])

    def all_have_ended() -> bool:
        return world.Test() if world is not None else all(map(has_ended, range(MPI.COMM_WORLD.size)))

    if has_failed:
        return is_done_within(_SECONDS_FOR_OTHERS_TO_END, lambda: neighbours_have_ended() and all_have_ended())
    running = [rank for transport in _transports for rank in transport.still_running()]
    wait(neighbours_have_ended, MPI.COMM_WORLD.rank, running, is_last=True)
    if world is not None:
        wait(world.Test)
    return True


@cache
def _say_goodbye() -> MPI.Request | None:
    """Gives a request that is done once all ranks have ended, if the whole job has a channel."""
    announce_the_end()
    for transport in _transports:
        transport.say_goodbye()
    for transport in _transports:
        if transport.is_the_worlds:
            return transport.comm.Ibarrier()
    if MPI.COMM_WORLD.size > 1:
        report_a_slow_exit(MPI.COMM_WORLD.rank)
    return None


def _on_finalize(*arguments: object) -> None:
    if running_mpi():
        leave()


# MPI has read these. A child that imports mpi4py would try to join the job through them, and fail.
for _name in ("PMI_FD", "PMI_PORT") if MPI.Is_initialized() else ():
    os.environ.pop(_name, None)
os.register_at_fork(after_in_child=_refuse_in_a_child)
# MPI deletes this attribute first when a program calls `MPI.Finalize()` itself.
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), None)
