"""`x[key]`, and indexing by integer arrays and masks."""

from __future__ import annotations

import operator
from enum import Enum
from types import EllipsisType
from typing import Any, TypeGuard

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.array import ShardedArray
from ..core.operands import all_sharded, as_assigned, as_operand, as_sharded, form_of, in_order
from ..core.types import ArrayLike, Index
from ..engine.plans import Site, apply, apply_for_several, apply_to_one, apply_to_two
from ..engine.routes import ASSIGN_ROWS, PICK_ROWS, Put, Select
from ..engine.specs import array_method, operation
from ..kernels.backend.devices import Array
from .axes import expand_dims, moveaxis, with_ndim
from .shaping import flattened, reshaped
from .slicing import (
    ASSIGN,
    INDEX,
    WHOLE,
    Ends,
    assign_plain,
    check_index,
    ends_of,
    extra_axes,
    flipped,
    forward_view,
    spelled_out,
)
from .writing import copyto, written_to

Entry = int | Ends | EllipsisType | None | ShardedArray | Array | np.bool_

_BASIC = frozenset([tuple, int, type(None), EllipsisType])
_VALID_INDICES = "only integers, slices, `...`, None and integer or boolean arrays are valid indices"


def _array_entry(entry: ArrayLike) -> Entry:
    """An int, or an array of integers or truth values."""
    if isinstance(entry, (str, bytes)):
        raise IndexError(_VALID_INDICES)
    operand: Any = as_operand(np.bool_(entry) if type(entry) is bool else entry)
    if isinstance(entry, (list, tuple, range)) and not operand.size:
        operand = operand.astype(np.intp)
    if type(operand) in (float, complex) or operand.dtype.kind not in "biu":
        raise IndexError(_VALID_INDICES)
    return operator.index(operand) if operand.dtype.kind != "b" and not operand.ndim else operand


class KeyKind(Enum):
    BASIC = "slices, integers, None and `...`"
    #: As in NumPy, an array of one index gives a copy.
    BASIC_BY_ARRAYS = "the same, with an array for an integer"
    ADVANCED = "arrays of indices or truth values"


_IS_BASIC, _IS_ADVANCED = KeyKind.BASIC, KeyKind.ADVANCED


def index_entries(key: Index) -> tuple[tuple[Entry, ...], KeyKind]:
    given: tuple = key if type(key) is tuple else (key,)
    for entry in given:
        if type(entry) is not int:
            break
    else:
        return given, _IS_BASIC
    entries: tuple[Entry, ...] = ()
    kind = _IS_BASIC
    for entry in given:
        if type(entry) is int or entry is None or entry is ...:
            entries += (entry,)
        elif type(entry) is slice:
            entries += (ends_of(entry),)
        else:
            entries += (_array_entry(entry),)
            if type(entries[-1]) is not int:
                kind = _IS_ADVANCED
            elif isinstance(entry, ShardedArray | np.ndarray) and kind is _IS_BASIC:
                kind = KeyKind.BASIC_BY_ARRAYS
    return entries, kind


def _is_mask(entry: Entry) -> TypeGuard[ShardedArray | Array]:
    return type(entry) not in _BASIC and entry.dtype.kind == "b"  # type: ignore[union-attr]


def _check_mask(mask: ShardedArray | Array, shape: tuple[int, ...], axis: int) -> None:
    # As in NumPy, an empty axis of a mask matches any length.
    if any(own not in (0, length) for own, length in zip(mask.shape, shape[axis:])):
        raise IndexError(f"a boolean index of shape {mask.shape} does not match shape {shape} from axis {axis} on")


def _positions(site: Site, mask: Array) -> list[Array]:
    first, *others = mask.nonzero()
    return [first + site.layouts[0].box(site.rank)[0].start, *others]


_NONZERO = Select("nonzero", _positions, guarantee="device")
_MASKED = Select("x[mask]", lambda site, block, mask: [block[mask]], guarantee="device")


@operation(np.nonzero, runs=_NONZERO, method="nonzero", waits=True)
def nonzero(a: ShardedArray) -> tuple[ShardedArray, ...]:
    """The indices in the whole array of the elements that are not zero, as a sharded array for each axis.

    Parameters
    ----------
    a
        As in `numpy.nonzero`.

    Examples
    --------
    >>> rows, columns = np.nonzero(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]) > 3)
    >>> spmd.print(rows, columns)
    [0 1 1] [2 1 2]
    """
    if not a.ndim:
        raise ValueError("Calling nonzero on 0d arrays is not allowed")
    return apply_for_several(_NONZERO, (a.ndim,), a.astype(bool, copy=False))


@operation(np.flatnonzero, runs=_NONZERO, waits=True)
def flatnonzero(a: ShardedArray) -> ShardedArray:
    """The indices in the flattened whole array of the elements that are not zero.

    Parameters
    ----------
    a
        As in `numpy.flatnonzero`.

    Examples
    --------
    >>> spmd.print(np.flatnonzero(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]) > 3))
    [2 4 5]
    """
    return nonzero(flattened(a))[0]


