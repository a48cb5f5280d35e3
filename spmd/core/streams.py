"""Which GPU stream operations use, the order between streams, and whether calls wait."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import TYPE_CHECKING

from ..collectives.entry import HOOKS, Call, values_in
from ..kernels.backend.devices import backend_for
from .family import NO_FAMILY, Resident

if TYPE_CHECKING:
    from cupy.cuda import Stream

_waits = ContextVar("each_call_waits", default=False)


def _on_a_gpu(values: Iterable[object]) -> list[Resident]:
    residents = (each for each in values if isinstance(each, Resident))
    return [each for each in residents if each._mesh is None or each._mesh.device == "cuda"]


class _Streams:
    """All work on an array and its views takes its turn on the stream on which the array was made, its home.

    Another stream waits for the home first, and the home for that stream afterwards. CuPy's pool hands freed
    memory only to the home, so no buffer is reused too early either.
    """

    def __init__(self) -> None:
        self._current = backend_for("cuda").xp.cuda.get_current_stream
        #: The home of arrays that name none.
        self._first = self._current()
        self._has_seen_others = False

    def other_homes(self, residents: Iterable[Resident]) -> Collection[Stream]:
        homes = {home.ptr: home for each in residents for home in each._family.homes or [self._first]}
        homes.pop(self._current().ptr, None)
        return homes.values()

    def __call__(self, call: Call, proceed: Callable[[], object]) -> object:
        stream = self._current()
        if stream is self._first and not self._has_seen_others:
            result = proceed()
        else:
            self._has_seen_others = True
            result = self._in_order(stream, _on_a_gpu(call.values()), proceed)
        if _waits.get():
            stream.synchronize()
        return result

    def _in_order(self, stream: Stream, operands: list[Resident], proceed: Callable[[], object]) -> object:
        homes, waiting = self.other_homes(operands), [each for each in operands if each._awaits_memory()]
        for home in homes:
            stream.wait_event(home.record())
        try:
            result = proceed()
        finally:
            for home in homes:
                home.wait_event(stream.record())
        for each in waiting:
            if each._has_memory():
                each._own_family().homes = (stream,)
        families = [each._family for each in operands if each._family is not NO_FAMILY]
        for each in _on_a_gpu(values_in([result])):
            if any(each is operand for operand in operands):
                continue
            family = each._own_family()
            if family not in families:
                family.homes = (stream,)
            elif getattr(each, "_source", None) and stream not in family.homes:
                # A remote view's copy comes from this stream's pool.
                family.homes = (*(family.homes or [self._first]), stream)
        return result


@cache
def streams() -> _Streams:
    """The first mesh on a GPU starts this."""
    HOOKS.append(hook := _Streams())
    return hook


def wait_for_homes(array: Resident) -> None:
    """Lets the current stream use the array's block."""
    for home in streams().other_homes([array]):
        backend_for("cuda").xp.cuda.get_current_stream().wait_event(home.record())


def _uses_gpu() -> bool:
    return "cupy" in sys.modules and backend_for("cuda").xp.cuda.is_available()


@contextmanager
def policy(stream: Stream | None = None, sync: bool | None = None) -> Iterator[None]:
    """Sets how GPU work is enqueued within a `with` block. Work on the CPU is not affected.

    Parameters
    ----------
    stream
        The CuPy stream to use. Work on an array stays in order across streams. By default the current stream.
    sync
        Whether each call waits until its work is done. By default as outside the block, where at first none does.

    Examples
    --------
    >>> with spmd.policy(sync=True):
    ...     x = spmd.ones(3) * 2
    >>> spmd.print(x)
    [2. 2. 2.]
    """
    if stream is not None and not hasattr(stream, "wait_event"):
        raise TypeError(f"stream must be a CuPy stream, not {type(stream).__name__}")
    if sync and _uses_gpu():
        streams()
    token = _waits.set(_waits.get() if sync is None else sync)
    try:
        with stream or nullcontext():
            yield
    finally:
        _waits.reset(token)


def synchronize() -> None:
    """Waits until this rank's GPU has done all that was enqueued. Without a GPU there is nothing to wait for.

    Examples
    --------
    >>> x = spmd.ones(1000) * 2
    >>> spmd.synchronize()  # Before a clock is read, for instance.
    """
    if _uses_gpu():
        backend_for("cuda").xp.cuda.Device().synchronize()
