"""A hash of values and their global positions that adds up over blocks."""

from __future__ import annotations

from functools import cache

import numpy as np

from .compiler import Kernel
from .devices import Array, as_real, module_of
from .intrinsics import Number, Pointer, accumulate, lane, lanes, team, teams, wide_vectors
from .runs import Runs, locate, runs_of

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

    def hash_all(total: Pointer, words: Pointer, starts: Pointer, runs: Runs, largest: Number) -> None:
        wide_vectors()
        own = np.uint64(0)
        for job in range(team(), runs.runs * runs.stretches, teams()):
            offset, first, count = locate(runs, starts, job)
            for index in range(lane(), count, lanes()):
                bits = np.uint64(words[offset + index])
                bits = magnitude if (bits & magnitude) > largest else bits
                own += mix(bits + np.uint64(first + index + 1) * GOLDEN)
        accumulate(total, own)

    return Kernel(hash_all, _UINT64, word, np.dtype(np.int64), Runs, np.uint64)


def block_hash(block: Array, shape: tuple[int, ...], box: tuple[slice, ...]) -> int:
    """The block's share of the hash, modulo 2^64. All NaNs count as one value."""
    xp = module_of(block)
    block = xp.asarray(block, block.dtype.newbyteorder("="), order="C")
    if block.dtype.kind == "c":
        block, shape, box = as_real(block), (*shape, 2), (*box, slice(0, 2))
    word = np.dtype(f"u{block.itemsize}")
    largest = np.array(np.inf, block.dtype).view(word) if block.dtype.kind == "f" else np.iinfo(word).max
    runs, starts = runs_of(shape, box, xp)
    total = xp.zeros(1, _UINT64)
    hash_kernel(word).run(
        min(runs.jobs, 8192), total, block, block if starts is None else starts, runs, np.uint64(largest)
    )
    return int(total[0])
