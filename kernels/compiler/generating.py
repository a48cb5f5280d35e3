"""Device functions whose source is written at run time, since neither compiler takes a variable number of terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import FunctionType

import numpy as np

from .cache import digest
from .intrinsics import Number, fma
from .kernel import describe
from .sources import add_source

#: By description, so that the same source is compiled once in a process.
_functions: dict[str, FunctionType] = {}


def generated(source: str, **scope: object) -> FunctionType:
    """The one function that `source` defines, with `scope` as its globals."""
    description = digest(source + "".join(f"{name}={describe(value)};" for name, value in scope.items()))
    if description in _functions:
        return _functions[description]
    filename = f"<spmd kernel {description}>"
    add_source(filename, source)
    defined: dict[str, FunctionType] = {}
    exec(compile(source, filename, "exec"), {"__name__": __name__, "np": np, **scope}, defined)
    (function,) = defined.values()
    function.description = f"{function.__name__} {description}"  # type: ignore[attr-defined]
    return _functions.setdefault(description, function)


def polynomial(coefficients: Sequence[float], kind: type = np.float64) -> Callable[[Number], Number]:
    """Horner's rule with fused multiply-adds."""
    value = f"c{len(coefficients) - 1}"
    for degree in reversed(range(len(coefficients) - 1)):
        value = f"fma(x, {value}, c{degree})"
    constants = {f"c{degree}": kind(coefficient) for degree, coefficient in enumerate(coefficients)}
    return generated(f"def polynomial(x):\n    return {value}\n", fma=fma, **constants)


def table(entries: Sequence[int]) -> Callable[[int], int]:
    cases = "".join(f"    if index == {index}:\n        entry = {entry}\n" for index, entry in enumerate(entries))
    return generated(f"def look_up(index):\n    entry = 0\n{cases}    return entry\n")
