"""Reshapes, and arrays that are joined or broadcast."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from math import prod
from operator import itemgetter

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form, numpys_order
from ..core.operands import all_sharded, as_operand, checked_out, form_of, layout_of
from ..core.types import ArrayLike, Casting, DTypeLike, ShapeLike
from ..engine.moves import Move, Movement
from ..engine.plans import apply
from ..engine.specs import array_method, operation
from ..engine.steps import Moving, reshape_steps
from ..engine.views import View, Viewing
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..rules.grid import even_cuts
from .axes import expand_dims, transpose, with_ndim
from .creation import blank, checked_shape
from .slicing import ASSIGN, WHOLE
from .writing import written_to


def _reshaping_anew(form: Form, shape: tuple[int, ...], copies: bool) -> Movement:
    return Movement(*reshape_steps(form, shape), copies)


def _reshaping(form: Form, shape: tuple[int, ...]) -> Viewing:
    layout, steps = reshape_steps(form, shape)
    return Viewing(form.ghost.reshape(shape, copy=False), layout, itemgetter(...), steps)


_RESHAPE, _RESHAPE_ANEW = View("reshape", _reshaping), Move("reshape", _reshaping_anew, guarantee="device")


def reshaped(a: ShardedArray, shape: tuple[int, ...]) -> ShardedArray:
    """To be read only, since it may share a's memory."""
    return a if a.shape == shape else apply(_RESHAPE_ANEW, (shape, False), a)


def flattened(a: ShardedArray) -> ShardedArray:
    """As `reshaped`, to one axis."""
    return reshaped(a, (a.size,))


