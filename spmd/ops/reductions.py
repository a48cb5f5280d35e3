"""Sums, products, means, counts and truth tests."""

from __future__ import annotations

from math import prod
from typing import Literal

import numpy as np

from ..core.array import ShardedArray
from ..core.operands import as_element, as_sharded, mesh_of
from ..core.types import ArrayLike, AxisLike, DTypeLike, Scalar
from ..engine.plans import apply, apply_to_one
from ..engine.reduces import Reduce, checked_axes
from ..engine.specs import operation
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..kernels.reduce import terms
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.reducer import Reducer
from .creation import full_like
from .elementwise import where as choose
from .shaping import broadcast_to, concatenate
from .summing import exact_sum, sum_of
from .ufuncs import ufunc_
from .writing import as_mask, written_to

#: Which elements count. True means all.
Mask = ShardedArray | Literal[True]

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)


def _accumulating(op: str) -> Reduce:
    def reducer(source: np.dtype, axes: Axes, dtype: np.dtype | None = None) -> Reducer:
        return reducer_for(op, source, sum_dtype(source) if dtype is None else dtype, axes)

    return Reduce(op, reducer, op=op, guarantee="device")


_SUM, _PRODUCT = _accumulating("sum"), _accumulating("prod")
_ANY = Reduce("any", lambda dtype, axes: reducer_for("any", dtype, _BOOL, axes), op="any", guarantee="device")
_ALL = Reduce("all", lambda dtype, axes: reducer_for("all", dtype, _BOOL, axes), op="all", guarantee="device")
_ELEMENTS = sum_of("mean", lambda dtype: terms.elements(np.finfo(dtype).dtype if dtype.kind == "c" else dtype))
NUMBERS = sum_of("nansum", lambda dtype: terms.of_floats(terms.unless_nan, dtype))


def with_mask(a: ArrayLike, where: ArrayLike) -> tuple[ShardedArray, Mask]:
    """The array, and True or a mask of its shape."""
    if where is True and type(a) is ShardedArray:
        return a, True
    mesh = mesh_of([a, where])
    a = as_sharded(mesh, a)
    return a, broadcast_to(as_sharded(mesh, as_mask(where)), a.shape)


def result_dtype(default: np.dtype, dtype: DTypeLike | None, out: ShardedArray | None) -> np.dtype:
    """A float `out` stands for a dtype, so that the result is rounded only once."""
    if dtype is None and type(out) is ShardedArray and out.dtype.kind in "fc" and default.kind in ("c", "f", "i", "u"):
        return out.dtype if np.can_cast(default, out.dtype, "same_kind") else default
    return default if dtype is None else checked_dtype(dtype)


def readable_as(a: ShardedArray, dtype: np.dtype) -> ShardedArray:
    """Casts only where the kernels cannot read `a` for results of `dtype`, so a narrower float loses nothing."""
    source = a.dtype.kind
    if source == dtype.kind or (source in "biu" and dtype.kind in "iuf"):
        return a
    return a.astype(np.result_type(a.dtype, dtype) if dtype.kind == "c" else dtype)


def _with_one_more(a: ShardedArray, axes: Axes, term: np.generic, identity: int) -> ShardedArray:
    """Each result's elements also hold `term`, so that it is not rounded apart from them."""
    edge = full_like(
        a, identity, shape=[int(axis == axes[0]) or max(n, axis in axes) for axis, n in enumerate(a.shape)]
    )
    edge[tuple(slice(1 if axis in axes else None) for axis in range(a.ndim))] = term
    return concatenate([edge, a], axes[0]) if all(a.shape[axis] for axis in axes) else edge


def _accumulated(
    primitive: Reduce,
    a: ArrayLike,
    axis: AxisLike,
    dtype: DTypeLike | None,
    out: ShardedArray | None,
    keepdims: bool,
    initial: Scalar | None,
    where: ArrayLike,
) -> ShardedArray:
    if dtype is out is initial is None and where is True:
        return apply_to_one(primitive, (checked_axes(axis, a.ndim), bool(keepdims)), a)
    a, mask = with_mask(a, where)
    axes, identity = checked_axes(axis, a.ndim), int(primitive is _PRODUCT)
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    a = readable_as(a if mask is True else choose(mask, a, a.dtype.type(identity)), dtype)
    if dtype.kind in "fc" and (initial is not None or (primitive is _PRODUCT and a.dtype.kind != "f")):
        a = a.astype(np.result_type(a.dtype, dtype), copy=False)
    if initial is not None and dtype.kind in "fc" and axes:
        a, initial = _with_one_more(a, axes, as_element(initial, dtype), identity), None
    result = apply(primitive, (axes, bool(keepdims), dtype), a)
    if initial is not None:
        result = ufunc_(np.multiply if identity else np.add, result, as_element(initial, dtype))
    return written_to(out, result)


@operation(np.sum, (np.add, "reduce"), runs=_SUM, method="sum")
def sum_(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact sum, rounded once. Over a sharded axis the result is `Partial` until it is used.

    Parameters
    ----------
    a, axis, keepdims, where
        As in `numpy.sum`.
    dtype, out
        As in `numpy.sum`, but for a float dtype the elements are not cast first: the sum is rounded once to it.
    initial
        One more term of the exact sum.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.sum(), np.sum(x, axis=0))
    23.0 [ 4.  6. 13.]
    """
    return _accumulated(_SUM, a, axis, dtype, out, keepdims, initial, where)


@operation(np.prod, (np.multiply, "reduce"), runs=_PRODUCT, method="prod", waits=True)
def prod_(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact product, rounded once. Integers wrap as in NumPy, and complex values are refused.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, initial, where
        As in `numpy.prod`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.prod(), np.prod(x, axis=0))
    540.0 [ 3.  5. 36.]
    """
    return _accumulated(_PRODUCT, a, axis, dtype, out, keepdims, initial, where)


