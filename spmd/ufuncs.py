"""Elementwise operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from .array import ShardedArray
from .guarantees import check_guarantee
from .kernels.devices import checked_dtype, to_module
from .kernels.elementwise import BlockFunction, block_function, cast, is_same_on_any_device
from .primitive import Operand, all_sharded, apply, as_operand, blocks_for, checked_out, mesh_of
from .registry import IMPLEMENTATIONS, operation, unsupported
from .rules import catalog

_UNSET: Any = object()
_BOOL = np.dtype(bool)


def dtype_kind(operand: Operand) -> Any:
    """What NumPy's promotion sees of an operand."""
    kind = type(operand)
    return kind if kind is float or kind is int or kind is complex else _BOOL if kind is bool else operand.dtype


@lru_cache(maxsize=4096, typed=True)
def _resolved(ufunc: np.ufunc, device: str, dtype: Any, casting: Any, *kinds: Any) -> tuple[BlockFunction, bool]:
    kinds += (None,) * (ufunc.nargs - len(kinds))
    asked: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (checked_dtype(dtype),) * ufunc.nout}
    )
    loop = ufunc.resolve_dtypes(kinds, casting=casting, **asked)
    function = block_function(ufunc, tuple(map(checked_dtype, loop)), device, dtype is None and casting == "same_kind")
    return function, is_same_on_any_device(ufunc, loop[0])


def _function(ufunc: np.ufunc, *details: Any) -> BlockFunction:
    function, is_portable = _resolved(ufunc, *details)
    if not is_portable:
        check_guarantee(f"numpy.{ufunc.__name__}", "layout")
    return function


@operation(np.ufunc, guarantee="layout", rule=catalog.elementwise(2))
def ufunc_(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Sequence[Any] | None = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **others: Any,
) -> Any:
    if ufunc.signature:
        if ufunc not in IMPLEMENTATIONS:
            raise unsupported(f"numpy.{ufunc.__name__}")
        return IMPLEMENTATIONS[ufunc](*inputs, out=out[0] if out else None, dtype=dtype, **others)
    if others and (unknown := set(others) - {"order", "subok"}):
        raise unsupported(f"{ufunc.__name__} with {min(unknown)}=")
    operands = [as_operand(value) for value in inputs]
    kinds = [dtype_kind(operand) for operand in operands]
    if out is None:
        if where is not True:
            raise TypeError("where= needs out=, or the other elements would be left to chance")
        function = _function(ufunc, mesh_of(operands).device, dtype, casting, *kinds)
        return apply(catalog.elementwise(len(operands)), function, *operands)
    out_kinds = [None if each is None else checked_out(each).dtype for each in out]
    function = _function(ufunc, mesh_of([*out, *operands]).device, dtype, casting, *kinds, *out_kinds)
    if len(out) == 1 and where is True:
        function(*blocks_for(out[0], operands), out=(out[0]._block,))
        return out[0]
    first = next(each for each in out if each is not None)
    *blocks, mask = blocks_for(first, [*operands, as_mask(where)])
    # Elements that `where` leaves out must not warn.
    with np.errstate(all=None if where is True else "ignore"):
        computed = function(*blocks)
    results = []
    for block, target in zip(computed if ufunc.nout > 1 else [computed], out):
        if target is first:
            _write(first, block, mask)
        else:
            whole = first._mesh._xp.broadcast_to(block, first._block.shape).copy()
            result = ShardedArray(first._mesh, first._layout, whole)
            target = result if target is None else copyto(target, result, "unsafe", where) or target
        results.append(target)
    return results[0] if ufunc.nout == 1 else tuple(results)


def as_mask(where: Any) -> Operand:
    mask = as_operand(where)
    if dtype_kind(mask) != _BOOL:
        raise TypeError(f"where= must be bool, not {np.dtype(dtype_kind(mask))}")
    return mask


def _in_dtype(block: Any, dtype: np.dtype, xp: Any) -> Any:
    if type(block) in (bool, int, float, complex) or isinstance(block, np.generic):
        return np.asarray(block, dtype)[()]
    return block if block.dtype == dtype or (xp is np and dtype.kind not in "iu") else cast(block, dtype)


def _write(target: ShardedArray, block: Any, mask: Any) -> None:
    xp = target._mesh._xp
    block = _in_dtype(block, target.dtype, xp)
    xp.copyto(target._block, block, casting="unsafe", **({} if mask is True else {"where": to_module(mask, xp)}))


@operation(np.copyto, rule=catalog.elementwise(2))
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = as_operand(src)
    source_dtype = getattr(source, "dtype", None) or np.result_type(checked_out(dst).dtype, source)
    if not np.can_cast(source_dtype, checked_out(dst).dtype, casting):
        raise TypeError(f"cannot cast from {source_dtype} to {dst.dtype} according to the rule {casting!r}")
    _write(dst, *blocks_for(dst, [source, as_mask(where)]))


def written_to(out: Any, result: ShardedArray) -> ShardedArray:
    """The `result` of an operation that takes `out=`."""
    if out is None:
        return result
    if checked_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    copyto(out, result, "unsafe")
    return out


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

    def choose(mask: Any, *choices: Any) -> Any:
        return xp.where(xp.asarray(_in_dtype(mask, _BOOL, xp)), *(_in_dtype(each, dtype, xp) for each in choices))

    return apply(catalog.elementwise(3), choose, *operands)


@operation(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(a, low), high)`."""
    low, high = a_min if min is None else min, a_max if max is None else max
    result = as_operand(a)
    if getattr(result, "dtype", _BOOL).kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range does not clip.
        limits = np.iinfo(result.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        result, low = np.maximum(result, low), None
    if low is None and high is None:
        return np.positive(result, out=out)
    return np.minimum(result, high, out=out) if low is None else np.maximum(result, low, out=out)


@operation(np.round, np.around)
def round_(a: ShardedArray, decimals: int = 0, out: Any = None) -> ShardedArray:
    """NumPy's formula: `rint(a * 10**decimals) / 10**decimals`."""
    if a.dtype.kind == "c":
        raise unsupported("numpy.round of complex values")
    if a.dtype.kind in "iu" and decimals >= 0:
        return written_to(out, a.copy())
    scale = 10.0 ** abs(decimals)
    rounded: Any = (
        np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    )
    return written_to(out, rounded.astype(a.dtype, copy=False))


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
