"""Which of a node's GPUs a mesh uses. CUDA's current device belongs to a thread, but a mesh keeps its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache

from ..collectives.entry import HOOKS, Call
from ..kernels.backend.devices import backend_for
from ..kernels.backend.launchers import this_launch
from .family import Resident
from .streams import streams


def _gpu_of(value: object) -> int | None:
    """That of a mesh, or of an array or accumulator on one."""
    return getattr(value._mesh if isinstance(value, Resident) else value, "_gpu", None)


class _Gpus:
    def __init__(self) -> None:
        self._cuda = cuda = backend_for("cuda").xp.cuda
        try:
            self.count = cuda.runtime.getDeviceCount()
            # A thread has a context once it has chosen a GPU, or has used one.
            has_chosen = bool(cuda.driver.ctxGetCurrent())
        except cuda.runtime.CUDARuntimeError as error:
            raise RuntimeError(f'device "cuda" needs an NVIDIA GPU and its driver ({error})') from None
        self._usual, self._thread = cuda.runtime.getDevice(), threading.current_thread()
        local_rank = this_launch().local_rank
        if not has_chosen and self._usual == 0 and local_rank is not None:
            # Ranks on one node take its GPUs in turn.
            self._usual = local_rank % self.count
            cuda.Device(self._usual).use()

    def for_a_new_mesh(self) -> int:
        """The current GPU. A new thread starts on GPU 0, which is no choice of the user's."""
        current = self._cuda.runtime.getDevice()
        return self._usual if current == 0 and threading.current_thread() is not self._thread else current

    def __call__(self, call: Call, proceed: Callable[[], object]) -> object:
        """Runs an operation on its operands' GPU."""
        gpu = next((gpu for gpu in map(_gpu_of, call.values()) if gpu is not None), None)
        if gpu is None and not call.operation.name.startswith(("Communicator", "kernel")):
            gpu = self.for_a_new_mesh()
        if gpu is None or gpu == self._cuda.runtime.getDevice():
            return proceed()
        with self._cuda.Device(gpu):
            return proceed()


@cache
def gpus() -> _Gpus:
    """The first mesh on a GPU starts this."""
    found = _Gpus()
    # The later hook is the outer one, and streams belong to a GPU.
    streams()
    if found.count > 1:
        HOOKS.append(found)
    return found
