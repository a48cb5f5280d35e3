"""The one entry through which every public operation is called, and where tracing and streams hook in."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Literal, NamedTuple, TypeVar, cast

from ..kernels.backend.float_modes import ieee_mode, is_ieee_mode

#: The same bits from run to run; also on any ranks and layout; also on any CPU or GPU.
Guarantee = Literal["run", "layout", "device"]
Function = TypeVar("Function", bound=Callable[..., Any])


class Operation(NamedTuple):
    name: str
    guarantee: Guarantee
    #: Its sharding rule for a matrix, or the way in which it moves data.
    rule: str
    #: Whether the host may wait for the GPU.
    waits: bool


OPERATIONS: list[Operation] = []
#: `hook(operation, arguments, options, proceed)` runs around each call by the user, and returns `proceed()`.
HOOKS: list[Callable[[Operation, tuple, dict, Callable[[], Any]], Any]] = []

_inside = ContextVar("inside_an_operation", default=False)


def _hooked(described: Operation, function: Callable[..., Any], arguments: tuple, options: dict) -> Any:
    proceed = partial(function, *arguments, **options)
    for hook in HOOKS:
        proceed = partial(hook, described, arguments, options, proceed)
    token = _inside.set(True)
    try:
        return proceed()
    finally:
        _inside.reset(token)


def public(
    guarantee: Guarantee = "device", rule: object = "composite", waits: bool = False, name: str = ""
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        described = Operation(name or function.__qualname__.strip("_"), guarantee, str(rule), waits)
        OPERATIONS.append(described)

        @wraps(function)
        def entry(*arguments: Any, **options: Any) -> Any:
            if not is_ieee_mode():
                with ieee_mode():
                    return entry(*arguments, **options)
            if HOOKS and not _inside.get():
                return _hooked(described, function, arguments, options)
            return function(*arguments, **options)

        return cast(Function, entry)

    return register
