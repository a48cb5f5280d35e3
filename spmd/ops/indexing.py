"""`x[key]`, and indexing by integer arrays and masks."""

from __future__ import annotations

import operator
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.array import ShardedArray
from ..engine.moves import layout_of, moved
from ..engine.operands import Operand, all_sharded, as_assigned, as_operand, as_sharded, block_in
from ..engine.routes import Rows, assign, fetch
from ..engine.specs import operation
from ..kernels.backend.devices import Array
from ..rules import Layout, Shard
from ..rules.grid import unravel
from .axes import expand_dims, moveaxis
from .shaping import ravel
from .shifting import flipped
from .slicing import assign_selection, check_index, fitted, forward_view, select, spelled_out
from .ufuncs import copyto, written_to

_BASIC = frozenset([slice, int, type(None), type(...)])
_VALID_INDICES = "only integers, slices, `...`, None and integer or boolean arrays are valid indices"


def _index_entry(entry: Any) -> Any:
    """A slice, None, `...`, an int, or an array of integers or truth values."""
    if type(entry) in _BASIC:
        return entry
    if isinstance(entry, str | bytes):
        raise IndexError(_VALID_INDICES)
    operand = as_operand(np.bool_(entry) if type(entry) is bool else entry)
    if isinstance(entry, list | tuple | range) and not operand.size:
        operand = operand.astype(np.intp)
    if type(operand) in (float, complex) or operand.dtype.kind not in "biu":
        raise IndexError(_VALID_INDICES)
    return operator.index(operand) if operand.dtype.kind != "b" and not operand.ndim else operand


def index_entries(key: Any) -> tuple[tuple, bool]:
    """The key as a tuple, and whether it is free of arrays."""
    key = key if type(key) is tuple else (key,)
    if _BASIC.issuperset(map(type, key)):
        return key, True
    key = tuple(map(_index_entry, key))
    return key, _BASIC.issuperset(map(type, key))


def _is_mask(entry: Any) -> bool:
    return type(entry) not in _BASIC and entry.dtype.kind == "b"


def _check_mask(mask: Operand, shape: tuple[int, ...], axis: int) -> None:
    # As in NumPy, an empty axis of a mask matches any length.
    if any(own not in (0, length) for own, length in zip(mask.shape, shape[axis:])):
        raise IndexError(f"a boolean index of shape {mask.shape} does not match shape {shape} from axis {axis} on")


def _in_rows(layout: Layout, ndim: int) -> Layout:
    """Of the first `ndim` axes only the first is sharded, so that the ranks hold them in C order."""
    return layout.with_placements(
        [Shard(0) if isinstance(each, Shard) and each.axis < ndim else each for each in layout.placements]
    )


def _joined_rows(like: ShardedArray, ndim: int, blocks: list[Array]) -> list[ShardedArray]:
    """Arrays whose first axis has what each rank picked from the first `ndim` axes of its block of `like`."""
    mesh, layout = like._mesh, like._layout
    counts = np.zeros(len(layout.cuts[0]) - 1, np.int64)
    counts[layout.piece(0, mesh.coords)] = len(blocks[0])
    if len(counts) > 1:
        by_rank = mesh._group.share_count(f"a selection from {layout}", len(blocks[0]))
        counts[[layout.piece(0, unravel(rank, mesh.shape)) for rank in range(mesh.size)]] = by_rank
    output = layout.with_axes([0, *range(ndim, like.ndim)]).with_cuts({0: [*accumulate(counts.tolist(), initial=0)]})
    return [ShardedArray(mesh, output, block) for block in blocks]


@operation(np.nonzero, waits=True)
def nonzero(a: ShardedArray) -> tuple[ShardedArray, ...]:
    if not a.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    mask = moved(a.astype(bool, copy=False), _in_rows(layout_of(a), a.ndim))
    first, *others = mask._block.nonzero()
    return tuple(_joined_rows(mask, a.ndim, [first + mask.local_slices[0].start, *others]))


@operation(np.flatnonzero, waits=True)
def flatnonzero(a: ShardedArray) -> ShardedArray:
    return nonzero(ravel(a))[0]


def _lone_mask(x: ShardedArray, key: tuple) -> Operand:
    if len(key) == 1 and _is_mask(key[0]) and key[0].ndim and key[0].shape == x.shape[: key[0].ndim]:
        return as_sharded(x._mesh, key[0])
    return None


