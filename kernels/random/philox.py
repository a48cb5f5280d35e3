"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the floats made from its words."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..compiler.intrinsics import Number, float_from, wide_product

# Each 32-bit word sits in a uint64, where a CPU multiplies a whole vector of them in one instruction.
Words = tuple[Number, Number, Number, Number]

_LOW = np.uint64(0xFFFFFFFF)
_HALF = np.uint64(32)
_MULTIPLIER_0, _MULTIPLIER_1 = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEP_0, _KEY_STEP_1 = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)

_FLOAT32_STEP = np.float32(2.0**-24)
_WORD_STEP, _HALF_WORD_STEP = np.float32(2.0**-32), np.float32(2.0**-33)


def philox(key: Number, position: Number, subsequence: Number) -> Words:
    """The four words for a counter of (position, subsequence). All three are uint64."""
    key0, key1 = key, key >> _HALF
    x0, x1, x2, x3 = position, position >> _HALF, subsequence, subsequence >> _HALF
    # Only the low half of each variable counts.
    for _ in range(10):
        first, second = wide_product(x0, _MULTIPLIER_0), wide_product(x2, _MULTIPLIER_1)
        x0, x1, x2, x3 = (second >> _HALF) ^ x1 ^ key0, second, (first >> _HALF) ^ x3 ^ key1, first
        key0, key1 = key0 + _KEY_STEP_0, key1 + _KEY_STEP_1
    return x0 & _LOW, x1 & _LOW, x2 & _LOW, x3 & _LOW


class Key(NamedTuple):
    """Where a draw starts, for `uniform_at` and its relatives. Get one from `Generator.key`.

    It is a tuple of five 64-bit integers in two's complement, so that any compiled code can take it.

    Parameters
    ----------
    seed : int
        The generator's seed.
    position : int
        The generator's position when the key was made.
    domain : int
        The high half of every subsequence number, already shifted.
    subsequences : int
        How many subsequences the generator's grid has.
    reciprocal : int
        The bits of the double `1 / subsequences`.

    Examples
    --------
    >>> rng = spmd.random.Generator(7)
    >>> first, second = rng.key(100), rng.key(100)
    >>> first.seed, first.position, second.position
    (7, 0, 1)
    """

    # Kernels read these by index, since a user's may hold the key as an array.

    seed: int
    position: int
    domain: int
    subsequences: int
    reciprocal: int


def words_of(key: Key, advance: int, subsequence: int, draw: int) -> Words:
    """A draw number's low byte goes beside the domain, and the rest far ahead of any position in use."""
    position = np.uint64(key[1]) + np.uint64(advance) + (np.uint64(draw >> 8) << np.uint64(40))
    return philox(
        np.uint64(key[0]), position, np.uint64(key[2] | ((draw & 255) << 32) | np.int64(np.uint32(subsequence)))
    )


def advance_of(key: Key, call: int) -> int:
    """`call // subsequences` by way of doubles, which is quicker, and exact after one correction below 2^53."""
    advance = np.int64(np.float64(call) * float_from(key[4]))
    rest = call - advance * key[3]
    return advance + np.int64(rest >= key[3]) - np.int64(rest < 0)


def call_words(key: Key, call: int, draw: int) -> Words:
    advance = advance_of(key, np.int64(call))
    return words_of(key, advance, np.int64(call) - advance * key[3], np.int64(draw))


def joined(low: Number, high: Number) -> Number:
    return (high << _HALF) | low


def unit_float32(word: Number) -> Number:
    """The top 24 bits, as a multiple of 2^-24 in [0, 1)."""
    return np.float32(np.int32(word >> np.uint64(8))) * _FLOAT32_STEP


def unit_float64(low: Number, high: Number) -> float:
    """The top 53 bits of two words, as a multiple of 2^-53 in [0, 1)."""
    return np.float64(np.int64(joined(low, high) >> np.uint64(11))) * 2.0**-53


def strided_float32(word: Number) -> Number:
    """The float that cuRAND makes of a word, with 1 mapped to 0 as in PyTorch and Paddle."""
    value = np.float32(np.uint32(word)) * _WORD_STEP + _HALF_WORD_STEP
    return np.float32(0) if value == np.float32(1) else value
