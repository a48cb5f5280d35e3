"""Sharded arrays from data that the ranks already have."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np

from ..collectives.errors import by_rank, users_line
from ..core.array import ShardedArray
from ..core.lineage import MANY_SAMPLES, array_token
from ..core.mesh import Mesh, Placements, checked_mesh, gpu_of, group_of, layout_on
from ..core.operands import mark_as_the_users
from ..core.read_only import ReadOnlyBlock
from ..core.types import ArrayLike, Scalar
from ..engine.pending import pieces_of
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array, backend_for, backend_of, on_gpu
from ..kernels.backend.formats import checked_dtype
from ..ops.creation import created
from ..ops.layouts import checked_root
from ..rules import Layout, Placement, Replicate
from ..rules.grid import ravel, unravel
from .store_targets import Variable

# Ranks that are threads may share an open file, and netCDF4 is not thread-safe.
FILE_LIBRARY_LOCK = threading.Lock()
_CHECKED_BYTES = 1 << 16


def _sliceable(source: object) -> Variable:
    if isinstance(source, ShardedArray):
        raise TypeError("this array is already sharded: use `.redistribute(placements)`")
    if source is None:
        raise TypeError("there is no array to distribute: if only one rank has it, name that rank with root=")
    is_kept = hasattr(source, "shape") and not isinstance(source, np.generic | ReadOnlyBlock)
    return source if is_kept else np.asarray(source)


def _checksum(array: object) -> str:
    """Of an array in memory. Past a size at which this would cost more than the collective, it is of samples."""
    if not isinstance(array, np.ndarray) or isinstance(array, np.memmap | np.ma.MaskedArray):
        return ""
    samples = max(array.size, MANY_SAMPLES) if array.nbytes <= _CHECKED_BYTES else MANY_SAMPLES
    return f"checksum {array_token(np.asarray(array), samples):08x}"


def _read(source: Variable, box: tuple[slice, ...], fill: Scalar | None, mesh: Mesh) -> Array:
    """A copy of one block. A packed variable's own dtype is not that of its values, so the block decides."""
    with FILE_LIBRARY_LOCK:
        # netCDF4 skips an empty read, for which the other ranks of a parallel file would wait.
        if hasattr(source, "set_collective") and any(part.start == part.stop for part in box):
            source[(slice(0, 1),) * len(box)]
        block = as_plain_array(source[box or ...], fill)
    if block.size == 0:
        block = block.reshape([part.stop - part.start for part in box])
    dtype = checked_dtype(block.dtype)
    backend = backend_for(mesh.device)
    return backend.adopt(block.astype(dtype, order="C", copy=backend_of(block) is backend))


@operation(guarantee="device", moves="none", waits=True)
def distribute(
    source: ArrayLike | Variable | None,
    mesh: Mesh | None = None,
    placements: Placements = None,
    *,
    root: int | None = None,
    fill: Scalar | None = None,
) -> ShardedArray:
    """A sharded copy of an array that every rank has, or only `root`.

    Parameters
    ----------
    source
        An array or a list. One that can be sliced, such as a memory map or an h5py, netCDF4 or Zarr variable, is read
        block by block.
    mesh
        The ranks that hold the result. By default `Mesh()`.
    placements
        One for each mesh axis, in order or in a dict by its name. By default mesh axis i shards array axis i. The cuts
        are those of `np.array_split`.
    root
        The one rank that has the source. What the others pass is ignored.
    fill
        What masked values become. By default NaN, and masked integers are refused.

    Examples
    --------
    >>> spmd.print(spmd.distribute(np.arange(5)))
    [0 1 2 3 4]
    >>> spmd.simulate(lambda: spmd.distribute(np.arange(5)).local.tolist(), 2)
    [[0, 1, 2], [3, 4]]
    """
    mesh = checked_mesh(mesh)
    with group_of(mesh).turn:
        if root is None:
            layout, block = _read_by_each(source, mesh, placements, fill)
        else:
            layout, block = _read_by_one(checked_root(root, mesh), source, mesh, placements, fill)
        return created(mesh, layout, block, group_of(mesh).position())


def _read_by_each(source: object, mesh: Mesh, placements: Placements, fill: Scalar | None) -> tuple[Layout, Array]:
    layout = block = None

    def read_own() -> tuple[str, str, bool]:
        nonlocal layout, block
        with FILE_LIBRARY_LOCK:
            sliceable = _sliceable(source)
            layout = layout_on(mesh, sliceable.shape, placements)
        block = _read(sliceable, layout.box(mesh.rank), fill, mesh)
        return f"{layout.shape} as {list(layout.placements)} {_checksum(sliceable)}", block.dtype.name, block.size > 0

    layouts, dtypes, filled = zip(*group_of(mesh).share_outcome("distribute", read_own))
    assert layout is not None and block is not None
    # A file library may not unpack an empty slice, so such a block has no say in the dtype.
    dtype = dtypes[filled.index(True) if any(filled) else 0]
    described = [f"{own if counts else dtype} {shape}" for shape, own, counts in zip(layouts, dtypes, filled)]
    if len(set(described)) > 1:
        raise ValueError(
            f"distribute at {users_line()} needs the same array and placements on every rank. Seed a random one, "
            "name the rank that has it with root=, or join the ranks' own blocks with from_local:" + by_rank(described)
        )
    return layout, block.astype(dtype, copy=False)


