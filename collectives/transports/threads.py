"""Ranks as threads of one process."""

from __future__ import annotations

from collections import defaultdict, deque
from queue import Empty, SimpleQueue

import numpy as np

from ...kernels.backend.devices import Array
from ..errors import RankGoneError
from .base import GOODBYE, Messages, Transport
from .waiting import LongWait

#: Its items are a sender with a note, an array, or None once the sender has ended.
Inbox = SimpleQueue[tuple[int, bytes | Array | None]]


class ThreadTransport(Transport):
    def __init__(self, rank: int, inboxes: list[Inbox]) -> None:
        self.rank, self.size, self._inboxes = rank, len(inboxes), inboxes
        self._notes: dict[int, deque[bytes]] = defaultdict(deque)
        self._arrays: dict[int, deque[Array]] = defaultdict(deque)
        self._ended: set[int] = set()

    def _receive[Message: (bytes, Array)](self, peer: int, arrived: deque[Message]) -> Message | None:
        """The next of the peer's notes or arrays, or None if it has ended."""
        long_wait = None
        while not arrived:
            if peer in self._ended:
                return None
            try:
                self._sort(*self._inboxes[self.rank].get(timeout=0.25))
            except Empty:
                long_wait = long_wait or LongWait(self.rank, [peer])
            if long_wait:
                long_wait.go_on()
        return arrived.popleft()

    def _sort(self, sender: int, message: bytes | Array | None) -> None:
        if message is None:
            self._ended.add(sender)
        elif isinstance(message, bytes):
            self._notes[sender].append(message)
        else:
            self._arrays[sender].append(message)

    def post(self, peer: int, note: bytes) -> None:
        self._inboxes[peer].put((self.rank, note))

    def finish_posted(self) -> None:
        """A queue takes any note at once."""

    def swap(self, peer: int, note: bytes | None, expects: bool) -> bytes:
        if note is not None:
            self.post(peer, note)
        if not expects:
            return b""
        return self._receive(peer, self._notes[peer]) or GOODBYE

    def exchange(self, sends: Messages, receives: Messages) -> None:
        for peer, array in sends:
            self._inboxes[peer].put((self.rank, array.copy()))
        for peer, array in receives:
            if (arrived := self._receive(peer, self._arrays[peer])) is None:
                raise RankGoneError(f"rank {peer} ended in the middle of a collective")
            np.copyto(array, arrived.reshape(array.shape), casting="no")

    def end(self) -> None:
        for inbox in self._inboxes:
            inbox.put((self.rank, None))
