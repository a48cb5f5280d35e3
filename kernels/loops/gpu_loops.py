"""The GPU's loops around a fold. Each thread keeps one state in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, backend_for, backend_of
from ..backend.formats import INT64
from ..compiler.intrinsics import (
    BLOCK,
    WARP,
    Number,
    Pointer,
    accumulate,
    block,
    load_vector,
    scratch,
    sync_block,
    thread,
)
from ..compiler.kernel import Kernel
from ..floats.cascade import Cascade
from ..floats.digits import COUNTERS, DIGIT_MASK, Sink, Window, deposit
from .fold import Finish, Fold, FoldLaunch, State, Term, state_memory
from .tiling import Tiling, for_gpu

_BATCH_BYTES = 128
# So many blocks fit on a multiprocessor at once, with 64 registers a thread.
_RESIDENT_BLOCKS = 4


def _tiled(loops: Tiling, widest: int, split_depth: bool) -> Tiling:
    multiprocessors = backend_for("cuda").xp.cuda.Device().attributes["MultiProcessorCount"]
    return for_gpu(loops, widest, _RESIDENT_BLOCKS * multiprocessors if split_depth else 0)


def _place(tiling: Tiling) -> tuple[int, int, int, int]:
    """This thread's column and way, and its block's first output and chunk."""
    index, width, ways = np.uint32(thread()), np.uint32(tiling.width), np.uint32(tiling.ways)
    column = index // ways if tiling.along_depth else index % width
    way = index % ways if tiling.along_depth else index // width
    tiles = np.uint32((tiling.outer * tiling.inner + tiling.width - 1) // tiling.width)
    first = np.int64(np.uint32(block()) % tiles) * tiling.width
    return np.int64(column), np.int64(way), first, np.int64(np.uint32(block()) // tiles)


def _stretch(a: Pointer, b: Pointer, tiling: Tiling, span: int) -> tuple[Pointer, Pointer, int, int]:
    """This thread's first element of each operand, its row, and where its rows end."""
    column, way, first, chunk = _place(tiling)
    output = first + column
    outer = output // tiling.inner if tiling.outer > 1 else 0
    inner = output - outer * tiling.inner
    row = chunk * tiling.chunk + way * span
    busy = column < tiling.width and way < tiling.ways and output < tiling.outer * tiling.inner
    return (
        a + (outer * tiling.a_outer + row * tiling.a_depth + inner * tiling.a_inner),
        b + (outer * tiling.b_outer + row * tiling.b_depth + inner * tiling.b_inner),
        row,
        min((chunk + 1) * tiling.chunk, tiling.depth) if busy else 0,
    )


class Reading(NamedTuple):
    """A thread takes `span` consecutive elements in a turn. If that is several, one load gets them."""

    span: int = 1
    b_is_fixed: bool = False


def _reading_for(a: Array, b: Array, tiling: Tiling) -> Reading:
    span, address = 16 // a.itemsize, backend_of(a).address
    if span not in (2, 4) or not tiling.along_depth or a.dtype != b.dtype or a.dtype.kind == "c":
        return Reading()
    if tiling.a_depth != 1 or address(a) % 16 or (tiling.a_outer | tiling.a_inner) % span:
        return Reading()
    if tiling.b_depth and (tiling.b_depth != 1 or address(b) % 16 or (tiling.b_outer | tiling.b_inner) % span):
        return Reading()
    return Reading(span, not tiling.b_depth)


