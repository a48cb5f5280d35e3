"""New arrays. Each rank makes only its own block, and nothing is sent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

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


def checked_shape(shape: ShapeLike) -> tuple[int, ...]:
    is_sequence = type(shape) is tuple or (type(shape) is not int and np.ndim(shape))
    return tuple(map(operator.index, shape if is_sequence else [shape]))


def new_layout(shape: Any, mesh: Mesh | None, placements: Placements, like: Any) -> tuple[Mesh, Layout]:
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
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    """Zeros, since values left to chance would differ between runs and replicas."""
    return zeros(shape, dtype, mesh=mesh, placements=placements, like=like)


@operation(guarantee="device", moves="none")
def zeros(
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    mesh, layout = new_layout(shape, mesh, placements, like)
    block = backend_for(mesh.device).xp.zeros(layout.block_shape(mesh.rank), checked_dtype(dtype))
    return created(mesh, layout, block, text_token("zeros", block.dtype))


@operation(guarantee="device", moves="none")
def ones(
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    return full(shape, 1, checked_dtype(dtype), mesh=mesh, placements=placements, like=like)


@operation(guarantee="device", moves="none")
def full(
    shape: Any = None,
    fill_value: Any = None,
    dtype: Any = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: Any = None,
) -> ShardedArray:
    """`fill_value` may be any array that broadcasts to `shape`, a sharded one too."""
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
    create: Callable[..., ShardedArray],
    a: ShardedArray,
    dtype: DTypeLike | None,
    order: str,
    shape: ShapeLike | None,
    **options: ArrayLike,
) -> ShardedArray:
    dtype, form = a.dtype if dtype is None else dtype, form_of(a)
    shape, layout = a.shape if shape is None else checked_shape(shape), form.layout.resolved()
    if shape == a.shape:
        result = create(dtype=dtype, like=a, **options)
    else:
        placements = (layout if len(shape) == a.ndim else along_longest_axis(layout, shape)).placements
        result = create(shape, dtype=dtype, mesh=a.mesh, placements=placements, **options)
    in_memory = order_of_a_copy(form if len(shape) == a.ndim else form_of(result), order)
    return in_order(result, in_memory) if in_memory else result


@operation(np.empty_like, guarantee="device", moves="none")
def empty_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(empty, a, dtype, order, shape)


@operation(np.zeros_like, guarantee="device", moves="none")
def zeros_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(zeros, a, dtype, order, shape)


@operation(np.ones_like, guarantee="device", moves="none")
def ones_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(ones, a, dtype, order, shape)


@operation(np.full_like, guarantee="device", moves="none")
def full_like(
    a: ShardedArray, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(full, a, dtype, order, shape, fill_value=fill_value)


def _own_indices(layout: Layout, mesh: Mesh) -> np.ndarray:
    (own,) = layout.box(mesh.rank)
    return np.arange(own.start, own.stop)


def _length_and_second(start: Any, stop: Any, step: Any) -> tuple[int, Any]:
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
    start: Any,
    stop: Any = None,
    step: Any = 1,
    dtype: Any = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: Any = None,
) -> ShardedArray:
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


@operation(guarantee="device", moves="none")
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    *,
    mesh: Mesh | None = None,
    placements: Placements = None,
    like: Any = None,
) -> Any:
    """For scalar ends."""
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
