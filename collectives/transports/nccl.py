"""Moves arrays between GPUs with NCCL, in the order of CuPy's current stream."""

from __future__ import annotations

import os
import platform
import threading
import time
from collections.abc import Sequence
from typing import Protocol

import cupy
import numpy as np
from cupy.cuda import nccl

from ...kernels.backend.devices import Array
from .base import Messages
from .process import end_the_job

_SECONDS_BETWEEN_LOOKS = 0.5


class Ranks(Protocol):
    """What it takes to start NCCL: ranks that can already tell each other a text."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def share(self, call: str, value: str, /) -> Sequence[str]: ...


def _address(array: cupy.ndarray) -> int:
    return array.data.ptr


class NcclTransport:
    def __init__(self, group: Ranks) -> None:
        own_id = bytes(nccl.get_unique_id()).hex() if group.rank == 0 else ""
        unique_id = bytes.fromhex(group.share("the start of NCCL", own_id)[0])
        self._comm = nccl.NcclCommunicator(group.size, unique_id, group.rank)
        self._types = {
            np.dtype(name): getattr(nccl, f"NCCL_{name.upper()}")
            for name in ("int8", "uint8", "int32", "uint32", "int64", "uint64")
        }
        self._ops: dict[np.ufunc, int] = {np.add: nccl.NCCL_SUM, np.maximum: nccl.NCCL_MAX, np.minimum: nccl.NCCL_MIN}
        threading.Thread(target=self._watch, name="NCCL watchdog", daemon=True).start()

    def _watch(self) -> None:
        """After such an error the GPU never finishes, so the host may be stuck in a wait of CuPy's."""
        while True:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            try:
                self._comm.check_async_error()
            except nccl.NcclError as error:
                end_the_job(f"NCCL has failed in the background: {error}\n")

    def exchange_from_gpu(self, sends: Messages, receives: Messages) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        nccl.groupStart()
        for start, messages in ((self._comm.send, sends), (self._comm.recv, receives)):
            for peer, array in messages:
                start(_address(array), array.nbytes, nccl.NCCL_UINT8, peer, stream)
        nccl.groupEnd()

    def can_reduce(self, words: Array, merge: np.ufunc) -> bool:
        return words.dtype in self._types and merge in self._ops

    def allreduce(self, words: Array, merge: np.ufunc) -> None:
        """In place, on contiguous integers."""
        stream = cupy.cuda.get_current_stream().ptr
        self._comm.allReduce(
            _address(words), _address(words), words.size, self._types[words.dtype], self._ops[merge], stream
        )


def connect(group: Ranks) -> NcclTransport | None:
    """None where NCCL is missing, or where two ranks share a GPU, which it refuses."""
    host = os.environ.get("NCCL_HOSTID") or platform.node()
    own_gpu = f"{host} {cupy.cuda.Device().pci_bus_id}" if nccl.available else ""
    gpus = group.share("the choice of a GPU transport", own_gpu)
    return NcclTransport(group) if all(gpus) and len(set(gpus)) == len(gpus) else None
