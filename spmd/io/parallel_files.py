"""Which ranks have opened an HDF5 or netCDF-4 file together, and what they can safely write.

netCDF4 does not say. h5py does, but only in a collective on those very ranks, even for `File.driver`. So this asks
the HDF5 library that they have loaded, with public calls that involve no other rank.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from ctypes import POINTER, PyDLL, byref, c_int, c_int64, c_size_t, c_uint64, c_void_p, create_string_buffer
from functools import cache
from types import ModuleType
from typing import NamedTuple

# From HDF5's public headers.
_Id = c_int64
_ALL_FILES, _DEFAULT = _Id(0x1F), _Id(0)
_FILE, _DATASET = 1, 2
_CONTIGUOUS, _CHUNKED = 1, 2
_ALLOCATES_EARLY, _IS_ALLOCATED = 1, 2
_MOST_AXES = 32


class Storage(NamedTuple):
    """Of a dataset. The defaults are those of one that is about to be made through MPI."""

    is_filtered: bool = False
    #: Not so for a compact dataset, whose values are in its header, or for a virtual one.
    takes_parts: bool = True
    #: The lengths within which all chunks exist, if ranks would otherwise each make their own and corrupt the file.
    room: tuple[int, ...] | None = None


@cache
def _hdf5_behind(extension: ModuleType) -> PyDLL:
    """An extension module's symbols include those of the libraries that it links to."""
    hdf5 = PyDLL(extension.__file__)
    hdf5.H5Dget_create_plist.restype = hdf5.H5Dget_space.restype = _Id
    return hdf5


def own_rank() -> int:
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


def all_ranks() -> list[int]:
    from mpi4py import MPI

    return list(range(MPI.COMM_WORLD.size))


def _is_open_through_mpi(hdf5: PyDLL, file: int) -> bool:
    # The call fails for any other driver, which HDF5 would print outside the main thread.
    printer, its_data = c_void_p(), c_void_p()
    hdf5.H5Eget_auto2(_DEFAULT, byref(printer), byref(its_data))
    hdf5.H5Eset_auto2(_DEFAULT, None, None)
    status = hdf5.H5Fget_mpi_atomicity(_Id(file), byref(c_int()))
    hdf5.H5Eset_auto2(_DEFAULT, printer, its_data)
    return status >= 0


def ranks_of_file(extension: ModuleType, file: int) -> list[int] | None:
    """Ranks of the whole job, or None if the file is not open through MPI."""
    hdf5, address = _hdf5_behind(extension), POINTER(c_size_t)()
    if not _is_open_through_mpi(hdf5, file):
        return None
    if hdf5.H5Fget_vfd_handle(_Id(file), _DEFAULT, byref(address)) < 0:
        raise OSError("HDF5 does not give the MPI file behind this variable")
    from mpi4py import MPI

    members, everyone = MPI.File.fromhandle(address[0]).Get_group(), MPI.COMM_WORLD.Get_group()
    ranks = sorted(members.Translate_ranks(None, everyone))
    members.Free()
    everyone.Free()
    return ranks


def storage_of_dataset(extension: ModuleType, dataset: int) -> Storage:
    hdf5, allocation, status = _hdf5_behind(extension), c_int(), c_int()
    properties = _Id(hdf5.H5Dget_create_plist(_Id(dataset)))
    is_filtered, storage = hdf5.H5Pget_nfilters(properties) > 0, hdf5.H5Pget_layout(properties)
    hdf5.H5Pget_alloc_time(properties, byref(allocation))
    hdf5.H5Pclose(properties)
    if is_filtered or storage != _CHUNKED or allocation.value == _ALLOCATES_EARLY:
        return Storage(is_filtered, storage in (_CONTIGUOUS, _CHUNKED))
    space, lengths = _Id(hdf5.H5Dget_space(_Id(dataset))), (c_uint64 * _MOST_AXES)()
    ndim = hdf5.H5Sget_simple_extent_dims(space, lengths, None)
    hdf5.H5Sclose(space)
    hdf5.H5Dget_space_status(_Id(dataset), byref(status))
    return Storage(room=tuple(lengths[:ndim]) if status.value == _IS_ALLOCATED else (0,) * ndim)


def _open_objects(extension: ModuleType, within: _Id, kind: int, name: str) -> Iterator[int]:
    hdf5, wanted = _hdf5_behind(extension), os.fsencode(name)
    objects = (_Id * hdf5.H5Fget_obj_count(within, kind))()
    hdf5.H5Fget_obj_ids(within, kind, c_size_t(len(objects)), objects)
    get_name = hdf5.H5Fget_name if kind == _FILE else hdf5.H5Iget_name
    for each in objects:
        found = create_string_buffer(len(wanted) + 2)
        get_name(_Id(each), found, c_size_t(len(found)))
        if found.value == wanted:
            yield each


def find_netcdf_variable(extension: ModuleType, path: str, group: str, name: str) -> tuple[list[int] | None, Storage]:
    """The ranks of its file, and its storage."""
    for file in _open_objects(extension, _ALL_FILES, _FILE, path):
        if ranks := ranks_of_file(extension, file):
            # A variable has the prefix where a dimension has taken its name.
            for prefix in ("_nc4_non_coord_", ""):
                for dataset in _open_objects(extension, _Id(file), _DATASET, f"{group.rstrip('/')}/{prefix}{name}"):
                    return ranks, storage_of_dataset(extension, dataset)
            return ranks, Storage()
    return None, Storage()
