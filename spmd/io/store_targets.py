"""What `store` writes to: who may write to it at once, which values it holds, and how it takes them."""

from __future__ import annotations

import os
import secrets
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from ..collectives.group import Group
from ..core.array import ShardedArray
from .parallel_files import Storage, all_ranks, find_netcdf_variable, own_rank, ranks_of_file, storage_of_dataset
from .store_conversion import converted, converted_packed, holds_every, real_part, refuse_any
from .store_selection import Axis

#: An array of h5py, netCDF4, Zarr or any other library. None of them is a dependency, so their types are unknown.
Variable = Any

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


class _MaybeParallel(Target):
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


class _Hdf5(_MaybeParallel):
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


class _Netcdf(_MaybeParallel):
    """Packs and masks by itself, since netCDF4 lets packed values wrap around and skips a write of nothing."""

    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        if variable._isvlen:
            raise TypeError("store writes to a variable of numbers, not of lists of them")
        self._netcdf, self._group = sys.modules["netCDF4"], variable.group()
        self._attributes = {name: variable.getncattr(name) for name in variable.ncattrs()}
        self._members = list(variable.datatype.enum_dict.values()) if variable._isenum else None
        scales = variable.scale and self._members is None
        self._packing = self._attributes.keys() & {"add_offset", "scale_factor"} if scales else set()
        self._read_as = self._dtype = self._dtype.newbyteorder("=")
        if scales and self._attributes.get("_Unsigned") in ("true", "True") and self._dtype.kind == "i":
            self._read_as = np.dtype(f"u{self._dtype.itemsize}")
        self._markers = self._missing_markers() if variable.mask else np.zeros(0, self._dtype)
        # A group, which only netCDF-4 has, does not know its format.
        self._is_pnetcdf = self._group.disk_format == "PNETCDF"
        if self._is_pnetcdf:
            # PnetCDF does not tell its communicator. Only if the whole job writes can no rank be waited for in vain.
            self._opened_by = all_ranks()
        elif self._group.disk_format in ("HDF5", None) and self._netcdf.__has_parallel4_support__:
            names = self._group.filepath(), self._group.path, variable.name
            self._opened_by, self._storage = find_netcdf_variable(self._netcdf._netCDF4, *names)

    def _reads_as_missing(self, encoded: np.ndarray) -> np.ndarray:
        return np.ma.getmaskarray(self._variable._toma(encoded.ravel())).reshape(encoded.shape)

    def _missing_markers(self) -> np.ndarray:
        """In the order in which netCDF4 prefers them. It ignores those that the variable's type cannot hold."""
        named = [self._attributes[name] for name in ("missing_value", "_FillValue") if name in self._attributes]
        markers = []
        for marker in [*named, self._netcdf.default_fillvals.get(self._dtype.str[1:], [])]:
            with suppress(ValueError):
                markers += np.ravel(marker).astype(self._dtype).tolist()
        candidates = np.array(markers, self._dtype)
        return candidates[self._reads_as_missing(candidates)]

    def name(self) -> str:
        if self._opened_by is None:
            return super().name()
        path = os.path.realpath(self._group.filepath())
        modes = f"mask={self._variable.mask}, scale={self._variable.scale}"
        return f"{self._variable.name} of {self._group.path} in {path}, through MPI, {modes}"

    def admit(self, writers: Group) -> None:
        if self._opened_by is None:
            return super().admit(writers)
        if self._are_all_present(writers):
            return
        if self._is_pnetcdf:
            raise ValueError(
                "netCDF cannot tell which ranks have opened a netCDF-3 file through MPI, so the whole job must write: "
                f"pass the variable on every rank of it, use the format NETCDF4, or, without MPI, {ONE_WRITER}"
            )
        raise self._needs_all("netCDF cannot tell whether the variable is in collective mode")

    def _chunks(self) -> tuple[int, ...] | None:
        chunks = self._variable.chunking()
        return tuple(chunks) if isinstance(chunks, list) else None

    def axes(self) -> list[Axis]:
        return [axis._replace(grows=dim.isunlimited()) for axis, dim in zip(super().axes(), self._variable.get_dims())]

    def holds_every(self, dtype: np.dtype) -> bool:
        limits = self._attributes.keys() & {"valid_range", "valid_min", "valid_max", "least_significant_digit"}
        return not (limits or self._packing or self._members) and holds_every(self._read_as, dtype)

    def _packed(self, values: np.ndarray) -> np.ndarray:
        """With netCDF4's arithmetic, and so its bits."""
        given = values
        if self._variable._has_lsd:
            values = self._netcdf.utils._quantize(values, self._attributes["least_significant_digit"])
            refuse_any(np.isinf(values) & np.isfinite(given), given, "least_significant_digit makes it overflow")
        if not self._packing:
            return converted(values, self._read_as)
        if self._dtype.kind != "c":
            values = real_part(values)
        if np.result_type(values, *(self._attributes[name] for name in self._packing)).kind in "biu":
            values = values.astype(np.float64)
        if "add_offset" in self._packing:
            values = values - self._attributes["add_offset"]
        if "scale_factor" in self._packing:
            values = values / self._attributes["scale_factor"]
        return converted_packed(values, self._read_as, given)

    def _encode_present(self, values: np.ndarray) -> np.ndarray:
        encoded = self._packed(values).view(self._dtype)
        if self._members:
            refuse_any(~np.isin(encoded, self._members), values, "it is not a member of the variable's enum")
        if self._variable.mask and not self.holds_every(values.dtype):
            # A value that is a marker already, as from `distribute(fill=)`, is meant to be missing.
            unpacked = values.real.astype(self._dtype) if self._dtype.kind == "f" else values
            is_meant = np.isin(encoded, self._markers) & (unpacked == encoded.view(self._read_as))
            refuse_any(
                self._reads_as_missing(encoded) & ~is_meant & ~np.isnan(values),
                values,
                "it would be read as missing, since it packs onto the fill value or lies outside the valid range: "
                "change those attributes, or store NaN",
            )
        return encoded

    def encode(self, values: np.ndarray) -> np.ndarray:
        names_a_marker = self._attributes.keys() & {"missing_value", "_FillValue"}
        missing = np.isnan(values)
        if not (len(self._markers) and (names_a_marker or self._dtype.kind in "iu") and missing.any()):
            return self._encode_present(values)
        encoded = np.full(values.shape, self._markers[0], self._dtype)
        encoded[~missing] = self._encode_present(values[~missing])
        return encoded

    def write(self, writers: Group, place: list[range], encoded: np.ndarray) -> None:
        starts, counts, steps = ([each.start for each in place], list(map(len, place)), [each.step for each in place])

        def put() -> None:
            self._variable._put(encoded, starts, counts, steps)

        def needs_collective_mode() -> bool:
            try:
                put()
            except RuntimeError as error:
                if "NC_INDEPENDENT" not in str(error):
                    raise
                return True
            return False

        if self._storage.is_filtered:
            self._variable.set_collective(True)  # netCDF allows no way back for such a variable.
        # One call on every rank suits either mode. Only this error tells which the user has set.
        if any(writers.share_outcome("store", needs_collective_mode)):
            self._variable.set_collective(True)
            try:
                put()
            finally:
                self._variable.set_collective(False)

    def finish(self, writers: Group) -> None:
        if self._is_pnetcdf and any(axis.grows for axis in self.axes()):
            # In independent mode each rank has counted only the records that it wrote.
            self._group.sync()
            if len(set(writers.share("store", str(self._variable.shape)))) > 1:
                raise ValueError("the ranks have opened the file separately, and it lacks records: open it together")


