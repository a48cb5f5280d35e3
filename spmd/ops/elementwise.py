"""Elementwise operations that are not ufuncs."""

from __future__ import annotations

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
from ..engine.plans import Site, apply, apply_to_three
from ..engine.specs import array_method, operation
from ..kernels.backend.formats import checked_dtype
from ..kernels.loops.casts import cast
from ..kernels.math.library import choosing, clipping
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
    """The values as another dtype, in the same layout. A float that an integer cannot hold converts as on x86.

    Parameters
    ----------
    x, dtype, order, casting, copy
        As in `numpy.ndarray.astype`.
    subok
        Has no effect.

    Examples
    --------
    >>> spmd.print(spmd.distribute([0.5, 1.5, -2.5]).astype(np.int32))
    [ 0  1 -2]
    """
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
    """A new array with the same values and layout.

    Parameters
    ----------
    a, order
        As in `numpy.copy`.
    subok
        Has no effect.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> y = np.copy(x)
    >>> x[0] = 0
    >>> spmd.print(x, y)
    [0. 1. 4. 1. 5.] [3. 1. 4. 1. 5.]
    """
    return apply(_CAST, (a.dtype, order), a)


@array_method("copy")
def _copy(self: ShardedArray, order: str = "C") -> ShardedArray:
    """A new array with the same values and layout.

    Parameters
    ----------
    order
        As in `numpy.ndarray.copy`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> y = x[:2].copy()
    >>> y += 1
    >>> spmd.print(x, y)
    [3. 1. 4. 1. 5.] [4. 2.]
    """
    return copy(self, order)


@array_method("__copy__")
def _shallow_copy(self: ShardedArray) -> ShardedArray:
    return copy(self)


@array_method("__deepcopy__")
def _deep_copy(self: ShardedArray, memo: dict[int, object]) -> ShardedArray:
    return copy(self)


@array_method("conjugate")
def _conjugate(self: ShardedArray) -> ShardedArray:
    """The complex conjugates, in the same layout.

    Examples
    --------
    >>> spmd.print(spmd.distribute([1 + 2j, 3 - 4j, 5j]).conjugate())
    [1.-2.j 3.+4.j 0.-5.j]
    """
    # The ufunc has no loop for bool, and would give int8.
    return copy(self) if self.dtype.kind == "b" else ufunc_(np.conjugate, self)


@array_method("conj")
def _conj(self: ShardedArray) -> ShardedArray:
    """The complex conjugates, in the same layout.

    Examples
    --------
    >>> spmd.print(spmd.distribute([1 + 2j, 3 - 4j, 5j]).conj())
    [1.-2.j 3.+4.j 0.-5.j]
    """
    return _conjugate(self)


def _choosing(site: Site) -> Local:
    mask, *choices = site.inputs
    dtype = np.result_type(*(each.kind() if isinstance(each.kind, type) else each.kind for each in choices))
    described = [(each.kind, each.form.dtype, each.is_scalar) for each in choices]
    return Local(
        choosing(mask.form.dtype, mask.is_scalar, described, dtype, site.backend), [dtype], gives_scalars=False
    )


_WHERE = Map("where", _choosing, guarantee="device")


@operation(np.where, runs=_WHERE)
def where(condition: ArrayLike, x: ArrayLike = _UNSET, y: ArrayLike = _UNSET) -> ShardedArray:
    """The elements of `x` where `condition` holds, and those of `y` elsewhere.

    Parameters
    ----------
    condition, x, y
        As in `numpy.where`. All but one of them may be plain. With `condition` alone this is `nonzero`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, -1.0, 4.0, -1.0])
    >>> spmd.print(np.where(x > 0, x, 0))
    [3. 0. 4. 0.]
    """
    if x is _UNSET:
        return condition.nonzero()  # type: ignore[union-attr, return-value]
    if y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    return apply_to_three(_WHERE, (), condition, x, y)


_CLIP = Map("clip", lambda site, dtype: Local(clipping(dtype, site.backend), [dtype]), guarantee="device")


@operation(np.clip, runs=_CLIP, method="clip")
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: ShardedArray | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
) -> ShardedArray:
    """`minimum(maximum(a, low), high)`, in which -0 lies below +0.

    Parameters
    ----------
    a, a_min, a_max, out, min, max
        As in `numpy.clip`.

    Examples
    --------
    >>> spmd.print(np.clip(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 2, 4))
    [3. 2. 4. 2. 4.]
    """
    low, high = a_min if min is None else min, a_max if max is None else max
    # Unlike the bounds, a Python number that is clipped counts as an array.
    result: Any = as_operand(np.asarray(a) if isinstance(a, int | float | complex) else a)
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
        return np.positive(result, out=out)  # type: ignore[arg-type]
    return np.minimum(result, high, out=out) if low is None else np.maximum(result, low, out=out)  # type: ignore[arg-type]


