"""What a transport does: it moves bytes between two ranks. It never reduces a float."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ...kernels.backend.devices import Array

#: Peers with C-contiguous arrays. Between two ranks, arrays arrive in the order listed.
Messages = Sequence[tuple[int, Array]]

HEADER_BYTES = 16
#: The most bytes that travel with a header.
PAYLOAD_BYTES = 1 << 15
#: The header of a rank that has ended.
GOODBYE = b"\xfe" * HEADER_BYTES


class Transport(ABC):
    """Connects the hosts of `size` ranks."""

    rank: int
    size: int
    #: The ranks of the job that it joins, if they are processes.
    members: tuple[int, ...] = ()

    @abstractmethod
    def swap(self, peer: int, note: bytes | None, expects: bool) -> bytes | bytearray:
        """Sends a header with its payload, if any, and if it `expects` one waits for the peer's.

        The answer may be longer than what was sent, and lasts until the next call.
        """

    @abstractmethod
    def post(self, peer: int, note: bytes) -> None:
        """Sends a note without waiting, for the peer's `swap`."""

    @abstractmethod
    def finish_posted(self) -> None:
        """Waits until those have left."""

    def words_in(self, answer: bytes | bytearray, like: np.ndarray) -> np.ndarray:
        """The payload of the last answer, which lasts as long as that does."""
        return np.ndarray(like.shape, like.dtype, answer, HEADER_BYTES)

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Moves NumPy arrays, and returns when this rank's part is done."""

    def exchange_from_gpu(self, sends: Messages, receives: Messages) -> None:
        """Moves CuPy arrays through pinned host memory, which makes the host wait for the stream."""
        import cupy
        from cupyx import empty_like_pinned

        array: cupy.ndarray
        staged = []
        for peer, array in sends:
            staged.append((peer, array.get(out=empty_like_pinned(array), blocking=False)))
        landings = [(peer, empty_like_pinned(array)) for peer, array in receives]
        cupy.cuda.get_current_stream().synchronize()
        self.exchange(staged, landings)
        for (_, array), (_, landing) in zip(receives, landings):
            array.set(landing)
        # The pinned buffers are reused once they are dropped.
        cupy.cuda.get_current_stream().synchronize()

    #: Whether the ranks are separate processes, as NCCL needs.
    has_processes = False


def partners(index: int, size: int) -> list[tuple[int, bool, bool]]:
    """The steps of recursive doubling: the peer, whether to send, and whether to receive.

    Ranks past the largest power of two hand their part to one below it, and get the result back.
    """
    paired = 1 << (size.bit_length() - 1)
    if index >= paired:
        return [(index - paired, True, False), (index - paired, False, True)]
    steps = [(index ^ (1 << level), True, True) for level in range(paired.bit_length() - 1)]
    if index + paired < size:
        return [(index + paired, False, True), *steps, (index + paired, True, False)]
    return steps
