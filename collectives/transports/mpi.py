"""The MPI transport. Importing this module starts MPI."""

from __future__ import annotations

import time
from functools import partial

import numpy as np
from mpi4py import MPI

from ...kernels.backend import config
from ...kernels.backend.devices import backend_for
from ...kernels.backend.memo import Memo
from ..errors import RankGoneError, users_line
from .base import GOODBYE, HEADER_BYTES, PAYLOAD_BYTES, Messages, Transport, partners
from .name_service import has_ended
from .waiting import is_done_within, wait

_NOTE_TAG, _DATA_TAG = 0, 1
# Some MPI libraries count bytes in 32 bits.
_LONGEST_MESSAGE = 1 << 30
_MOST_SENDERS = 32
_SECONDS_BETWEEN_LOOKS = 0.5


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
                if has_ended(members[peer]) and not is_done_within(1, request.Test):
                    raise RankGoneError(
                        f"rank {peer} has ended, but rank {comm.rank} waits for it to make a mesh or a "
                        f"Communicator at {users_line()}. This is a collective: all ranks must call it"
                    )
        return request.Test()

    wait(done, comm.rank, [peer for peer in range(comm.size) if peer != comm.rank])
    return duplicate


class _Channel:
    """The headers to and from one peer. They use persistent requests, which start in less time than new ones."""

    def __init__(self, comm: MPI.Intracomm, peer: int, inbox: bytearray) -> None:
        self._comm, self._peer = comm, peer
        self.receiver = comm.Recv_init(inbox, peer, _NOTE_TAG)
        #: For each length of note, a buffer and the request that sends it.
        self.senders: dict[int, tuple[memoryview, MPI.Prequest]] = {}

    def add_sender(self, length: int) -> tuple[memoryview, MPI.Prequest]:
        if len(self.senders) == _MOST_SENDERS:
            self.senders.pop(next(iter(self.senders)))[1].Free()
        outbox = memoryview(bytearray(length))
        self.senders[length] = outbox, self._comm.Send_init(outbox, self._peer, _NOTE_TAG)
        return self.senders[length]

    def free(self) -> None:
        self.receiver.Free()
        for _, sender in self.senders.values():
            sender.Free()


class MpiTransport(Transport):
    has_processes = True

    def __init__(self, comm: MPI.Intracomm) -> None:
        # A private communicator keeps these messages apart from the program's own.
        self.comm = _duplicate(comm)
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = self.comm.rank, self.comm.size
        self._inbox = inbox = bytearray(HEADER_BYTES + PAYLOAD_BYTES)
        self._inbox_views = Memo(lambda shape, dtype: np.ndarray(shape, dtype, inbox, HEADER_BYTES))
        self._channels: dict[int, _Channel] = {}
        self._neighbours = {peer for peer, _, _ in partners(self.rank, self.size)}
        self._unsent: list[tuple[int, MPI.Request]] = []
        self._ended: set[int] = set()
        self._goodbyes: list[MPI.Request] | None = None
        self.members, self.is_the_worlds = _world_ranks(comm), comm == MPI.COMM_WORLD

    def swap(self, peer: int, note: bytes | None, expects: bool) -> bytes | bytearray:
        if peer in self._ended:
            return GOODBYE
        if (channel := self._channels.get(peer)) is None:
            channel = self._channels[peer] = _Channel(self.comm, peer, self._inbox)
        is_sent = True
        if note is not None:
            # A blocking send would neither yield the core nor report a long wait.
            outbox, sender = channel.senders.get(len(note)) or channel.add_sender(len(note))
            outbox[:] = note
            sender.Start()
            is_sent = sender.Test()
        if expects:
            receiver = channel.receiver
            receiver.Start()
            if not receiver.Test():
                wait(receiver.Test, self.rank, (peer,))
            if self._inbox.startswith(GOODBYE):
                self._ended.add(peer)
        if not is_sent:
            wait(sender.Test, self.rank, (peer,))
        return self._inbox

    def post(self, peer: int, note: bytes) -> None:
        request = self.comm.Isend(note, peer, _NOTE_TAG)
        if not request.Test():
            self._unsent.append((peer, request))

    def finish_posted(self) -> None:
        if self._unsent:
            (peers, requests), self._unsent = zip(*self._unsent), []
            wait(partial(MPI.Request.Testall, requests), self.rank, peers, moves_data=True)

    def words_in(self, answer: bytes | bytearray, like: np.ndarray) -> np.ndarray:
        return self._inbox_views[like.shape, like.dtype]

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
        peers = [peer for peer, _ in receives or sends]
        wait(partial(MPI.Request.Testall, requests), self.rank, peers, moves_data=True)

    def exchange_from_gpu(self, sends: Messages, receives: Messages) -> None:
        if not config.mpi_takes_gpu_buffers():
            return super().exchange_from_gpu(sends, receives)
        backend_for("cuda").xp.cuda.get_current_stream().synchronize()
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
        for channel in self._channels.values():
            channel.free()
        self.comm.Free()
