"""Gives `cupyx.jit` a kernel, with the functions and intrinsics that it names."""

from __future__ import annotations

from functools import cache
from types import CellType, FunctionType

from cupyx.jit import _builtin_funcs, _compile
from cupyx.jit._compile import Environment
from cupyx.jit._internal_types import Constant, Data

from ..intrinsics import BLOCK, Intrinsic
from ..kernel import Kernel
from .builtins import Builtin, intrinsic
from .preamble import with_preamble
from .values import VOID, cuda_type, hashable


def _linked(function: FunctionType) -> FunctionType:
    """A copy of `function` that calls the GPU's version of each function and intrinsic that it names."""

    def translate(value: object) -> object:
        if isinstance(value, Intrinsic):
            return intrinsic(value.name)
        return _device_function(value) if isinstance(value, FunctionType) else value

    scope = function.__globals__
    names = ("__name__", "__builtins__", *function.__code__.co_names)
    linked = FunctionType(
        function.__code__,
        {name: translate(scope[name]) for name in names if name in scope},
        closure=tuple(CellType(translate(cell.cell_contents)) for cell in function.__closure__ or ()),
    )
    linked.__qualname__ = function.__qualname__
    return linked


@cache
def _device_function(function: FunctionType) -> Builtin:
    linked = _linked(function)

    def emit(env: Environment, *arguments: Data | Constant) -> Data:
        values = [Data.init(argument, env) for argument in arguments]
        ctypes = tuple(hashable(value.ctype) for value in values)
        name, result = _compile._transpile_func_obj(
            linked, ["__device__", "__forceinline__"], "numpy", ctypes, None, env.generated
        )
        return Data(f"{name}({', '.join(value.code for value in values)})", result)

    return Builtin(emit)


def offer(name: object, function: FunctionType) -> None:
    """Lets the user's own `cupyx.jit` kernels call `name`."""
    _builtin_funcs.builtin_functions_dict[name] = _device_function(function)


def transpiled(kernel: Kernel) -> tuple[str, str, tuple[str, ...]]:
    """The kernel's name, its whole source, and the options that CuPy wants for it."""
    attributes = ['extern "C"', "__global__", f"__launch_bounds__({BLOCK})"]
    result = _compile.transpile(_linked(kernel.function), attributes, "numpy", map(cuda_type, kernel.parameters), VOID)
    return result.func_name, with_preamble(result.code), result.options