class _Zarr(Target):
    def __init__(self, variable: Variable) -> None:
        super().__init__(variable)
        if variable.read_only:
            raise PermissionError('the Zarr array is read-only: open it with mode="r+"')
        self._filters = [self._settings(each) for each in variable.filters or ()]

    @staticmethod
    def _settings(codec: Any) -> dict[str, Any]:
        """Of a filter of format 2 or 3."""
        return codec.get_config() if hasattr(codec, "get_config") else getattr(codec, "codec_config", {})

    def name(self) -> str:
        return f"the Zarr array /{self._variable.path} of {self._dtype}"

    def _takes_marks(self) -> bool:
        return self._variable.store.supports_deletes

    def _set_mark(self, key: str, is_set: bool) -> None:
        from zarr.core.buffer import default_buffer_prototype
        from zarr.core.sync import sync

        place = self._variable.store_path / key
        sync(place.set(default_buffer_prototype().buffer.from_bytes(b"spmd")) if is_set else place.delete())

    def _sees_mark(self, key: str) -> bool:
        from zarr.core.sync import sync

        return sync((self._variable.store_path / key).exists())

    def _is_shared(self, writers: Group) -> bool:
        """Equal paths can name each host's own disk, so all ranks look for a mark that rank 0 leaves for a moment."""
        if not all(writers.share("store", self._takes_marks())):
            return False
        key, leads = writers.share("store", f".spmd-{secrets.token_hex(8)}")[0], writers.rank == 0
        writers.share_outcome("store", lambda: self._set_mark(key, True) if leads else None)
        try:
            return all(writers.share_outcome("store", lambda: self._sees_mark(key)))
        finally:
            writers.share_outcome("store", lambda: self._set_mark(key, False) if leads else None)

    def admit(self, writers: Group) -> None:
        if writers.size > 1 and not self._is_shared(writers):
            raise ValueError(
                "the ranks' Zarr arrays are not in one store that all can write to, but in memory, in a zip file or "
                f"in different folders: use one folder or URL, or {ONE_WRITER}"
            )

    def _chunks(self) -> tuple[int, ...] | None:
        return getattr(self._variable, "shards", None) or self._variable.chunks

    def holds_every(self, dtype: np.dtype) -> bool:
        return not self._filters and super().holds_every(dtype)

    def encode(self, values: np.ndarray) -> np.ndarray:
        filtered = encoded = super().encode(values)
        # These filters of numcodecs cast without a check.
        for settings in self._filters:
            dtype = np.dtype(settings.get("astype") or settings.get("encode_dtype") or filtered.dtype)
            if settings.get("id") == "fixedscaleoffset":
                filtered = converted_packed(
                    np.around((filtered - settings["offset"]) * settings["scale"]), dtype, values
                )
            elif settings.get("id") == "delta" and (dtype.kind == "f" or not holds_every(dtype, filtered.dtype)):
                raise ValueError(
                    "a Delta filter on floats, or to a narrower type, loses values: use an array without it"
                )
            else:
                filtered = converted(filtered, dtype)
        return encoded


class _Zarr2(_Zarr):
    """Before version 3 of the library, a store is a mapping."""

    def _takes_marks(self) -> bool:
        return self._variable.chunk_store.is_erasable()

    def _set_mark(self, key: str, is_set: bool) -> None:
        if is_set:
            self._variable.chunk_store[key] = b"spmd"
        else:
            del self._variable.chunk_store[key]

    def _sees_mark(self, key: str) -> bool:
        return key in self._variable.chunk_store


def _is_a(variable: Variable, library: str, name: str) -> bool:
    # A library that has not been imported has made no variable.
    return isinstance(variable, getattr(sys.modules.get(library), name, ()))


def target_for(variable: Variable) -> Target:
    if _is_a(variable, "h5py", "Dataset"):
        return _Hdf5(variable)
    if _is_a(variable, "netCDF4", "Variable"):
        return _Netcdf(variable)
    if _is_a(variable, "zarr", "Array"):
        return _Zarr(variable) if hasattr(variable, "store_path") else _Zarr2(variable)
    return Target(variable)
