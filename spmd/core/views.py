"""Tracks which arrays NumPy would have let share memory, so that no layout can show where they do not.

True views share a `Storage`. A snapshot has one of its own, and may borrow its base's memory while nothing can
write there unseen. Each array has a ghost: its view, under NumPy's rules, of memory that does not exist.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from ..kernels.backend.devices import Array, module_of

if TYPE_CHECKING:
    from .array import ShardedArray

_WHAT_SNAPSHOTS_ARE = "Only transposes, squeezes and slices with a positive step are views of a sharded array"


class Ghost(np.ndarray):
    """Only its shape, strides and address may be used."""

    def __repr__(self) -> str:
        return f"Ghost({self.shape})"

    __str__ = __repr__


@lru_cache(maxsize=1024)
def _whole_ghost(shape: tuple[int, ...]) -> np.ndarray:
    strides = [prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8).view(Ghost), shape, strides, subok=True)


def _overlap(one: np.ndarray, other: np.ndarray) -> bool:
    with suppress(np.exceptions.TooHardError):
        return np.shares_memory(one, other, max_work=10_000)  # type: ignore[arg-type]
    return True


class Storage:
    __slots__ = ("__weakref__", "arrays", "extent", "is_exposed", "origin", "pinned", "read_only", "relatives")

    def __init__(self, extent: np.ndarray, base: Storage | None = None) -> None:
        self.extent = extent
        #: All that NumPy would have made one piece of memory, oldest first.
        self.relatives: list[weakref.ref[Storage]] = base.relatives if base else []
        _append_pruning(self.relatives, self)
        #: Only a snapshot lists its arrays.
        self.arrays: list[weakref.ref[ShardedArray]] = []
        #: Whether the user has had a block. Then the base outlives its arrays, and snapshots borrow nothing.
        self.is_exposed: bool = base is not None and base.is_exposed
        self.pinned: Storage | None = base.pinned or base if base and base.is_exposed else None
        self.read_only: bool = base is not None and base.read_only
        #: The array and index that gave this snapshot.
        self.origin: tuple[weakref.ref[ShardedArray], Any] | None = None

    def living_relatives(self) -> list[Storage]:
        return [storage for reference in self.relatives if (storage := reference())]

    def living_arrays(self) -> list[ShardedArray]:
        return [array for reference in self.arrays if (array := reference()) is not None]

    @property
    def has_base(self) -> bool:
        return len(self.arrays) > 0 and self.living_relatives()[0] is not self


def _append_pruning(references: list[Any], item: Any) -> None:
    # Only at powers of two, so that a long list costs no more than a short one.
    if len(references) > 1 and len(references).bit_count() == 1:
        references[:] = [reference for reference in references if reference() is not None]
    references.append(weakref.ref(item))


class Stale:
    """Stands where a snapshot's values were."""

    state = "stale"

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype

    def refusal(self, array: ShardedArray) -> Exception:
        return ValueError(
            f"this array is a snapshot of another, which has changed since. {_WHAT_SNAPSHOTS_ARE}: "
            "take it again, or keep a `.copy()` of the old values"
        )

    def settle(self, array: ShardedArray) -> None:
        raise self.refusal(array)


def storage_of(array: ShardedArray) -> Storage:
    if array._storage is None:
        array._ghost = _whole_ghost(array._layout.shape)
        array._storage = Storage(array._ghost)
    return array._storage


def ghost_of(array: ShardedArray) -> np.ndarray:
    storage_of(array)
    return array._ghost


def as_view(base: ShardedArray, view: ShardedArray, ghost: np.ndarray) -> ShardedArray:
    """Records that `view`, whose block is a view of `base`'s, is a true view."""
    storage = storage_of(base)
    view._storage, view._ghost, view._is_result = storage, ghost, base._is_result and not base._layout.shape
    if storage.arrays:
        _append_pruning(storage.arrays, view)
    return view


def _own_copy(block: Array, read_only: bool) -> Array:
    if not read_only:
        return block.copy()
    distinct = block[*(slice(None) if stride else slice(1) for stride in block.strides), ...]
    return module_of(block).broadcast_to(distinct.copy(), block.shape)


def _start_snapshot(array: ShardedArray, ghost: np.ndarray, base: Storage, read_only: bool) -> Storage:
    storage = array._storage = Storage(ghost, base)
    storage.read_only |= read_only
    storage.arrays.append(weakref.ref(array))
    array._ghost, array._is_result = ghost, False
    if storage.is_exposed:
        array._block = _own_copy(array._block, read_only)
    return storage


def as_snapshot(
    base: ShardedArray, result: ShardedArray, ghost: np.ndarray, key: Any = None, read_only: bool = False
) -> ShardedArray:
    """Records that NumPy would have made `result` the view `ghost`, by indexing if there is a `key`."""
    snapshot = type(result)(result._mesh, result._layout, result._block)
    storage = _start_snapshot(snapshot, ghost, storage_of(base), read_only)
    storage.origin = None if key is None else (weakref.ref(base), key)
    return snapshot


def expose(array: ShardedArray) -> None:
    """From now on the array's block may be written unseen."""
    storage = storage_of(array)
    if storage.is_exposed:
        return
    oldest, *younger = storage.living_relatives()
    oldest.is_exposed = True
    for snapshot in younger:
        for member in snapshot.living_arrays():
            _start_snapshot(member, member._ghost, oldest, snapshot.read_only).origin = snapshot.origin


def about_to_write(array: ShardedArray) -> None:
    """Raises if NumPy would write to a base too. Snapshots that NumPy would write to go stale."""
    storage = array._storage
    if storage is None:
        return
    if storage.read_only:
        raise ValueError("assignment destination is read-only: write to a `.copy()` of a broadcast array")
    if len(storage.relatives) == 1:
        return
    is_older = True
    for other in storage.living_relatives():
        if other is storage:
            is_older = False
        elif _overlap(other.extent, array._ghost):
            if is_older:
                raise ValueError(
                    f"this array is a snapshot of another, which a write would not reach. {_WHAT_SNAPSHOTS_ARE}: "
                    "assign with one index, as in `x[i] = v`, or write to a `.copy()`"
                )
            for member in other.living_arrays():
                member._pending, member._block, member._storage = Stale(member.dtype), None, None


def writing_back(array: ShardedArray) -> Callable[[ShardedArray], None] | None:
    """For a snapshot that an index has just given: a function that assigns to the same place."""
    storage = array._storage
    if not (storage and storage.origin) or array._ghost is not storage.extent:
        return None
    base, key = storage.origin[0](), storage.origin[1]
    return None if base is None else partial(base.__setitem__, key)
