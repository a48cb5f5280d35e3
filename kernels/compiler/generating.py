"""Device functions whose source is written at run time, since neither compiler takes a variable number of terms."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .cache import digest
from .intrinsics import Number, fma
from .kernel import describe

#: By description, so that the same source is compiled once in a process.
_functions: dict[str, Callable[..., Any]] = {}


def generated(source: str, **scope: Any) -> Callable[..., Any]:
    """The one function that `source` defines, with `scope` as its globals."""
    description = digest(source + "".join(f"{name}={describe(value)};" for name, value in scope.items()))
    if description in _functions:
        return _functions[description]
    filename = f"<spmd kernel {description}>"
    # `cupyx.jit` reads a function's source. An entry with no time stamp stays in this cache.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), {"__name__": __name__, "np": np, **scope}, defined)
    (function,) = defined.values()
    function.description = f"{function.__name__} {description}"
    return _functions.setdefault(description, function)


def polynomial(coefficients: Sequence[float], kind: type = np.float64) -> Callable[[Number], Number]:
    """Horner's rule with fused multiply-adds."""
    value = f"c{len(coefficients) - 1}"
    for degree in reversed(range(len(coefficients) - 1)):
        value = f"fma(x, {value}, c{degree})"
    constants = {f"c{degree}": kind(coefficient) for degree, coefficient in enumerate(coefficients)}
    return generated(f"def polynomial(x):\n    return {value}\n", fma=fma, **constants)


def table(entries: Sequence[int]) -> Callable[[int], int]:
    """Gives 0 outside the table."""
    # Compilers make a lookup of early returns, where assignments become a long chain of selects.
    cases = "".join(f"    if index == {index}:\n        return {entry}\n" for index, entry in enumerate(entries))
    return generated(f"def look_up(index):\n{cases}    return 0\n")
