"""Sums into bins, each exact and rounded once.

A bin is a cascade. An atomic add tells what it added to, so its rounding error is known exactly, and the order
of the threads cannot change what the cascade stands for.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, as_complex, as_real, backend_of, module_of
from ..backend.formats import FLOAT64, INT64, format_of, loaded_as
from ..backend.shapes import ceil_div
from ..compiler.intrinsics import WARP, Number, Pointer, accumulate, fabs, fetch_add, lane, lanes, prefetch, team, teams
from ..compiler.kernel import Kernel
from ..floats.cascade import two_sum
from ..floats.digits import deposit
from ..loops.casts import cast, contiguous
from ..loops.states import Combine, finished, merged
from .rounding import Division, cascade_finish
from .sums import ExactSum
from .terms import elements

# GPU threads that meet in a bin wait for each other, so few bins get copies, up to this many in all.
_GPU_BINS = 1 << 18
_CACHED_BINS, _ROWS_AHEAD = 1 << 14, 64
_REDONE_AT_ONCE = 1 << 16
# A digit has room for 2^31 terms, from all ranks together.
_TERMS_BETWEEN_CARRIES = 1 << 30


class _Rows(NamedTuple):
    """Row r of the values goes to row `labels[r]` of the bins, of which there are `copies`, a power of two."""

    rows: int
    width: int
    bins: int
    copies: int


def _add_to_cascade(bins: Pointer, index: int, value: Number, slots: Pointer) -> None:
    own = bins + 3 * index
    _, error = two_sum(fetch_add(own + 1, np.float64(value)), np.float64(value))
    if lanes() == 1 or error != 0.0:
        _, missed = two_sum(fetch_add(own + 2, error), error)
        if missed != 0.0:
            fetch_add(own, fabs(missed))


def _add_integer(bins: Pointer, index: int, value: Number, slots: Pointer) -> None:
    accumulate(bins + index, np.int64(value))


@cache
def _adding_to_words(dtype: np.dtype) -> Callable[..., None]:
    window = elements(dtype).window
    low, high, count = window.low, window.high, window.words

    def add_to_words(words: Pointer, index: int, value: Number, slots: Pointer) -> None:
        if slots[index] >= 0:
            deposit((words + slots[index] * count, 1, low, high, words), np.float64(value), 0)

    return add_to_words


@cache
def scatter_kernel(
    add: Callable[..., None], bins: np.dtype, labels: np.dtype, values: np.dtype, looks_ahead: bool = False
) -> Kernel:
    def scatter(bins: Pointer, labels: Pointer, values: Pointer, slots: Pointer, rows: _Rows) -> None:
        own = team() * lanes() + lane()
        if rows.width == 1:
            first = (own & (rows.copies - 1)) * rows.bins
            for row in range(own, rows.rows, teams() * lanes()):
                if looks_ahead:
                    coming = bins + 3 * np.int64(labels[min(row + _ROWS_AHEAD, rows.rows - 1)])
                    prefetch(coming + 1)
                    prefetch(coming + 2)
                add(bins, first + np.int64(labels[row]), values[row], slots)
            return
        # Narrow rows lie side by side in a team.
        abreast = max(lanes() // rows.width, 1)
        beside = lane() // rows.width
        start = team() * abreast + beside
        first = (start & (rows.copies - 1)) * rows.bins
        for row in range(start, rows.rows if beside < abreast else 0, teams() * abreast):
            target = first + np.int64(labels[row]) * rows.width
            for column in range(lane() - beside * rows.width, rows.width, lanes()):
                add(bins, target + column, values[row * rows.width + column], slots)

    return Kernel(scatter, bins, labels, values, INT64, _Rows)


def _scatter(add: Callable[..., None], bins: Array, labels: Array, values: Array, rows: _Rows, slots: Array) -> None:
    backend = backend_of(bins)
    looks_ahead = add is _add_to_cascade and rows.bins > _CACHED_BINS and not backend.is_gpu
    kernel = scatter_kernel(add, bins.dtype, labels.dtype, values.dtype, looks_ahead)
    kernel.run(min(ceil_div(values.size, WARP), backend.busy_teams), bins, labels, values, slots, rows)


def _copies(values: Array, bins: int) -> int:
    if backend_of(values).busy_threads == 1:
        return 1
    return 1 << (max(min(_GPU_BINS, values.size // 16) // max(bins, 1), 1).bit_length() - 1)


def _integer_bins(labels: Array, values: Array, rows: _Rows, initial: Array | None, combine: Combine) -> Array:
    bins = module_of(values).zeros((rows.copies, rows.bins), np.int64)
    _scatter(_add_integer, bins, labels, values, rows, bins)
    totals = combine(bins[0] if rows.copies == 1 else bins.sum(axis=0), lambda parts: parts.sum(axis=0))
    return totals if initial is None else totals + initial.astype(np.int64)


def _float_bins(
    labels: Array, values: Array, rows: _Rows, initial: Array | None, combine: Combine, dtype: np.dtype
) -> Array:
    xp, fold = module_of(values), elements(FLOAT64).fold
    bins = xp.zeros((rows.copies, rows.bins, 3))
    if initial is not None:
        bins[0, :, 1] = cast(initial, FLOAT64)
    _scatter(_add_to_cascade, bins, labels, values, rows, bins)
    states = merged(fold, bins.swapaxes(1, 2))
    out = combine(states, partial(finished, fold, cascade_finish(dtype, False, Division.NONE)))
    undecided, summing = xp.flatnonzero(xp.isnan(out)), ExactSum(elements(FLOAT64), dtype, (0,))
    for first in range(0, len(undecided), _REDONE_AT_ONCE):
        chosen = undecided[first : first + _REDONE_AT_ONCE]
        slots = xp.full(rows.bins, -1)
        slots[chosen] = xp.arange(len(chosen))
        tally = summing.absorb([xp.zeros((0, len(chosen))) if initial is None else initial[chosen][None]], full=True)
        for start in range(0, rows.rows, _TERMS_BETWEEN_CARRIES):
            part = slice(start, start + _TERMS_BETWEEN_CARRIES)
            part_rows = rows._replace(rows=len(labels[part]), copies=1)
            _scatter(_adding_to_words(FLOAT64), tally.words, labels[part], values[part], part_rows, slots)
            tally = tally.carried()
        out[chosen] = summing.finish_among(combine, tally)
    return summing.shaped(out, out.shape)


def bin_sums(
    labels: Array, values: Array | None, length: int, dtype: np.dtype, combine: Combine, initial: Array | None = None
) -> Array:
    """Row k is the sum of the rows of `values` whose label is k, rounded to `dtype`. No values count as ones.

    Labels are from 0 to `length - 1`. Float sums include `initial`, which only one of the ranks may give; for
    integers, which wrap, each gives it.
    """
    if values is None:
        values = module_of(labels).ones(len(labels), bool)
    shape = (length, *values.shape[1:])
    if dtype.kind == "c":
        parts = as_real(contiguous(values, np.promote_types(values.dtype, np.complex64)))
        start = None if initial is None else as_real(initial)
        return as_complex(bin_sums(labels, parts, length, format_of(dtype).dtype, combine, start))
    width = int(np.prod(shape[1:]))
    labels = contiguous(labels, labels.dtype if labels.dtype == np.int32 else INT64)
    values = contiguous(values, loaded_as(values.dtype)).reshape(len(labels), width)
    rows = _Rows(len(labels) if width else 0, max(width, 1), length * width, _copies(values, length * width))
    initial = None if initial is None else initial.reshape(-1)
    if dtype.kind == "f":
        return _float_bins(labels, values, rows, initial, combine, dtype).reshape(shape)
    return _integer_bins(labels, values, rows, initial, combine).astype(dtype, copy=False).reshape(shape)
