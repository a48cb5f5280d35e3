"""The operations on sharded arrays, each with its guarantee."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, TypeVar

#: The same bits from run to run; also on any ranks and layout; also on any CPU or GPU.
Guarantee = Literal["run", "layout", "device"]
Function = TypeVar("Function", bound=Callable[..., Any])

#: By the NumPy function that they stand in for, or by name where only a method does the job.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}
GUARANTEES: dict[str, Guarantee] = {}


def operation(*stands_for: Any, guarantee: Guarantee) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        GUARANTEES[function.__name__.rstrip("_")] = guarantee
        IMPLEMENTATIONS.update(dict.fromkeys(stands_for, function))
        return function

    return register


def unsupported(name: str) -> TypeError:
    return TypeError(f"{name} is not supported on sharded arrays: use `.local`, or `.gather()` the array first")
