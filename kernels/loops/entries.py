"""Kernels as plain functions of their arguments, for launches that are remembered."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ..backend.devices import Backend
from ..compiler.kernel import Kernel


def entry_of(kernel: Kernel, backend: Backend, teams: int) -> Callable[..., object]:
    """Runs the kernel with up to so many teams. On a CPU it is the compiled code itself."""
    if backend.is_gpu:
        return partial(kernel.run, teams)
    return kernel.cpu
