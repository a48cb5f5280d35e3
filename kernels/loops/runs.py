"""A block as runs of elements that are consecutive in the whole array, and how teams share them."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from types import ModuleType
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, Backend, backend_of_type
from ..backend.shapes import Box, Shape, c_strides, ceil_div
from ..compiler.intrinsics import Pointer

#: The least and the most elements in a job, where several teams share the work.
_STRETCHES = (256, 8192)


class Runs(NamedTuple):
    """Run r holds the `length` elements from global index `first + starts[r]`. A lone run has no `starts`."""

    runs: int
    length: int
    first: int
    stretch: int
    stretches: int

    @property
    def jobs(self) -> int:
        return self.runs * self.stretches


def runs_of(shape: Shape, box: Box, xp: ModuleType) -> tuple[Runs, Array | None]:
    runs, outer = _runs(shape, tuple([(part.start, part.stop) for part in box]), backend_of_type(xp.ndarray))
    starts = None
    if runs.runs > 1:
        starts = xp.zeros((), np.int64)
        for count, step in outer:
            starts = starts[..., None] + xp.arange(0, count * step, step, dtype=np.int64)
    return runs, starts


@lru_cache(maxsize=1024)
def _runs(shape: Shape, ends: tuple[tuple[int, int], ...], backend: Backend) -> tuple[Runs, list[tuple[int, int]]]:
    """Also the length and the step of each axis that counts runs."""
    lengths = [stop - start for start, stop in ends]
    steps = c_strides(shape)
    first = sum(start * step for (start, _), step in zip(ends, steps))
    last_cut = max((axis for axis, length in enumerate(lengths) if length != shape[axis]), default=0)
    length, size = prod(lengths[last_cut:]), prod(lengths)
    runs = size // max(length, 1)
    stretch = max(length, 1)
    if backend.busy_teams > 1:
        least, most = _STRETCHES
        stretch = min(least * ceil_div(size + 1, least * backend.busy_teams), most)
    return Runs(runs, length, first, stretch, ceil_div(length, stretch)), list(zip(lengths[:last_cut], steps))


def locate(runs: Runs, starts: Pointer, job: int) -> tuple[int, int, int]:
    """A job's offset in the block, its first global index, and its number of elements."""
    run = job if runs.stretches == 1 else (0 if runs.runs == 1 else job // runs.stretches)
    skipped = (job - run * runs.stretches) * runs.stretch
    first = runs.first + skipped + (starts[run] if runs.runs > 1 else 0)
    return run * runs.length + skipped, first, min(runs.stretch, runs.length - skipped)
