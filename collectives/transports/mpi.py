"""The MPI transport, and an orderly end for its ranks. Importing this module starts MPI."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NoReturn, cast

import numpy as np
from mpi4py import MPI

from ...kernels.backend import config
from ...kernels.backend.devices import module_for
from ..errors import CollectiveError, RankGoneError, users_line
from ..group import Group
from ..world import running_mpi
from .base import GOODBYE, HEADER_BYTES, PAYLOAD_BYTES, Messages, Transport, partners
from .name_service import announce_the_end, has_ended
from .waiting import LongWait, report_a_slow_exit

_NOTE_TAG, _DATA_TAG = 0, 1
# Some MPI libraries count bytes in 32 bits.
_LONGEST_MESSAGE = 1 << 30
_POLLS_BEFORE_YIELDING = 20
_POLLS_IN_A_SHORT_WAIT = 200
_SECONDS_BEFORE_NAPS, _LONGEST_NAP = 0.005, 0.002
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_OTHERS_TO_END = 3


def _wait(
    done: Callable[[], Any], rank: int = 0, peers: Sequence[int] = (), moves_data: bool = False, is_last: bool = False
) -> None:
    """Every wait is this loop. It gives up the core, which may be needed by the very rank that it waits for."""
    for polls in range(_POLLS_IN_A_SHORT_WAIT):
        if done():
            return
        if polls > _POLLS_BEFORE_YIELDING:
            os.sched_yield()
    long_wait = LongWait(rank, peers, is_last)
    while not done():
        waited = long_wait.go_on()
        # MPI moves data only while it is polled. Otherwise a nap adds at most a fiftieth to the wait.
        if moves_data or waited < _SECONDS_BEFORE_NAPS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP))


def _is_done_within(seconds: float, done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    _wait(lambda: done() or time.monotonic() > deadline)
    return done()


def _world_ranks(comm: MPI.Intracomm) -> tuple[int, ...]:
    members, everyone = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = tuple(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    return ranks


def _duplicate(comm: MPI.Intracomm) -> MPI.Intracomm:
    duplicate, request = comm.Idup()
    members = _world_ranks(comm)
    next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def done() -> bool:
        nonlocal next_look
        if time.monotonic() > next_look:
            next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            for peer, _, _ in partners(comm.rank, comm.size):
                # A rank that joined and then ended has already sent its part.
                if has_ended(members[peer]) and not _is_done_within(1, request.Test):
                    raise RankGoneError(
                        f"rank {peer} has ended, but rank {comm.rank} waits for it to make a mesh or a "
                        f"Communicator at {users_line()}. This is a collective: all ranks must call it"
                    )
        return request.Test()

    _wait(done, comm.rank, [peer for peer in range(comm.size) if peer != comm.rank])
    return duplicate


class MpiTransport(Transport):
    has_processes = True

    def __init__(self, comm: MPI.Intracomm) -> None:
        # A private communicator keeps these messages apart from the program's own.
        self.comm = _duplicate(comm)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = self.comm.rank, self.comm.size
        self._inbox = bytearray(HEADER_BYTES + PAYLOAD_BYTES)
        self._receivers: dict[int, MPI.Prequest] = {}
        self._neighbours = {peer for peer, _, _ in partners(self.rank, self.size)}
        self._ended: set[int] = set()
        self._goodbyes: list[MPI.Request] | None = None
        self.members, self.is_the_worlds = _world_ranks(comm), comm == MPI.COMM_WORLD

    def swap(self, peer: int, note: bytes | None, expects: bool) -> bytes | bytearray:
        if peer in self._ended:
            return GOODBYE
        sending = None if note is None else self.comm.Isend(note, peer, _NOTE_TAG)
        if expects:
            if (receiver := self._receivers.get(peer)) is None:
                receiver = self._receivers[peer] = self.comm.Recv_init(self._inbox, peer, _NOTE_TAG)
            receiver.Start()
            if not receiver.Test():
                _wait(receiver.Test, self.rank, (peer,))
            if self._inbox.startswith(GOODBYE):
                self._ended.add(peer)
        if sending is not None and not sending.Test():
            _wait(sending.Test, self.rank, (peer,))
        return self._inbox

    def exchange(self, sends: Messages, receives: Messages) -> None:
        requests = []
        for start, messages in ((self.comm.Irecv, receives), (self.comm.Isend, sends)):
            for peer, array in messages:
                if array.nbytes <= _LONGEST_MESSAGE:
                    requests.append(start([array, MPI.BYTE], peer, _DATA_TAG))
                    continue
                data = array.reshape(-1).view(np.uint8)
                for offset in range(0, len(data), _LONGEST_MESSAGE):
                    requests.append(start(data[offset : offset + _LONGEST_MESSAGE], peer, _DATA_TAG))
        _wait(partial(MPI.Request.Testall, requests), self.rank, [peer for peer, _ in receives or sends], True)

    def exchange_from_gpu(self, sends: Messages, receives: Messages) -> None:
        if not config.mpi_takes_gpu_buffers():
            return super().exchange_from_gpu(sends, receives)
        module_for("cuda").cuda.get_current_stream().synchronize()
        self.exchange(sends, receives)

    def say_goodbye(self) -> None:
        """Every collective opens with a header from these neighbours, so none can wait for this rank."""
        if self._goodbyes is None:
            self._goodbyes = [self.comm.Isend(GOODBYE, peer, _NOTE_TAG) for peer in self._neighbours]

    def still_running(self) -> list[int]:
        """The neighbours that have not ended, as ranks of the job. It takes in what they send, so that none blocks."""
        for peer in self._neighbours - self._ended:
            if self.comm.Iprobe(peer, _NOTE_TAG):
                self.swap(peer, None, True)
        return [self.members[peer] for peer in self._neighbours - self._ended]

    def has_parted(self) -> bool:
        return not self.still_running() and MPI.Request.Testall(self._goodbyes or [])

    def free(self) -> None:
        for receiver in self._receivers.values():
            receiver.Free()
        self.comm.Free()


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


def group_of(comm: Any) -> Group:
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
        return _is_done_within(_SECONDS_FOR_OTHERS_TO_END, lambda: neighbours_have_ended() and all_have_ended())
    running = [rank for transport in _transports for rank in transport.still_running()]
    _wait(neighbours_have_ended, MPI.COMM_WORLD.rank, running, is_last=True)
    if world is not None:
        _wait(world.Test)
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
