"""Sharded arrays from data that the ranks already have."""

from __future__ import annotations

import threading
import zlib
from typing import Any

import numpy as np

from ..collectives.errors import by_rank
from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import pieces_of
from ..core.read_only import ReadOnlyBlock
from ..core.views import expose
from ..engine.moves import checked_root
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array, device_of, on_gpu, to_module
from ..kernels.backend.formats import checked_dtype
from ..ops.creation import Placements, checked_mesh, created
from ..rules import Layout, Replicate
from ..rules.grid import ravel, unravel

# Ranks that are threads may share an open file, and netCDF4 is not thread-safe.
FILE_LIBRARY_LOCK = threading.Lock()
_CHECKED_BYTES = 1 << 16


def _sliceable(source: Any) -> Any:
    if isinstance(source, ShardedArray):
        raise TypeError("this array is already sharded: use `.redistribute(placements)`")
    if source is None:
        raise TypeError("there is no array to distribute: if only one rank has it, name that rank with root=")
    is_kept = hasattr(source, "shape") and not isinstance(source, np.generic | ReadOnlyBlock)
    return source if is_kept else np.asarray(source)


def _checksum(array: Any) -> str:
    """Only of an array so small that this costs less than the collective."""
    if type(array) is not np.ndarray or array.nbytes > _CHECKED_BYTES:
        return ""
    return f"checksum {zlib.crc32(array.astype(checked_dtype(array.dtype)).tobytes()):08x}"


def _read(source: Any, box: tuple[slice, ...], fill: Any, mesh: Mesh) -> Array:
    """A copy of one block. A packed variable's own dtype is not that of its values, so the block decides."""
    with FILE_LIBRARY_LOCK:
        # netCDF4 skips an empty read, for which the other ranks of a parallel file would wait.
        if hasattr(source, "set_collective") and any(part.start == part.stop for part in box):
            source[(slice(0, 1),) * len(box)]
        block = as_plain_array(source[box or ...], fill)
    if block.size == 0:
        block = block.reshape([part.stop - part.start for part in box])
    dtype = checked_dtype(block.dtype)
    same_device = on_gpu(block) == (mesh.device == "cuda")
    return to_module(block.astype(dtype, order="C", copy=same_device), mesh._xp)


@operation(rule="none", waits=True)
def distribute(
    source: Any, mesh: Mesh | None = None, placements: Placements = None, *, root: int | None = None, fill: Any = None
) -> ShardedArray:
    """A sharded copy of an array that every rank has, or only `root`.

    A sliceable source, such as a memory map or an HDF5 variable, is read block by block. Masked values become
    `fill`; without one, NaN. By default mesh axis i shards array axis i, with `np.array_split`'s cuts.
    """
    mesh = checked_mesh(mesh)
    if root is not None:
        return _distribute_from(checked_root(root, mesh), source, mesh, placements, fill)
    layout = block = None

    def read_own() -> Any:
        nonlocal layout, block
        with FILE_LIBRARY_LOCK:
            sliceable = _sliceable(source)
            layout = Layout(sliceable.shape, mesh.shape, placements)
        block = _read(sliceable, layout.box(mesh.rank), fill, mesh)
        return f"{layout.shape} as {list(layout.placements)} {_checksum(sliceable)}", block.dtype.name, block.size > 0

    layouts, dtypes, filled = zip(*mesh._group.share_outcome("distribute", read_own))
    assert layout is not None and block is not None
    # A file library may not unpack an empty slice, so such a block has no say in the dtype.
    dtype = dtypes[filled.index(True) if any(filled) else 0]
    described = [f"{own if counts else dtype} {shape}" for shape, own, counts in zip(layouts, dtypes, filled)]
    if len(set(described)) > 1:
        raise ValueError(
            "distribute needs the same array and placements on every rank; for blocks, use from_local:"
            + by_rank(described)
        )
    return created(mesh, layout, block.astype(dtype, copy=False))


def _distribute_from(root: int, source: Any, mesh: Mesh, placements: Placements, fill: Any) -> ShardedArray:
    group, is_root = mesh._group, mesh.rank == root
    call = f"distribute(root={root})"

    def convert() -> Any:
        nonlocal source
        source = _sliceable(source) if is_root else None
        return list(map(int, source.shape)) if is_root else None

    layout = Layout(group.share_outcome(call, convert)[root], mesh.shape, placements)
    call, dtype = f"{call} to {layout}", None
    outgoing: Array = None
    own = None

    def read() -> Any:
        nonlocal outgoing
        outgoing = _read(source, layout.box(rank), fill, mesh) if is_root else None
        return outgoing.dtype.name if is_root else None

    # One block at a time, so that the root never holds a whole file. The first that is not empty sets the dtype.
    for rank in sorted(group.ranks, key=lambda rank: 0 in layout.block_shape(rank)):
        found = group.share_outcome(call, read)[root]
        dtype = dtype or found
        own = mesh._xp.empty(layout.block_shape(rank), dtype) if rank == mesh.rank else own
        group.exchange([(rank, outgoing)] * is_root, [(root, own)] * (rank == mesh.rank), mesh.device == "cuda")
    return created(mesh, layout, own)


@operation(rule="none")
def from_local(block: Any, mesh: Mesh, placements: Placements) -> ShardedArray:
    """The array that the ranks' blocks make up, in rank order. It shares their memory.

    Blocks may have any lengths along sharded axes. Under `Partial` they are the pieces to be reduced, and are copied.
    """
    mesh = checked_mesh(mesh)

    def describe() -> Any:
        nonlocal block, placements
        block = as_plain_array(block)
        if device_of(block) != mesh.device:
            raise TypeError(f"a block on the {device_of(block)} cannot be part of an array on {mesh}: move it first")
        if on_gpu(block) and block.size and block.device.id != mesh._gpu:
            raise ValueError(f"the block is on GPU {block.device.id}, but the mesh on GPU {mesh._gpu}: move it first")
        placements = Layout(block.shape, mesh.shape, placements).placements
        return (
            block.shape,
            _checksum(block) if Replicate() in placements else "",
            f"{block.ndim}-D {checked_dtype(block.dtype).name} as {list(placements)}",
        )

    shapes, checksums, described = zip(*mesh._group.share_outcome("from_local", describe))
    if len(set(described)) > 1:
        raise ValueError(
            "from_local needs blocks of one dtype and dimension, and equal placements:" + by_rank(described)
        )
    layout = Layout.from_blocks(shapes, mesh.shape, placements)
    for rank in range(mesh.size) if any(checksums) else ():
        first = ravel(
            [0 if axis in layout.replicated_axes else at for axis, at in enumerate(unravel(rank, mesh.shape))],
            mesh.shape,
        )
        if checksums[rank] and checksums[first] and checksums[rank] != checksums[first]:
            raise ValueError(
                f"under {list(layout.placements)}, ranks {first} and {rank} need equal blocks, but theirs differ"
            )
    if layout.partial_op is None:
        expose(array := created(mesh, layout, block))
        return array
    return pieces_of(mesh, layout, block.copy())
