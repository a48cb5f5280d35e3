"""Arrays as C-ordered bytes in a file that all ranks share."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh, group_of
from ..core.operands import as_it_is_now, block_of, from_block, layout_of, lineage_of
from ..engine.moves import moved
from ..kernels.backend.devices import Array, backend_of, to_host
from ..kernels.loops.runs import runs_of
from ..kernels.loops.tiling import slabs
from ..ops.creation import blank
from ..ops.writing import copyto
from ..rules import Layout, Shard

# Shorter runs would cost a system call for too little, so ranks trade them for long ones first.
_SHORT_RUN_BYTES = 1 << 13
_MANY_RUNS = 256
# Written runs must be longer, so that their ends, which go through rank 0, are a small share.
_SHORT_RUN_PAGES = 256
_PAGE_BYTES = mmap.PAGESIZE
_SLAB_BYTES = 1 << 23

Box = tuple[slice, ...]


def view_of(block: Array, box: Box) -> Array:
    """An array, even if it has no axes."""
    return block[box or ...]


def _parts(x: ShardedArray, short_bytes: int, many_runs: int) -> Iterator[tuple[ShardedArray, Box, Layout]]:
    """Views that tile `x`, each with its place and a layout in which blocks are few or long runs of the file."""
    layout = layout_of(x)
    last_cut = max((axis for axis, cuts in enumerate(layout.cuts) if len(cuts) > 2), default=0)
    is_short = prod(layout.largest_block[last_cut:]) * x.itemsize < short_bytes
    if not x.size or not is_short or prod(layout.largest_block[:last_cut]) <= many_runs:
        yield x, tuple(slice(0, length) for length in x.shape), layout
        return
    for box in slabs(x.shape, range(x.ndim), _SLAB_BYTES * x.mesh.size // x.itemsize):
        part = x[box]
        first = next((axis for axis, length in enumerate(part.shape) if length > 1), 0)
        yield part, box, Layout(part.shape, layout.mesh, [Shard(first)] * len(layout.mesh))


def _slabs(part: ShardedArray, origin: Box) -> Iterator[tuple[Box, Box]]:
    """Small boxes of this rank's block, and where they sit in the array that `part` is at `origin` of."""
    lengths = block_of(part).shape
    for box in slabs(lengths, range(part.ndim), _SLAB_BYTES // part.itemsize) if block_of(part).size else ():
        starts = (base.start + own.start for base, own in zip(origin, part.local_slices))
        yield (
            box,
            tuple(slice(first + cut.start, first + min(cut.stop, n)) for first, cut, n in zip(starts, box, lengths)),
        )


def _runs(offset: int, shape: tuple[int, ...], place: Box, slab: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The slab's runs as bytes, each with its position in the file."""
    runs, starts = runs_of(shape, place, np)
    rows = slab.reshape(runs.runs, -1).view(np.uint8)
    for start, row in zip([0] if starts is None else starts.ravel().tolist(), rows):
        yield offset + (runs.first + start) * slab.itemsize, row


class _SharedFile:
    """A rank's error waits until all ranks raise it together, so that none is left in a collective."""

    def __init__(self, mesh: Mesh, descriptor: int) -> None:
        self._mesh, self._descriptor = mesh, descriptor
        self._error: Exception | None = None

    def _transfer(self, call: Callable[..., int], position: int, run: np.ndarray) -> None:
        try:
            while len(run) and not self._error:
                if not (done := call(self._descriptor, [run], position)):
                    raise ValueError("the file ends too early: it was cut short")
                run, position = run[done:], position + done
        except (OSError, ValueError) as error:
            self._error = error

    def _raise_own_error(self) -> None:
        if self._error:
            raise self._error


class Reader(_SharedFile):
    def __init__(self, mesh: Mesh, descriptor: int, check_unchanged: Callable[[], None]) -> None:
        super().__init__(mesh, descriptor)
        self._check_unchanged = check_unchanged

    def read(self, offset: int, layout: Layout, stored: np.dtype) -> ShardedArray:
        mesh, dtype = self._mesh, stored.newbyteorder("=")

        def check() -> None:
            self._check_unchanged()
            self._raise_own_error()

        x = blank(mesh, layout, dtype)
        for target, origin, its_layout in _parts(x, _SHORT_RUN_BYTES, _MANY_RUNS):
            part = x if target is x else blank(mesh, its_layout, dtype)
            for box, place in _slabs(part, origin):
                own = view_of(block_of(part), box)
                slab = own if isinstance(own, np.ndarray) and stored.isnative else np.empty(own.shape, stored)
                for position, run in _runs(offset, x.shape, place, slab):
                    self._transfer(os.preadv, position, run)
                if slab is not own:
                    own[...] = backend_of(own).adopt(slab.astype(dtype, copy=False))
            if part is not target:
                copyto(target, part)
        with (group := group_of(mesh)).turn:
            group.share_outcome(f"loading {layout}", check)
            lineage = group.position()
        return from_block(mesh, layout, block_of(x), lineage)


class _Writer(_SharedFile):
    """Every page of the file has one writer, since an NFS client may widen a write to the whole of its cached page.

    A rank writes the pages that its runs cover. Rank 0 writes the others, from the ends that ranks keep for it.
    """

    def __init__(self, mesh: Mesh, descriptor: int, call: str) -> None:
        super().__init__(mesh, descriptor)
        self._call = call
        self._page = max(group_of(mesh).share_count(call, _PAGE_BYTES))
        self._ends = bytearray()
        self._places: list[tuple[int, int]] = []

    def _write_run(self, position: int, run: np.ndarray) -> None:
        if self._mesh.rank == 0:
            return self._transfer(os.pwritev, position, run)
        start = min(-position % self._page, len(run))
        stop = start + (len(run) - start) // self._page * self._page
        self._transfer(os.pwritev, position + start, run[start:stop])
        for place, end in ((position, run[:start]), (position + stop, run[stop:])):
            self._places.append((place, len(end)))
            self._ends += end.data

    def write(self, offset: int, x: ShardedArray) -> None:
        x = as_it_is_now(x)
        group_of(self._mesh).agree(self._call, lineage_of(x))
        for part, origin, layout in _parts(x, _SHORT_RUN_PAGES * self._page, 1):
            part = moved(part, layout)
            if any(self._mesh.coords[axis] for axis in layout.replicated_axes):
                continue
            for box, place in _slabs(part, origin):
                slab = np.ascontiguousarray(to_host(view_of(block_of(part), box)), x.dtype.newbyteorder("<"))
                for position, run in _runs(offset, x.shape, place, slab):
                    self._write_run(position, run)

    def _write_ends(self) -> None:
        group = group_of(self._mesh)
        counts = group.share_count(self._call, len(self._places))
        if group.rank:
            group.exchange([(0, np.array(self._places, np.int64)), (0, np.frombuffer(self._ends, np.uint8))], [], False)
            return
        # One rank at a time, so that the memory needed does not grow with the job.
        for rank in group.ranks[1:]:
            places = np.empty((counts[rank], 2), np.int64)
            group.exchange([], [(rank, places)], False)
            ends = np.empty(places[:, 1].sum(), np.uint8)
            group.exchange([], [(rank, ends)], False)
            for position, length in places.tolist():
                self._transfer(os.pwritev, position, ends[:length])
                ends = ends[length:]

    def finish(self, head: bytes) -> None:
        def flush() -> None:
            self._raise_own_error()
            os.fsync(self._descriptor)

        with group_of(self._mesh).turn:
            self._write_ends()
        # Last, so that no reader takes a file with holes for a whole one.
        group_of(self._mesh).share_outcome(self._call, self._raise_own_error)
        if self._mesh.rank == 0:
            self._transfer(os.pwritev, 0, np.frombuffer(head, np.uint8))
        group_of(self._mesh).share_outcome(self._call, flush)


@contextmanager
def opened_by_all(mesh: Mesh, call: str, path: str, flags: int) -> Iterator[int]:
    """This rank's descriptor. If any rank cannot open the file, all raise."""
    descriptors: list[int] = []
    try:
        group_of(mesh).share_outcome(call, lambda: descriptors.append(os.open(path, flags)))
        yield descriptors[0]
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def write_arrays(mesh: Mesh, call: str, path: str, head: bytes, arrays: list[ShardedArray]) -> None:
    """Fills an existing file with `head` and the arrays, and returns once they are on the disk."""
    with opened_by_all(mesh, call, path, os.O_WRONLY) as descriptor:
        writer, offset = _Writer(mesh, descriptor, call), len(head)
        for array in arrays:
            writer.write(offset, array)
            offset += array.nbytes
        writer.finish(head)
