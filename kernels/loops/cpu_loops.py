"""The CPU's loops around a fold. States lie side by side in memory, so that LLVM vectorises across them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from ..backend.formats import FRACTION_MASK, IMPLICIT_BIT, INT64
from ..compiler.intrinsics import Pointer, bit_length, bits_of, scratch, wide_vectors
from ..compiler.kernel import Kernel
from ..floats.digits import COUNTERS, Sink, Window, carry, deposit, deposit_integer
from .fold import Finish, Fold, FoldLaunch, Term, state_memory
from .tiling import CPU_LANES, Tiling, for_cpu

# Not a multiple of 4 KiB, where loads would wait for stores to another plane.
_PITCH = CPU_LANES + 8
_STEPS = 8
_STAGED = _STEPS * _PITCH

_SHORT_DEPTH, _MANY_OUTPUTS = 8, 4096

_EXPONENT_SLOTS = 4096
_ALWAYS_FULL = -(1 << 63)
_LONGEST_SKIP = 64
_CAREFUL_CHUNKS = 8
_ROWS_BETWEEN_CARRIES = 1 << 28


def _stage(buffer: Pointer, source: Pointer, rows: int, width: int, row_stride: int, stride: int) -> None:
    if width > 8 and stride == 0:
        for row in range(rows):
            value = source[row * row_stride]
            for column in range(width):
                buffer[row * width + column] = value
        return
    # The inner loop goes along rows, unless they are short.
    lines, line_gap, line_stride, length, gap, step = rows, width, row_stride, width, 1, stride
    if width <= 8:
        lines, line_gap, line_stride, length, gap, step = width, 1, stride, rows, width, row_stride
    for line in range(lines):
        for index in range(length):
            buffer[line * line_gap + index * gap] = source[line * line_stride + index * step]


def _lanes(
    buffer: Pointer, source: Pointer, row: int, rows: int, gap: int, width: int, row_stride: int, stride: int
) -> tuple[Pointer, int]:
    """Where `rows` rows lie contiguously, and how far on each next such group is if there is a `gap`."""
    if (width == 1 or stride == 1) and (rows == 1 or row_stride == width):
        return source + row * row_stride, gap * row_stride
    turns, pitch = _STEPS if gap else 1, _PITCH
    if row_stride == 0:
        # An operand that is broadcast along the depth is staged only once.
        turns, pitch = 1 if row == 0 else 0, 0
    for turn in range(turns):
        _stage(buffer + turn * _PITCH, source + (row + turn * gap) * row_stride, rows, width, row_stride, stride)
    return buffer, pitch


@cache
def _tile_folding(fold: Fold) -> Callable[..., None]:
    start, step, merge = fold.start, fold.step, fold.merge
    load, store = state_memory(fold.planes)
    binary = len(fold.operands) == 2
    a_type, b_type = fold.operands[0].type, fold.operands[-1].type

    def fold_ways(states: Pointer, a: Pointer, b: Pointer, tiling: Tiling, width: int, depth: int) -> None:
        """Leaves states with the axes (ways, width)."""
        a_buffer = scratch(a_type, _STAGED)
        b_buffer = scratch(b_type, _STAGED)
        way_of = scratch(np.int64, CPU_LANES)
        ways = tiling.ways
        for lane in range(ways * width):
            store(states + lane, _PITCH, start())
            way_of[lane] = 0 if ways == 1 else (lane if width == 1 else lane // width)
        # A pass takes a step from each eighth of the depth: plain streams, which prefetchers follow.
        eighth = depth // (_STEPS * ways) * ways
        row = 0
        while row < depth:
            rows = min(ways, depth - row)
            gap = eighth if row < eighth else 0
            a_lanes, a_gap = _lanes(a_buffer, a, row, rows, gap, width, tiling.a_depth, tiling.a_inner)
            b_lanes, b_gap = a_lanes, a_gap
            if binary:
                b_lanes, b_gap = _lanes(b_buffer, b, row, rows, gap, width, tiling.b_depth, tiling.b_inner)
            if gap:
                for lane in range(ways * width):
                    state = load(states + lane, _PITCH)
                    for turn in range(_STEPS):
                        position = row + turn * gap + way_of[lane]
                        state = step(state, a_lanes[turn * a_gap + lane], b_lanes[turn * b_gap + lane], position)
                    store(states + lane, _PITCH, state)
            else:
                for lane in range(rows * width):
                    state = step(load(states + lane, _PITCH), a_lanes[lane], b_lanes[lane], row + way_of[lane])
                    store(states + lane, _PITCH, state)
            row = _STEPS * eighth if row + rows == eighth else row + rows

    def fold_tile(states: Pointer, a: Pointer, b: Pointer, tiling: Tiling, width: int, depth: int) -> None:
        """Leaves each of `width` outputs' state in the first lanes of `states`."""
        ways = tiling.ways
        # Rows that are read one by one still merge their ways side by side, which fills vectors.
        abreast = 1 if tiling.along_depth else width
        apart = ways * width if abreast < width else 0
        column = 0
        while column < width:
            own = states + (apart + column * ways)
            fold_ways(own, a + column * tiling.a_inner, b + column * tiling.b_inner, tiling, abreast, depth)
            column += abreast
        # One flat loop transposes them, since nested ones take much longer to compile.
        shift = bit_length(ways) - 1
        for lane in range(apart):
            way, column = lane & (ways - 1), lane >> shift
            store(states + (way * width + column), _PITCH, load(states + (apart + lane), _PITCH))
        while ways > 1:
            ways >>= 1
            upper = states + ways * width
            for lane in range(ways * width):
                store(states + lane, _PITCH, merge(load(states + lane, _PITCH), load(upper + lane, _PITCH)))

    return fold_tile


