"""Arithmetic on shapes."""

from __future__ import annotations

from functools import lru_cache
from math import prod

import numpy as np

Axes = tuple[int, ...]
Shape = tuple[int, ...]
#: A range of each axis.
Box = tuple[slice, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


@lru_cache(maxsize=4096)
def kept_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


broadcast_shape = lru_cache(maxsize=4096)(np.broadcast_shapes)


def c_strides(shape: Shape, itemsize: int = 1) -> tuple[int, ...]:
    return tuple(itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape)))


def element_strides(shape: Shape, strides: tuple[int, ...], itemsize: int, ndim: int) -> tuple[int, ...] | None:
    """Strides in elements, of an array that is broadcast to `ndim` axes. None if they are not whole numbers."""
    own = [stride if length > 1 else 0 for length, stride in zip(shape, strides)]
    if any(stride % itemsize for stride in own):
        return None
    return (0,) * (ndim - len(own)) + tuple(stride // itemsize for stride in own)