@operation(np.round, np.around, guarantee="device", method="round")
def round_(a: ShardedArray, decimals: int = 0, out: ShardedArray | None = None) -> ShardedArray:
    """Rounds by NumPy's formula, `rint(a * 10**decimals) / 10**decimals`. Complex values are refused.

    Parameters
    ----------
    a, decimals, out
        As in `numpy.round`.

    Examples
    --------
    >>> spmd.print(np.round(spmd.distribute([0.25, 1.26, -3.14]), 1))
    [ 0.2  1.3 -3.1]
    """
    if a.dtype.kind == "c":
        raise unsupported("numpy.round of complex values", "round `x.real` and `x.imag`")
    if a.dtype.kind in "iu" and decimals >= 0:
        return written_to(out, copy(a))
    dtype = np.empty(0, a.dtype).round(decimals).dtype
    # By steps, as in NumPy: past 1e22 that is not `10.0 ** n`. It is Inf from 1e309 on.
    scale = prod(repeat(10.0, min(abs(decimals), 309)))
    if decimals > 0:
        rounded = ufunc_(np.rint, a * scale) / scale
    elif decimals < 0:
        rounded = ufunc_(np.rint, a / scale) * scale
    else:
        rounded = ufunc_(np.rint, a)
    return written_to(out, rounded.astype(dtype, copy=False), "same_kind")


@operation(np.nan_to_num, guarantee="device")
def nan_to_num(
    x: ShardedArray,
    copy: bool = True,
    nan: ArrayLike = 0.0,
    posinf: ArrayLike | None = None,
    neginf: ArrayLike | None = None,
) -> ShardedArray:
    """Replaces NaN and the infinities with numbers, in the same layout.

    Parameters
    ----------
    x, copy, nan, posinf, neginf
        As in `numpy.nan_to_num`.

    Examples
    --------
    >>> spmd.print(np.nan_to_num(spmd.distribute([1.0, np.nan, np.inf]), posinf=9))
    [1. 0. 9.]
    """
    x = x.copy("K") if copy else x
    if x.dtype.kind not in "fc":
        return x
    for part in [x.real, x.imag] if x.dtype.kind == "c" else [x]:
        limits = np.finfo(part.dtype)
        found = ufunc_(np.isnan, part), part == np.inf, part == -np.inf
        for mask, value, default in zip(found, (nan, posinf, neginf), (0.0, limits.max, limits.min)):
            copyto(part, default if value is None else value, where=mask)
    return x


@operation(np.isclose, guarantee="device")
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> ShardedArray:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, for each pair of elements.

    Parameters
    ----------
    a, b, rtol, atol, equal_nan
        As in `numpy.isclose`.

    Examples
    --------
    >>> x = spmd.distribute([1e-9, 1e-3, 1.0])
    >>> spmd.print(np.isclose(x, x + 1e-7))
    [False False  True]
    """
    # Only one of the four has to be sharded, which no type can say.
    x: Any = as_operand(a)
    y: Any = as_operand(b)
    y = y.astype(np.result_type(y.dtype, 1.0), copy=False) if hasattr(y, "dtype") else y * 1.0
    with np.errstate(invalid="ignore"):
        close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return close | (np.isnan(x) & np.isnan(y)) if equal_nan else close


@operation(np.allclose, guarantee="device", waits=True)
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether all pairs of elements are close, as one Python bool that every rank gets.

    Parameters
    ----------
    a, b, rtol, atol, equal_nan
        As in `numpy.allclose`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(np.allclose(x, x + 1e-9), np.allclose(x, x + 1))
    True False
    """
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@operation(np.array_equal, guarantee="device", waits=True)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> bool:
    """Whether shapes and values are equal, whatever the layouts, as one Python bool that every rank gets.

    Parameters
    ----------
    a1, a2, equal_nan
        As in `numpy.array_equal`.

    Examples
    --------
    >>> x = spmd.distribute([1.0, np.nan, 3.0])
    >>> spmd.print(np.array_equal(x, x), np.array_equal(x, x, equal_nan=True))
    False True
    """
    a1, a2 = all_sharded(a1, a2)
    if a1.shape != a2.shape:
        return False
    return bool(((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all())
