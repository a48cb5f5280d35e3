"""An h5py dataset as a target of `store`."""

from __future__ import annotations

import os
import sys

import numpy as np

from ..collectives.group import Group
from .parallel_files import ranks_of_file, storage_of_dataset
from .store_conversion import refuse_any
from .store_targets import MaybeParallel, Variable


class Hdf5Target(MaybeParallel):
    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        self._h5py, file = sys.modules["h5py"], variable.file
        if self._h5py.get_config().mpi:
            self._opened_by = ranks_of_file(self._h5py.h5f, file.id.id)
        if self._opened_by:
            self._storage = storage_of_dataset(self._h5py.h5f, variable.id.id)
        self._path, self._is_collective = os.path.realpath(file.filename), False
        self._scaleoffset = variable.scaleoffset
        stored = variable.id.get_type()
        if hasattr(stored, "get_precision") and stored.get_precision() < 8 * min(self._dtype.itemsize, 8):
            raise TypeError(f"the dataset keeps only {stored.get_precision()} bits of {self._dtype}: use a whole type")

    def identity(self) -> int:
        # Each lookup in a file gives a new Python object.
        return hash(self._variable.id)

    def name(self) -> str:
        if self._opened_by is None:
            return super().name()
        return f"{self._variable.name} in {self._path}, through MPI"

    def admit(self, writers: Group) -> None:
        if self._opened_by is None:
            return super().admit(writers)
        self._is_collective = self._are_all_present(writers)
        if self._storage.is_filtered and not self._is_collective:
            raise self._needs_all("the dataset is compressed")

    def _chunks(self) -> tuple[int, ...] | None:
        return self._variable.chunks

    def holds_every(self, dtype: np.dtype) -> bool:
        return self._scaleoffset is None and super().holds_every(dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        encoded = super().encode(values)
        cause = "the dataset's scaleoffset filter would change it: use a dataset without one"
        if self._scaleoffset is not None and self._dtype.kind == "f":
            refuse_any(~np.isfinite(encoded), values, cause)
        elif self._scaleoffset and self._scaleoffset < 8 * self._dtype.itemsize:
            # The filter keeps so many bits, and their last code is for the fill value.
            refuse_any((encoded < 0) | (encoded >= 2**self._scaleoffset - 1), values, cause)
        return encoded

    def write(self, writers: Group, place: list[range], encoded: np.ndarray) -> None:
        if self._opened_by is None:
            return super().write(writers, place, encoded)
        # h5py's own assignment skips an empty selection, and follows the mode that the user has set.
        h5py, in_file = self._h5py, self._variable.id.get_space()
        transfer, in_memory = h5py.h5p.create(h5py.h5p.DATASET_XFER), h5py.h5s.create_simple(encoded.shape)
        transfer.set_dxpl_mpio(h5py.h5fd.MPIO_COLLECTIVE if self._is_collective else h5py.h5fd.MPIO_INDEPENDENT)
        if not encoded.size:
            in_file.select_none()
            in_memory.select_none()
        elif place:
            in_file.select_hyperslab(*zip(*[(each.start, len(each), each.step) for each in place]))
        self._variable.id.write(in_memory, in_file, np.asarray(encoded, order="C"), dxpl=transfer)
