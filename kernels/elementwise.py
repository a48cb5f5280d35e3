"""NumPy's ufuncs and casts on blocks, with bits that do not depend on a block's length, strides or device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from .devices import Array, as_real, module_for, module_of, on_gpu
from .formulas import FORMULAS
from .intrinsics import Intrinsic, Number
from .mapping import run_map

#: Called like a ufunc: with its operands, and optionally a tuple `out`.
BlockFunction = Callable[..., Any]

# IEEE 754 fixes the results of these for real operands.
_FIXED_NAMES = """add subtract multiply divide sqrt square reciprocal negative positive absolute fabs conjugate
    sign copysign signbit floor ceil trunc rint modf frexp ldexp nextafter fmod heaviside isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not"""
_FIXED = frozenset(_FIXED_NAMES.split())
_FIXED_FOR_COMPLEX = _FIXED - {"multiply", "divide", "sqrt", "square", "reciprocal", "absolute", "sign"}


def is_same_on_any_device(ufunc: np.ufunc, kind: str) -> bool:
    """Whether a loop of `ufunc` for dtypes of this kind has the same bits on every CPU and GPU."""
    fixed = _FIXED_FOR_COMPLEX if kind == "c" else _FIXED
    return kind in "biu" or ufunc.__name__ in fixed or (kind, ufunc.__name__) in FORMULAS


@cache
def _conversion(dtype: np.dtype) -> Callable[[Number, Number], Number]:
    target, truth = dtype.type, dtype.kind == "b"

    def convert(a: Number, unused: Number) -> Number:
        if truth:
            return a != 0
        return target(a)

    return convert


def cast(array: Array, dtype: np.dtype) -> Array:
    """`array.astype(dtype)`, except that a GPU keeps float32 subnormals."""
    source = array.dtype
    if not on_gpu(array) or source == dtype or not {source.char, dtype.char} & set("fF"):
        return array.astype(dtype)
    if source.kind in "biu" or dtype.kind in "iu" or "e" in (source.char, dtype.char):
        return array.astype(dtype)
    xp = module_of(array)
    if source.kind == "c" and dtype.kind != "c":
        return cast(as_real(array), dtype).any(axis=-1) if dtype.kind == "b" else cast(array.real, dtype)
    out = (xp.zeros if dtype.kind == "c" else xp.empty)(array.shape, dtype)
    target = as_real(out) if source.kind == "c" else out.real
    run_map(_conversion(target.dtype), target, [as_real(array) if source.kind == "c" else array])
    return out


def contiguous(array: Array, dtype: np.dtype) -> Array:
    """The values in `dtype` and in C order, copied only if need be."""
    if on_gpu(array) and array.dtype != dtype:
        array = cast(array, dtype)
    return module_of(array).asarray(array, dtype, order="C")


def _as_loop_operand(operand: Any, dtype: np.dtype, outs: Sequence[Array]) -> Any:
    if isinstance(operand, int | float | complex | np.generic):
        return np.asarray(operand, dtype)[()]
    xp = module_of(operand)
    if operand.dtype != dtype or any(stride % dtype.itemsize for stride in operand.strides):
        return cast(operand, dtype)
    # Reading an element just before it is overwritten is safe; any other overlap is not.
    return operand.copy() if any(out is not operand and xp.may_share_memory(out, operand) for out in outs) else operand


def _run_kernels(
    functions: Sequence[Callable[..., Any]], loop: Sequence[np.dtype], device: str, *operands: Any, out: Any = None
) -> Any:
    xp = module_for(device)
    given = [each for each in out or () if each is not None]
    shape = np.broadcast_shapes(*(getattr(each, "shape", ()) for each in (*operands, *given)))
    inputs = [_as_loop_operand(operand, dtype, given) for operand, dtype in zip(operands, loop)]
    results = []
    for function, dtype, target in zip(functions, loop[len(operands) :], out or [None] * len(functions)):
        direct = len(functions) == 1 and target is not None and target.dtype == dtype
        direct = direct and not any(stride % dtype.itemsize for stride in target.strides)
        result = target if direct else xp.empty(shape, dtype)
        run_map(function, result, inputs)
        results.append(result)
    for result, target in zip(results, out or ()):
        if target is not None and target is not result:
            target[...] = result if target.dtype == result.dtype else cast(result, target.dtype)
    return results[0] if len(results) == 1 else tuple(results)


@cache
def _cupy_routine(name: str, loop: str, output: int) -> Callable[[Number, Number], Number]:
    routine = Intrinsic(f"{name} {loop} {output}")

    def call(a: Number, b: Number) -> Number:
        return routine(a, b)

    return call


def _run_cupy(ufunc: Any, loop: Sequence[np.dtype], *operands: Any, out: Any = None) -> Any:
    """Casts here, since CuPy's own promotion and casts are not always NumPy's."""
    inputs = [
        # A comparison may hold a Python integer that its dtype cannot.
        operand if type(operand) is int and dtype.kind in "iu" else _as_loop_operand(operand, dtype, ())
        for operand, dtype in zip(operands, loop)
    ]
    if out and len(out) == 1 and out[0].dtype == loop[-1]:
        return ufunc(*inputs, out[0])
    computed = ufunc(*inputs)
    results = [
        result if result.dtype == dtype else cast(result, dtype)
        for result, dtype in zip(computed if ufunc.nout > 1 else [computed], loop[ufunc.nin :])
    ]
    for result, target in zip(results, out or ()):
        if target is not None:
            target[...] = cast(result, target.dtype)
    return results[0] if len(results) == 1 else tuple(results)


def _run_contiguous(ufunc: np.ufunc, loop: Sequence[np.dtype], *operands: Any, out: Any = None) -> Any:
    """NumPy picks its implementation of these by stride, overlap and length, so it always gets the same."""
    shape = np.broadcast_shapes(*map(np.shape, operands))
    flat = []
    for operand, dtype in zip(operands, loop):
        if not isinstance(operand, np.ndarray):
            flat.append(operand)
            continue
        values = np.ascontiguousarray(np.broadcast_to(operand, shape), dtype).reshape(-1)
        # A lone element would count as a scalar, for which there are shortcuts such as `x ** 0.5`.
        flat.append(values.repeat(2) if values.size == 1 else values)
    computed = ufunc(*flat, signature=tuple(loop))
    results = [np.ravel(each)[: prod(shape)].reshape(shape) for each in (computed if ufunc.nout > 1 else [computed])]
    for result, target in zip(results, out or ()):
        if target is not None:
            np.copyto(target, result, casting="unsafe")
    return results[0] if len(results) == 1 else tuple(results)


def _through_float32(function: BlockFunction, *operands: Any, out: Any = None) -> Any:
    half = np.dtype(np.float16)
    result = function(*(_as_loop_operand(operand, half, ()) for operand in operands)).astype(half)
    if out:
        out[0][...] = result
    return result


@cache
def block_function(ufunc: np.ufunc, loop: tuple[np.dtype, ...], device: str, default_loop: bool) -> BlockFunction:
    """Runs the loop of `ufunc` with these dtypes. `default_loop` says that NumPy would pick it unasked."""
    name, kind = ufunc.__name__, loop[0].kind
    if formula := FORMULAS.get((kind, name)):
        if loop[0] == np.float16:
            return partial(_through_float32, block_function(ufunc, (np.dtype("f"),) * 3, device, False))
        return partial(_run_kernels, [formula], loop, device)
    if device == "cpu":
        if not is_same_on_any_device(ufunc, kind):
            return partial(_run_contiguous, ufunc, loop)
        return ufunc if default_loop else partial(ufunc, signature=loop, casting="unsafe")
    cupy = module_for(device)
    if not isinstance(getattr(cupy, name, None), cupy.ufunc):
        raise TypeError(f"{name} is not supported on a GPU, since CuPy has no such ufunc")
    if loop[0].char not in "fF":
        return partial(_run_cupy, getattr(cupy, name), loop)
    # CuPy's own kernels flush float32 subnormals, so its code for the element is compiled again.
    codes = "".join(dtype.char for dtype in loop)
    signature = f"{codes[: ufunc.nin]}->{codes[ufunc.nin :]}"
    return partial(_run_kernels, [_cupy_routine(name, signature, output) for output in range(ufunc.nout)], loop, device)
