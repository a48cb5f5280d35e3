"""The GPU's loops around a fold. Each thread keeps one state in registers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .cascade import Cascade
from .compiler import Kernel
from .digits import COUNTERS, DIGIT_MASK, Sink, Window, deposit
from .fold import Finish, Fold, state_memory
from .intrinsics import BLOCK, WARP, Pointer, accumulate, block, scratch, sync_block, thread
from .terms import Term
from .tiling import Tiling

_INT64 = np.dtype(np.int64)


def _place(tiling: Tiling) -> tuple[int, int, int, int]:
    """This thread's column and way, and its block's first output and chunk."""
    index, width, ways = np.uint32(thread()), np.uint32(tiling.width), np.uint32(tiling.ways)
    column = index // ways if tiling.along_depth else index % width
    way = index % ways if tiling.along_depth else index // width
    tiles = np.uint32((tiling.outer * tiling.inner + tiling.width - 1) // tiling.width)
    first = np.int64(np.uint32(block()) % tiles) * tiling.width
    return np.int64(column), np.int64(way), first, np.int64(np.uint32(block()) // tiles)


def _stretch(
    a: Pointer, b: Pointer, tiling: Tiling, column: int, way: int, first: int, chunk: int
) -> tuple[Pointer, Pointer, int, int]:
    """This thread's first element of each operand, its row, and where its rows end."""
    output = first + column
    outer = output // tiling.inner if tiling.outer > 1 else 0
    inner = output - outer * tiling.inner
    row = chunk * tiling.chunk + way
    busy = column < tiling.width and way < tiling.ways and output < tiling.outer * tiling.inner
    return (
        a + (outer * tiling.a_outer + row * tiling.a_depth + inner * tiling.a_inner),
        b + (outer * tiling.b_outer + row * tiling.b_depth + inner * tiling.b_inner),
        row,
        min((chunk + 1) * tiling.chunk, tiling.depth) if busy else 0,
    )


@cache
def _batch_folding(fold: Fold) -> Callable[..., Any]:
    step = fold.step
    # Loads enough in flight to cover the memory's latency.
    steps = max(4, min(16, 64 // sum(dtype.itemsize for dtype in fold.operands)))

    def fold_batch(state: Any, a: Pointer, b: Pointer, tiling: Tiling, row: int, stop: int) -> tuple[Any, int]:
        """The state after some more of this thread's elements, and how many those were."""
        a_gap, b_gap = tiling.ways * tiling.a_depth, tiling.ways * tiling.b_depth
        if row + (steps - 1) * tiling.ways >= stop:
            return step(state, a[0], b[0], row), 1
        for turn in range(steps):
            state = step(state, a[turn * a_gap], b[turn * b_gap], row + turn * tiling.ways)
        return state, steps

    return fold_batch


@cache
def fold_kernel(fold: Fold, finish: Finish) -> Kernel:
    """Writes one result for each chunk and output, chunk after chunk."""
    start, merge, fold_batch, write = fold.start, fold.merge, _batch_folding(fold), finish.write
    load, store = state_memory(fold.planes)
    state_type, state_size = fold.state_dtype.type, fold.planes * BLOCK

    def fold_all(out: Pointer, a: Pointer, b: Pointer, tiling: Tiling, divisor: int, divisors: Pointer) -> None:
        states = scratch(state_type, state_size)
        column, way, first, chunk = _place(tiling)
        a, b, row, stop = _stretch(a, b, tiling, column, way, first, chunk)
        state = start()
        while row < stop:
            state, taken = fold_batch(state, a, b, tiling, row, stop)
            rows = taken * tiling.ways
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

    return Kernel(fold_all, finish.dtype, fold.operands[0], fold.operands[-1], Tiling, int, _INT64)


@cache
def absorb_kernel(term: Term) -> Kernel:
    """Adds every output's terms to its wide accumulator, for tiles at most `WARP` wide."""
    start, fold_batch, deposit_term, paired = (term.fold.start, _batch_folding(term.fold), term.deposit, term.paired)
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
        column, way, first, chunk = _place(tiling)
        a, b, row, stop = _stretch(a, b, tiling, column, way, first, chunk)
        copies = np.int64(np.uint32(WARP) // np.uint32(tiling.width))
        bank = column * copies + np.int64(np.uint32(way) % np.uint32(copies))
        sink = (banks + bank, WARP, window.low, window.high, missed)
        state = start()
        while row < stop:
            after, taken = fold_batch(state, a, b, tiling, row, stop)
            rows = taken * tiling.ways
            if after[0] != 0.0:
                deposit_cascade(sink, state)
                for offset in range(0, rows, tiling.ways):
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
                total += banks[word * WARP + column * copies + copy]
            if total != 0:
                # Carrying here leaves headroom for 2^29 blocks, on all ranks together.
                target = words + ((first + column) * count + word)
                carries = word >= COUNTERS and word < count - 1
                accumulate(target, total & DIGIT_MASK if carries else total)
                if carries:
                    accumulate(target + 1, total >> 32)

    return Kernel(absorb, _INT64, term.fold.operands[0], term.fold.operands[-1], Tiling, Window, _INT64)