def numbers_in(a: ShardedArray, where: Mask) -> Mask:
    """A mask without the NaNs."""
    if a.dtype.kind not in "fc":
        return where
    return a == a if where is True else (a == a) & where


@operation(np.nansum, runs=NUMBERS)
def nansum(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact sum of the elements that are not NaN, rounded once.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, initial, where
        As in `numpy.nansum`.

    Examples
    --------
    >>> spmd.print(np.nansum(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [7. 6.]
    """
    a, mask = with_mask(a, where)
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    if mask is not True or initial is not None or not a.dtype.kind == dtype.kind == "f":
        return sum_(a, axis, dtype, out, keepdims, initial, numbers_in(a, mask))
    return written_to(out, exact_sum(NUMBERS, a.dtype, dtype, checked_axes(axis, a.ndim), keepdims, a))


@operation(np.nanprod, runs=_PRODUCT, waits=True)
def nanprod(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact product of the elements that are not NaN, rounded once.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, initial, where
        As in `numpy.nanprod`.

    Examples
    --------
    >>> spmd.print(np.nanprod(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [12.  5.]
    """
    a, mask = with_mask(a, where)
    return prod_(a, axis, dtype, out, keepdims, initial, numbers_in(a, mask))


def counted(a: ShardedArray, mask: Mask, axes: Axes, keepdims: bool) -> int | ShardedArray:
    """How many elements each result has: an int, or with a mask an array."""
    return prod(a.shape[axis] for axis in axes) if mask is True else sum_(mask, axes, keepdims=keepdims)


def mean_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "fc" else _FLOAT64


def _mean(
    a: ShardedArray,
    axis: AxisLike,
    dtype: DTypeLike | None,
    out: ShardedArray | None,
    keepdims: bool,
    mask: Mask,
    only_nan: bool,
) -> ShardedArray:
    """With `only_nan`, the mask leaves out just the NaNs."""
    axes, dtype = checked_axes(axis, a.ndim), result_dtype(mean_dtype(a.dtype), dtype, out)
    count = counted(a, mask, axes, keepdims)
    if dtype.kind not in "fc":
        return written_to(out, (sum_(a, axes, dtype, None, keepdims, None, mask) / count).astype(dtype))
    if only_nan and a.dtype.kind == dtype.kind == "f":
        summing = NUMBERS
    else:
        a = readable_as(a if mask is True else choose(mask, a, a.dtype.type(0)), dtype)
        summing = _ELEMENTS
    return written_to(out, exact_sum(summing, a.dtype, dtype, axes, keepdims, a, divisor=count))


@operation(np.mean, runs=_ELEMENTS, method="mean")
def mean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact mean: the sum is divided before it is rounded, and that happens once.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, where
        As in `numpy.mean`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.mean(axis=0), np.mean(x, where=x < 5))
    [2.  3.  6.5] 2.25
    """
    a, mask = with_mask(a, where)
    return _mean(a, axis, dtype, out, keepdims, mask, only_nan=False)


@operation(np.nanmean, runs=NUMBERS)
def nanmean(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> ShardedArray:
    """The exact mean of the elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, axis, dtype, out, keepdims, where
        As in `numpy.nanmean`.

    Examples
    --------
    >>> spmd.print(np.nanmean(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [3.5 3. ]
    """
    a, mask = with_mask(a, where)
    return _mean(a, axis, dtype, out, keepdims, numbers_in(a, mask), only_nan=mask is True)


@operation(np.count_nonzero, runs=_SUM)
def count_nonzero(a: ShardedArray, axis: AxisLike = None, *, keepdims: bool = False) -> ShardedArray:
    """How many elements are not zero, as a sharded array even where NumPy gives a number.

    Parameters
    ----------
    a, axis, keepdims
        As in `numpy.count_nonzero`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.count_nonzero(x > 2, axis=0))
    [1 1 2]
    """
    return sum_(a.astype(bool, copy=False), axis, keepdims=keepdims)


def _truth(
    primitive: Reduce,
    a: ArrayLike,
    axis: AxisLike,
    out: ShardedArray | None,
    keepdims: bool,
    where: ArrayLike,
    initial: Scalar | None,
) -> ShardedArray:
    a, mask = with_mask(a, where)
    if mask is not True:
        a = ufunc_(np.logical_and, a, mask) if primitive is _ANY else ufunc_(np.logical_or, a, ~mask)
    result = apply(primitive, (checked_axes(axis, a.ndim), bool(keepdims)), a)
    if initial is not None:
        result = result | bool(initial) if primitive is _ANY else result & bool(initial)
    return written_to(out, result)


@operation(np.any, (np.logical_or, "reduce"), runs=_ANY, method="any")
def any_(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    initial: Scalar | None = None,
) -> ShardedArray:
    """Whether any element is true.

    Parameters
    ----------
    a, axis, out, keepdims, where
        As in `numpy.any`.
    initial
        One more element, as in `numpy.logical_or.reduce`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.any(x > 3, axis=0))
    [False  True  True]
    """
    return _truth(_ANY, a, axis, out, keepdims, where, initial)


@operation(np.all, (np.logical_and, "reduce"), runs=_ALL, method="all")
def all_(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    initial: Scalar | None = None,
) -> ShardedArray:
    """Whether all elements are true.

    Parameters
    ----------
    a, axis, out, keepdims, where
        As in `numpy.all`.
    initial
        One more element, as in `numpy.logical_and.reduce`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.all(x > 2, axis=0))
    [False False  True]
    """
    return _truth(_ALL, a, axis, out, keepdims, where, initial)
