"""A hash of values and their global positions that adds up over blocks."""

from __future__ import annotations

from functools import cache
from math import prod

import numpy as np

from ..backend.devices import Array, as_real, module_of
from ..backend.formats import INT64, format_of
from ..compiler.intrinsics import Number, Pointer, accumulate, lane, lanes, team, teams, wide_vectors
from ..compiler.kernel import Kernel
from ..loops.runs import Runs, locate, runs_of

_UINT64 = np.dtype(np.uint64)
# The constants of SplitMix64 (Steele, Lea and Flood, 2014).
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)


def mix(word: Number) -> Number:
    word = (word ^ (word >> np.uint64(30))) * _FIRST
    word = (word ^ (word >> np.uint64(27))) * _SECOND
    return word ^ (word >> np.uint64(31))


@cache
def hash_kernel(word: np.dtype) -> Kernel:
    magnitude = np.uint64(np.iinfo(word).max >> 1)

    def hash_all(total: Pointer, words: Pointer, starts: Pointer, runs: Runs, largest: Number, step: Number) -> None:
        wide_vectors()
        own = np.uint64(0)
        for job in range(team(), runs.runs * runs.stretches, teams()):
            offset, first, count = locate(runs, starts, job)
            for index in range(lane(), count, lanes()):
                bits = np.uint64(words[offset + index])
                bits = magnitude if (bits & magnitude) > largest else bits
                own += mix(bits + np.uint64(first + index) * step + GOLDEN)
        accumulate(total, own)

    return Kernel(hash_all, _UINT64, word, INT64, Runs, np.uint64, np.uint64)


@cache
def _word_format(dtype: np.dtype) -> tuple[Kernel, Number]:
    word = np.dtype(f"u{dtype.itemsize}")
    return hash_kernel(word), np.uint64(format_of(dtype).infinity_bits if dtype.kind == "f" else np.iinfo(word).max)


def _hashed(block: Array, runs: Runs, starts: Array | None, step: Number) -> int:
    xp, dtype = module_of(block), block.dtype.newbyteorder("=")
    block, total = xp.asarray(block, dtype, order="C"), xp.zeros(1, _UINT64)
    kernel, largest = _word_format(dtype)
    kernel.run(min(runs.jobs, 8192), total, block, block if starts is None else starts, runs, largest, step)
    return int(total[0])


def block_hash(block: Array, shape: tuple[int, ...], box: tuple[slice, ...], in_order: bool = True) -> int:
    """The block's share of the hash, modulo 2^64. All NaNs count as one value. Checkpoints store this hash."""
    if block.dtype.kind == "c":
        block, shape, box = as_real(block), (*shape, 2), (*box, slice(0, 2))
    return _hashed(block, *runs_of(shape, box, module_of(block)), GOLDEN if in_order else np.uint64(0))


def rows_hash(rows: Array, ids: Array) -> int:
    """As `block_hash`, for whole rows that sit at the positions `ids`."""
    rows = as_real(rows) if rows.dtype.kind == "c" else rows
    length = prod(rows.shape[1:])
    starts = ids.astype(np.int64) * length
    runs = Runs(len(rows), length, int(starts[0]) if len(rows) == 1 else 0, max(length, 1), 1)
    return _hashed(rows, runs, starts, GOLDEN)
