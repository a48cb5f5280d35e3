"""Arrays as C-ordered bytes in a file that all ranks share, and files that appear whole or not at all."""

from __future__ import annotations

import glob
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from .array import ShardedArray
from .kernels.devices import to_host, to_module
from .kernels.runs import runs_of
from .kernels.tiling import slabs
from .mesh import Mesh
from .movement import layout_of, moved
from .rules import Layout, Shard
from .ufuncs import copyto

# Shorter runs would cost a system call for too little, so ranks trade them for long ones first.
_SHORT_RUN_BYTES = 1 << 13
_MANY_RUNS = 256
_SLAB_BYTES = 1 << 23

Box = tuple[slice, ...]


def _parts(x: ShardedArray) -> Iterator[tuple[ShardedArray, Box, Layout]]:
    """Views that tile `x`, each with its place and a layout in which blocks are long runs of the file."""
    layout = layout_of(x)
    last_cut = max((axis for axis, cuts in enumerate(layout.cuts) if len(cuts) > 2), default=0)
    is_short = prod(layout.largest_block[last_cut:]) * x.itemsize < _SHORT_RUN_BYTES
    if not is_short or prod(layout.largest_block[:last_cut]) <= _MANY_RUNS:
        yield x, tuple(slice(0, length) for length in x.shape), layout
        return
    for box in slabs(x.shape, range(x.ndim), _SLAB_BYTES * x._mesh.size // x.itemsize):
        part = x[box]
        first = next((axis for axis, length in enumerate(part.shape) if length > 1), 0)
        yield part, box, Layout(part.shape, layout.mesh, [Shard(first)] * len(layout.mesh))


def _slabs(part: ShardedArray, origin: Box) -> Iterator[tuple[Box, Box]]:
    """Small boxes of this rank's block, and where they sit in the array that `part` is at `origin` of."""
    lengths = part._block.shape
    for box in slabs(lengths, range(part.ndim), _SLAB_BYTES // part.itemsize) if part._block.size else ():
        starts = (base.start + own.start for base, own in zip(origin, part.local_slices))
        yield (
            box,
            tuple(slice(first + cut.start, first + min(cut.stop, n)) for first, cut, n in zip(starts, box, lengths)),
        )


def _transfer(
    call: Callable[..., int], descriptor: int, offset: int, shape: tuple, place: Box, slab: np.ndarray
) -> None:
    runs, starts = runs_of(shape, place, np)
    rows = slab.reshape(runs.runs, -1).view(np.uint8)
    for start, row in zip([0] if starts is None else starts.ravel().tolist(), rows):
        position = offset + (runs.first + start) * slab.itemsize
        while len(row):
            if not (done := call(descriptor, [row], position)):
                raise ValueError("the file ends too early: it was cut short")
            row, position = row[done:], position + done


class SharedFile:
    """A rank's error waits for `close`, where all ranks raise it, so that none is left in a collective."""

    def __init__(self, mesh: Mesh, path: str, flags: int) -> None:
        self._mesh, self._is_written, self._error = mesh, flags != os.O_RDONLY, list[Exception]()
        self._descriptor = self._attempt(os.open, path, flags)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return None if self._error else function(*arguments)
        except (OSError, ValueError) as error:
            self._error.append(error)

    def write(self, offset: int, x: ShardedArray) -> None:
        for part, origin, layout in _parts(x):
            part = moved(part, layout)
            if any(self._mesh.coords[axis] for axis in layout.replicated_axes):
                continue
            for box, place in _slabs(part, origin):
                slab = np.ascontiguousarray(to_host(part._block[*box, ...]), x.dtype.newbyteorder("<"))
                self._attempt(_transfer, os.pwritev, self._descriptor, offset, x.shape, place, slab)

    def read(self, offset: int, layout: Layout, stored: np.dtype) -> ShardedArray:
        mesh, dtype = self._mesh, stored.newbyteorder("=")

        def blank(layout: Layout) -> ShardedArray:
            return ShardedArray(mesh, layout, mesh._xp.empty(layout.block_shape(mesh.rank), dtype))

        x = blank(layout)
        for target, origin, its_layout in _parts(x):
            part = x if target is x else blank(its_layout)
            for box, place in _slabs(part, origin):
                own = part._block[*box, ...]
                slab = own if mesh._xp is np and stored.isnative else np.empty(own.shape, stored)
                self._attempt(_transfer, os.preadv, self._descriptor, offset, x.shape, place, slab)
                if slab is not own:
                    own[...] = to_module(slab.astype(dtype, copy=False), mesh._xp)
            if part is not target:
                copyto(target, part)
        return x

    def close(self, call: str) -> None:
        def finish() -> None:
            if self._descriptor is not None:
                with open(self._descriptor, "wb" if self._is_written else "rb", buffering=0):
                    if self._is_written:
                        self._attempt(os.fsync, self._descriptor)
            if self._error:
                raise self._error[0]

        self._mesh._group.share_outcome(call, finish)


def agreed_path(mesh: Mesh, call: str, path: Any) -> str:
    paths = mesh._group.share_outcome(call, lambda: os.fsdecode(path))
    if len(set(paths)) > 1:
        raise ValueError(f"{call} needs one path on all ranks, not {sorted(set(paths))[:2]}")
    return paths[0]


def write_atomically(mesh: Mesh, call: str, path: Any, head: bytes, arrays: list[ShardedArray]) -> None:
    """Writes `head` and the arrays to a new file, which takes the place of `path` once it is on the disk."""
    target = Path(os.path.realpath(agreed_path(mesh, call, path)))
    leads, prefix = mesh.rank == 0, f".{target.name[:60]}."

    def create() -> None:
        if target.exists() and not target.is_file():
            raise ValueError(f"cannot write to {target}, which is not a regular file")
        if not target.parent.is_dir():
            raise FileNotFoundError(f"cannot write {target.name}, since there is no folder {target.parent}")
        # What killed jobs have left would fill the disk.
        for old in (
            target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 16}.partial") if len(target.name) <= 60 else ()
        ):
            old.unlink(missing_ok=True)
        with open(unfinished, "xb") as file:
            file.write(head)
            file.truncate(len(head) + sum(array.nbytes for array in arrays))

    def publish() -> None:
        if target.exists():
            shutil.copymode(target, unfinished)
        os.replace(unfinished, target)
        folder = os.open(target.parent, os.O_RDONLY)
        with suppress(OSError):  # Some file systems cannot flush a folder.
            os.fsync(folder)
        os.close(folder)

    unfinished = target.with_name(f"{prefix}{mesh._group.share(call, secrets.token_hex(8))[0]}.partial")
    try:
        mesh._group.share_outcome(call, create if leads else str)
        file, offset = SharedFile(mesh, str(unfinished), os.O_WRONLY), len(head)
        for array in arrays:
            file.write(offset, array)
            offset += array.nbytes
        file.close(call)
        mesh._group.share_outcome(call, publish if leads else str)
    finally:
        if leads:
            with suppress(OSError):
                unfinished.unlink()
