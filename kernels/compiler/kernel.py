"""Turns plain Python functions into kernels for either target, on first use."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np

from ..backend.devices import Array, Scalar
from ..backend.shapes import ceil_div
from .intrinsics import BLOCK, WARP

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

    def __init__(self, function: Callable[..., object], *parameters: Parameter, interleaved: bool = False) -> None:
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

    def run(self, teams: int, first: Array, *others: Array | Scalar | tuple[int, ...]) -> None:
        """Runs with up to `teams` teams on the device that holds the array `first`."""
        if isinstance(first, np.ndarray):
            self.cpu(first, *others)
        elif teams:
            self.gpu(min(ceil_div(teams, BLOCK // WARP), _MAX_BLOCKS), first, *others)

    def __repr__(self) -> str:
        return f"{describe(self.function)}{self.parameters}{self.interleaved}"


class CallableFromNumba:
    """Users' `numba.njit` code can call it, and gets `function(key, index, draw)`."""

    function: Callable[..., object]

    @property
    def _numba_type_(self) -> object:
        from .numba_calls import numba_type_of

        return numba_type_of(self.function)


def describe(value: object) -> str:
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
