"""The rules of the built-in operations."""

from __future__ import annotations

from functools import lru_cache

from .rule import UNIT, Rule, axis_names

#: The rule of `a @ b`, for operands of two or more axes.
MATMUL = Rule(("...ik", "...kj"), "...ij", "sum", "k")


@lru_cache(maxsize=64)
def elementwise(operands: int) -> Rule:
    """The rule of an elementwise operation, whose operands broadcast.

    Parameters
    ----------
    operands
        How many operands it takes.

    Examples
    --------
    >>> str(spmd.rules.catalog.elementwise(2))
    '...,...->...'
    """
    return Rule(("...",) * operands, "...")


@lru_cache(maxsize=1024)
def transpose(order: tuple[int, ...]) -> Rule:
    """The rule of a transpose.

    Parameters
    ----------
    order
        For each axis of the result, the operand's axis that it is.

    Examples
    --------
    >>> str(spmd.rules.catalog.transpose((2, 0, 1)))
    'abc->cab'
    """
    names = axis_names(len(order))
    return Rule((names,), "".join(names[axis] for axis in order))


@lru_cache(maxsize=1024)
def reduction(op: str, ndims: tuple[int, ...], axes: tuple[int, ...], keepdims: bool = False) -> Rule:
    """The rule of a reduction over operands that broadcast together.

    Parameters
    ----------
    op
        The reduction, as for `Partial`.
    ndims
        How many axes each operand has.
    axes
        The axes of the broadcast shape to reduce, none of them negative.
    keepdims
        Whether those axes stay, with length 1.

    Examples
    --------
    >>> str(spmd.rules.catalog.reduction("sum", (2, 1), (1,), keepdims=True))
    'ab,b->a1 sum(b)'
    """
    names = axis_names(max(ndims))
    inputs = tuple(names[len(names) - ndim :] for ndim in ndims)
    left_of_reduced = UNIT if keepdims else ""
    output = "".join(left_of_reduced if axis in axes else name for axis, name in enumerate(names))
    return Rule(inputs, output, op, "".join(names[axis] for axis in axes))


@lru_cache(maxsize=1024)
def along(axes: tuple[int, ...], ndim: int, operands: int = 1) -> Rule:
    """The rule of an operation that keeps the shape and needs some axes whole, such as a sort.

    Parameters
    ----------
    axes
        The axes that must be whole on a rank.
    ndim
        How many axes each operand has.
    operands
        How many operands it takes.

    Examples
    --------
    >>> str(spmd.rules.catalog.along((1,), 2))
    'ab->ab whole(b)'
    """
    names = axis_names(ndim)
    return Rule((names,) * operands, names, whole="".join(names[axis] for axis in axes))