@cache
def fold_kernel(fold: Fold, finish: Finish) -> Kernel:
    fold_tile, write = _tile_folding(fold), finish.write
    load, _ = state_memory(fold.planes)
    state_type, state_size = fold.state_dtype.type, fold.planes * _PITCH

    def fold_all(out: Pointer, a: Pointer, b: Pointer, tiling: Tiling, divisor: int, divisors: Pointer) -> bool:
        wide_vectors()
        states = scratch(state_type, state_size)
        undecided = False
        for outer in range(tiling.outer):
            for first in range(0, tiling.inner, tiling.width):
                width = min(tiling.width, tiling.inner - first)
                a_tile = a + (outer * tiling.a_outer + first * tiling.a_inner)
                b_tile = b + (outer * tiling.b_outer + first * tiling.b_inner)
                fold_tile(states, a_tile, b_tile, tiling, width, tiling.depth)
                output = outer * tiling.inner + first
                for lane in range(width):
                    undecided |= write(load(states + lane, _PITCH), out, output + lane, divisor, divisors)
        return undecided

    return Kernel(fold_all, finish.dtype, fold.operands[0], fold.operands[-1], Tiling, int, INT64)


@cache
def short_fold_kernel(fold: Fold, finish: Finish, depth: int, is_packed: bool) -> Kernel:
    """With so few steps a state stays in registers. Rows lie end to end if it `is_packed`, or else side by side."""
    start, step, write = fold.start, fold.step, finish.write
    lane_stride = depth if is_packed else 1

    def fold_all(out: Pointer, a: Pointer, b: Pointer, tiling: Tiling, divisor: int, divisors: Pointer) -> bool:
        wide_vectors()
        a_gap, b_gap = (1, 1) if is_packed else (tiling.a_depth, tiling.b_depth)
        undecided = False
        for outer in range(tiling.outer):
            a_rows, b_rows = a + outer * tiling.a_outer, b + outer * tiling.b_outer
            for lane in range(tiling.inner):
                state = start()
                for row in range(depth):
                    state = step(
                        state, a_rows[lane * lane_stride + row * a_gap], b_rows[lane * lane_stride + row * b_gap], row
                    )
                undecided |= write(state, out, outer * tiling.inner + lane, divisor, divisors)
        return undecided

    return Kernel(fold_all, finish.dtype, fold.operands[0], fold.operands[-1], Tiling, int, INT64)


def _kernel_for(fold: Fold, finish: Finish, loops: Tiling) -> Kernel:
    is_packed = loops.a_depth == loops.b_depth == 1 and loops.a_inner == loops.b_inner == loops.depth
    if (
        loops.depth <= _SHORT_DEPTH
        and loops.inner >= _MANY_OUTPUTS
        and (is_packed or loops.a_inner == loops.b_inner == 1)
    ):
        return short_fold_kernel(fold, finish, loops.depth, is_packed)
    return fold_kernel(fold, finish)


@lru_cache(maxsize=4096)
def fold_launch(fold: Fold, finish: Finish, loops: Tiling, in_parts: bool = False) -> FoldLaunch:
    return FoldLaunch(_kernel_for(fold, finish, loops).cpu, for_cpu(loops))


def _empty_slot(sink: Sink, table: Pointer, slot: int) -> None:
    if table[slot] > 0:
        deposit_integer(sink, table[slot], -(slot >> 11), (slot & 0x7FF) - 1075)
        table[slot] = 0