@cache
def _batch_folding(fold: Fold, reading: Reading) -> Callable[..., tuple[State, int]]:
    step, (span, b_is_fixed) = fold.step, reading
    # Loads enough in flight to cover the memory's latency.
    turns = max(4, min(16, _BATCH_BYTES // (span * sum(dtype.itemsize for dtype in fold.operands))))

    def repeated(b: Pointer) -> tuple[Number, ...]:
        return b[0], b[0], b[0], b[0]

    load_b = repeated if b_is_fixed else load_vector

    def take_turn(state: State, a: Pointer, b: Pointer, row: int) -> State:
        if span == 1:
            state = step(state, a[0], b[0], row)
        else:
            a_span, b_span = load_vector(a), load_b(b)
            state = step(step(state, a_span[0], b_span[0], row), a_span[1], b_span[1], row + 1)
            if span == 4:
                state = step(step(state, a_span[2], b_span[2], row + 2), a_span[3], b_span[3], row + 3)
        return state

    def fold_batch(state: State, a: Pointer, b: Pointer, tiling: Tiling, row: int, stop: int) -> tuple[State, int]:
        """The state after some more of this thread's turns, and how many rows on its next one is."""
        gap = tiling.ways * span
        if row + (turns - 1) * gap + span > stop:
            if row + span <= stop:
                return take_turn(state, a, b, row), gap
            for offset in range(span - 1):
                if row + offset < stop:
                    state = step(state, a[offset], b[offset * tiling.b_depth], row + offset)
            return state, gap
        for turn in range(turns):
            state = take_turn(state, a + turn * gap * tiling.a_depth, b + turn * gap * tiling.b_depth, row + turn * gap)
        return state, turns * gap

    return fold_batch


@cache
def fold_kernel(fold: Fold, finish: Finish, reading: Reading) -> Kernel:
    """Writes one result for each chunk and output, chunk after chunk."""
    start, merge, fold_batch, write = fold.start, fold.merge, _batch_folding(fold, reading), finish.write
    span = reading.span
    load, store = state_memory(fold.planes)
    state_type, state_size = fold.state_dtype.type, fold.planes * BLOCK

    def fold_all(out: Pointer, a: Pointer, b: Pointer, tiling: Tiling, divisor: int, divisors: Pointer) -> None:
        states = scratch(state_type, state_size)
        column, way, first, chunk = _place(tiling)
        a, b, row, stop = _stretch(a, b, tiling, span)
        state = start()
        while row < stop:
            state, rows = fold_batch(state, a, b, tiling, row, stop)
            a, b, row = a + rows * tiling.a_depth, b + rows * tiling.b_depth, row + rows
        ways = tiling.ways
        while ways > 1:
            ways >>= 1
            if way >= ways:
                store(states + thread(), BLOCK, state)
            sync_block()
            if way < ways:
                state = merge(
                    state, load(states + (thread() + ways * (1 if tiling.along_depth else tiling.width)), BLOCK)
                )
            sync_block()
        outputs = tiling.outer * tiling.inner
        if way == 0 and column < tiling.width and first + column < outputs:
            write(state, out, chunk * outputs + first + column, divisor, divisors)

    return Kernel(fold_all, finish.dtype, fold.operands[0], fold.operands[-1], Tiling, int, INT64)


@cache
def absorb_kernel(term: Term, reading: Reading) -> Kernel:
    """Adds every output's terms to its wide accumulator, for tiles at most `WARP` wide."""
    start, fold_batch, span = term.fold.start, _batch_folding(term.fold, reading), reading.span
    deposit_term, paired = term.deposit, term.fold.planes == 5
    has_careful, fold_carefully = term.careful is not None, _batch_folding(term.careful or term.fold, reading)
    shared_size = term.window.words * WARP

    def deposit_cascade(sink: Sink, state: Cascade) -> None:
        deposit(sink, state[1], 0)
        deposit(sink, state[2], 0)
        if paired:
            deposit(sink, state[3], 0)
            deposit(sink, state[4], 0)

    def absorb(words: Pointer, a: Pointer, b: Pointer, tiling: Tiling, window: Window, missed: Pointer) -> None:
        # The block has an accumulator for each memory bank. A narrow tile gets several for each output.
        banks = scratch(np.int64, shared_size)
        count = COUNTERS + window.high - window.low
        for index in range(thread(), count * WARP, BLOCK):
            banks[index] = 0
        sync_block()
        column, way, first, _ = _place(tiling)
        a, b, row, stop = _stretch(a, b, tiling, span)
        copies = np.int64(np.uint32(WARP) // np.uint32(tiling.width))
        bank = column * copies + np.int64(np.uint32(way) % np.uint32(copies))
        sink = (banks + bank, WARP, window.low, window.high, missed)
        state = start()
        while row < stop:
            after, rows = fold_batch(state, a, b, tiling, row, stop)
            if has_careful:  # noqa: SIM102 (only a plain `if` is settled at compile time)
                if after[0] != 0.0:
                    after, rows = fold_carefully(state, a, b, tiling, row, stop)
            if after[0] != 0.0:
                deposit_cascade(sink, state)
                for turn in range(0, rows, tiling.ways * span):
                    for offset in range(turn, min(turn + span, stop - row)):
                        deposit_term(sink, a[offset * tiling.a_depth], b[offset * tiling.b_depth])
                after = start()
            state = after
            a, b, row = a + rows * tiling.a_depth, b + rows * tiling.b_depth, row + rows
        deposit_cascade(sink, state)
        sync_block()
        for index in range(thread(), count * tiling.width, BLOCK):
            column = np.int64(np.uint32(index) // np.uint32(count))
            word = index - column * count
            total = 0
            for copy in range(copies):
                # Each thread starts at another bank.
                total += banks[word * WARP + column * copies + np.int64(np.uint32(copy + word) % np.uint32(copies))]
            if total != 0:
                # Carrying here leaves headroom for 2^29 blocks, on all ranks together.
                target = words + ((first + column) * count + word)
                carries = word >= COUNTERS and word < count - 1
                accumulate(target, total & DIGIT_MASK if carries else total)
                if carries:
                    accumulate(target + 1, total >> 32)

    return Kernel(absorb, INT64, term.fold.operands[0], term.fold.operands[-1], Tiling, Window, INT64)


def _run_fold(
    fold: Fold, finish: Finish, out: Array, a: Array, b: Array, tiling: Tiling, divisor: int, divisors: Array
) -> bool:
    """To learn that all results are decided would mean waiting for the GPU."""
    fold_kernel(fold, finish, _reading_for(a, b, tiling)).gpu(tiling.blocks, out, a, b, tiling, divisor, divisors)
    return True


@lru_cache(maxsize=4096)
def fold_launch(fold: Fold, finish: Finish, loops: Tiling, in_parts: bool = False) -> FoldLaunch:
    tiling = _tiled(loops, BLOCK, split_depth=in_parts)
    return FoldLaunch(partial(_run_fold, fold, finish), tiling, tiling.chunks)


def _run_absorb(term: Term, words: Array, a: Array, b: Array, tiling: Tiling, window: Window, missed: Array) -> None:
    absorb_kernel(term, _reading_for(a, b, tiling)).gpu(tiling.blocks, words, a, b, tiling, window, missed)


@lru_cache(maxsize=4096)
def absorb_launch(term: Term, loops: Tiling) -> FoldLaunch:
    return FoldLaunch(partial(_run_absorb, term), _tiled(loops, WARP, split_depth=True))
