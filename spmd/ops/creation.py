"""New arrays. Each rank makes only its own block, and nothing is sent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Literal, overload

import numpy as np

from ..core.array import ShardedArray
from ..core.forms import order_of_a_copy
from ..core.lineage import array_token, text_token
from ..core.mesh import Mesh, Placements, checked_mesh, layout_on
from ..core.operands import as_operand, block_of, form_of, form_on, in_order, lineage_of
from ..core.pending import with_value
from ..core.types import ArrayLike, DTypeLike, ShapeLike
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_operand, backend_for, refuse_masked
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..rules import Layout
from ..rules.reshaping import along_longest_axis
from .layouts import check_partial, layout_like
from .writing import copyto

Real = float | np.integer | np.floating


def checked_shape(shape: ShapeLike) -> tuple[int, ...]:
    is_sequence = type(shape) is tuple or (type(shape) is not int and np.ndim(shape))  # type: ignore[arg-type]
    return tuple(map(operator.index, shape if is_sequence else [shape]))  # type: ignore[arg-type]


def new_layout(
    shape: ShapeLike | None, mesh: Mesh | None, placements: Placements, like: ShardedArray | None
) -> tuple[Mesh, Layout]:
    """From the arguments that all creating functions share."""
    shape = None if shape is None else checked_shape(shape)
    if like is not None:
        if mesh is not None or placements is not None:
            raise TypeError("like= sets the mesh and the placements: leave those out")
        layout = layout_like(like, shape)
        return like.mesh, layout
    if shape is None:
        raise TypeError("give a shape, or like= for another array's shape and layout")
    mesh = checked_mesh(mesh)
    return mesh, layout_on(mesh, shape, placements)


def blank(mesh: Mesh, layout: Layout, dtype: np.dtype, order: Axes | None = None) -> ShardedArray:
    """An array whose every element is yet to be written."""
    form = form_on(mesh, layout, dtype, order)
    return ShardedArray(mesh, form, form.backend.xp.empty(form.block_shape, dtype), text_token("blank", dtype))


def created(mesh: Mesh, layout: Layout, block: Array, lineage: int) -> ShardedArray:
    check_partial(layout, block.dtype)
    return with_value(mesh, form_on(mesh, layout, block.dtype), block, hash((lineage, layout.shape)))


@operation(guarantee="device", moves="none")
def empty(
    shape: ShapeLike | None = None,
    dtype: DTypeLike = float,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray:
    """A new array for you to fill. It holds zeros, since values left to chance would differ between replicas.

    Parameters
    ----------
    shape, dtype, mesh, placements, like
        As in `spmd.zeros`.

    Examples
    --------
    >>> x = spmd.empty(4)
    >>> x[:2], x[2:] = 1, 2
    >>> spmd.print(x)
    [1. 1. 2. 2.]
    """
    return zeros(shape, dtype, mesh=mesh, placements=placements, like=like)


@operation(guarantee="device", moves="none")
def zeros(
    shape: ShapeLike | None = None,
    dtype: DTypeLike = float,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray:
    """A new array of zeros. Each rank makes only its own block, and nothing is sent.

    Parameters
    ----------
    shape
        The lengths of the whole array. It may be left out with `like`.
    dtype
        The type of the elements. `like` does not set it.
    mesh
        The ranks that hold it. By default `spmd.Mesh()`.
    placements
        One for each mesh axis. By default mesh axis i shards array axis i.
    like
        A sharded array whose shape, mesh, placements and cuts it takes.

    Examples
    --------
    >>> spmd.print(spmd.zeros((2, 3), int))
    [[0 0 0]
     [0 0 0]]
    """
    mesh, layout = new_layout(shape, mesh, placements, like)
    block = backend_for(mesh.device).xp.zeros(layout.block_shape(mesh.rank), checked_dtype(dtype))
    return created(mesh, layout, block, text_token("zeros", block.dtype))


@operation(guarantee="device", moves="none")
def ones(
    shape: ShapeLike | None = None,
    dtype: DTypeLike = float,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray:
    """A new array of ones. Each rank makes only its own block, and nothing is sent.

    Parameters
    ----------
    shape, dtype, mesh, placements, like
        As in `spmd.zeros`.

    Examples
    --------
    >>> spmd.print(spmd.ones((2, 3)))
    [[1. 1. 1.]
     [1. 1. 1.]]
    """
    return full(shape, 1, checked_dtype(dtype), mesh=mesh, placements=placements, like=like)


@operation(guarantee="device", moves="none")
def full(
    shape: ShapeLike | None = None,
    fill_value: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray:
    """A new array that holds `fill_value`. Each rank makes only its own block.

    Parameters
    ----------
    shape, mesh, placements, like
        As in `spmd.zeros`.
    fill_value
        A number, or any array that broadcasts to `shape`, a sharded one too.
    dtype
        By default that of `fill_value`.

    Examples
    --------
    >>> spmd.print(spmd.full((2, 3), [1.5, 2.5, 3.5]))
    [[1.5 2.5 3.5]
     [1.5 2.5 3.5]]
    """
    if fill_value is None:
        raise TypeError("full needs a fill_value")
    value = as_operand(fill_value)
    if dtype is None:
        dtype = value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype
    mesh, layout = new_layout(shape, mesh, placements, like)
    filled = blank(mesh, layout.resolved(), checked_dtype(dtype))
    copyto(filled, value, "unsafe")
    return created(mesh, layout, block_of(filled), lineage_of(filled))


def _like(
    create: Callable[..., ShardedArray], a: ShardedArray, dtype: DTypeLike | None, order: str, shape: ShapeLike | None
) -> ShardedArray:
    dtype, form = a.dtype if dtype is None else dtype, form_of(a)
    shape, layout = a.shape if shape is None else checked_shape(shape), form.layout.resolved()
    if shape == a.shape:
        result = create(dtype=dtype, like=a)
    else:
        placements = (layout if len(shape) == a.ndim else along_longest_axis(layout, shape)).placements
        result = create(shape, dtype=dtype, mesh=a.mesh, placements=placements)
    in_memory = order_of_a_copy(form if len(shape) == a.ndim else form_of(result), order)
    return in_order(result, in_memory) if in_memory else result


@operation(np.empty_like, guarantee="device", moves="none")
def empty_like(
    a: ShardedArray,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
) -> ShardedArray:
    """A new array on the mesh of `a`, for you to fill. It holds zeros, and with the same shape has the same layout.

    Parameters
    ----------
    a, dtype, order, shape
        As in `numpy.empty_like`.
    subok
        Has no effect.

    Examples
    --------
    >>> x = np.empty_like(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]))
    >>> x[:2], x[2:] = 1, 2
    >>> spmd.print(x)
    [1. 1. 2. 2. 2.]
    """
    return _like(empty, a, dtype, order, shape)


@operation(np.zeros_like, guarantee="device", moves="none")
def zeros_like(
    a: ShardedArray,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
) -> ShardedArray:
    """Zeros on the mesh of `a`, and with the same shape in its layout. Nothing is sent.

    Parameters
    ----------
    a, dtype, order, shape
        As in `numpy.zeros_like`.
    subok
        Has no effect.

    Examples
    --------
    >>> spmd.print(np.zeros_like(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), int))
    [[0 0 0]
     [0 0 0]]
    """
    return _like(zeros, a, dtype, order, shape)


@operation(np.ones_like, guarantee="device", moves="none")
def ones_like(
    a: ShardedArray,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
) -> ShardedArray:
    """Ones on the mesh of `a`, and with the same shape in its layout. Nothing is sent.

    Parameters
    ----------
    a, dtype, order, shape
        As in `numpy.ones_like`.
    subok
        Has no effect.

    Examples
    --------
    >>> spmd.print(np.ones_like(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), shape=4))
    [1. 1. 1. 1.]
    """
    return _like(ones, a, dtype, order, shape)


@operation(np.full_like, guarantee="device", moves="none")
def full_like(
    a: ShardedArray,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: ShapeLike | None = None,
) -> ShardedArray:
    """An array of `fill_value` on the mesh of `a`, and with the same shape in its layout.

    Parameters
    ----------
    a, dtype, order, shape
        As in `numpy.full_like`.
    fill_value
        A number, or any array that broadcasts to the shape, a sharded one too.
    subok
        Has no effect.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.full_like(x, x[0]))
    [[3. 1. 4.]
     [3. 1. 4.]]
    """
    return _like(partial(full, fill_value=fill_value), a, dtype, order, shape)


def _own_indices(layout: Layout, mesh: Mesh) -> np.ndarray:
    (own,) = layout.box(mesh.rank)
    return np.arange(own.start, own.stop)


def _length_and_second(start: Real, stop: Real, step: Real) -> tuple[int, Real]:
    """Of an `arange`, in the arguments' own arithmetic as in NumPy, so NumPy's integers may wrap."""
    try:
        span = stop - start
        steps = span / step
        if span and not steps:
            # The quotient underflowed, and only its sign is left.
            length = int(math.copysign(1, steps) > 0)
        else:
            length = max(math.ceil(steps), 0)
        return length, start + step if length else start
    except OverflowError as error:
        raise ValueError(f"arange cannot count from {start!r} to {stop!r} by {step!r}: {error}") from None


@operation(guarantee="device", moves="none")
def arange(
    start: Real,
    stop: Real | None = None,
    step: Real | None = 1,
    dtype: DTypeLike | None = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray:
    """Values a `step` apart, with NumPy's bits. Each rank computes only its own, and nothing is sent.

    Parameters
    ----------
    start, stop, step, dtype
        As in `numpy.arange`.
    mesh, placements, like
        As in `spmd.zeros`.

    Examples
    --------
    >>> spmd.print(spmd.arange(1, 2, 0.2))
    [1.  1.2 1.4 1.6 1.8]
    """
    if stop is None:
        start, stop = 0, start
    if step is None:
        step = 1
    given = [as_plain_operand(each).dtype for each in (start, stop, step)]
    dtype = checked_dtype(np.result_type(np.intp, *given) if dtype is None else dtype)
    length, second = _length_and_second(start, stop, step)
    if dtype.kind == "b" and length > 2:
        raise TypeError("arange gives at most two bool values")
    mesh, layout = new_layout(length, mesh, placements, like)
    # As NumPy does: two values are stored in the dtype, and their difference gives the others.
    first_two = np.zeros(2, dtype)
    for index, value in enumerate([start, second][:length]):
        first_two[index] = value.item() if isinstance(value, np.generic) else value
    working = first_two.astype(np.float32 if dtype == np.float16 else dtype)
    indices = _own_indices(layout, mesh)
    block = (working[:1] + indices.astype(working.dtype) * np.diff(working)).astype(dtype)
    block[indices < 2] = first_two[indices[indices < 2]]
    lineage = hash((text_token("arange", dtype), array_token(first_two, 2)))
    return created(mesh, layout, backend_for(mesh.device).adopt(block), lineage)


@overload
def linspace(
    start: complex | np.number,
    stop: complex | np.number,
    num: int = ...,
    endpoint: bool = ...,
    retstep: Literal[False] = ...,
    dtype: DTypeLike | None = ...,
    *,
    mesh: Mesh | None = ...,
    placements: Placements = ...,
    like: ShardedArray | None = ...,
) -> ShardedArray: ...
@overload
def linspace(
    start: complex | np.number,
    stop: complex | np.number,
    num: int = ...,
    endpoint: bool = ...,
    *,
    retstep: Literal[True],
    dtype: DTypeLike | None = ...,
    mesh: Mesh | None = ...,
    placements: Placements = ...,
    like: ShardedArray | None = ...,
) -> tuple[ShardedArray, complex | np.number]: ...
@operation(guarantee="device", moves="none")
def linspace(
    start: complex | np.number,
    stop: complex | np.number,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: ShardedArray | None = None,
) -> ShardedArray | tuple[ShardedArray, complex | np.number]:
    """`num` evenly spaced values, with NumPy's bits. Each rank computes only its own, and nothing is sent.

    Parameters
    ----------
    start, stop
        The ends, which must be scalars.
    num, endpoint, retstep, dtype
        As in `numpy.linspace`.
    mesh, placements, like
        As in `spmd.zeros`.

    Examples
    --------
    >>> spmd.print(spmd.linspace(0, 1, 6))
    [0.  0.2 0.4 0.6 0.8 1. ]
    """
    refuse_masked([start, stop])
    if np.ndim(start) or np.ndim(stop):
        raise TypeError("linspace takes scalar ends: broadcast the result against an array instead")
    mesh, layout = new_layout(num, mesh, placements, like)
    working = np.linspace(start, stop, 0).dtype
    dtype = checked_dtype(working if dtype is None else dtype)
    indices, intervals = _own_indices(layout, mesh), num - 1 if endpoint else num
    span, block = np.subtract(stop, start, dtype=working), indices.astype(working)
    step = span / intervals if intervals > 0 else np.nan
    # NumPy's order of operations, in which a step that underflows is not used.
    if intervals <= 0:
        block = block * span
    elif step == 0:
        block = block / intervals * span
    else:
        block = block * step
    block += start
    if endpoint and num > 1:
        block[indices == num - 1] = stop
    block = np.floor(block) if dtype.kind in "iu" else block
    lineage = hash((text_token("linspace", dtype), array_token(np.array([start, stop, step], working), 3)))
    array = created(mesh, layout, backend_for(mesh.device).adopt(block.astype(dtype)), lineage)
    return (array, step) if retstep else array
