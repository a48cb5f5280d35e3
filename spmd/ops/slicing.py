"""Reading and assigning with slices, integers, `None` and `...`."""

from __future__ import annotations

import operator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core.array import ShardedArray
from ..core.views import as_snapshot, as_view, ghost_of
from ..engine.moves import layout_of, move
from ..engine.operands import as_assigned, as_element, as_sharded
from ..rules import Layout
from ..rules.reshaping import sliced
from .axes import expand_dims, with_ndim
from .shaping import reshape
from .shifting import flipped
from .ufuncs import copyto


class _Selection(NamedTuple):
    """An index as a true view with all of the array's axes, then flips, then dropped and new axes."""

    layout: Layout
    local_key: tuple
    global_key: tuple
    flips: tuple[int, ...]
    #: For each axis of the result, the view's axis, or None.
    axes: tuple[int | None, ...]
    dropped: tuple[int, ...]
    #: The layout from which the result is a local reshape, and the result's.
    gathered: Layout
    output: Layout


def _frozen(key: tuple) -> tuple:
    """Hashable, and with nothing that equals an integer without being one."""
    return tuple(
        [
            tuple([end if end is None else operator.index(end) for end in (each.start, each.stop, each.step)])
            if type(each) is slice
            else each
            for each in key
        ]
    )


def spelled_out(key: tuple, ndim: int, indexed: int) -> list[Any]:
    """With slices in the place of `...` and at the end, for a key that indexes so many axes itself."""
    places = [place for place, each in enumerate(key) if each is Ellipsis]
    if len(places) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if indexed > ndim:
        raise IndexError(f"too many indices for array: array is {ndim}-dimensional, but {indexed} were indexed")
    place = places[0] if places else len(key)
    return [*key[:place], *[slice(None)] * (ndim - indexed), *key[place + 1 :]]


def check_index(index: int, shape: tuple[int, ...], axis: int) -> None:
    if not -shape[axis] <= index < shape[axis]:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {shape[axis]}")


def _as_slice(chosen: range, first: int = 0) -> slice:
    return slice(chosen.start - first, chosen.stop - first, chosen.step) if chosen else slice(0, 0)


@lru_cache(maxsize=4096)
def _selection(layout: Layout, rank: int, frozen: tuple) -> _Selection:
    ranges: list[range] = []
    axes: list[int | None] = []
    flips = []
    for each in spelled_out(frozen, len(layout.shape), sum(each not in (None, ...) for each in frozen)):
        if each is None:
            axes.append(None)
            continue
        axis, length = len(ranges), layout.shape[len(ranges)]
        if isinstance(each, int):
            check_index(each, layout.shape, axis)
            ranges.append(range(each % length, each % length + 1))
            continue
        chosen = range(length)[each if isinstance(each, slice) else slice(*each)]
        flips += [axis] * (chosen.step < 0)
        ranges.append(chosen[::-1] if chosen.step < 0 else chosen)
        axes.append(axis)
    view = sliced(layout, ranges)
    local_key = (
        _as_slice(chosen[own], held.start) for chosen, own, held in zip(ranges, view.box(rank), layout.box(rank))
    )
    dropped = tuple(axis for axis in range(len(ranges)) if axis not in axes)
    keys = (*local_key, ...), (*map(_as_slice, ranges), ...)
    return _Selection(view, *keys, tuple(flips), tuple(axes), dropped, view.unsharded(dropped), view.with_axes(axes))


def _view(x: ShardedArray, selection: _Selection) -> ShardedArray:
    view = ShardedArray(x._mesh, selection.layout, x._block[selection.local_key])
    return as_view(x, view, ghost_of(x)[selection.global_key])


def _with_new_axes(view: ShardedArray, selection: _Selection) -> ShardedArray:
    if None not in selection.axes:
        return view
    return expand_dims(view, [axis for axis, source in enumerate(selection.axes) if source is None])


def forward_view(x: ShardedArray, key: tuple) -> tuple[ShardedArray, list[int]]:
    """For a key with no integers: a true view of its elements, and the axes on which they are in reverse."""
    selection = _selection(layout_of(x), x._mesh.rank, _frozen(key))
    return _with_new_axes(_view(x, selection), selection), [selection.axes.index(axis) for axis in selection.flips]


def select(x: ShardedArray, key: tuple) -> ShardedArray:
    mesh = x._mesh
    selection = _selection(layout_of(x), mesh.rank, _frozen(key))
    view = _view(x, selection)
    is_scalar = not selection.axes and Ellipsis not in key
    view._is_result = False
    if not (selection.flips or selection.dropped or is_scalar):
        return _with_new_axes(view, selection)
    gathered, output = selection.gathered, selection.output
    if selection.flips:
        view = flipped(view, selection.flips)
        gathered, output = view._layout.unsharded(selection.dropped), view._layout.with_axes(selection.axes)
    block = move(mesh, view._block, view._layout, gathered, copy=is_scalar)
    result = ShardedArray(mesh, output, block.reshape(output.block_shape(mesh.rank)))
    return result if is_scalar else as_snapshot(x, result, ghost_of(x)[key if Ellipsis in key else (*key, ...)], key)


def fitted(value: Any, x: ShardedArray, shape: tuple[int, ...]) -> ShardedArray:
    """A value to be assigned to a part of `x` that has `shape`, with as many axes."""
    value = as_sharded(x._mesh, as_assigned(value, x.dtype))
    given = value.shape
    if (extra := len(given) - len(shape)) > 0 and set(given[:extra]) == {1}:
        value = reshape(value, given[extra:])
    if value.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in zip(given[::-1], shape[::-1])):
        raise ValueError(f"could not broadcast input array from shape {given} into shape {shape}")
    return with_ndim(value, len(shape))


def assign_selection(x: ShardedArray, key: tuple, value: Any) -> None:
    selection = _selection(layout_of(x), x._mesh.rank, _frozen(key))
    view = _view(x, selection)
    is_element = not selection.axes and Ellipsis not in key
    if isinstance(value, int | float | complex | np.generic) or (is_element and isinstance(value, list | tuple)):
        value = as_element(value, x.dtype)
    else:
        # Only an array may have more axes than its place, and only if that is not one element.
        if (is_element or isinstance(value, list | tuple)) and np.ndim(value) > len(selection.axes):
            raise ValueError("setting an array element with a sequence")
        value = fitted(value, x, selection.output.shape)
        if None in selection.axes:
            value = reshape(value, [n for n, axis in zip(value.shape, selection.axes) if axis is not None])
        value = expand_dims(value, selection.dropped) if selection.dropped else value
        value = flipped(value, selection.flips) if selection.flips else value
    copyto(view, value, "unsafe")