class Picked:
    """The rows that a key with arrays picks from a true view of `x`, and how NumPy arranges them."""

    def __init__(self, x: ShardedArray, key: tuple) -> None:
        advanced = [place for place, each in enumerate(key) if not (each is None or each is ... or type(each) is slice)]
        indexed = sum(each.ndim if _is_mask(each) else each is not None and each is not ... for each in key)
        basic: list[Any] = []
        indices: dict[int, Operand] = {}
        for entry in spelled_out(key, x.ndim, indexed):
            if entry is None or type(entry) is slice:
                basic.append(entry)
            elif type(entry) is int:
                # Routing would not see it beside an empty array.
                check_index(entry, x.shape, sum(each is not None for each in basic))
                indices[len(basic)] = np.array([entry])
                basic.append(slice(None))
            elif not _is_mask(entry):
                indices[len(basic)] = entry
                basic.append(slice(None))
            elif entry.ndim:
                _check_mask(entry, x.shape, sum(each is not None for each in basic))
                indices.update(enumerate(entry.nonzero(), len(basic)))
                basic += [slice(None)] * entry.ndim
            else:
                indices[len(basic)] = np.zeros(int(bool(entry)), np.intp)
                basic.append(None)
        view, flips = forward_view(x, tuple(basic))
        self.rows = rows = Rows(view, list(indices), list(indices.values()))
        count = len(rows.given.shape)
        start = min(indices) if advanced[-1] - advanced[0] == len(advanced) - 1 else 0
        others = [view.shape[axis] for axis in rows.others]
        self._shape = (*others[:start], *rows.given.shape, *others[start:])
        self._flips = [count + rows.others.index(axis) for axis in flips]
        self._first, self._numpys = range(count), range(start, start + count)

    def read(self) -> ShardedArray:
        fetched = flipped(fetch(self.rows), self._flips) if self._flips else fetch(self.rows)
        if self._first == self._numpys:
            return fetched
        arranged = moveaxis(fetched, self._first, self._numpys)
        return ShardedArray(arranged._mesh, arranged._layout, arranged._block)

    def as_rows(self, value: Any) -> ShardedArray:
        """A value that broadcasts to NumPy's result, arranged as the rows are."""
        value = moveaxis(fitted(value, self.rows.x, self._shape), self._numpys, self._first)
        return flipped(value, self._flips) if self._flips else value


@operation("getitem", rule="view, planned move or routing", name="x[key]", waits=True)
def getitem(x: ShardedArray, key: Any) -> ShardedArray:
    entries, is_basic = index_entries(key)
    if is_basic:
        given = key if type(key) is tuple else (key,)
        # As in NumPy, an array of one index gives a copy.
        return select(x, entries).copy() if ShardedArray in map(type, given) else select(x, entries)
    if (mask := _lone_mask(x, entries)) is not None:
        source = moved(x, _in_rows(layout_of(x), mask.ndim))
        layout_of(mask)
        own_mask = block_in(x._mesh, mask, source._layout.with_axes(range(mask.ndim)))
        return _joined_rows(source, mask.ndim, [source._block[own_mask]])[0]
    return Picked(x, entries).read()


@operation("setitem", rule="view, planned move or routing", name="x[key] = value", waits=True)
def setitem(x: ShardedArray, key: Any, value: Any) -> None:
    entries, is_basic = index_entries(key)
    if is_basic:
        assign_selection(x, entries, value)
        return
    value = as_assigned(value, x.dtype)
    if value.ndim > 1 and len(entries) == 1 and _is_mask(entries[0]) and entries[0].shape == x.shape:
        raise TypeError(f"assignment through a mask of the array's shape takes a 0-D or 1-D value, not {value.ndim}-D")
    if (mask := _lone_mask(x, entries)) is not None and value.ndim <= x.ndim - mask.ndim:
        copyto(x, value, "unsafe", expand_dims(mask, tuple(range(mask.ndim, x.ndim))))
    else:
        picked = Picked(x, entries)
        assign(picked.rows, picked.as_rows(value).astype(x.dtype, copy=False))


@operation(np.take, rule="routing", waits=True)
def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> ShardedArray:
    """`np.take`, also for a plain table that every rank has and sharded indices."""
    a, indices = all_sharded(a, np.empty(0, np.intp) if isinstance(indices, list) and not indices else indices)
    if axis is None:
        a, axis = ravel(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    indices = indices.astype(np.intp, casting="same_kind", copy=False)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and a.shape[axis]:
        indices = indices % a.shape[axis] if mode == "wrap" else indices.clip(0, a.shape[axis] - 1)
    return written_to(out, getitem(a, (slice(None),) * axis + (indices,)))


def _along_axis(a: ShardedArray, indices: ShardedArray, axis: int) -> tuple:
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key: list[Any] = list(np.ogrid[tuple(slice(1 if each == axis else length) for each, length in enumerate(a.shape))])
    key[axis] = indices
    return tuple(key)


@operation(np.take_along_axis, rule="routing", waits=True)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> ShardedArray:
    arr, indices = all_sharded(arr, indices)
    if axis is None:
        arr, axis = ravel(arr), 0
    return getitem(arr, _along_axis(arr, indices, normalize_axis_index(axis, arr.ndim)))


@operation(np.put_along_axis, rule="routing", waits=True)
def put_along_axis(arr: ShardedArray, indices: Any, values: Any, axis: int | None) -> None:
    if type(arr) is not ShardedArray:
        raise TypeError("sharded values cannot be put into a plain array: `spmd.distribute` it first")
    indices = as_sharded(arr._mesh, indices)
    if axis is None:
        flat = ravel(arr).copy()
        setitem(flat, _along_axis(flat, indices, 0), values)
        copyto(arr, flat.reshape(arr.shape))
    else:
        setitem(arr, _along_axis(arr, indices, normalize_axis_index(axis, arr.ndim)), values)