def _lone_mask(x: ShardedArray, key: tuple[Entry, ...]) -> ShardedArray | None:
    if len(key) == 1 and _is_mask(key[0]) and key[0].ndim and key[0].shape == x.shape[: key[0].ndim]:
        return as_sharded(x.mesh, key[0])
    return None


class Picked:
    """The rows that a key with arrays picks from a view of `x`, and how NumPy arranges them."""

    def __init__(self, x: ShardedArray, key: tuple[Entry, ...]) -> None:
        advanced = [place for place, each in enumerate(key) if not (each is None or each is ... or type(each) is tuple)]
        indexed = sum([each.ndim if _is_mask(each) else each is not None and each is not ... for each in key])
        basic: list[Ends | None] = []
        indices: dict[int, ShardedArray | Array] = {}
        for entry in spelled_out(key, x.ndim, indexed):
            if entry is None or type(entry) is tuple:
                basic.append(entry)
            elif type(entry) is int:
                # Routing would not see it beside an empty array.
                check_index(entry, x.shape, len(basic) - basic.count(None))
                indices[len(basic)] = np.array([entry])
                basic.append(WHOLE)
            elif not _is_mask(entry):
                indices[len(basic)] = entry  # type: ignore[assignment]
                basic.append(WHOLE)
            elif entry.ndim:
                _check_mask(entry, x.shape, len(basic) - basic.count(None))
                indices.update(enumerate(entry.nonzero(), len(basic)))
                basic += [WHOLE] * entry.ndim
            else:
                indices[len(basic)] = np.zeros(int(bool(entry)), np.intp)
                basic.append(None)
        self._view, flips = forward_view(x, tuple(basic))
        self._axes = tuple(indices)
        self._indices = [each if type(each) is ShardedArray else as_sharded(x.mesh, each) for each in indices.values()]
        self._count = max([each.ndim for each in self._indices])
        #: Where NumPy has the index axes, which come first in the rows.
        self._start = self._axes[0] if advanced[-1] - advanced[0] == len(advanced) - 1 else 0
        self._flips = [self._count + axis - sum(each < axis for each in indices) for axis in flips]

    def read(self) -> ShardedArray:
        rows = apply(PICK_ROWS, (self._axes,), self._view, *self._indices)
        if not (self._flips or self._start):
            return rows
        rows = flipped(rows, self._flips) if self._flips else rows
        rows = moveaxis(rows, range(self._count), range(self._start, self._start + self._count))
        return in_order(rows, form_of(rows).order)

    def write(self, primitive: Put, value: ShardedArray) -> None:
        """The value broadcasts to NumPy's result."""
        try:
            given = np.broadcast_shapes(*(each.shape for each in self._indices))
        except ValueError as error:
            raise IndexError(f"shape mismatch: indexing {error}") from None
        others = [length for axis, length in enumerate(self._view.shape) if axis not in self._axes]
        shape = (*others[: self._start], *given, *others[self._start :])
        if extra := extra_axes(value.shape, shape):
            value = reshaped(value, value.shape[extra:])
        if value.ndim and (self._start or self._flips):
            numpys = range(self._start, self._start + self._count)
            value = flipped(moveaxis(with_ndim(value, len(shape)), numpys, range(self._count)), self._flips)
        apply(primitive, (self._axes,), self._view, *self._indices, value)


@operation(runs=INDEX, method="__getitem__", name="x[key]", waits=True)
def getitem(x: ShardedArray, key: Index, /) -> ShardedArray:
    """`x[key]`, with indices into the whole array: a view wherever NumPy gives one, and otherwise a copy.

    A slice with a positive step sends nothing. An integer on a sharded axis gives a replicated result.

    Parameters
    ----------
    x
        A sharded array.
    key
        Any of NumPy's indices. Integer arrays and masks may be sharded or plain.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x[1, ::-1], x[x > 3], x[0, spmd.distribute([2, 2, 0])])
    [9. 5. 1.] [4. 5. 9.] [4. 4. 3.]
    """
    if type(key) is slice:
        return apply_to_one(INDEX, ((ends_of(key),),), x)
    if type(key) is ShardedArray and (form := form_of(key)).ndim and form.dtype.kind in "iu" and x.ndim:
        return apply_to_two(PICK_ROWS, ((0,),), x, key)
    entries, kind = index_entries(key)
    if kind is _IS_BASIC:
        return apply_to_one(INDEX, (entries,), x)  # type: ignore[arg-type]
    if kind is not _IS_ADVANCED:
        return np.copy(apply(INDEX, (entries,), x))  # type: ignore[arg-type, return-value]
    if (mask := _lone_mask(x, entries)) is not None:
        return apply_for_several(_MASKED, (mask.ndim,), x, mask)[0]
    return Picked(x, entries).read()


