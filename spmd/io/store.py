"""Writes a sharded array into a variable of another file library."""

from __future__ import annotations

import os
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial

import numpy as np

from ..collectives.errors import by_rank
from ..collectives.group import Group
from ..core.array import ShardedArray
from ..core.mesh import group_of
from ..core.operands import all_sharded, as_it_is_now, block_of, layout_of, lineage_of
from ..engine.moves import moved
from ..engine.specs import operation
from ..kernels.backend.devices import to_host
from ..ops.shifting import flip
from .distribution import FILE_LIBRARY_LOCK
from .shared_file import Box, view_of
from .store_hdf5 import Hdf5Target
from .store_netcdf import NetcdfTarget
from .store_selection import At, Axis, Selection, plain_indices
from .store_targets import ONE_WRITER, Target, Variable
from .store_zarr import Zarr2Target, ZarrTarget

_STORED_AT_ONCE = 1 << 22
# Processes on different hosts may have one id.
_THIS_IMPORT = secrets.token_hex(8)

#: For each turn, the box that this rank writes and its values, if any. All ranks take equally many turns.
Turns = Iterator[tuple[Box, np.ndarray] | None]


def _is_a(variable: Variable, library: str, name: str) -> bool:
    # A library that has not been imported has made no variable.
    return isinstance(variable, getattr(sys.modules.get(library), name, ()))


def _target_for(variable: Variable) -> Target:
    if _is_a(variable, "h5py", "Dataset"):
        return Hdf5Target(variable)
    if _is_a(variable, "netCDF4", "Variable"):
        return NetcdfTarget(variable)
    if _is_a(variable, "zarr", "Array"):
        return ZarrTarget(variable) if hasattr(variable, "store_path") else Zarr2Target(variable)
    return Target(variable)


def _turns_of_one(x: ShardedArray, selection: Selection, writer: int) -> Turns:
    for box in selection.slabs(tuple(slice(0, length) for length in x.shape), _STORED_AT_ONCE):
        values = x[box or ...].gather(writer)
        yield None if values is None else (box, values)


def _turns_of_all(aligned: ShardedArray, selection: Selection) -> Turns:
    mesh, own = aligned.mesh, aligned.local_slices
    is_replica = any(mesh.coords[axis] for axis in layout_of(aligned).replicated_axes)
    # A variable without axes has no empty part, so there every replica writes.
    boxes = [] if is_replica and not selection.is_scalar else list(selection.slabs(own, _STORED_AT_ONCE))
    turns = max(group_of(mesh).share_count("store", len(boxes)))
    for box in boxes:
        within = tuple(slice(part.start - start.start, part.stop - start.start) for part, start in zip(box, own))
        yield box, to_host(view_of(block_of(aligned), within))
    for _ in range(turns - len(boxes)):
        yield None


def _aligned(x: ShardedArray, selection: Selection) -> ShardedArray:
    """Two writers to one chunk would each undo the other's work."""
    layout = layout_of(x)
    cuts = {axis: [selection.aligned(axis, cut) for cut in old] for axis, old in enumerate(layout.cuts)}
    return moved(x, layout.with_cuts(cuts))


