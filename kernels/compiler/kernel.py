"""Turns plain Python functions into kernels for either target, on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import CellType, FunctionType
from typing import Any

import numpy as np

from ..backend.shapes import ceil_div
from .intrinsics import BLOCK, WARP, Intrinsic

#: A dtype stands for a pointer to it; `int`, `float` and NumPy's scalar types stand for themselves, as
#: does a NamedTuple of ints.
Parameter = np.dtype | type

# Enough blocks to fill a large GPU many times over; kernels loop over any further jobs.
_MAX_BLOCKS = 1 << 16


def fields_of(parameter: Parameter) -> tuple[str, ...]:
    """The names in a NamedTuple. Other parameters have none."""
    return getattr(parameter, "_fields", ())


class Kernel:
    """A function with fixed parameter types. Arrays are passed as the address of their first element."""

    def __init__(self, function: Callable[..., Any], *parameters: Parameter, interleaved: bool = False) -> None:
        self.function, self.parameters = function, parameters
        #: Whether a CPU works on four vectors at once. That hides a long chain's latency, but needs long loops.
        self.interleaved = interleaved

    @cached_property
    def cpu(self) -> Callable[..., Any]:
        from .cpu_target import compile_kernel

        return compile_kernel(self)

    @cached_property
    def gpu(self) -> Callable[..., None]:
        """Called with the number of blocks, then the arguments."""
        from .gpu_target import compile_kernel

        return compile_kernel(self)

    def run(self, teams: int, first: Any, *others: Any) -> None:
        """Runs with up to `teams` teams on the device that holds the array `first`."""
        if isinstance(first, np.ndarray):
            self.cpu(first, *others)
        elif teams:
            self.gpu(min(ceil_div(teams, BLOCK // WARP), _MAX_BLOCKS), first, *others)

    def __repr__(self) -> str:
        return f"{describe(self.function)}{self.parameters}{self.interleaved}"


def describe(value: Any) -> str:
    """Names a function together with all that it closes over."""
    if isinstance(value, np.generic):
        # Its `repr` follows the user's print options.
        return f"{value.dtype}({value.tobytes().hex()})"
    if not isinstance(value, FunctionType):
        return repr(value)
    if hasattr(value, "description"):
        return value.description
    captured = ", ".join(describe(cell.cell_contents) for cell in value.__closure__ or ())
    return f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}[{captured}]"


def link(function: Any, device_function: Callable[[Any], Any], intrinsic: Callable[[str], Any]) -> FunctionType:
    """A copy of `function` that calls a target's version of each function and intrinsic that it names."""

    def translate(value: Any) -> Any:
        if isinstance(value, Intrinsic):
            return intrinsic(value.name)
        return device_function(value) if isinstance(value, FunctionType) else value

    scope = function.__globals__
    names = ("__name__", "__builtins__", *function.__code__.co_names)
    linked = FunctionType(
        function.__code__,
        {name: translate(scope[name]) for name in names if name in scope},
        closure=tuple(CellType(translate(cell.cell_contents)) for cell in function.__closure__ or ()),
    )
    linked.__qualname__ = function.__qualname__
    return linked
