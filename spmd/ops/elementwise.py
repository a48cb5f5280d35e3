"""Elementwise operations that are not ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import repeat
from math import prod
from typing import Any

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import all_sharded, as_operand, form_of
from ..core.types import ArrayLike, Casting, DTypeLike
from ..engine.maps import Local, Map
from ..engine.plans import Input, Site, apply, apply_to_three
from ..engine.specs import array_method, operation
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import checked_dtype
from ..kernels.loops.casts import cast
from ..kernels.math.library import clipping, converting
from .ufuncs import ufunc_
from .writing import copyto, written_to

_UNSET: Any = object()
_BOOL = np.dtype(bool)


def _casting(site: Site, dtype: np.dtype, order: str) -> Local:
    return Local(partial(cast, dtype=dtype), [dtype], order=order, is_copy=True)


_CAST = Map("astype", _casting, guarantee="device")


@operation(np.astype, runs=_CAST, method="astype")
def astype(
    x: ShardedArray,
    dtype: DTypeLike,
    order: str = "K",
    casting: Casting = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> ShardedArray:
    dtype = checked_dtype(dtype)
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast from {x.dtype} to {dtype} according to the rule {casting!r}")
    if dtype == x.dtype and not copy and _has_order(form_of(x), order):
        return x
    return apply(_CAST, (dtype, order), x)


def _has_order(form: Form, order: str) -> bool:
    if order == "K":
        return True
    flags = form.ghost.flags
    return (flags.c_contiguous and order != "F") or (flags.f_contiguous and order != "C")


@operation(np.copy, runs=_CAST)
def copy(a: ShardedArray, order: str = "K", subok: bool = False) -> ShardedArray:
    return apply(_CAST, (a.dtype, order), a)


@array_method("copy")
def _copy(self: ShardedArray, order: str = "C") -> ShardedArray:
    """A new array with the same values and layout."""
    return copy(self, order)


@array_method("__copy__")
def _shallow_copy(self: ShardedArray) -> ShardedArray:
    return copy(self)


@array_method("__deepcopy__")
def _deep_copy(self: ShardedArray, memo: dict[int, object]) -> ShardedArray:
    return copy(self)


@array_method("conjugate")
def _conjugate(self: ShardedArray) -> ShardedArray:
    """The complex conjugates."""
    # The ufunc has no loop for bool, and would give int8.
    return copy(self) if self.dtype.kind == "b" else ufunc_(np.conjugate, self)


@array_method("conj")
def _conj(self: ShardedArray) -> ShardedArray:
    """The complex conjugates."""
    return _conjugate(self)


def _choosing(site: Site) -> Local:
    backend, where = site.backend, site.backend.xp.where
    dtype = np.result_type(*(each.kind() if isinstance(each.kind, type) else each.kind for each in site.inputs[1:]))

    def as_choice(each: Input) -> Callable[[Array], Array]:
        if each.type is int and dtype.kind in "iu":
            # Whether an integer that does not fit wraps or raises depends on NumPy's version.
            return lambda number: np.where(True, number, dtype.type())[()]
        return converting(each.form.dtype, each.is_scalar, dtype, backend)

    as_first, as_second = map(as_choice, site.inputs[1:])
    as_truth = converting(site.dtypes[0], False, _BOOL, backend)
    if site.inputs[0].is_scalar:
        as_truth = partial(backend.xp.asarray, dtype=_BOOL)

    def choose(mask: Array, first: Array, second: Array) -> Array:
        return where(as_truth(mask), as_first(first), as_second(second))

    return Local(choose, [dtype], gives_scalars=False)


_WHERE = Map("where", _choosing, guarantee="device")


@operation(np.where, runs=_WHERE)
def where(condition: ArrayLike, x: ArrayLike = _UNSET, y: ArrayLike = _UNSET) -> ShardedArray:
    if x is _UNSET:
        return condition.nonzero()
    if y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    return apply_to_three(_WHERE, (), condition, x, y)


_CLIP = Map("clip", lambda site, dtype: Local(clipping(dtype, site.backend), [dtype]), guarantee="device")


@operation(np.clip, runs=_CLIP, method="clip")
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
        has_numbers = {type(low), type(high)} <= {int, float}
        if out is None and (dtype.char in "fd" or (dtype.kind in "iu" and has_numbers)):
            return apply(_CLIP, (dtype,), *operands)
        result, low = np.maximum(result, low, dtype=dtype), None
    if low is None and high is None:
        return np.positive(result, out=out)
    return np.minimum(result, high, out=out) if low is None else np.maximum(result, low, out=out)


@operation(np.round, np.around, guarantee="device", method="round")
def round_(a: ShardedArray, decimals: int = 0, out: Any = None) -> ShardedArray:
    """NumPy's formula: `rint(a * 10**decimals) / 10**decimals`."""
    if a.dtype.kind == "c":
        raise unsupported("numpy.round of complex values", "round `x.real` and `x.imag`")
    if a.dtype.kind in "iu" and decimals >= 0:
        return written_to(out, copy(a))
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


@operation(np.nan_to_num, guarantee="device")
def nan_to_num(
    x: ShardedArray, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> ShardedArray:
    x = np.copy(x) if copy else x
    if x.dtype.kind not in "fc":
        return x
    for part in [x.real, x.imag] if x.dtype.kind == "c" else [x]:
        limits = np.finfo(part.dtype)
        found = np.isnan(part), part == np.inf, part == -np.inf
        for mask, value, default in zip(found, (nan, posinf, neginf), (0.0, limits.max, limits.min)):
            copyto(part, default if value is None else value, where=mask)
    return x


@operation(np.isclose, guarantee="device")
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> ShardedArray:
    a, b = as_operand(a), as_operand(b)
    b = b.astype(np.result_type(b.dtype, 1.0), copy=False) if hasattr(b, "dtype") else b * 1.0
    with np.errstate(invalid="ignore"):
        close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@operation(np.allclose, guarantee="device", waits=True)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@operation(np.array_equal, guarantee="device", waits=True)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = all_sharded(a1, a2)
    if a1.shape != a2.shape:
        return False
    return bool(((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all())
