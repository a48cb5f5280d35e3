"""Ordinary `.npy` files, and the variables of other file libraries."""

from __future__ import annotations

import io
import os
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from .array import ShardedArray
from .creation import Placements, checked_mesh, created
from .distribution import FILE_LIBRARY_LOCK
from .kernels.devices import checked_dtype, to_host
from .kernels.tiling import slabs
from .mesh import Mesh
from .movement import layout_of, moved
from .primitive import all_sharded
from .registry import operation
from .rules import Layout
from .storage import SharedFile, agreed_path, write_atomically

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
_STORED_AT_ONCE = 1 << 22


def wrong_format(path: str, start: bytes, wanted: str) -> ValueError:
    found = next((text for signature, text in _SIGNATURES.items() if start.startswith(signature)), None)
    return ValueError(f"{path} is not {wanted}" + (f". It is {found}" if found else "" if start else ": it is empty"))


@operation(rule="own block", waits=True)
def save(path: Any, x: ShardedArray) -> None:
    """Writes a `.npy` file at exactly this path, on a file system that all ranks share.

    Whatever happens, the path holds the previous file or the new one, whole.
    """
    (x,) = all_sharded(x)
    head = io.BytesIO()
    descr = npy.dtype_to_descr(x.dtype.newbyteorder("<"))
    npy.write_array_header_1_0(head, {"descr": descr, "fortran_order": False, "shape": x.shape})
    write_atomically(x._mesh, f"saving {x.dtype} in {layout_of(x)}", path, head.getvalue(), [x])


def _header(path: str) -> tuple[list[int], bool, str, int]:
    with open(path, "rb") as file:
        if not (start := file.read(8)).startswith(npy.MAGIC_PREFIX):
            raise wrong_format(path, start, "a .npy file")
        if start[6:] not in (b"\1\0", b"\2\0", b"\3\0"):
            raise ValueError(f"{path} is cut short, or has a version of the .npy format past 3.0")
        # Version 3 differs from 2 only for the field names of records.
        read = npy.read_array_header_1_0 if start[6] == 1 else npy.read_array_header_2_0
        try:
            shape, is_fortran, dtype = read(file)
        except (ValueError, TokenError) as error:
            raise ValueError(f"the header of {path} is damaged or cut short: {error}") from None
        if dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects, which spmd never loads")
        size, needed = (
            os.fstat(file.fileno()).st_size,
            file.tell() + checked_dtype(dtype).itemsize * np.prod(shape, dtype=object),
        )
        if size < needed:
            raise ValueError(f"{path} is truncated: it has {size} of its {needed} bytes")
        return list(shape), is_fortran, dtype.str, file.tell()


@operation(rule="own block", waits=True)
def load(path: Any, mesh: Mesh | None = None, placements: Placements = None) -> ShardedArray:
    """Reads a numeric `.npy` file. No rank reads more than its share."""
    mesh = checked_mesh(mesh)
    path = agreed_path(mesh, "load", path)
    headers = mesh._group.share_outcome("load", lambda: _header(path))
    if any(list(header) != list(headers[0]) for header in headers):
        raise ValueError(f"the ranks see different files at {path}: put it on a file system that they share")
    shape, is_fortran, dtype, offset = headers[0]
    layout = Layout(shape, mesh.shape, placements)
    stored = layout.resolved().with_axes(range(len(shape))[::-1]) if is_fortran else layout.resolved()
    file = SharedFile(mesh, path, os.O_RDONLY)
    block = file.read(offset, stored, np.dtype(dtype))._block
    file.close(f"loading {layout}")
    return created(mesh, layout, block.T if is_fortran else block)


def _chunks_of(target: Any, shape: tuple[int, ...], leading: int) -> list[int]:
    """Checks the shape, and gives the unit that no two ranks may write to at once."""
    lengths = list(target.shape[leading:])
    if hasattr(target, "get_dims") and len(lengths) == len(shape):
        lengths = [n if dim.isunlimited() else own for n, own, dim in zip(shape, lengths, target.get_dims()[leading:])]
    if lengths != list(shape):
        raise ValueError(
            f"cannot store an array of shape {shape} in a variable of shape {tuple(target.shape)[leading:]}"
        )
    chunks = getattr(target, "shards", None) or getattr(target, "chunks", None)
    return list(map(int, chunks[leading:])) if chunks else [1] * len(shape)


@operation(rule="own block", waits=True)
def store(x: ShardedArray, target: Any, *, at: int | tuple[int, ...] = ()) -> None:
    """Writes `x` into an h5py, netCDF4 or Zarr variable, or into `target[at]`, such as one time step.

    If every rank has opened it, each writes its own block. Otherwise pass None where it is not open: one rank
    then writes, a small slab at a time.
    """
    (x,) = all_sharded(x)
    mesh, layout, at = x._mesh, layout_of(x), at if isinstance(at, tuple) else (at,)
    call = f"storing {layout}"

    def inspect() -> list[int] | None:
        with FILE_LIBRARY_LOCK:
            return None if target is None else _chunks_of(target, x.shape, len(at))

    def write(box: tuple[slice, ...], values: Any) -> None:
        if values is not None and values.size:
            with FILE_LIBRARY_LOCK:
                target[(*at, *box) or ...] = to_host(values)

    found = mesh._group.share_outcome(call, inspect)
    writers = [rank for rank, chunks in enumerate(found) if chunks is not None]
    if not writers:
        raise TypeError("store needs a variable to write to on at least one rank")
    if len(writers) < mesh.size:
        for box in slabs(x.shape, range(x.ndim), _STORED_AT_ONCE):
            slab, place = x[*box, ...].gather(writers[0]), tuple(slice(*cut.indices(n)) for cut, n in zip(box, x.shape))
            mesh._group.share_outcome(call, lambda place=place, slab=slab: write(place, slab))  # type: ignore[misc]
        return
    # Two writers to one chunk would each undo the other's work.
    cuts = {
        axis: [min(-(-cut // unit) * unit, old[-1]) for cut in old]
        for axis, (old, unit) in enumerate(zip(layout.cuts, found[0]))
    }
    aligned = moved(x, layout.with_cuts(cuts))
    is_first = not any(mesh.coords[axis] for axis in layout.replicated_axes)
    mesh._group.share_outcome(call, lambda: write(aligned.local_slices, aligned._block if is_first else None))
