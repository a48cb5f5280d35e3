"""Operations that give a view: a write to it reaches the array that it came from, on any layout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from .array import ShardedArray
from .primitive import apply
from .registry import IMPLEMENTATIONS, operation
from .rules import catalog

IMPLEMENTATIONS.update({np.shape: ShardedArray.shape.__get__, np.ndim: ShardedArray.ndim.__get__})  # type: ignore[attr-defined]


@operation(np.size, guarantee="device")
def size(a: ShardedArray, axis: Any = None) -> int:
    return int(np.size(np.broadcast_to(0, a.shape), axis))


@operation(np.transpose, guarantee="device")
def transpose(a: ShardedArray, axes: Sequence[int] | None = None) -> ShardedArray:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"axes {axes} don't match a {a.ndim}-D array: name each axis once")
    return apply(catalog.transpose(order), lambda block: block.transpose(order), a)


@operation(np.swapaxes, guarantee="device")
def swapaxes(a: ShardedArray, axis1: int, axis2: int) -> ShardedArray:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@operation(np.matrix_transpose, np.linalg.matrix_transpose, guarantee="device")
def matrix_transpose(x: ShardedArray) -> ShardedArray:
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least two axes, not {x.ndim}")
    return swapaxes(x, -1, -2)


@operation(np.real, guarantee="device")
def real(val: ShardedArray) -> ShardedArray:
    return apply(catalog.elementwise(1), lambda block: block.real, val)


@operation(np.imag, guarantee="device")
def imag(val: ShardedArray) -> ShardedArray:
    return apply(catalog.elementwise(1), lambda block: block.imag, val)
