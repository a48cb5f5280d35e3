"""NumPy's ufuncs on blocks, with bits that do not depend on a block's length, strides or device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from math import prod

import numpy as np

from ..backend.devices import Array, Scalar, backend_for
from ..backend.formats import FLOAT32, format_of, loaded_as
from ..loops.casts import as_loop_operand
from ..loops.map_loop import ScalarFunction
from .arithmetic import numpy_arithmetic
from .calls import BlockFunction, Loop, Outs, Results, as_block_function, common_shape, delivered
from .cupy_ufuncs import cupy_function
from .formulas import FORMULAS, next_float16

# IEEE 754 fixes the results of these for real operands.
_FIXED_NAMES = """add subtract multiply divide sqrt square reciprocal negative positive absolute fabs conjugate
    sign copysign signbit floor ceil trunc rint modf frexp ldexp nextafter fmod heaviside floor_divide remainder divmod
    isnan isinf isfinite
    equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor logical_not"""
_FIXED = frozenset(_FIXED_NAMES.split())
_FIXED_FOR_COMPLEX = _FIXED - {"multiply", "divide", "sqrt", "square", "reciprocal", "absolute", "sign"}


def formula_for(name: str, dtype: np.dtype) -> ScalarFunction | None:
    if name == "reciprocal" and dtype.kind in "iu":
        return numpy_arithmetic(dtype)[name]  # That of zero is a cast of Inf.
    return FORMULAS.get(loaded_as(dtype).char, {}).get(name)


def is_same_on_any_device(ufunc: np.ufunc, dtype: np.dtype) -> bool:
    """Whether the loop of `ufunc` whose first operand has `dtype` has the same bits on every CPU and GPU."""
    fixed = _FIXED_FOR_COMPLEX if dtype.kind == "c" else _FIXED
    return dtype.kind in "biu" or ufunc.__name__ in fixed or formula_for(ufunc.__name__, dtype) is not None


def _run_contiguous(ufunc: np.ufunc, loop: Sequence[np.dtype], *operands: Array | Scalar, out: Outs = None) -> Results:
    """NumPy picks its implementation of these by stride, overlap and length, so it always gets the same."""
    shape = common_shape(operands)
    flat: list[Array | Scalar] = []
    for operand, dtype in zip(operands, loop):
        if not isinstance(operand, np.ndarray):
            flat.append(operand)
            continue
        whole = operand if operand.shape == shape else np.broadcast_to(operand, shape)
        values = np.ascontiguousarray(whole, dtype).reshape(-1)
        # A lone element would count as a scalar, for which there are shortcuts such as `x ** 0.5`.
        flat.append(values.repeat(2) if values.size == 1 else values)
    computed = ufunc(*flat, signature=tuple(loop))
    results = [each.ravel()[: prod(shape)].reshape(shape) for each in (computed if ufunc.nout > 1 else [computed])]
    return delivered(results, out)


def _through_float32(function: BlockFunction, narrow: np.dtype, *operands: Array | Scalar, out: Outs = None) -> Results:
    computed = function(*(as_loop_operand(operand, narrow, ()) for operand in operands))
    return delivered([each.astype(narrow) for each in (computed if isinstance(computed, tuple) else [computed])], out)


@cache
def block_function(ufunc: np.ufunc, loop: Loop, device: str, default_loop: bool) -> BlockFunction:
    """Runs the loop of `ufunc` with these dtypes. `default_loop` says that NumPy would pick it unasked."""
    backend, dtype = backend_for(device), loop[0]
    if ufunc is np.nextafter and dtype == np.float16:
        return partial(_through_float32, as_block_function(next_float16, (FLOAT32,) * len(loop), backend.xp), dtype)
    formula = formula_for(ufunc.__name__, dtype)
    if formula is None and backend.is_gpu:
        formula = numpy_arithmetic(dtype).get(ufunc.__name__)
    if formula and dtype.kind == "f" and not format_of(dtype).is_native:
        return partial(_through_float32, block_function(ufunc, (FLOAT32,) * len(loop), device, False), dtype)
    if formula:
        return as_block_function(formula, loop, backend.xp)
    if backend.is_gpu:
        return cupy_function(ufunc.__name__, loop, ufunc.nin)
    if not is_same_on_any_device(ufunc, dtype):
        return partial(_run_contiguous, ufunc, loop)
    return ufunc if default_loop else partial(ufunc, signature=loop, casting="unsafe")
