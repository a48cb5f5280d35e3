"""Ordinary `.npy` files."""

from __future__ import annotations

import io
import os
import sys
from math import prod
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from ..core.array import ShardedArray
from ..core.mesh import Mesh, Placements, checked_mesh, group_of, layout_on
from ..core.operands import all_sharded, block_of, layout_of, lineage_of
from ..engine.specs import operation
from ..kernels.backend.formats import checked_dtype
from ..ops.creation import created
from .versions import FilePath, agreed_path, different_files, one_version, write_atomically

CHECKPOINT_MAGIC = b"\x93SPMDCKP"
_SIGNATURES = {
    npy.MAGIC_PREFIX: "a .npy file: open it with `spmd.load`",
    CHECKPOINT_MAGIC: "a checkpoint: open it with `spmd.load_checkpoint`",
    b"PK": "a zip or .npz archive: pass one of its arrays to `spmd.distribute`",
    b"\x89HDF": "an HDF5 or netCDF-4 file: pass one of its variables to `spmd.distribute`",
    b"CDF": "a netCDF file: pass one of its variables to `spmd.distribute`",
    b"\x1f\x8b": "compressed with gzip: unpack it first",
    b"\x80": "a pickle, which spmd never loads",
}
# NumPy's own limits.
_LONGEST_HEADER = 10_000
_MOST_AXES = 64


def wrong_format(path: str, start: bytes, wanted: str) -> ValueError:
    found = next((text for signature, text in _SIGNATURES.items() if start.startswith(signature)), None)
    if found:
        return ValueError(f"{path} is not {wanted}. It is {found}")
    if not start:
        return ValueError(f"{path} is not {wanted}: it is empty")
    return ValueError(f"{path} is not {wanted}")


@operation(guarantee="device", moves="own block", waits=True)
def save(path: FilePath, x: ShardedArray) -> None:
    """Writes one ordinary `.npy` file, without gathering the array.

    Whatever happens, the path holds the previous file or the new one, whole.

    Parameters
    ----------
    path
        The same on all ranks, on a file system that they share. No suffix is added.
    x
        A sharded array.

    Examples
    --------
    >>> spmd.save("x.npy", spmd.distribute([1, 2, 3]))
    >>> spmd.print(np.load("x.npy"))
    [1 2 3]
    """
    (x,) = all_sharded(x)
    head = io.BytesIO()
    descr = npy.dtype_to_descr(x.dtype.newbyteorder("<"))
    npy.write_array_header_1_0(head, {"descr": descr, "fortran_order": False, "shape": x.shape})
    write_atomically(x.mesh, f"saving {x.dtype} in {layout_of(x)}", path, head.getvalue(), [x])


def is_possible_shape(shape: tuple[int, ...] | list[int], dtype: np.dtype) -> bool:
    if len(shape) > _MOST_AXES or any(type(length) is not int or length < 0 for length in shape):
        return False
    return prod(filter(None, shape)) * dtype.itemsize <= sys.maxsize


def _header(path: str, file: BinaryIO) -> tuple[list[int], bool, str, int]:
    if not (start := file.read(8)).startswith(npy.MAGIC_PREFIX):
        raise wrong_format(path, start, "a .npy file")
    if start[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
        raise ValueError(f"{path} is cut short, or has a version of the .npy format past 3.0")
    # Version 3 differs from 2 only for the field names of records.
    read = npy.read_array_header_1_0 if start[6] == 1 else npy.read_array_header_2_0
    # From the file itself, NumPy would read as much as the header claims before it checks that length.
    header = io.BytesIO(file.read(4 + _LONGEST_HEADER))
    try:
        shape, is_fortran, dtype = read(header)
    except Exception as error:  # Python's parser fails in many ways, on deep nesting even with MemoryError.
        raise ValueError(f"the header of {path} is damaged or cut short: {error!r:.200}") from None
    if dtype.hasobject:
        raise ValueError(f"{path} holds pickled objects, which spmd never loads")
    if not is_possible_shape(shape, checked_dtype(dtype)):
        raise ValueError(f"the header of {path} is damaged: no array has its shape")
    offset = len(start) + header.tell()
    size, needed = os.fstat(file.fileno()).st_size, offset + dtype.itemsize * prod(shape)
    if size < needed:
        raise ValueError(f"{path} is truncated: it has {size} of its {needed} bytes")
    return list(shape), is_fortran, dtype.str, offset


@operation(guarantee="device", moves="own block", waits=True)
def load(path: FilePath, mesh: Mesh | None = None, placements: Placements = None) -> ShardedArray:
    """Reads a numeric `.npy` file. No rank reads more than its share.

    Parameters
    ----------
    path
        The same on all ranks, on a file system that they share.
    mesh, placements
        The layout of the result, as for `distribute`.

    Examples
    --------
    >>> np.save("x.npy", np.eye(2))
    >>> spmd.print(spmd.load("x.npy", placements=[spmd.Shard(1)]))
    [[1. 0.]
     [0. 1.]]
    """
    mesh = checked_mesh(mesh)
    name = agreed_path(mesh, "load", path)
    with one_version(mesh, "load", name) as (file, reader):
        headers = group_of(mesh).share_outcome("load", lambda: _header(name, file))
        if any(list(header) != list(headers[0]) for header in headers):
            raise different_files(name)
        shape, is_fortran, dtype, offset = headers[0]
        layout = layout_on(mesh, shape, placements)
        stored = layout.resolved().with_axes(range(len(shape))[::-1]) if is_fortran else layout.resolved()
        x = reader.read(offset, stored, np.dtype(dtype))
    return created(mesh, layout, block_of(x).T if is_fortran else block_of(x), lineage_of(x))
