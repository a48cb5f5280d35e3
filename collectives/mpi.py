"""The MPI transport, and an orderly end for its ranks. Importing this module starts MPI."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
from mpi4py import MPI

from ..kernels.devices import module_for
from .errors import RankGoneError, users_line
from .group import Group
from .transport import GOODBYE, HEADER_BYTES, PAYLOAD_BYTES, Messages, Transport, partners
from .waiting import LongWait

_NOTE_TAG, _DATA_TAG = 0, 1
# Some MPI libraries count bytes in 32 bits.
_LONGEST_MESSAGE = 1 << 30
_POLLS_BEFORE_YIELDING = 20
_POLLS_IN_A_SHORT_WAIT = 200
_SECONDS_BEFORE_NAPS, _LONGEST_NAP = 0.005, 0.002
_SECONDS_BETWEEN_LOOKS = 0.5


def _wait(done: Callable[[], Any], rank: int = 0, peers: Sequence[int] = (), moves_data: bool = False) -> None:
    """Every wait is this loop. It gives up the core, which may be needed by the very rank that it waits for."""
    for polls in range(_POLLS_IN_A_SHORT_WAIT):
        if done():
            return
        if polls > _POLLS_BEFORE_YIELDING:
            os.sched_yield()
    long_wait = LongWait(rank, peers)
    while not done():
        waited = long_wait.go_on()
        # MPI moves data only while it is polled. Otherwise a nap adds at most a fiftieth to the wait.
        if moves_data or waited < _SECONDS_BEFORE_NAPS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP))


def _ended_name(world_rank: int) -> str:
    return f"spmd-rank-{world_rank}-has-ended"


def _world_ranks(comm: MPI.Intracomm) -> tuple[int, ...]:
    members, everyone = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = tuple(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    return ranks


def _duplicate(comm: MPI.Intracomm) -> MPI.Intracomm:
    """Until this is done there is no private channel, so a rank that has ended says so by MPI's name service."""
    duplicate, request = comm.Idup()
    members = _world_ranks(comm)
    next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS

    def done() -> bool:
        nonlocal next_look
        if time.monotonic() > next_look:
            next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            for peer, _, _ in partners(comm.rank, comm.size):
                with suppress(MPI.Exception):
                    MPI.Lookup_name(_ended_name(members[peer]))
                    # A rank that joined and then ended has already sent its part.
                    deadline = time.monotonic() + 1
                    _wait(lambda: request.Test() or time.monotonic() > deadline)  # noqa: B023
                    if not request.Test():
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
        if os.environ.get("SPMD_CUDA_AWARE_MPI") != "1":
            return super().exchange_from_gpu(sends, receives)
        module_for("cuda").cuda.get_current_stream().synchronize()
        self.exchange(sends, receives)

    def say_goodbye(self) -> list[MPI.Request]:
        """Every collective opens with a header from these neighbours, so none can wait for this rank."""
        return [self.comm.Isend(GOODBYE, peer, _NOTE_TAG) for peer in self._neighbours]

    def hear_goodbyes(self) -> bool:
        """Takes in whatever neighbours still send, so that none blocks; says whether all have ended."""
        for peer in self._neighbours - self._ended:
            if self.comm.Iprobe(peer, _NOTE_TAG):
                self.swap(peer, None, True)
        return self._neighbours <= self._ended


# One for each set of ranks, since MPI has only a few thousand communicators.
_groups: dict[tuple[int, ...], Group] = {}
_transports: list[MpiTransport] = []


def group_of(comm: Any) -> Group:
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise TypeError(f"comm must be an mpi4py intracommunicator that this rank belongs to, not {comm!r}")
    key = _world_ranks(comm)
    if key not in _groups:
        _transports.append(MpiTransport(comm))
        _groups[key] = Group(_transports[-1])
    return _groups[key]


def leave() -> None:
    """Tells the other ranks that this one has ended, and waits until they have too."""
    if not MPI.Is_finalized():
        _leave_once()


@cache
def _leave_once() -> None:
    # Not every launcher has a name service.
    with suppress(MPI.Exception):
        MPI.Publish_name(_ended_name(MPI.COMM_WORLD.rank), "ended")
    goodbyes = [request for transport in _transports for request in transport.say_goodbye()]
    _wait(lambda: all([transport.hear_goodbyes() for transport in _transports]))
    _wait(lambda: MPI.Request.Testall(goodbyes))


# MPI deletes this attribute first when a program calls `MPI.Finalize()` itself.
MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: leave()), None)
