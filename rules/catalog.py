"""The rules of the built-in operations."""

from __future__ import annotations

from functools import lru_cache

from .rule import UNIT, Rule, axis_names

MATMUL = Rule(("...ik", "...kj"), "...ij", "sum", "k")


@lru_cache(maxsize=64)
def elementwise(operands: int) -> Rule:
    return Rule(("...",) * operands, "...")


@lru_cache(maxsize=1024)
def transpose(order: tuple[int, ...]) -> Rule:
    names = axis_names(len(order))
    return Rule((names,), "".join(names[axis] for axis in order))


@lru_cache(maxsize=1024)
def reduction(op: str, ndims: tuple[int, ...], axes: tuple[int, ...], keepdims: bool = False) -> Rule:
    """Reduces `axes` (non-negative) of operands that have `ndims` axes and broadcast together."""
    names = axis_names(max(ndims))
    inputs = tuple(names[len(names) - ndim :] for ndim in ndims)
    output = "".join((UNIT if keepdims else "") if axis in axes else name for axis, name in enumerate(names))
    return Rule(inputs, output, op, "".join(names[axis] for axis in axes))


@lru_cache(maxsize=1024)
def along(axes: tuple[int, ...], ndim: int, operands: int = 1) -> Rule:
    """Keeps the shape, and needs `axes` whole."""
    names = axis_names(ndim)
    return Rule((names,) * operands, names, whole="".join(names[axis] for axis in axes))