class _Store:
    """One call of `store`. Every step ends with all ranks knowing whether it failed on any."""

    def __init__(self, x: ShardedArray, variable: Variable, at: At) -> None:
        self._group, self._call = group_of(x.mesh), f"storing {x.dtype} in {layout_of(x)}"
        self._group.agree(self._call, lineage_of(x))
        self._target: Target | None = None
        #: The one rank that writes, or None if all do.
        self.writer = self._choose_writer(variable, at)
        self._writers = self._group if self.writer is None else Group(None)
        if self.writer not in (None, self._group.rank):
            self._target = None
        self._step(lambda target: target.admit(self._writers))
        found = self._step(lambda target: [list(axis) for axis in target.axes()])
        if self.writer is None and found.count(found[0]) < len(found):
            raise ValueError("the variable's shape or chunks differ between ranks: open it again on all of them")
        self._axes = [Axis(*axis) for axis in found[self.writer or 0]]
        self.selection = Selection(at, self._axes, x.shape)
        self._step(lambda target: target.check_place(self.selection.ranges))

    def _choose_writer(self, variable: Variable, at: At) -> int | None:
        def describe() -> list[str | None]:
            indices = str(plain_indices(at))
            if variable is None:
                return [indices, None, None]
            with FILE_LIBRARY_LOCK, np.errstate(all="ignore"):
                self._target = _target_for(variable)
                return [indices, f"{_THIS_IMPORT} {os.getpid()} {self._target.identity()}", self._target.name()]

        indices, identities, names = zip(*self._group.share_outcome(self._call, describe))
        if len(set(indices)) > 1:
            raise ValueError("store needs the same at= on every rank:" + by_rank(indices))
        holders = [rank for rank, identity in enumerate(identities) if identity]
        if not holders:
            raise TypeError("store needs a variable to write to on at least one rank")
        if len({identities[rank] for rank in holders}) == 1:
            return holders[0]
        if len(set(names)) > 1:
            raise ValueError(
                f"store needs one variable on every rank; or {ONE_WRITER}:" + by_rank(list(map(str, names)))
            )
        return None

    def _step(self, action: Callable[[Target], object]) -> list:
        def attempt() -> object:
            # Writers that wait for each other cannot hold the lock. Zarr needs none, and MPI's ranks are processes.
            with nullcontext() if self.writer is None else FILE_LIBRARY_LOCK, np.errstate(all="ignore"):
                return action(self._target) if self._target else None

        return self._group.share_outcome(self._call, attempt)

    def _take_turn(self, turn: tuple[Box, np.ndarray] | None, dtype: np.dtype, writes: bool) -> None:
        place = self.selection.place_of(turn[0]) if turn else [range(0)] * len(self._axes)
        values = turn[1] if turn else np.zeros(0, dtype)
        encoded: list[np.ndarray] = []
        # A step of its own, so that no rank fails while the others are in the file library's collective.
        self._step(lambda target: encoded.append(target.encode(np.atleast_1d(values))))
        if writes:
            self._step(lambda target: target.write(self._writers, place, encoded[0].reshape([*map(len, place)])))

    def write(self, turns: Callable[[], Turns], dtype: np.dtype) -> None:
        if False in self._step(lambda target: target.holds_every(dtype)):
            for turn in turns():
                self._take_turn(turn, dtype, writes=False)
        for turn in turns():
            self._take_turn(turn, dtype, writes=True)
        self._step(lambda target: target.finish(self._writers))


@operation(guarantee="device", moves="own block", waits=True)
def store(x: ShardedArray, target: Variable, *, at: At = ()) -> None:
    """Writes `x` into an h5py, netCDF4 or Zarr variable, without gathering it.

    A value that the variable cannot hold is refused before anything is written.

    Parameters
    ----------
    x
        A sharded array.
    target
        The variable. If the ranks have opened it together, each writes its own block. Otherwise open it on one rank,
        and pass None on the others.
    at
        Integers, slices and `...`, the same on all ranks. `x` goes into `target[at]`, such as one time step.

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("steps.h5", "w") as file:
    ...     steps = file.create_dataset("steps", (2, 3), float)
    ...     spmd.store(spmd.distribute([1.0, 2.0, 3.0]), steps, at=1)
    ...     spmd.print(steps[...])
    [[0. 0. 0.]
     [1. 2. 3.]]
    """
    (x,) = all_sharded(x)
    x = as_it_is_now(x)
    call = _Store(x, target, at)
    selection = call.selection
    if selection.reversed_axes:
        x = as_it_is_now(flip(x, tuple(selection.reversed_axes)))
    if call.writer is None:
        call.write(partial(_turns_of_all, _aligned(x, selection), selection), x.dtype)
    else:
        call.write(partial(_turns_of_one, x, selection, call.writer), x.dtype)
