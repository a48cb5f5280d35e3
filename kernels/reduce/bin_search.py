"""Finds each value's bin among the edges of a histogram."""

from __future__ import annotations

from functools import cache

import numpy as np

from ..backend.devices import Array, backend_of
from ..backend.formats import loaded_as
from ..backend.shapes import ceil_div
from ..compiler.intrinsics import WARP, Pointer, lane, lanes, team, teams
from ..compiler.kernel import Kernel
from ..loops.casts import contiguous


@cache
def binning_kernel(values: np.dtype, edges: np.dtype) -> Kernel:
    comparable = edges.type

    def find_bins(out: Pointer, values: Pointer, edges: Pointer, count: int, bins: int, per_unit: float) -> None:
        for index in range(team() * lanes() + lane(), count, teams() * lanes()):
            value = comparable(values[index])
            found = bins
            if value >= edges[0] and value <= edges[bins]:
                # A guess that is right for even edges, and bisection where it is not.
                guess = (np.float64(value) - np.float64(edges[0])) * per_unit
                found = np.int64(guess) if guess < bins - 1 else bins - 1
                if value < edges[found] or value >= edges[found + 1]:
                    found = 0
                    above = bins
                    while above - found > 1:
                        middle = (found + above) >> 1
                        found, above = (
                            middle if value >= edges[middle] else found,
                            above if value >= edges[middle] else middle,
                        )
            out[index] = found

    return Kernel(find_bins, np.dtype(np.int64), values, edges, int, int, float)


def bins_of(values: Array, edges: np.ndarray) -> Array:
    """Flat bin numbers. The last bin includes its upper edge; values outside, and NaN, get `len(edges) - 1`."""
    backend, bins = backend_of(values), len(edges) - 1
    common = np.result_type(values.dtype, edges.dtype)
    edges = edges.astype({"i": np.int64, "u": np.uint64}.get(common.kind, np.float64))
    values = contiguous(values, loaded_as(values.dtype))
    with np.errstate(all="ignore"):
        per_unit = float(np.float64(bins) / (np.float64(edges[-1]) - np.float64(edges[0])))
    out = backend.xp.empty(values.size, np.int64)
    kernel = binning_kernel(values.dtype, edges.dtype)
    kernel.run(ceil_div(out.size, WARP), out, values, backend.adopt(edges), out.size, bins, per_unit)
    return out
