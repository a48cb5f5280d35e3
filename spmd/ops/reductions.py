"""Sums, products, means, counts and truth tests."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..engine.operands import as_element, as_sharded, mesh_of
from ..engine.reduces import checked_axes, exact_sum, reduce
from ..engine.specs import operation
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..kernels.reduce import terms
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.reducer import Reducer
from ..rules import catalog
from .shaping import broadcast_to, concatenate
from .ufuncs import as_mask, written_to

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)


def over_rows(op: str) -> object:
    """The rule to show for a reduction."""
    return catalog.reduction(op, (2,), (0,))


def with_mask(a: Any, where: Any) -> tuple[ShardedArray, Any]:
    """The array, and True or a mask of its shape."""
    if where is True and type(a) is ShardedArray:
        return a, True
    mesh = mesh_of([a, where])
    a = as_sharded(mesh, a)
    return a, broadcast_to(as_sharded(mesh, as_mask(where)), a.shape)


def result_dtype(default: np.dtype, dtype: Any, out: Any) -> np.dtype:
    """A float `out` stands for a dtype, so that the result is rounded only once."""
    if dtype is None and type(out) is ShardedArray and out.dtype.kind in "fc" and default.kind in ("c", "f", "i", "u"):
        return out.dtype if np.can_cast(default, out.dtype, "same_kind") else default
    return default if dtype is None else checked_dtype(dtype)


def readable_as(a: Any, dtype: np.dtype) -> ShardedArray:
    """Casts only where the kernels cannot read `a` for results of `dtype`, so a narrower float loses nothing."""
    source = a.dtype.kind
    if source == dtype.kind or (source in "biu" and dtype.kind in "iuf"):
        return a
    return a.astype(np.result_type(a.dtype, dtype) if dtype.kind == "c" else dtype)


def _with_one_more(a: ShardedArray, axes: Axes, term: Any, identity: int) -> Any:
    """Each result's elements also hold `term`, so that it is not rounded apart from them."""
    edge = np.full_like(
        a, identity, shape=[int(axis == axes[0]) or max(n, axis in axes) for axis, n in enumerate(a.shape)]
    )
    edge[tuple(slice(1 if axis in axes else None) for axis in range(a.ndim))] = term
    return concatenate([edge, a], axes[0]) if all(a.shape[axis] for axis in axes) else edge


@lru_cache(maxsize=1024)
def _plain_reducer(op: str, dtype: np.dtype, ndim: int, axis: int | None) -> Reducer:
    return reducer_for(op, dtype, sum_dtype(dtype), checked_axes(axis, ndim))


def _accumulated(op: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, initial: Any, where: Any) -> Any:
    if dtype is out is initial is None and where is True and (axis is None or type(axis) is int):
        return reduce(op, op, _plain_reducer(op, a.dtype, a.ndim, axis), keepdims, a)
    a, mask = with_mask(a, where)
    axes, identity = checked_axes(axis, a.ndim), int(op == "prod")
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    a = readable_as(a if mask is True else np.where(mask, a, a.dtype.type(identity)), dtype)
    if dtype.kind in "fc" and (initial is not None or (op == "prod" and a.dtype.kind != "f")):
        a = a.astype(np.result_type(a.dtype, dtype), copy=False)
    if initial is not None and dtype.kind in "fc" and axes:
        a, initial = _with_one_more(a, axes, as_element(initial, dtype), identity), None
    result: Any = reduce(op, op, reducer_for(op, a.dtype, dtype, axes), keepdims, a)
    if initial is not None:
        result = (np.multiply if identity else np.add)(result, as_element(initial, dtype))
    return result if out is None else written_to(out, result)


@operation(np.sum, (np.add, "reduce"), rule=over_rows("sum"))
def sum_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> ShardedArray:
    return _accumulated("sum", a, axis, dtype, out, keepdims, initial, where)


