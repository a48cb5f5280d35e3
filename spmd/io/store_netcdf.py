"""A netCDF4 variable as a target of `store`."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

import numpy as np

from ..collectives.group import Group
from .parallel_files import all_ranks, find_netcdf_variable
from .store_conversion import converted, converted_packed, holds_every, real_part, refuse_any
from .store_selection import Axis
from .store_targets import ONE_WRITER, MaybeParallel, Variable


class NetcdfTarget(MaybeParallel):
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
