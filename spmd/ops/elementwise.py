"""Elementwise operations that are not ufuncs."""

from __future__ import annotations

from functools import partial
from itertools import repeat
from math import prod
from typing import Any

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..engine.operands import all_sharded, apply, as_operand, mesh_of
from ..engine.specs import operation
from ..kernels.backend.formats import checked_dtype
from ..kernels.loops.casts import cast
from ..kernels.math.formulas import clipped
from ..kernels.math.ufuncs import run_kernel
from ..rules import catalog
from .ufuncs import copyto, in_dtype, written_to

_UNSET: Any = object()
_BOOL = np.dtype(bool)


@operation(np.astype, rule=catalog.elementwise(1))
def astype(
    x: ShardedArray, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> ShardedArray:
    dtype = checked_dtype(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast from {x.dtype} to {dtype} according to the rule {casting!r}")
    if dtype == x.dtype and not copy:
        return x
    return apply(catalog.elementwise(1), lambda block: cast(block, dtype), x)


@operation(np.copy, rule=catalog.elementwise(1))
def copy(a: ShardedArray, order: str = "K", subok: bool = False) -> ShardedArray:
    copied = astype(a, a.dtype)
    copied._is_result = a._is_result
    return copied


@operation(np.where, rule=catalog.elementwise(3))
def where(condition: Any, x: Any = _UNSET, y: Any = _UNSET) -> Any:
    if x is _UNSET:
        return condition.nonzero()
    if y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    operands = [as_operand(value) for value in (condition, x, y)]
    dtype = np.result_type(*(getattr(operand, "dtype", operand) for operand in operands[1:]))
    xp = mesh_of(operands)._xp
    if dtype.kind in "iu":
        # Whether an integer that does not fit wraps or raises depends on NumPy's version.
        operands[1:] = [np.where(True, each, dtype.type())[()] if type(each) is int else each for each in operands[1:]]

    def choose(mask: Any, *choices: Any) -> Any:
        return xp.where(xp.asarray(in_dtype(mask, _BOOL, xp)), *(in_dtype(each, dtype, xp) for each in choices))

    return apply(catalog.elementwise(3), choose, *operands)


def _clips_alike(dtype: np.dtype, low: Any, high: Any, x: Any) -> bool:
    """Whether the array library's own `clip` meets no pair of zeros, and flushes no subnormal."""
    if not {type(low), type(high)} <= {int, float}:
        return False
    return dtype.kind in "iu" or (dtype.kind == "f" and x.device == "cpu" and dtype.type(low) != 0 != dtype.type(high))


@operation(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(a, low), high)`."""
    low, high = a_min if min is None else min, a_max if max is None else max
    # Unlike the bounds, a Python number that is clipped counts as an array.
    result = as_operand(np.asarray(a) if isinstance(a, int | float | complex) else a)
    if result.dtype.kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range does not clip.
        limits = np.iinfo(result.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        operands = [result, as_operand(low), as_operand(high)]
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
        if out is None and _clips_alike(dtype, low, high, result):
            return apply(catalog.elementwise(1), lambda block: block.clip(low, high), result)
        if out is None and dtype.char in "fd":
            return apply(
                catalog.elementwise(3), partial(run_kernel, clipped, [dtype] * 4, mesh_of(operands)._xp), *operands
            )
        result, low = np.maximum(result, low, dtype=dtype), None
    if low is None and high is None:
        return np.positive(result, out=out)
    return np.minimum(result, high, out=out) if low is None else np.maximum(result, low, out=out)


@operation(np.round, np.around)
def round_(a: ShardedArray, decimals: int = 0, out: Any = None) -> ShardedArray:
    """NumPy's formula: `rint(a * 10**decimals) / 10**decimals`."""
    if a.dtype.kind == "c":
        raise unsupported("numpy.round of complex values", "round `x.real` and `x.imag`")
    if a.dtype.kind in "iu" and decimals >= 0:
        return written_to(out, a.copy())
    dtype = np.empty(0, a.dtype).round(decimals).dtype
    # By steps, as in NumPy: past 1e22 that is not `10.0 ** n`. It is Inf from 1e309 on.
    scale = prod(repeat(10.0, min(abs(decimals), 309)))
    rounded: Any
    if decimals > 0:
        rounded = np.rint(a * scale) / scale
    elif decimals < 0:
        rounded = np.rint(a / scale) * scale
    else:
        rounded = np.rint(a)
    return written_to(out, rounded.astype(dtype, copy=False), "same_kind")


@operation(np.nan_to_num)
def nan_to_num(
    x: ShardedArray, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> ShardedArray:
    x = x.copy() if copy else x
    for part in [x.real, x.imag] if x.dtype.kind == "c" else [x] * (x.dtype.kind == "f"):
        limits = np.finfo(part.dtype)
        found = np.isnan(part), part == np.inf, part == -np.inf
        for mask, value, default in zip(found, (nan, posinf, neginf), (0.0, limits.max, limits.min)):
            copyto(part, default if value is None else value, where=mask)
    return x


@operation(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> ShardedArray:
    a, b = as_operand(a), as_operand(b)
    b = b.astype(np.result_type(b.dtype, 1.0), copy=False) if hasattr(b, "dtype") else b * 1.0
    with np.errstate(invalid="ignore"):
        close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@operation(np.allclose, waits=True)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@operation(np.array_equal, waits=True)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = all_sharded(a1, a2)
    if a1.shape != a2.shape:
        return False
    return bool(((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all())
