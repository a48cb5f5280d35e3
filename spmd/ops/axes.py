"""Operations that give a true view: a write to it reaches the array that it came from, on any layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.array import ShardedArray
from ..core.pending import Pending, pending_view
from ..core.views import as_snapshot, as_view, ghost_of
from ..engine.moves import layout_of, moved
from ..engine.operands import apply
from ..engine.specs import IMPLEMENTATIONS, operation
from ..kernels.backend.devices import Array, as_complex, as_real, module_of
from ..rules import Layout, catalog
from ..rules.reshaping import squeezed

IMPLEMENTATIONS[np.shape] = lambda a: a.shape
IMPLEMENTATIONS[np.ndim] = lambda a: a.ndim
IMPLEMENTATIONS[np.size] = lambda a, axis=None: int(np.size(np.broadcast_to(0, a.shape), axis))
IMPLEMENTATIONS[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
IMPLEMENTATIONS[np.isrealobj] = lambda x: x.dtype.kind != "c"
IMPLEMENTATIONS[np.result_type] = lambda *given: np.result_type(
    *(each.dtype if type(each) is ShardedArray else each for each in given)
)

_TRANSPOSE = catalog.transpose((1, 0))


def _rearranged(a: ShardedArray, order: tuple[int, ...], function: Callable[[Array], Array]) -> ShardedArray:
    """`function` of the block, which leaves the axes in `order`. Properties call this, so it resolves nothing."""
    if isinstance(a._pending, Pending):
        return pending_view(a, a._layout.with_axes(order), function)
    return apply(catalog.transpose(order), function, a)


def _part(a: ShardedArray, name: str) -> ShardedArray:
    return _rearranged(a, tuple(range(a.ndim)), attrgetter(name))


@operation(np.transpose, rule=_TRANSPOSE)
def transpose(a: ShardedArray, axes: Sequence[int] | None = None) -> ShardedArray:
    order = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"axes {axes} don't match a {a.ndim}-D array: name each axis once")
    return as_view(a, _rearranged(a, order, lambda block: block.transpose(order)), ghost_of(a).transpose(order))


@operation(np.swapaxes, rule=_TRANSPOSE)
def swapaxes(a: ShardedArray, axis1: int, axis2: int) -> ShardedArray:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return transpose(a, order)


@operation(np.moveaxis, rule=_TRANSPOSE)
def moveaxis(a: ShardedArray, source: Any, destination: Any) -> ShardedArray:
    # The lengths of an empty array carry the axis numbers through NumPy's own checks.
    return transpose(a, np.moveaxis(np.broadcast_to(0, range(a.ndim)), source, destination).shape)


@operation(np.matrix_transpose, np.linalg.matrix_transpose, rule=_TRANSPOSE)
def matrix_transpose(x: ShardedArray) -> ShardedArray:
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least two axes, not {x.ndim}")
    return swapaxes(x, -1, -2)


@operation(np.real, rule=catalog.elementwise(1))
def real(val: ShardedArray) -> ShardedArray:
    return as_view(val, _part(val, "real"), ghost_of(val))


@operation(np.imag, rule=catalog.elementwise(1))
def imag(val: ShardedArray) -> ShardedArray:
    result = _part(val, "imag")
    return as_view(val, result, ghost_of(val)) if val.dtype.kind == "c" else result


@lru_cache(maxsize=1024)
def _expanded(layout: Layout, axes: tuple[int, ...]) -> tuple[Layout, tuple]:
    ndim = len(layout.shape) + len(axes)
    axes, old = normalize_axis_tuple(axes, ndim), iter(range(ndim))
    sources = [None if axis in axes else next(old) for axis in range(ndim)]
    return layout.with_axes(sources), (*(None if axis is None else slice(None) for axis in sources), ...)


@operation(np.expand_dims, rule="ab->a1b")
def expand_dims(a: ShardedArray, axis: Any) -> ShardedArray:
    layout, key = _expanded(layout_of(a), tuple(axis) if isinstance(axis, tuple | list) else (axis,))
    return as_view(a, ShardedArray(a._mesh, layout, a._block[key]), ghost_of(a)[key])


def with_ndim(a: ShardedArray, ndim: int) -> ShardedArray:
    """With leading axes of length 1, as broadcasting adds them."""
    return expand_dims(a, tuple(range(ndim - a.ndim))) if a.ndim < ndim else a


@operation(np.squeeze, rule="a1b->ab")
def squeeze(a: ShardedArray, axis: Any = None) -> ShardedArray:
    ghost, layout = ghost_of(a).squeeze(axis), layout_of(a)
    units = tuple(index for index, length in enumerate(a.shape) if length == 1)
    axes = units if axis is None or not a.ndim else normalize_axis_tuple(axis, a.ndim)
    if axes and not ghost.ndim:
        # There is no axis left on which one rank alone could hold the element.
        whole = moved(a, layout.unsharded(axes))
        return as_snapshot(a, ShardedArray(a._mesh, layout.with_axes([]), whole._block.reshape(())), ghost)
    layout = squeezed(layout, axes)
    shape = layout.block_shape(a._mesh.rank)
    block = a._block.squeeze(axes) if a._block.size else a._mesh._xp.empty(shape, a.dtype)
    return as_view(a, ShardedArray(a._mesh, layout, block), ghost)


def parts_of(a: ShardedArray) -> ShardedArray:
    """To be read only: a complex array with a last axis for its real and imaginary parts."""
    layout = layout_of(a).with_axes([*range(a.ndim), None]).with_cuts({a.ndim: (0, 2)})
    return ShardedArray(a._mesh, layout, as_real(a._block))


def from_parts(real: ShardedArray, imag: ShardedArray) -> ShardedArray:
    return apply(catalog.elementwise(2), lambda *parts: as_complex(module_of(parts[0]).stack(parts, -1)), real, imag)