def _read_by_one(
    root: int, source: object, mesh: Mesh, placements: Placements, fill: Scalar | None
) -> tuple[Layout, Array]:
    group, backend, is_root = group_of(mesh), backend_for(mesh.device), mesh.rank == root
    call = f"distribute(root={root})"

    sliceable: Variable = None

    def convert() -> list[int] | None:
        nonlocal sliceable
        if not is_root:
            return None
        sliceable = _sliceable(source)
        return list(map(int, sliceable.shape))

    layout = layout_on(mesh, group.share_outcome(call, convert)[root], placements)
    call, dtype = f"{call} to {layout}", None
    sends: list[tuple[int, Array]] = []

    def read() -> str | None:
        if not is_root:
            return None
        block = _read(sliceable, layout.box(rank), fill, mesh)
        sends[:] = [(rank, block)]
        return block.dtype.name

    # One block at a time, so that the root never holds a whole file. The first that is not empty sets the dtype.
    for rank in sorted(group.ranks, key=lambda rank: 0 in layout.block_shape(rank)):
        found = group.share_outcome(call, read)[root]
        dtype = dtype or found
        receives = []
        if rank == mesh.rank:
            own = backend.xp.empty(layout.block_shape(rank), dtype)
            receives.append((root, own))
        group.exchange(sends, receives, backend.is_gpu)
    return layout, own


def _check_replicas(layout: Layout, checksums: Sequence[str]) -> None:
    for rank, checksum in enumerate(checksums):
        coords = [0 if axis in layout.replicated_axes else at for axis, at in enumerate(unravel(rank, layout.mesh))]
        first = ravel(coords, layout.mesh)
        if checksum and checksums[first] and checksum != checksums[first]:
            raise ValueError(
                f"under {list(layout.placements)}, ranks {first} and {rank} need equal blocks, but theirs differ "
                f"at {users_line()}"
            )


@operation(guarantee="device", moves="none")
def from_local(block: Array, mesh: Mesh, placements: Placements) -> ShardedArray:
    """The array that the ranks' blocks make up, in rank order. It shares their memory.

    Parameters
    ----------
    block
        This rank's NumPy or CuPy array, on the mesh's device. It may have any length along a sharded axis. Replicas
        must be equal.
    mesh
        The ranks that have blocks.
    placements
        One for each mesh axis, in order or in a dict by its name. Under `Partial` the blocks are the pieces to be
        reduced, and are copied.

    Examples
    --------
    >>> def join():
    ...     mesh = spmd.Mesh(device="cpu")
    ...     block = np.full(mesh.rank + 1, mesh.rank)
    ...     spmd.print(spmd.from_local(block, mesh, [spmd.Shard(0)]))
    >>> _ = spmd.simulate(join, 3)
    [0 1 1 2 2 2]
    """
    mesh = checked_mesh(mesh)
    in_order: list[Placement] = []

    def describe() -> tuple[tuple[int, ...], str, str]:
        nonlocal block
        block = as_plain_array(block)
        if backend_of(block).name != mesh.device:
            raise TypeError(
                f"a block on the {backend_of(block).name} cannot be part of an array on {mesh}: move it first"
            )
        if on_gpu(block) and block.size:
            gpu = block.device.id  # type: ignore[attr-defined]
            if gpu != gpu_of(mesh):
                raise ValueError(f"the block is on GPU {gpu}, but the mesh on GPU {gpu_of(mesh)}: move it first")
        in_order.extend(layout_on(mesh, block.shape, placements).placements)
        return (
            block.shape,
            _checksum(block) if Replicate() in in_order else "",
            f"{block.ndim}-D {checked_dtype(block.dtype).name} as {in_order}",
        )

    with (group := group_of(mesh)).turn:
        shapes, checksums, described = zip(*group.share_outcome("from_local", describe))
        # The blocks are meant to differ, so only the call itself counts.
        lineage = group.position()
    if len(set(described)) > 1:
        raise ValueError(
            "from_local needs blocks of one dtype and dimension, and equal placements:" + by_rank(described)
        )
    layout = Layout.from_blocks(shapes, mesh.shape, in_order)
    if any(checksums):
        _check_replicas(layout, checksums)
    if layout.partial_op is None:
        mark_as_the_users(array := created(mesh, layout, block, lineage))
        return array
    return pieces_of(mesh, layout, block.copy(), lineage)
