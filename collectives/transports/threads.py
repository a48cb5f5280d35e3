"""Ranks as threads of one process."""

from __future__ import annotations

from collections import defaultdict, deque
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from ..errors import RankGoneError
from .base import GOODBYE, Messages, Transport
from .waiting import LongWait

_NOTE, _DATA, _ENDED = range(3)


class ThreadTransport(Transport):
    def __init__(self, rank: int, inboxes: list[SimpleQueue]) -> None:
        self.rank, self.size, self._inboxes = rank, len(inboxes), inboxes
        self._arrived: dict[tuple[int, int], deque] = defaultdict(deque)

    def _receive(self, peer: int, kind: int) -> Any:
        """The peer's next message of this kind, or None if it has ended."""
        long_wait = None
        while not self._arrived[peer, kind]:
            if self._arrived[peer, _ENDED]:
                return None
            try:
                sender, its_kind, message = self._inboxes[self.rank].get(timeout=0.25)
                self._arrived[sender, its_kind].append(message)
            except Empty:
                long_wait = long_wait or LongWait(self.rank, [peer])
            if long_wait:
                long_wait.go_on()
        return self._arrived[peer, kind].popleft()

    def swap(self, peer: int, note: bytes | None, expects: bool) -> bytes:
        if note is not None:
            self._inboxes[peer].put((self.rank, _NOTE, note))
        return (self._receive(peer, _NOTE) or GOODBYE) if expects else b""

    def exchange(self, sends: Messages, receives: Messages) -> None:
        for peer, array in sends:
            self._inboxes[peer].put((self.rank, _DATA, array.copy()))
        for peer, array in receives:
            if (arrived := self._receive(peer, _DATA)) is None:
                raise RankGoneError(f"rank {peer} ended in the middle of a collective")
            np.copyto(array, arrived.reshape(array.shape), casting="no")

    def end(self) -> None:
        for inbox in self._inboxes:
            inbox.put((self.rank, _ENDED, None))
