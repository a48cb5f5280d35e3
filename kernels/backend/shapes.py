"""Arithmetic on shapes."""

from __future__ import annotations

from functools import lru_cache

Axes = tuple[int, ...]
#: A range of each axis.
Box = tuple[slice, ...]


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


@lru_cache(maxsize=4096)
def kept_shape(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)
