"""The operations on sharded arrays, by what they stand in for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..collectives.entry import Function, public

#: By NumPy function, or by name where only a method does the job.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def operation(*stands_for: Any, **description: Any) -> Callable[[Function], Function]:
    """The description is that of `public`."""

    def register(function: Function) -> Function:
        entry = public(**description)(function)
        IMPLEMENTATIONS.update(dict.fromkeys(stands_for, entry))
        return entry

    return register
