"""Sums, means, extremes and truth tests."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from .array import ShardedArray
from .kernels.reducers import reducer_for, sum_dtype
from .reducing import checked_axes, reduce
from .registry import operation

_BOOL, _FLOAT64 = np.dtype(bool), np.dtype(np.float64)


@operation(np.sum, (np.add, "reduce"), guarantee="device")
def sum_(a: ShardedArray, axis: Any = None, *, keepdims: bool = False, out: None = None) -> ShardedArray:
    dtype = a.dtype
    return reduce("sum", "sum", reducer_for("sum", dtype, sum_dtype(dtype), checked_axes(axis, a.ndim)), keepdims, a)


@operation(np.mean, guarantee="device")
def mean(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    axes, dtype = checked_axes(axis, a.ndim), a.dtype
    count = prod(a.shape[axis] for axis in axes)
    return reduce(
        "mean", "sum", reducer_for("sum", dtype, dtype if dtype.kind in "fc" else _FLOAT64, axes, count), keepdims, a
    )


def _extreme(op: str, a: ShardedArray, axis: Any, keepdims: bool) -> ShardedArray:
    axes = checked_axes(axis, a.ndim)
    if not all(a.shape[axis] for axis in axes):
        raise ValueError(f"zero-size array to reduction operation {op}imum which has no identity")
    return reduce(op, op, reducer_for(op, a.dtype, a.dtype, axes), keepdims, a)


@operation(np.max, np.amax, guarantee="device")
def max_(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _extreme("max", a, axis, keepdims)


@operation(np.min, np.amin, guarantee="device")
def min_(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _extreme("min", a, axis, keepdims)


@operation(np.any, guarantee="device")
def any_(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return reduce("any", "any", reducer_for("any", a.dtype, _BOOL, checked_axes(axis, a.ndim)), keepdims, a)


@operation(np.all, guarantee="device")
def all_(a: ShardedArray, axis: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return reduce("all", "all", reducer_for("all", a.dtype, _BOOL, checked_axes(axis, a.ndim)), keepdims, a)
