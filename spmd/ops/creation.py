"""New arrays. Each rank makes only its own block, and nothing is sent."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import with_value
from ..engine.moves import check_partial, layout_like
from ..engine.operands import as_operand
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_operand, refuse_masked, to_module
from ..kernels.backend.formats import checked_dtype
from ..rules import Layout, Placement
from ..rules.reshaping import along_longest_axis
from .ufuncs import copyto

Placements = Iterable[Placement] | None


_default_layout = lru_cache(maxsize=1024)(Layout)


def checked_shape(shape: Any) -> tuple[int, ...]:
    return tuple(
        map(operator.index, shape if type(shape) is tuple or (type(shape) is not int and np.ndim(shape)) else [shape])
    )


def checked_mesh(mesh: Any) -> Mesh:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a `spmd.Mesh`, not {type(mesh).__name__}")
    return mesh or Mesh()


def new_layout(shape: Any, mesh: Mesh | None, placements: Placements, like: Any) -> tuple[Mesh, Layout]:
    """From the arguments that all creating functions share."""
    shape = None if shape is None else checked_shape(shape)
    if like is not None:
        if mesh is not None or placements is not None:
            raise TypeError("like= sets the mesh and the placements: leave those out")
        layout = layout_like(like, shape)
        return like._mesh, layout
    if shape is None:
        raise TypeError("give a shape, or like= for another array's shape and layout")
    mesh = checked_mesh(mesh)
    return mesh, _default_layout(shape, mesh.shape) if placements is None else Layout(shape, mesh.shape, placements)


def created(mesh: Mesh, layout: Layout, block: Array) -> ShardedArray:
    check_partial(layout, block.dtype)
    array = with_value(mesh, layout, block)
    array._is_result = False
    return array


@operation(rule="none")
def empty(
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    """Zeros, since values left to chance would differ between runs and replicas."""
    return zeros(shape, dtype, mesh=mesh, placements=placements, like=like)


@operation(rule="none")
def zeros(
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    mesh, layout = new_layout(shape, mesh, placements, like)
    return created(mesh, layout, mesh._xp.zeros(layout.block_shape(mesh.rank), checked_dtype(dtype)))


@operation(rule="none")
def ones(
    shape: Any = None, dtype: Any = float, *, mesh: Mesh | None = None, placements: Placements = None, like: Any = None
) -> ShardedArray:
    return full(shape, 1, checked_dtype(dtype), mesh=mesh, placements=placements, like=like)


@operation(rule="none")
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
    filled = ShardedArray(mesh, layout.resolved(), mesh._xp.empty(layout.block_shape(mesh.rank), checked_dtype(dtype)))
    copyto(filled, value, "unsafe")
    return created(mesh, layout, filled._block)


def global_indices(mesh: Mesh, layout: Layout) -> ShardedArray:
    """Each element's position in C order."""
    block = mesh._xp.zeros((), np.int64)
    for length, own in zip(layout.shape, layout.box(mesh.rank)):
        block = block[..., None] * length + mesh._xp.arange(own.start, own.stop)
    return ShardedArray(mesh, layout, block)


def _like(create: Callable[..., ShardedArray], a: ShardedArray, dtype: Any, shape: Any, **options: Any) -> ShardedArray:
    dtype = a.dtype if dtype is None else dtype
    if shape is None or checked_shape(shape) == a.shape:
        return create(dtype=dtype, like=a, **options)
    layout, shape = a._layout.resolved(), checked_shape(shape)
    placements = (layout if len(shape) == a.ndim else along_longest_axis(layout, shape)).placements
    return create(shape, dtype=dtype, mesh=a._mesh, placements=placements, **options)


@operation(np.empty_like, rule="none")
def empty_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(empty, a, dtype, shape)


@operation(np.zeros_like, rule="none")
def zeros_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(zeros, a, dtype, shape)


@operation(np.ones_like, rule="none")
def ones_like(
    a: ShardedArray, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(ones, a, dtype, shape)


@operation(np.full_like, rule="none")
def full_like(
    a: ShardedArray, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> ShardedArray:
    return _like(full, a, dtype, shape, fill_value=fill_value)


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


@operation(rule="none")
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
    return created(mesh, layout, to_module(block, mesh._xp))


@operation(rule="none")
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
    block = block * span if intervals <= 0 else block / intervals * span if step == 0 else block * step
    block += start
    if endpoint and num > 1:
        block[indices == num - 1] = stop
    block = np.floor(block) if dtype.kind in "iu" else block
    array = created(mesh, layout, to_module(block.astype(dtype), mesh._xp))
    return (array, step) if retstep else array
