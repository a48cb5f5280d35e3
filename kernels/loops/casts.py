"""Casts with the same bits on every device, and blocks in the form that loops read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..backend.devices import Array, Scalar, as_real, backend_of, module_of
from ..backend.formats import HALF, SINGLE, format_of, loaded_as
from ..compiler.intrinsics import Number, fabs
from .mapping import run_map

_SCALARS = (int, float, complex, np.generic)


@cache
def conversion(source: np.dtype, target: np.dtype) -> Callable[[Number], Number]:
    """A float that is NaN or out of an integer's range gives what an x86 processor gives, on any device."""
    kind, is_truth = target.type, target.kind == "b"
    truncates, is_uint64 = source.kind == "f" and target.kind in "iu", target == np.uint64
    limit = 2.0**63 if target.itemsize == 8 or target == np.uint32 else 2.0**31

    def convert(a: Number) -> Number:
        if is_truth:
            return a != 0
        if truncates:
            value = np.float64(a)
            if is_uint64:
                value = value - 2.0**64 if value >= limit else value
            return kind(np.int64(value if fabs(value) < limit else -limit))
        return kind(a)

    return convert


def _may_meet_subnormals(source: np.dtype, target: np.dtype) -> bool:
    """Whether a cast computes with float32 subnormals. To float16 they are zero anyway."""
    if source == target or source.kind not in "fc":
        return False
    formats = [format_of(dtype) for dtype in (source, target) if dtype.kind in "fc"]
    return SINGLE in formats and HALF not in formats


def cast(array: Array, dtype: np.dtype) -> Array:
    """`array.astype(dtype)`, except that a GPU keeps float32 subnormals, and `conversion` defines overflow."""
    source = array.dtype
    if source.kind in "fc" and dtype.kind in "iu":
        out = module_of(array).empty_like(array, dtype)
        values = array.real if source.kind == "c" else array
        values = as_loop_operand(values, loaded_as(values.dtype), ())
        run_map(conversion(values.dtype, dtype), [out], [values])
        return out
    if not backend_of(array).flushes_subnormals or not _may_meet_subnormals(source, dtype):
        return array.astype(dtype)
    xp = module_of(array)
    if source.kind == "c" and dtype.kind != "c":
        return cast(as_real(array), dtype).any(axis=-1) if dtype.kind == "b" else cast(array.real, dtype)
    out = xp.zeros(array.shape, dtype) if dtype.kind == "c" else xp.empty_like(array, dtype)
    target, values = (as_real(out), as_real(array)) if source.kind == "c" else (out.real, array)
    run_map(conversion(values.dtype, target.dtype), [target], [values])
    return out


def contiguous(array: Array, dtype: np.dtype) -> Array:
    """The values in `dtype` and in C order, copied only if need be."""
    if array.dtype != dtype and backend_of(array).flushes_subnormals:
        array = cast(array, dtype)
    return module_of(array).asarray(array, dtype, order="C")


def is_aligned(array: Array) -> bool:
    return array.flags.c_contiguous or not any(stride % array.itemsize for stride in array.strides)


def as_loop_operand(operand: Array | Scalar, dtype: np.dtype, outs: Sequence[Array]) -> Array | np.generic:
    if isinstance(operand, _SCALARS):
        return dtype.type(operand)
    return as_loop_array(operand, dtype, outs)


def as_loop_array(operand: Array, dtype: np.dtype, outs: Sequence[Array] = ()) -> Array:
    """The values in `dtype`, aligned, and safe from writes to the `outs`. They are copied only if need be."""
    if operand.dtype != dtype or not is_aligned(operand):
        return cast(operand, dtype)
    for out in outs:
        # Reading an element just before it is overwritten is safe; any other overlap is not.
        if out is not operand and module_of(operand).may_share_memory(out, operand):
            return operand.copy()
    return operand