@operation(np.prod, (np.multiply, "reduce"), rule=over_rows("prod"), waits=True)
def prod_(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> ShardedArray:
    return _accumulated("prod", a, axis, dtype, out, keepdims, initial, where)


def numbers_in(a: ShardedArray, where: Any) -> Any:
    """A mask without the NaNs."""
    if a.dtype.kind not in "fc":
        return where
    return a == a if where is True else (a == a) & where


@operation(np.nansum, rule=over_rows("sum"))
def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> ShardedArray:
    a, mask = with_mask(a, where)
    dtype = result_dtype(sum_dtype(a.dtype), dtype, out)
    if mask is not True or initial is not None or not a.dtype.kind == dtype.kind == "f":
        return sum_(a, axis, dtype, out, keepdims, initial, numbers_in(a, mask))
    term = terms.of_floats(terms.unless_nan, a.dtype)
    return written_to(out, exact_sum("nansum", term, dtype, checked_axes(axis, a.ndim), keepdims, a))


@operation(np.nanprod, rule=over_rows("prod"), waits=True)
def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> ShardedArray:
    a, mask = with_mask(a, where)
    return prod_(a, axis, dtype, out, keepdims, initial, numbers_in(a, mask))


def counted(a: ShardedArray, mask: Any, axes: Axes, keepdims: bool) -> Any:
    """How many elements each result has: an int, or with a mask an array."""
    return prod(a.shape[axis] for axis in axes) if mask is True else sum_(mask, axes, keepdims=keepdims)


def mean_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.kind in "fc" else _FLOAT64


def _mean(a: ShardedArray, axis: Any, dtype: Any, out: Any, keepdims: bool, mask: Any, only_nan: bool) -> ShardedArray:
    """With `only_nan`, the mask leaves out just the NaNs."""
    axes, dtype = checked_axes(axis, a.ndim), result_dtype(mean_dtype(a.dtype), dtype, out)
    count = counted(a, mask, axes, keepdims)
    if dtype.kind not in "fc":
        return written_to(out, (sum_(a, axes, dtype, None, keepdims, None, mask) / count).astype(dtype))
    if only_nan and a.dtype.kind == dtype.kind == "f":
        term = terms.of_floats(terms.unless_nan, a.dtype)
    else:
        a = readable_as(a if mask is True else np.where(mask, a, a.dtype.type(0)), dtype)
        term = terms.elements(np.finfo(a.dtype).dtype if a.dtype.kind == "c" else a.dtype)
    return written_to(out, exact_sum("mean", term, dtype, axes, keepdims, a, divisor=count))


@operation(np.mean, rule=over_rows("sum"))
def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> ShardedArray:
    a, mask = with_mask(a, where)
    return _mean(a, axis, dtype, out, keepdims, mask, only_nan=False)


@operation(np.nanmean, rule=over_rows("sum"))
def nanmean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> ShardedArray:
    a, mask = with_mask(a, where)
    return _mean(a, axis, dtype, out, keepdims, numbers_in(a, mask), only_nan=mask is True)


@operation(np.count_nonzero, rule=over_rows("sum"))
def count_nonzero(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return sum_(a.astype(bool, copy=False), axis, keepdims=keepdims)


def _truth(op: str, a: Any, axis: Any, out: Any, keepdims: bool, where: Any, initial: Any) -> ShardedArray:
    a, mask = with_mask(a, where)
    if mask is not True:
        a = np.logical_and(a, mask) if op == "any" else np.logical_or(a, ~mask)
    result = reduce(op, op, reducer_for(op, a.dtype, _BOOL, checked_axes(axis, a.ndim)), keepdims, a)
    if initial is not None:
        result = result | bool(initial) if op == "any" else result & bool(initial)
    return written_to(out, result)


@operation(np.any, (np.logical_or, "reduce"), rule=over_rows("any"))
def any_(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True, initial: Any = None
) -> ShardedArray:
    return _truth("any", a, axis, out, keepdims, where, initial)


@operation(np.all, (np.logical_and, "reduce"), rule=over_rows("all"))
def all_(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True, initial: Any = None
) -> ShardedArray:
    return _truth("all", a, axis, out, keepdims, where, initial)
