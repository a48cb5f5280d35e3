"""Which GPU stream operations use, the order between streams, and whether calls wait."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

from ..collectives.entry import HOOKS, Operation
from ..kernels.backend.devices import module_for

_waits = ContextVar("each_call_waits", default=False)


def _ordered(values: Any) -> Iterator[Any]:
    """The arrays and accumulators on a GPU, which have a home stream."""
    for value in values:
        if type(value) in (tuple, list, dict):
            yield from _ordered(value.values() if type(value) is dict else value)
        elif hasattr(type(value), "_stream") and value._mesh and value._mesh.device == "cuda":
            # A pending array and its views get their values together, whichever of them is named.
            while hasattr(getattr(value, "_pending", None), "base"):
                value = value._pending.base
            family = [value]
            for member in family:
                views = (each() for each in getattr(getattr(member, "_pending", None), "views", ()))
                family += [view for view in views if view is not None]
            yield from family


class _Streams:
    """All work on an array takes its turn on the stream on which the array was made, its home.

    Another stream waits for the home first, and the home for that stream afterwards. CuPy's pool hands freed
    memory only to the home, so no buffer is reused too early either.
    """

    def __init__(self) -> None:
        self._current = module_for("cuda").cuda.get_current_stream
        #: The home of arrays that name none.
        self._first = self._current()
        self._has_seen_others = False

    def home(self, value: Any) -> Any:
        return value._stream or self._first

    def __call__(self, described: Operation, arguments: tuple, options: dict, proceed: Callable[[], Any]) -> Any:
        stream = self._current()
        if stream is self._first and not self._has_seen_others:
            result = proceed()
        else:
            self._has_seen_others = True
            result = self._in_order(stream, [*arguments, *options.values()], proceed)
        if _waits.get():
            stream.synchronize()
        return result

    def _in_order(self, stream: Any, arguments: list[Any], proceed: Callable[[], Any]) -> Any:
        operands = list(_ordered(arguments))
        # A pending result and an accumulator get new memory from this very call.
        renewed = [each for each in operands if getattr(each, "_pending", True)]
        homes = {home.ptr: home for home in map(self.home, operands) if home.ptr != stream.ptr}.values()
        for home in homes:
            stream.wait_event(home.record())
        try:
            result = proceed()
        finally:
            for home in homes:
                home.wait_event(stream.record())
        for each in _ordered([result]):
            if getattr(each, "_pending", None) and any(each is other for other in operands):
                continue
            base = next((other for other in operands if each is other or _share_memory(each, other)), None)
            each._stream = stream if base is None or any(base is other for other in renewed) else self.home(base)
        for each in (*renewed, *(each for each in _ordered(arguments) if not any(each is other for other in operands))):
            each._stream = stream if not getattr(each, "_pending", None) else each._stream
        return result


def _share_memory(one: Any, other: Any) -> bool:
    storages = getattr(one, "_storage", None), getattr(other, "_storage", None)
    return bool(storages[0] and storages[1] and storages[0].relatives is storages[1].relatives)


@cache
def streams() -> _Streams:
    """The first mesh on a GPU starts this."""
    HOOKS.append(hook := _Streams())
    return hook


def wait_for_home(array: Any) -> None:
    """Lets the current stream use the array's block."""
    home, current = streams().home(array), module_for("cuda").cuda.get_current_stream()
    if home.ptr != current.ptr:
        current.wait_event(home.record())


def _uses_gpu() -> bool:
    return "cupy" in sys.modules and module_for("cuda").cuda.is_available()


@contextmanager
def policy(stream: Any = None, sync: bool | None = None) -> Iterator[None]:
    """Within a `with` block, GPU work goes to this CuPy stream, and with `sync` each call waits for its work."""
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
    """Waits until this rank's GPU has done all that was enqueued. Without a GPU there is nothing to wait for."""
    if _uses_gpu():
        module_for("cuda").cuda.Device().synchronize()
