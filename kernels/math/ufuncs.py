"""NumPy's ufuncs and casts on blocks, with bits that do not depend on a block's length, strides or device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from ..backend.devices import Array, module_for, module_of, on_gpu
from ..compiler.generating import generated
from ..compiler.intrinsics import Intrinsic
from ..loops.casts import as_loop_operand, cast, is_aligned
from ..loops.mapping import run_map
from .arithmetic import numpy_arithmetic
from .formulas import FORMULAS, SHORTCUTS

#: Called like a ufunc: with its operands, and optionally a tuple `out`.
BlockFunction = Callable[..., Any]

# IEEE 754 fixes the results of these for real operands.
_FIXED_NAMES = """add subtract multiply divide sqrt square reciprocal negative positive absolute fabs conjugate
    sign copysign signbit floor ceil trunc rint modf frexp ldexp nextafter fmod heaviside floor_divide remainder divmod
    isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not"""
_FIXED = frozenset(_FIXED_NAMES.split())
_FIXED_FOR_COMPLEX = _FIXED - {"multiply", "divide", "sqrt", "square", "reciprocal", "absolute", "sign"}


def formula_for(name: str, dtype: np.dtype) -> Callable[..., Any] | None:
    if name == "reciprocal" and dtype.kind in "iu":
        return numpy_arithmetic(dtype)[name]  # That of zero is a cast of Inf.
    return FORMULAS.get(dtype.char.replace("e", "f"), {}).get(name)


def is_same_on_any_device(ufunc: np.ufunc, dtype: np.dtype) -> bool:
    """Whether the loop of `ufunc` whose first operand has `dtype` has the same bits on every CPU and GPU."""
    fixed = _FIXED_FOR_COMPLEX if dtype.kind == "c" else _FIXED
    return dtype.kind in "biu" or ufunc.__name__ in fixed or formula_for(ufunc.__name__, dtype) is not None


def _loops_can_write(array: Array) -> bool:
    """They go through a bare pointer, which knows no subclass and no read-only flag."""
    is_plain = array.flags.writeable if type(array) is np.ndarray else on_gpu(array)
    return is_plain and is_aligned(array)


def run_function(
    function: Callable[..., Any], dtypes: Sequence[np.dtype], xp: Any, inputs: Sequence[Any], shape: Any, out: Any
) -> Any:
    """Results of `dtypes` from inputs that loops can read, written into those of `out` that are not None."""
    results, in_place = [], False
    for dtype, target in zip(dtypes, out or [None] * len(dtypes)):
        direct = target is not None and target.dtype == dtype and _loops_can_write(target)
        results.append(target if direct else xp.empty(shape, dtype))
        in_place = in_place or (direct and any(target is each for each in inputs))
    run_map(function, results, inputs, SHORTCUTS.get(function), in_place)
    return _delivered(results, out) if out or len(results) > 1 else results[0]


def _delivered(results: Sequence[Array], out: Any) -> Any:
    for result, target in zip(results, out or ()):
        if target is not None and target is not result:
            target[...] = result if target.dtype == result.dtype else cast(result, target.dtype)
    return results[0] if len(results) == 1 else tuple(results)


def common_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    return _broadcast(*[getattr(each, "shape", ()) for each in operands])


_broadcast = lru_cache(maxsize=4096)(np.broadcast_shapes)


def run_kernel(function: Callable[..., Any], loop: Sequence[np.dtype], xp: Any, *operands: Any, out: Any = None) -> Any:
    given = [each for each in out if each is not None] if out else []
    inputs = [as_loop_operand(operand, dtype, given) for operand, dtype in zip(operands, loop)]
    return run_function(function, loop[len(operands) :], xp, inputs, common_shape([*operands, *given]), out)


@cache
def _cupy_routine(name: str, loop: str) -> Callable[..., Any]:
    inputs, outputs = loop.split("->")
    parameters = ", ".join("ab"[: len(inputs)])
    routines = {f"routine{output}": Intrinsic(f"{name} {loop} {output}") for output in range(len(outputs))}
    results = ", ".join(f"{routine}({parameters})" for routine in routines)
    return generated(f"def call({parameters}):\n    return {results}\n", **routines)


def _run_cupy(ufunc: Any, loop: Sequence[np.dtype], *operands: Any, out: Any = None) -> Any:
    """Casts here, since CuPy's own promotion and casts are not always NumPy's."""
    if (
        not out
        and ufunc.nout == 1
        and all([getattr(each, "dtype", None) is dtype for each, dtype in zip(operands, loop)])
    ):
        result = ufunc(*operands)
        return result if result.dtype == loop[-1] else cast(result, loop[-1])
    inputs = [
        # A comparison may hold a Python integer that its dtype cannot.
        operand if type(operand) is int and dtype.kind in "iu" else as_loop_operand(operand, dtype, ())
        for operand, dtype in zip(operands, loop)
    ]
    if out and len(out) == 1 and out[0].dtype == loop[-1]:
        return ufunc(*inputs, out[0])
    computed = ufunc(*inputs)
    results = [
        result if result.dtype == dtype else cast(result, dtype)
        for result, dtype in zip(computed if ufunc.nout > 1 else [computed], loop[ufunc.nin :])
    ]
    return _delivered(results, out)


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
    return _delivered(results, out)


def _through_float32(function: BlockFunction, *operands: Any, out: Any = None) -> Any:
    half = np.dtype(np.float16)
    computed = function(*(as_loop_operand(operand, half, ()) for operand in operands))
    return _delivered([each.astype(half) for each in (computed if type(computed) is tuple else [computed])], out)


def _with_short_exponent(ldexp: BlockFunction, x: Any, exponent: Any, out: Any = None) -> Any:
    """CuPy would drop an exponent's high bits."""
    return ldexp(x, module_of(exponent).clip(exponent, -(1 << 20), 1 << 20), out=out)


@cache
def block_function(ufunc: np.ufunc, loop: tuple[np.dtype, ...], device: str, default_loop: bool) -> BlockFunction:
    """Runs the loop of `ufunc` with these dtypes. `default_loop` says that NumPy would pick it unasked."""
    name, xp = ufunc.__name__, module_for(device)
    if formula := formula_for(name, loop[0]) or (xp is not np and numpy_arithmetic(loop[0]).get(name)):
        if loop[0] == np.float16:
            return partial(_through_float32, block_function(ufunc, (np.dtype("f"),) * len(loop), device, False))
        return partial(run_kernel, formula, loop, xp)
    if xp is np:
        if not is_same_on_any_device(ufunc, loop[0]):
            return partial(_run_contiguous, ufunc, loop)
        return ufunc if default_loop else partial(ufunc, signature=loop, casting="unsafe")
    if not isinstance(getattr(xp, name, None), xp.ufunc):
        raise TypeError(
            f'{name} is not supported on a GPU, since CuPy has no such ufunc: call it on `x.to_device("cpu")`'
        )
    if name.startswith("logical_") and loop[0].kind == "c":
        return partial(_run_cupy, getattr(xp, name), (np.dtype(bool),) * len(loop))
    if name == "ldexp" and loop[1].itemsize == 8:
        return partial(_with_short_exponent, block_function(ufunc, (loop[0], np.dtype("i"), loop[2]), device, False))
    if loop[0].char not in "fF":
        return partial(_run_cupy, getattr(xp, name), loop)
    # CuPy's own kernels flush float32 subnormals, so its code for the element is compiled again.
    codes = "".join(dtype.char for dtype in loop)
    return partial(run_kernel, _cupy_routine(name, f"{codes[: ufunc.nin]}->{codes[ufunc.nin :]}"), loop, xp)