@lru_cache(maxsize=1024)
def _as_numpy_reshapes(form: Form, shape: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
    """The shape with any -1 filled in, and whether NumPy gives a view."""
    shape = np.broadcast_to(0, form.shape).reshape(shape).shape
    try:
        form.ghost.reshape(shape, copy=False)
    except ValueError:
        return shape, False
    return shape, True


@operation(np.reshape, runs=_RESHAPE)
def reshape(a: ShardedArray, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> ShardedArray:
    """The same elements in another shape: a view wherever NumPy gives one. Elements may have to change ranks.

    Parameters
    ----------
    a, shape, copy
        As in `numpy.reshape`.
    order
        `"C"` or `"F"`.

    Examples
    --------
    >>> spmd.print(np.reshape(spmd.distribute(np.arange(6.0).reshape(2, 3)), (3, 2)))
    [[0. 1.]
     [2. 3.]
     [4. 5.]]
    """
    if order == "F":
        return transpose(reshape(transpose(a), checked_shape(shape)[::-1], copy=copy))
    if order != "C":
        raise unsupported(f"order={order!r}, which depends on the order in memory,", 'use "C" or "F"')
    shape, is_view = _as_numpy_reshapes(form_of(a), checked_shape(shape))
    if is_view and not copy:
        return apply(_RESHAPE, (shape,), a)
    if copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    return apply(_RESHAPE_ANEW, (shape, True), a)


@array_method("reshape")
def _reshape(self: ShardedArray, *shape: ShapeLike, order: str = "C", copy: bool | None = None) -> ShardedArray:
    """The same elements in another shape: a view wherever NumPy gives one.

    Parameters
    ----------
    *shape
        The new lengths, as separate arguments or as one sequence. One may be -1.
    order, copy
        As in `numpy.reshape`. The order is `"C"` or `"F"`.

    Examples
    --------
    >>> spmd.print(spmd.distribute(np.arange(6.0)).reshape(2, -1))
    [[0. 1. 2.]
     [3. 4. 5.]]
    """
    return reshape(self, shape[0] if len(shape) == 1 else shape, order, copy=copy)  # type: ignore[arg-type]


@array_method("flatten")
def _flatten(self: ShardedArray, order: str = "C") -> ShardedArray:
    """A copy with one axis.

    Parameters
    ----------
    order
        `"C"` or `"F"`.

    Examples
    --------
    >>> spmd.print(spmd.distribute(np.arange(6.0).reshape(2, 3)).flatten("F"))
    [0. 3. 1. 4. 2. 5.]
    """
    return reshape(self, -1, order, copy=True)


@operation(np.ravel, runs=_RESHAPE, method="ravel")
def ravel(a: ShardedArray, order: str = "C") -> ShardedArray:
    """The elements along one axis: a view wherever NumPy gives one. Elements may have to change ranks.

    Parameters
    ----------
    a
        As in `numpy.ravel`.
    order
        `"C"` or `"F"`.

    Examples
    --------
    >>> spmd.print(np.ravel(spmd.distribute(np.arange(6.0).reshape(2, 3))))
    [0. 1. 2. 3. 4. 5.]
    """
    flags = form_of(a).ghost.flags
    return reshape(a, -1, order, copy=None if (flags.f_contiguous if order == "F" else flags.c_contiguous) else True)


def _stretched_axes(old: tuple[int, ...], new: tuple[int, ...]) -> list[int]:
    return [axis for axis, length in enumerate(old) if length != new[axis + len(new) - len(old)]]


def _replicating(form: Form, axes: Axes) -> Viewing:
    whole = form.layout.unsharded(axes)
    return Viewing(form.ghost, whole, itemgetter(...), [Moving(form, form.layout, whole)])


def _broadcasting(form: Form, shape: tuple[int, ...]) -> Viewing:
    spread = form.layout.with_axes([*[None] * (len(shape) - form.ndim), *range(form.ndim)])
    layout = spread.with_cuts({axis: (0, shape[axis]) for axis in _stretched_axes(spread.shape, shape)})
    take = partial(form.backend.xp.broadcast_to, shape=layout.block_shape(form.rank))
    return Viewing(np.broadcast_to(form.ghost, shape, subok=True), layout, take)


_REPLICATE = View("replicate", _replicating, keeps_scalars=True)
_BROADCAST = View("broadcast_to", _broadcasting, rule="1b->ab")


@operation(np.broadcast_to, runs=_BROADCAST)
def broadcast_to(array: ShardedArray, shape: ShapeLike, subok: bool = False) -> ShardedArray:
    """A read-only view in a larger shape. The axes that it adds or stretches are not sharded.

    Parameters
    ----------
    array, shape
        As in `numpy.broadcast_to`.
    subok
        Has no effect.

    Examples
    --------
    >>> spmd.print(np.broadcast_to(spmd.distribute([[1.0], [2.0]]), (2, 3)))
    [[1. 1. 1.]
     [2. 2. 2.]]
    """
    shape = np.broadcast_to(form_of(array).ghost, checked_shape(shape), subok=True).shape
    stretched = _stretched_axes(array.shape, shape)
    if any(form_of(array).layout.sharded_by[axis] for axis in stretched):
        array = apply(_REPLICATE, (tuple(stretched),), array)
    return apply(_BROADCAST, (shape,), array)


@operation(np.broadcast_arrays, runs=_BROADCAST)
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[ShardedArray, ...]:
    """Sharded views of the arrays in their common shape.

    Parameters
    ----------
    *args
        The arrays. At least one is sharded, and a plain one counts as replicated.
    subok
        Has no effect.

    Examples
    --------
    >>> column, row = np.broadcast_arrays(spmd.distribute([[1], [2]]), spmd.distribute([3, 4, 5]))
    >>> spmd.print(column[:, 2], row[1])
    [1 2] [3 4 5]
    """
    arrays = all_sharded(*args)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    return tuple(array if array.shape == shape else broadcast_to(array, shape) for array in arrays)


@operation(np.concatenate, runs=ASSIGN)
def concatenate(
    arrays: Sequence[ArrayLike],
    axis: int | None = 0,
    out: ShardedArray | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> ShardedArray:
    """Joins arrays along an axis, which is cut evenly anew. Sharded and plain arrays may be mixed.

    Parameters
    ----------
    arrays, axis, out, dtype, casting
        As in `numpy.concatenate`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(np.concatenate([x, [0.0], x[:2]]))
    [3. 1. 4. 1. 5. 0. 3. 1.]
    """
    operands = [as_operand(each) for each in arrays]
    if out is not None:
        if dtype is not None:
            raise TypeError("concatenate takes out= or dtype=, not both")
        dtype = checked_out(out).dtype
    if dtype is None:
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
    dtype = checked_dtype(dtype)
    if axis is None:
        # NumPy itself decides what becomes of a Python number.
        operands = [
            each if hasattr(each, "dtype") else np.concatenate([each], None, dtype=dtype, casting=casting)
            for each in operands
        ]
    parts = all_sharded(*operands)
    if axis is None:
        parts, axis = [flattened(part) for part in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    axis = normalize_axis_index(axis, parts[0].ndim)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        listed = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"all the input array dimensions except for axis {axis} must match exactly: got {listed}")
    ends = list(accumulate((part.shape[axis] for part in parts), initial=0))
    lead = max(map(layout_of, parts), key=lambda layout: (-len(layout.replicated_axes), prod(layout.shape)))
    layout = lead.with_cuts({axis: even_cuts(ends[-1], len(lead.cuts[axis]) - 1)})
    order = numpys_order(lambda *small: np.concatenate(small, axis), [form_of(part) for part in parts])
    result = blank(parts[0].mesh, layout, dtype, order)
    for part, start, stop in zip(parts, ends, ends[1:]):
        if not np.can_cast(part.dtype, dtype, casting):
            raise TypeError(f"cannot cast from {part.dtype} to {dtype} according to the rule {casting!r}")
        apply(ASSIGN, ((*[WHOLE] * axis, (start, stop, None)), False), result, part)
    return written_to(out, result)


@operation(np.stack, runs=ASSIGN)
def stack(
    arrays: Sequence[ArrayLike],
    axis: int = 0,
    out: ShardedArray | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> ShardedArray:
    """Joins arrays of one shape along a new axis, which is not sharded.

    Parameters
    ----------
    arrays, axis, out, dtype, casting
        As in `numpy.stack`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(np.stack([x, 2 * x]))
    [[ 3.  1.  4.  1.  5.]
     [ 6.  2.  8.  2. 10.]]
    """
    parts = all_sharded(*arrays)
    if len({part.shape for part in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([expand_dims(part, axis) for part in parts], axis, out, dtype=dtype, casting=casting)


@operation(np.vstack, runs=ASSIGN)
def vstack(tup: Sequence[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> ShardedArray:
    """Joins arrays along their first axis, as `concatenate` does. A vector counts as a row.

    Parameters
    ----------
    tup, dtype, casting
        As in `numpy.vstack`.

    Examples
    --------
    >>> spmd.print(np.vstack([spmd.distribute(np.ones((2, 3))), spmd.distribute([2.0, 3.0, 4.0])]))
    [[1. 1. 1.]
     [1. 1. 1.]
     [2. 3. 4.]]
    """
    return concatenate([with_ndim(part, 2) for part in all_sharded(*tup)], dtype=dtype, casting=casting)


@operation(np.hstack, runs=ASSIGN)
def hstack(tup: Sequence[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind") -> ShardedArray:
    """Joins arrays along their second axis, or vectors end to end, as `concatenate` does.

    Parameters
    ----------
    tup, dtype, casting
        As in `numpy.hstack`.

    Examples
    --------
    >>> spmd.print(np.hstack([spmd.distribute(np.ones((2, 3))), spmd.distribute([[2.0], [3.0]])]))
    [[1. 1. 1. 2.]
     [1. 1. 1. 3.]]
    """
    parts = [with_ndim(part, 1) for part in all_sharded(*tup)]
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


@operation(np.column_stack, runs=ASSIGN)
def column_stack(tup: Sequence[ArrayLike]) -> ShardedArray:
    """Joins arrays along their second axis, as `concatenate` does. A vector counts as a column.

    Parameters
    ----------
    tup
        As in `numpy.column_stack`.

    Examples
    --------
    >>> x = spmd.distribute([1.0, 2.0, 3.0])
    >>> spmd.print(np.column_stack([x, x * x]))
    [[1. 1.]
     [2. 4.]
     [3. 9.]]
    """
    return concatenate([with_ndim(part, 2).T if part.ndim < 2 else part for part in all_sharded(*tup)], 1)