@operation(runs=ASSIGN, method="__setitem__", name="x[key] = value", waits=True)
def setitem(x: ShardedArray, key: Index, value: ArrayLike, /) -> None:
    """`x[key] = value`, with indices into the whole array. Where they repeat, the last value in C order stays.

    Parameters
    ----------
    x
        A sharded array. It keeps its layout.
    key
        Any of NumPy's indices. Integer arrays and masks may be sharded or plain.
    value
        A scalar, or a sharded or plain array that broadcasts to `x[key]`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> x[1:] = x[:-1]
    >>> x[x < 2] = 0
    >>> x[spmd.distribute([4, 0])] = [7, 8]
    >>> spmd.print(x)
    [8. 3. 0. 4. 7.]
    """
    entries, kind = index_entries(key)
    if kind is not _IS_ADVANCED:
        if type(value) is ShardedArray:
            apply_to_two(ASSIGN, (entries, False), x, value)  # type: ignore[arg-type]
        else:
            assign_plain(x, entries, value)  # type: ignore[arg-type]
        return
    assigned: ShardedArray | Array = as_assigned(value, x.dtype)  # type: ignore[assignment]
    if assigned.ndim > 1 and len(entries) == 1 and _is_mask(entries[0]) and entries[0].shape == x.shape:
        raise TypeError(
            f"assignment through a mask of the array's shape takes a 0-D or 1-D value, not {assigned.ndim}-D"
        )
    if (mask := _lone_mask(x, entries)) is not None and assigned.ndim <= x.ndim - mask.ndim:
        copyto(x, assigned, "unsafe", expand_dims(mask, tuple(range(mask.ndim, x.ndim))))
    else:
        Picked(x, entries).write(ASSIGN_ROWS, as_sharded(x.mesh, assigned).astype(x.dtype, copy=False))


@array_method("fill")
def _fill(self: ShardedArray, value: complex) -> None:
    """Sets every element to one number.

    Parameters
    ----------
    value
        A number, which is cast as in an assignment.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> x.fill(2)
    >>> spmd.print(x)
    [2. 2. 2. 2. 2.]
    """
    if np.ndim(value):
        raise ValueError("fill takes one number: assign an array with `x[...] = values`")
    self[...] = value


@operation(np.take, runs=PICK_ROWS, method="take", waits=True)
def take(
    a: ArrayLike, indices: ArrayLike, axis: int | None = None, out: ShardedArray | None = None, mode: str = "raise"
) -> ShardedArray:
    """`np.take`, also for a plain table that every rank has and sharded indices.

    Parameters
    ----------
    a, indices, axis, out, mode
        As in `numpy.take`.

    Examples
    --------
    >>> indices = spmd.distribute([2, 0, 2, 1])
    >>> spmd.print(np.take(spmd.distribute([0.5, 1.5, 2.5]), indices))
    [2.5 0.5 2.5 1.5]
    >>> spmd.print(spmd.take(np.array([10, 20, 30]), indices))
    [30 10 30 20]
    """
    a, indices = all_sharded(a, np.empty(0, np.intp) if isinstance(indices, list) and not indices else indices)
    if axis is None:
        a, axis = flattened(a), 0
    axis = normalize_axis_index(axis, a.ndim)
    indices = indices.astype(np.intp, casting="same_kind", copy=False)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if mode != "raise" and a.shape[axis]:
        indices = indices % a.shape[axis] if mode == "wrap" else indices.clip(0, a.shape[axis] - 1)
    taken = getitem(a, (slice(None),) * axis + (indices,))
    return written_to(out, in_order(taken, None, is_scalar=True))


def _along_axis(a: ShardedArray, indices: ShardedArray, axis: int) -> tuple[ShardedArray | np.ndarray, ...]:
    if indices.dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    if a.ndim != indices.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = np.ogrid[tuple(slice(1 if each == axis else length) for each, length in enumerate(a.shape))]
    return (*key[:axis], indices, *key[axis + 1 :])


@operation(np.take_along_axis, runs=PICK_ROWS, waits=True)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> ShardedArray:
    """Picks elements from each line along an axis, by indices into the whole array.

    Parameters
    ----------
    arr, indices, axis
        As in `numpy.take_along_axis`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.take_along_axis(x, spmd.distribute([[2, 0], [1, 1]]), axis=1))
    [[4. 3.]
     [5. 5.]]
    """
    arr, indices = all_sharded(arr, indices)
    if axis is None:
        arr, axis = flattened(arr), 0
    return getitem(arr, _along_axis(arr, indices, normalize_axis_index(axis, arr.ndim)))


@operation(np.put_along_axis, runs=ASSIGN_ROWS, waits=True)
def put_along_axis(arr: ShardedArray, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Writes values into each line along an axis. Where indices repeat, the last value in C order stays.

    Parameters
    ----------
    arr, indices, values, axis
        As in `numpy.put_along_axis`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> np.put_along_axis(x, spmd.distribute([[2], [0]]), 0, axis=1)
    >>> spmd.print(x)
    [[3. 1. 0.]
     [0. 5. 9.]]
    """
    if type(arr) is not ShardedArray:
        raise TypeError("sharded values cannot be put into a plain array: `spmd.distribute` it first")
    indices = as_sharded(arr.mesh, indices)
    if axis is None:
        flat = arr.flatten()
        setitem(flat, _along_axis(flat, indices, 0), values)
        copyto(arr, reshaped(flat, arr.shape))
    else:
        setitem(arr, _along_axis(arr, indices, normalize_axis_index(axis, arr.ndim)), values)
