"""The one entry through which every public operation is called, and where tracing and streams hook in."""

from __future__ import annotations

import inspect
import linecache
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal

from ..kernels.backend.float_modes import ieee_mode, is_ieee_mode

#: The same bits from run to run; also on any ranks and layout; also on any CPU or GPU.
Guarantee = Literal["run", "layout", "device"]


@dataclass(frozen=True, eq=False)
class Operation:
    #: Baselines store it, so it never changes.
    name: str
    guarantee: Guarantee
    #: Its sharding rule for a matrix, or the way in which it moves data.
    rule: str
    #: Whether the host may wait for the GPU.
    waits: bool
    function: Callable[..., object]


@dataclass(frozen=True)
class Call:
    operation: Operation
    arguments: tuple[object, ...]
    options: dict[str, object]

    def values(self) -> Iterator[object]:
        return values_in([*self.arguments, *self.options.values()])


def leaves(name: str, value: object, longest: float = float("inf")) -> Iterator[tuple[str, object]]:
    """What nested lists, tuples and dicts of up to `longest` items hold, each with a name such as `name[0]`."""
    if type(value) in (tuple, list, dict) and isinstance(value, tuple | list | dict) and len(value) <= longest:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{name}[{key!r}]", item, longest)
    else:
        yield name, value


def values_in(values: Iterable[object]) -> Iterator[object]:
    return (leaf for value in values for _, leaf in leaves("", value))


OPERATIONS: list[Operation] = []
#: `hook(call, proceed)` runs around each call by the user, and returns `proceed()`. A later hook is further out.
HOOKS: list[Callable[[Call, Callable[[], object]], object]] = []

_inside = ContextVar("inside_an_operation", default=False)


def _hooked(call: Call) -> object:
    proceed = partial(call.operation.function, *call.arguments, **call.options)
    for hook in HOOKS:
        proceed = partial(hook, call, proceed)
    token = _inside.set(True)
    try:
        return proceed()
    finally:
        _inside.reset(token)


def function_from(source: str, module: str, **scope: object) -> Any:
    """The function that `source` defines. Stack traces show it as part of `module`."""
    filename, defined = f"<{module} {zlib.crc32(source.encode()):08x}>", dict[str, object]()
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), {"__name__": module, **scope}, defined)
    (function,) = defined.values()
    return function


# For a function whose arguments all go by position, such as `x[key]`. Packing them would take longer than it does.
_ENTRY_BY_POSITION = """
def entry_by_position({names}):
    if HOOKS or not is_ieee_mode():
        return entry({names})
    return function({names})
"""
_TAKES_MORE = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def entry_to[**Parameters, Result](
    operation: Operation, function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """What users call in place of the operation's `function`."""

    @wraps(function)
    def entry(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if not is_ieee_mode():
            with ieee_mode():
                return entry(*arguments, **options)
        if HOOKS and not _inside.get():
            return _hooked(Call(operation, arguments, options))  # type: ignore[return-value]
        return function(*arguments, **options) if options else function(*arguments)  # type: ignore[call-arg]

    code = function.__code__
    if (
        code.co_posonlyargcount < code.co_argcount + code.co_kwonlyargcount
        or function.__defaults__
        or code.co_flags & _TAKES_MORE
    ):
        return entry
    names = ", ".join(code.co_varnames[: code.co_argcount])
    scope = {"HOOKS": HOOKS, "is_ieee_mode": is_ieee_mode, "entry": entry, "function": function}
    return wraps(function)(function_from(_ENTRY_BY_POSITION.format(names=names), __name__, **scope))


def collective[**Parameters, Result](
    *, guarantee: Guarantee, rule: str, waits: bool = False
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorator for an operation on plain arrays."""

    def register(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        OPERATIONS.append(operation := Operation(function.__qualname__, guarantee, rule, waits, function))
        return entry_to(operation, function)

    return register
