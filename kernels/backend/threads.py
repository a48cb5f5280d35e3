"""Spreads large CPU work over a rank's cores. Exact results make the split invisible."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import cache
from math import prod
from typing import TYPE_CHECKING

from .config import threads_asked_for
from .launchers import this_launch
from .shapes import Box, ceil_div

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor


#: Handing work to a thread costs about as much as a tenth of this many elements.
ELEMENTS_FOR_A_THREAD = 1 << 18


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def thread_count() -> int:
    """Unless told, a rank among others takes no more than one core."""
    return threads_asked_for() or (1 if this_launch().least_size > 1 else usable_cores())


@cache
def _pool() -> ThreadPoolExecutor:
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and most ranks have one thread

    return ThreadPoolExecutor(thread_count() - 1, "spmd")


# A forked child has none of the pool's threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


def shares(shape: Sequence[int], axes: Sequence[int], cost: int = 1) -> list[Box]:
    """Boxes for two or more threads, cut along one of `axes`, by preference the first; or none."""
    count = min(prod(shape) * cost // ELEMENTS_FOR_A_THREAD, thread_count())
    if count < 2 or not axes:
        return []
    axis = next(
        (axis for axis in axes if shape[axis] % count == 0 or shape[axis] > 8 * count), max(axes, key=shape.__getitem__)
    )
    step, whole = ceil_div(shape[axis], count), [slice(0, length) for length in shape]
    parts = [slice(start, min(start + step, shape[axis])) for start in range(0, shape[axis], step)]
    return [(*whole[:axis], part, *whole[axis + 1 :]) for part in parts] if len(parts) > 1 else []


def in_threads[Result](function: Callable[[Box], Result], boxes: Sequence[Box]) -> list[Result]:
    """`function` must not itself call this."""
    others = [_pool().submit(copy_context().run, function, box) for box in boxes[1:]]
    try:
        return [function(boxes[0]), *(other.result() for other in others)]
    finally:
        for other in others:
            other.exception()  # waits for it, without raising
