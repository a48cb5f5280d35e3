"""Sets BLAS up for spmd's own products, and leaves it as it was for the user's."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import TYPE_CHECKING

from ..backend import threads
from ..backend.devices import Array, backend_for, module_of, on_gpu
from ..backend.float_modes import GuaranteeError

if TYPE_CHECKING:
    from threadpoolctl import LibController

_CUBLAS_DEFAULT_MATH = 0
#: BLAS has one thread count for the whole process.
_changing_threads = threading.Lock()


@cache
def _libraries() -> list[LibController]:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas").lib_controllers


def _thread_count() -> int:
    """BLAS's threads spin while they wait, so more of them than cores would crawl."""
    return min(threads.thread_count(), threads.usable_cores())


@contextmanager
def _with_the_ranks_threads() -> Iterator[None]:
    with _changing_threads:
        users_counts = [library.get_num_threads() for library in _libraries()]
        for library in _libraries():
            library.set_num_threads(_thread_count())
        try:
            yield
        finally:
            for library, count in zip(_libraries(), users_counts):
                library.set_num_threads(count)


@contextmanager
def _with_true_doubles() -> Iterator[None]:
    """cuBLAS can emulate doubles with fewer bits, for which the error bounds of exact products do not hold."""
    if os.environ.get("CUBLAS_EMULATE_DOUBLE_PRECISION", "").strip() not in ("", "0"):
        raise GuaranteeError("an exact matrix product needs true doubles: unset CUBLAS_EMULATE_DOUBLE_PRECISION")
    cuda = backend_for("cuda").xp.cuda
    handle = cuda.device.get_cublas_handle()
    users_mode = cuda.cublas.getMathMode(handle)
    cuda.cublas.setMathMode(handle, _CUBLAS_DEFAULT_MATH)
    try:
        yield
    finally:
        cuda.cublas.setMathMode(handle, users_mode)


def _setting_for(array: Array) -> AbstractContextManager[None]:
    if on_gpu(array):
        return _with_true_doubles()
    if _changing_threads.locked() or any(each.get_num_threads() != _thread_count() for each in _libraries()):
        return _with_the_ranks_threads()
    return nullcontext()


def blas_product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b` in IEEE arithmetic, in any order."""
    with _setting_for(a):
        return module_of(a).matmul(a, b, out=out)
