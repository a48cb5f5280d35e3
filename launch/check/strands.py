"""Names each thread and each task of a thread pool, so that its operations line up between ranks and between runs.

A *strand* is the main program, a thread or such a task. Its name says who started it, not when it ran.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Protocol

_local = threading.local()


class Observer(Protocol):
    """What is told of a strand's operations, and of those of the strands that it starts."""

    @property
    def is_active(self) -> bool: ...

    @property
    def around(self) -> Callable[..., object]:
        """Runs an operation of a strand."""

    @property
    def settled(self) -> Callable[..., None]:
        """Takes a pending result that has got its value."""


class Strand:
    def __init__(self, tracer: Observer, path: tuple[tuple[int, str, int], ...] = ()) -> None:
        #: For this strand and each before it: how many operations its starter had made, its function, and its number.
        self.tracer, self.path = tracer, path
        self._name = "".join(f"thread {function} {number}: " for _, function, number in path)
        self._counts: Counter[str] = Counter()

    @property
    def operations(self) -> int:
        return self._counts[""]

    def key(self, sequence: str = "") -> str:
        """That of the next event in a sequence, by default the operations'."""
        return f"{self._name}{sequence}#{self._counts[sequence] + 1}"

    def take_key(self, sequence: str = "") -> str:
        key = self.key(sequence)
        self._counts[sequence] += 1
        return key

    def starting[**Parameters, Result](
        self, function: Callable[Parameters, Result], name: str
    ) -> Callable[Parameters, Result]:
        self._counts[f"thread {name}"] += 1
        child = Strand(self.tracer, (*self.path, (self.operations, name, self._counts[f"thread {name}"])))

        def run(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
            with following(child):
                return function(*arguments, **options)

        return run


def current_strand() -> Strand | None:
    return getattr(_local, "strand", None)


def follow(strand: Strand | None) -> None:
    _local.strand = strand


@contextmanager
def following(strand: Strand) -> Iterator[None]:
    before = current_strand()
    follow(strand)
    try:
        yield
    finally:
        follow(before)


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


@cache
def follow_new_threads() -> None:
    usual_start, usual_submit = threading.Thread.start, ThreadPoolExecutor.submit

    def start(thread: threading.Thread) -> None:
        if strand := current_strand():
            name = _name_of(getattr(thread, "_target", None) or type(thread))
            thread.run = strand.starting(thread.run, name)  # type: ignore[method-assign]
        usual_start(thread)

    def submit[**Parameters, Result](
        pool: ThreadPoolExecutor,
        function: Callable[Parameters, Result],
        /,
        *arguments: Parameters.args,
        **options: Parameters.kwargs,
    ) -> Future[Result]:
        if strand := current_strand():
            function = strand.starting(function, _name_of(function))
        return usual_submit(pool, function, *arguments, **options)

    threading.Thread.start, ThreadPoolExecutor.submit = start, submit  # type: ignore[assignment, method-assign]
