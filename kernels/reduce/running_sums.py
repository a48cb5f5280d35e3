"""Running sums, each prefix exact and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, backend_of
from ..backend.formats import DOUBLE, INT64, NAN_BITS, format_of, loaded_as
from ..backend.shapes import ceil_div
from ..compiler.intrinsics import (
    BLOCK,
    WARP,
    Number,
    Pointer,
    bits_of,
    float_from,
    lane,
    lanes,
    private,
    scratch,
    sync_team,
    team,
    teams,
    wide_vectors,
)
from ..compiler.kernel import Kernel
from ..floats.cascade import Cascade, add_to_levels, deciding, empty_cascade, sum_rounding
from ..floats.digits import COUNTERS, MOST_WORDS, carry, deposit, power_of_two, rounding
from ..loops.casts import contiguous
from .reducer import Tally
from .sums import ExactSum
from .terms import elements

_BELOW_FLOAT32_TIES = (1 << 28) - 1
_COLUMNS = 512
# Half a warp takes this many elements of a stretch at a time.
_TILE = 16
_WARPS, _TILE_SIZE, _PLACES = BLOCK // WARP, BLOCK * (_TILE + 1), 2 * BLOCK
_CARRY_MASK = (1 << 24) - 1
_SHORTEST_STRETCH = 256

#: The prefix, its cascade, and how many of the line's values the wide accumulator has.
_Progress = tuple[float, Cascade, int]
#: Its values, the words of the sum before them, its wide accumulator, and room for a copy of that.
_Line = tuple[Pointer, Pointer, Pointer, Pointer]


class _Lines(NamedTuple):
    """A C-ordered array with axes (outer, depth, inner), whose lines are cut into stretches."""

    outer: int
    depth: int
    inner: int
    stretch: int
    stretches: int
    #: The digits of the sums before each stretch. If there are none, all start from zero.
    low: int
    high: int


def _as_cascade(words: Pointer, low: int, high: int) -> Cascade:
    """A cascade with the value of a wide accumulator. It decides nothing if that holds Inf or NaN."""
    carry(words, COUNTERS + high - low)
    digits = words + COUNTERS
    index = high - low - 1
    digit = digits[index]
    # The leading ones of a negative number would overflow.
    while index > 0 and digit >= -1 and digit <= 0:
        index -= 1
        digit = (digit << 32) + digits[index]
    lost = float_from(NAN_BITS) if words[0] != 0 or words[1] != 0 else 0.0
    total = 0.0
    errors = 0.0
    while index >= 0:
        if digit != 0:
            half = power_of_two(16 * (low + index))
            total, errors, missed = add_to_levels(total, errors, np.float64(digit) * half * half)
            lost += missed
        index -= 1
        digit = digits[max(index, 0)]
    return lost, total, errors, 0.0, 0.0


def _first_state(copy: Pointer, start: Pointer, lines: _Lines) -> Cascade:
    if lines.high == lines.low:
        return empty_cascade()
    for index in range(COUNTERS + lines.high - lines.low):
        copy[index] = start[index]
    return _as_cascade(copy, lines.low, lines.high)


@cache
def scan_kernel(source: np.dtype, dtype: np.dtype, walk: str = "lines") -> Kernel:
    """Each thread runs a cascade along a stretch. Where that leaves a prefix open, a wide accumulator catches up."""
    low, high = elements(source).window
    count = COUNTERS + high - low
    round_sum, decide, round_words = sum_rounding(dtype), deciding(dtype, False, False), rounding(dtype)

    is_narrow, is_emulated = format_of(dtype) is not DOUBLE, not format_of(dtype).is_native

    def load_start(words: Pointer, start: Pointer, lines: _Lines) -> None:
        for index in range(count):
            words[index] = 0
        if lines.high > lines.low:
            words[0], words[1] = start[0], start[1]
            for index in range(COUNTERS, COUNTERS + lines.high - lines.low):
                words[index + lines.low - low] = start[index]

    def exact_prefix(words: Pointer, copy: Pointer) -> tuple[float, Cascade]:
        if words[0] != 0 or words[1] != 0:
            return round_words(words, low, high, 1), (float_from(NAN_BITS), 0.0, 0.0, 0.0, 0.0)
        state = _as_cascade(words, low, high)
        for index in range(count):
            copy[index] = words[index]
        return round_words(copy, low, high, 1), state

    def advance(progress: _Progress, value: Number, row: int, line: _Line, lines: _Lines) -> _Progress:
        _, state, deposited = progress
        values, start, words, copy = line
        total, errors, lost = add_to_levels(state[1], state[2], np.float64(value))
        state = state[0] + lost, total, errors, 0.0, 0.0
        prefix = total + errors
        if is_narrow:  # noqa: SIM102 (only a plain `if` is settled at compile time)
            # Storing rounds a second time, which is harmless unless the first rounding has made a tie.
            if is_emulated or (errors != 0.0 and (bits_of(prefix) & _BELOW_FLOAT32_TIES) == 0):
                prefix = round_sum(total, errors)
        if state[0] != 0.0:
            prefix = decide(state, 1.0)
            if prefix != prefix:
                if deposited == 0:
                    load_start(words, start, lines)
                while deposited <= row:
                    deposit((words, 1, low, high, words), np.float64(values[deposited * lines.inner]), 0)
                    deposited += 1
                    if (deposited & _CARRY_MASK) == 0:
                        carry(words, count)
                prefix, state = exact_prefix(words, copy)
        return prefix, state, deposited

    def scan_stretch(out: Pointer, values: Pointer, start: Pointer, lines: _Lines, length: int) -> None:
        line = values, start, private(np.int64, MOST_WORDS), private(np.int64, MOST_WORDS)
        progress = 0.0, _first_state(line[3], start, lines), np.int64(0)
        for row in range(length):
            progress = advance(progress, values[row * lines.inner], row, line, lines)
            out[row * lines.inner] = progress[0]

    def scan_tiles(out: Pointer, values: Pointer, starts: Pointer, lines: _Lines) -> None:
        """For a GPU and contiguous lines: a warp loads and stores its stretches together, through shared memory."""
        in_block = team() % _WARPS * WARP
        tile, places = (
            scratch(np.float64, _TILE_SIZE) + in_block * (_TILE + 1),
            scratch(np.int64, _PLACES) + 2 * in_block,
        )
        jobs, words, copy = lines.outer * lines.stretches, private(np.int64, MOST_WORDS), private(np.int64, MOST_WORDS)
        for first in range(team() * WARP, jobs, teams() * WARP):
            job = min(first + lane(), jobs - 1)
            skipped = job % lines.stretches * lines.stretch
            offset, length = job // lines.stretches * lines.depth + skipped, min(lines.stretch, lines.depth - skipped)
            places[2 * lane()], places[2 * lane() + 1] = offset, length if first + lane() < jobs else 0
            line = values + offset, starts + job * (COUNTERS + lines.high - lines.low), words, copy
            progress = 0.0, _first_state(copy, line[1], lines), np.int64(0)
            column, own = lane() & (_TILE - 1), tile + lane() * (_TILE + 1)
            for row in range(0, lines.stretch, _TILE):
                sync_team()
                for turn in range(_TILE):
                    other = 2 * turn + (lane() >> 4)
                    if row + column < places[2 * other + 1]:
                        tile[other * (_TILE + 1) + column] = values[places[2 * other] + row + column]
                sync_team()
                for index in range(min(_TILE, places[2 * lane() + 1] - row)):
                    progress = advance(progress, own[index], row + index, line, lines)
                    own[index] = progress[0]
                sync_team()
                for turn in range(_TILE):
                    other = 2 * turn + (lane() >> 4)
                    if row + column < places[2 * other + 1]:
                        out[places[2 * other] + row + column] = tile[other * (_TILE + 1) + column]
            sync_team()

    def scan(out: Pointer, values: Pointer, starts: Pointer, lines: _Lines) -> None:
        for job in range(team() * lanes() + lane(), lines.outer * lines.stretches * lines.inner, teams() * lanes()):
            column, stretch = job % lines.inner, job // lines.inner
            row = stretch % lines.stretches * lines.stretch
            offset = (stretch // lines.stretches * lines.depth + row) * lines.inner + column
            start = starts + job * (COUNTERS + lines.high - lines.low)
            scan_stretch(out + offset, values + offset, start, lines, min(lines.stretch, lines.depth - row))

    def scan_rows(out: Pointer, values: Pointer, starts: Pointer, lines: _Lines) -> None:
        """For a CPU: neighbouring lines advance together, and any that lose something are redone one by one."""
        wide_vectors()
        lost, totals, errors = (
            private(np.float64, _COLUMNS),
            private(np.float64, _COLUMNS),
            private(np.float64, _COLUMNS),
        )
        copy, words = private(np.int64, MOST_WORDS), COUNTERS + lines.high - lines.low
        for outer in range(lines.outer):
            for first in range(0, lines.inner, _COLUMNS):
                width, offset = min(_COLUMNS, lines.inner - first), outer * lines.depth * lines.inner + first
                start = starts + (outer * lines.inner + first) * words
                for column in range(width):
                    lost[column], totals[column], errors[column], _, _ = _first_state(
                        copy, start + column * words, lines
                    )
                for row in range(offset, offset + lines.depth * lines.inner, lines.inner):
                    for column in range(width):
                        total, error, missed = add_to_levels(
                            totals[column], errors[column], np.float64(values[row + column])
                        )
                        lost[column], totals[column], errors[column] = lost[column] + missed, total, error
                        out[row + column] = round_sum(total, error)
                for column in range(width):
                    if lost[column] != 0.0:
                        scan_stretch(
                            out + (offset + column),
                            values + (offset + column),
                            start + column * words,
                            lines,
                            lines.depth,
                        )

    return Kernel(
        {"lines": scan, "rows": scan_rows, "tiles": scan_tiles}[walk], loaded_as(dtype), source, INT64, _Lines
    )


def exact_cumsum(array: Array, axis: int, dtype: np.dtype, earlier: Callable[[Tally], Tally] | None = None) -> Array:
    """The running sums of real floats. `earlier` turns each line's total into the sum of all that precedes it."""
    backend, source = backend_of(array), loaded_as(array.dtype)
    xp = backend.xp
    outer, depth, inner = prod(array.shape[:axis]), array.shape[axis], prod(array.shape[axis + 1 :])
    values = contiguous(array, source).reshape(outer, depth, inner)
    # Long lines are cut into stretches, until each thread has one.
    stretch = max(_SHORTEST_STRETCH, min(ceil_div(values.size, backend.busy_threads), depth))
    stretches = max(ceil_div(depth, stretch), 1)
    summing = ExactSum(elements(source), dtype, (1,))
    starts = earlier(summing.absorb([values], full=False)) if earlier else None
    if stretches > 1 and values.size:
        # The last stretch precedes none, so all that count are whole.
        whole = values[:, : (stretches - 1) * stretch].reshape(outer, stretches - 1, stretch, inner)
        totals = ExactSum(elements(source), dtype, (2,)).absorb([whole], full=False)
        window = totals.window.union(starts.window) if starts else totals.window
        words = xp.zeros((outer, stretches, inner, window.words), np.int64)
        words[:, 1:] = totals.widened(window).words.reshape(outer, -1, inner, window.words)
        if starts:
            words[:, 0] = starts.widened(window).words.reshape(outer, inner, -1)
        starts = Tally(xp.ascontiguousarray(words.cumsum(axis=1)), window)
    out = xp.empty(values.shape, loaded_as(dtype))
    if backend.is_gpu:
        walk = "tiles" if inner == 1 else "lines"
    else:
        walk = "rows" if inner >= 8 else "lines"
    lines = _Lines(outer, depth, inner, stretch, stretches, *(starts.window if starts else (0, 0)))
    scan_kernel(source, dtype, walk).run(
        ceil_div(outer * stretches * inner, WARP), out, values, starts.words if starts else out, lines
    )
    with np.errstate(over="ignore"):
        return out.astype(dtype, copy=False).reshape(array.shape)