@cache
def _wide_range_depositing(term: Term) -> Callable[..., None]:
    """For terms too far apart for a cascade."""
    value, deposit_term = term.value, term.deposit

    def one_by_one(sink: Sink, a: Pointer, b: Pointer, tiling: Tiling, rows: int) -> None:
        for row in range(rows):
            deposit_term(sink, a[row * tiling.a_depth], b[row * tiling.b_depth])

    if value is None:
        return one_by_one

    def by_exponent(sink: Sink, a: Pointer, b: Pointer, tiling: Tiling, rows: int) -> None:
        """Adds the significands of equal sign and exponent as integers first, which takes one store a term."""
        if rows < 2 * _EXPONENT_SLOTS:
            one_by_one(sink, a, b, tiling, rows)
            return
        table = scratch(np.int64, _EXPONENT_SLOTS)
        for slot in range(_EXPONENT_SLOTS):
            # Zeros, subnormals, Inf and NaN have no implicit bit, so they always take the slow branch.
            table[slot] = _ALWAYS_FULL if (slot + 1) & 0x7FE == 0 else 0
        for row in range(rows):
            number = value(a[row * tiling.a_depth], b[row * tiling.b_depth])
            slot = (bits_of(number) >> 52) & 0xFFF
            total = np.uint64(table[slot]) + np.uint64((bits_of(number) & FRACTION_MASK) | IMPLICIT_BIT)
            if np.int64(total) < 0:
                _empty_slot(sink, table, slot)
                deposit(sink, number, 0)
            else:
                table[slot] = np.int64(total)
        for slot in range(_EXPONENT_SLOTS):
            _empty_slot(sink, table, slot)

    return by_exponent


def _count_failed(lost: Pointer, width: int) -> int:
    failed = 0
    for column in range(width):
        failed += lost[column] != 0.0
    return failed


@cache
def absorb_kernel(term: Term) -> Kernel:
    """Adds every output's terms to its wide accumulator."""
    fold_tile, deposit_rows = _tile_folding(term.fold), _wide_range_depositing(term)
    planes, has_careful = term.fold.planes, term.careful is not None
    fold_carefully = _tile_folding(term.careful or term.fold)
    state_size = planes * _PITCH

    def absorb_tile(sink: Sink, a: Pointer, b: Pointer, tiling: Tiling, width: int, count: int) -> None:
        words, _, low, high, missed = sink
        states = scratch(np.float64, state_size)
        row = carried_at = 0
        skip = 1
        careful_until = 0
        while row < tiling.depth:
            rows = min(tiling.chunk, tiling.depth - row)
            a_rows, b_rows = a + row * tiling.a_depth, b + row * tiling.b_depth
            failed = width
            if row >= careful_until:
                fold_tile(states, a_rows, b_rows, tiling, width, rows)
                failed = _count_failed(states, width)
            if has_careful and failed:
                careful_until = row + _CAREFUL_CHUNKS * rows if row >= careful_until else careful_until
                fold_carefully(states, a_rows, b_rows, tiling, width, rows)
                failed = _count_failed(states, width)
            # While cascades keep failing, try them ever more rarely.
            if failed == width:
                rows = min(skip * tiling.chunk, tiling.depth - row)
            skip = min(2 * skip, _LONGEST_SKIP) if failed == width else 1
            row += rows
            carrying = row == tiling.depth or row - carried_at > _ROWS_BETWEEN_CARRIES
            for column in range(width):
                own = (words + column * count, 1, low, high, missed)
                if states[column] == 0.0:
                    for plane in range(1, planes):
                        deposit(own, states[plane * _PITCH + column], 0)
                else:
                    deposit_rows(own, a_rows + column * tiling.a_inner, b_rows + column * tiling.b_inner, tiling, rows)
                if carrying:
                    carry(own[0], count)
            carried_at = row if carrying else carried_at

    def absorb(words: Pointer, a: Pointer, b: Pointer, tiling: Tiling, window: Window, missed: Pointer) -> None:
        wide_vectors()
        count = COUNTERS + window.high - window.low
        for outer in range(tiling.outer):
            for first in range(0, tiling.inner, tiling.width):
                sink = (words + (outer * tiling.inner + first) * count, 1, window.low, window.high, missed)
                a_tile = a + (outer * tiling.a_outer + first * tiling.a_inner)
                b_tile = b + (outer * tiling.b_outer + first * tiling.b_inner)
                absorb_tile(sink, a_tile, b_tile, tiling, min(tiling.width, tiling.inner - first), count)

    return Kernel(absorb, INT64, term.fold.operands[0], term.fold.operands[-1], Tiling, Window, INT64)


@lru_cache(maxsize=4096)
def absorb_launch(term: Term, loops: Tiling) -> FoldLaunch:
    return FoldLaunch(absorb_kernel(term).cpu, for_cpu(loops))
