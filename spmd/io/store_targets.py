"""What `store` writes to: who may write to it at once, which values it holds, and how it takes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..collectives.group import Group
from ..core.array import ShardedArray
from .parallel_files import Storage, own_rank
from .store_conversion import converted, holds_every
from .store_selection import Axis

#: An array of h5py, netCDF4, Zarr or any other library. None of them is a dependency, so their types are unknown.
type Variable = Any

ONE_WRITER = "open it on one rank only, and pass None on the others"


class Target:
    """Anything with a shape, a dtype and slice assignment. Only one rank may write to it.

    The `writers` of a method are the ranks that all call it: the mesh's, or one alone.
    """

    def __init__(self, variable: Variable) -> None:
        if isinstance(variable, ShardedArray) or not (hasattr(variable, "dtype") and hasattr(variable, "__setitem__")):
            raise TypeError(f"store writes to an h5py, netCDF4 or Zarr variable, not to a {type(variable).__name__}")
        self._variable, self._dtype = variable, np.dtype(variable.dtype)
        if self._dtype.kind not in "biufc":
            raise TypeError(f"store writes to a variable of numbers, not of {self._dtype}")

    def identity(self) -> int:
        """Within one process."""
        return id(self._variable)

    def name(self) -> str:
        """Equal on ranks that mean the same variable. It involves no other rank, as a variable's shape may."""
        return type(self._variable).__name__

    def admit(self, writers: Group) -> None:
        """Raises on all writers, unless they can write at once."""
        if writers.size > 1:
            raise ValueError(
                f"each rank has its own {type(self._variable).__name__}, in memory or in a file that is not open "
                f"through MPI, so their writes would not add up: {ONE_WRITER}"
            )

    def _chunks(self) -> tuple[int, ...] | None:
        return None

    def axes(self) -> list[Axis]:
        shape = self._variable.shape
        return [
            Axis(int(length), int(chunk), False) for length, chunk in zip(shape, self._chunks() or [1] * len(shape))
        ]

    def check_place(self, place: list[range]) -> None:
        """Raises unless these indices can be written to."""

    def holds_every(self, dtype: np.dtype) -> bool:
        return holds_every(self._dtype, dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """What `write` takes for these values. Raises if one would be lost."""
        return converted(values, self._dtype)

    def write(self, writers: Group, place: list[range], encoded: np.ndarray) -> None:
        """A writer with nothing to write has empty ranges."""
        if encoded.size:
            self._variable[tuple(slice(each.start, each[-1] + 1, each.step) for each in place) or ...] = encoded

    def finish(self, writers: Group) -> None:
        pass


class MaybeParallel(Target):
    """A variable in a file that may be open through MPI."""

    #: Ranks of the whole job, if it is.
    _opened_by: list[int] | None = None
    _storage = Storage()

    def _are_all_present(self, writers: Group) -> bool:
        """Whether the writers are all the ranks that opened the file. Raises if they did not open it together."""
        ranks, files = zip(*writers.share("store", [own_rank(), self._opened_by]))
        if any(each != files[0] for each in files) or len(set(ranks)) < len(ranks):
            raise ValueError(f"the ranks have opened the file separately: open it on one communicator, or {ONE_WRITER}")
        return sorted(ranks) == self._opened_by

    def _needs_all(self, cause: str) -> ValueError:
        return ValueError(
            f"{cause}, so all the ranks that opened the file must write: open it on the mesh's communicator and pass "
            f"the variable on every rank, or, without MPI, {ONE_WRITER}"
        )

    def check_place(self, place: list[range]) -> None:
        if len(self._opened_by or ()) < 2 or not all(place):
            return
        if place and not self._storage.takes_parts:
            raise ValueError(f"ranks cannot write parts of a compact or virtual dataset: without MPI, {ONE_WRITER}")
        if any(indices[-1] >= length for indices, length in zip(place, self._storage.room or ())):
            raise ValueError(
                "the variable was made without MPI and lacks chunks, which HDF5 cannot add through MPI: make it in a "
                f"file that all ranks have opened together, or, without MPI, {ONE_WRITER}"
            )
