"""Kernels that turn cascades and wide accumulators into rounded results."""

from __future__ import annotations

from enum import IntEnum, auto
from functools import cache

import numpy as np

from ..backend.formats import INT64, loaded_as
from ..compiler.intrinsics import (
    BLOCK,
    WARP,
    Pointer,
    ballot,
    bit_length,
    lane,
    lanes,
    private,
    scratch,
    sync_team,
    team,
    teams,
)
from ..compiler.kernel import Kernel
from ..floats.cascade import Cascade, deciding
from ..floats.digits import COUNTERS, MOST_WORDS, Window, carry, rounding
from ..loops.fold import Finish, Term
from ..loops.operands import EACH_ITS_OWN
from ..loops.tiling import Tiling

_ROWS_BETWEEN_CARRIES = 1 << 24


class Division(IntEnum):
    NONE = auto()
    #: One divisor for all outputs, or one for each.
    SAME = auto()
    EACH = auto()


@cache
def cascade_finish(dtype: np.dtype, paired: bool, division: Division) -> Finish:
    """Writes NaN where the cascade does not decide the result."""
    decide, has_divisors = deciding(dtype, paired, division is not Division.NONE), division is Division.EACH

    def write(state: Cascade, out: Pointer, index: int, divisor: int, divisors: Pointer) -> bool:
        own = divisor
        if has_divisors:
            own = max(divisors[index], 0)
        result = decide(state, np.float64(own))
        out[index] = result
        return result != result

    return Finish(loaded_as(dtype), write)


def _divisor_of(divisor: int, divisors: Pointer, index: int) -> int:
    """Rounding a wide accumulator takes so long that sums and means can share its kernels."""
    return divisors[index] if divisor == EACH_ITS_OWN else divisor


@cache
def redo_kernel(term: Term, dtype: np.dtype) -> Kernel:
    """Replaces each NaN in `out` by that output's result from a wide accumulator. A team shares the work."""
    round_words, deposit_term = rounding(dtype), term.deposit
    low, high, count = term.window.low, term.window.high, term.window.words
    teams_in_block = BLOCK // WARP
    size = teams_in_block * count

    def add_up(words: Pointer, a: Pointer, b: Pointer, tiling: Tiling) -> None:
        for index in range(lane(), count, lanes()):
            words[index] = 0
        sync_team()
        row = 0
        is_nan = False
        while row < tiling.depth and not is_nan:
            own = row + lane()
            if own < tiling.depth:
                # The term's own window misses nothing, so the report is never written.
                deposit_term((words, 1, low, high, words), a[own * tiling.a_depth], b[own * tiling.b_depth])
            row += lanes()
            sync_team()
            is_nan = words[0] != 0 and words[1] != 0
            if row & (_ROWS_BETWEEN_CARRIES - 1) == 0 and lane() == 0:
                carry(words, count)
            sync_team()

    def redo(out: Pointer, a: Pointer, b: Pointer, tiling: Tiling, divisor: int, divisors: Pointer) -> None:
        words = scratch(np.int64, size) + team() % teams_in_block * count
        outputs = tiling.outer * tiling.inner
        for first in range(team() * lanes(), outputs, teams() * lanes()):
            own = min(first + lane(), outputs - 1)
            waiting = ballot(first + lane() < outputs and out[own] != out[own])
            while waiting != 0:
                highest = bit_length(waiting) - 1
                waiting -= 1 << highest
                output = first + highest
                outer, inner = output // tiling.inner, output % tiling.inner
                a_row = a + (outer * tiling.a_outer + inner * tiling.a_inner)
                add_up(words, a_row, b + (outer * tiling.b_outer + inner * tiling.b_inner), tiling)
                if lane() == 0:
                    out[output] = round_words(words, low, high, _divisor_of(divisor, divisors, output))
                sync_team()

    return Kernel(redo, loaded_as(dtype), term.fold.operands[0], term.fold.operands[-1], Tiling, int, INT64)


@cache
def round_kernel(dtype: np.dtype) -> Kernel:
    """Rounds one wide accumulator for each output."""
    round_words = rounding(dtype)

    def round_all(out: Pointer, words: Pointer, outputs: int, window: Window, divisor: int, divisors: Pointer) -> None:
        count = COUNTERS + window.high - window.low
        own = private(np.int64, MOST_WORDS)
        for output in range(team() * lanes() + lane(), outputs, teams() * lanes()):
            row = words + output * count
            # Most digits are zero. Two more above those that are not leave room for carries.
            first, last = count - 1, COUNTERS
            for index in range(COUNTERS, count):
                first, last = min(first, index if row[index] else count), max(last, index if row[index] else 0)
            length = max(min(last + 3, count) - first, 1)
            own[0], own[1] = row[0], row[1]
            for index in range(length):
                own[COUNTERS + index] = row[first + index]
            low = window.low + first - COUNTERS
            out[output] = round_words(own, low, low + length, _divisor_of(divisor, divisors, output))

    return Kernel(round_all, loaded_as(dtype), INT64, int, Window, int, INT64)
