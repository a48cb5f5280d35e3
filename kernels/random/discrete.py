"""Poisson and binomial values, and permutations, each a pure function of the key and the element's index."""

from __future__ import annotations

import math

import numpy as np

from ..compiler.intrinsics import bit_length, fabs, floor, sqrt
from ..loops.mapping import run_map
from ..math.exponentials import exp, log, log1p
from ..reduce.fingerprint import GOLDEN, mix
from .philox import Key, call_words, joined
from .samplers import uniforms64

# From this mean on, rejection is quicker than a search from zero.
_SMALL_MEAN = 10.0
_TWO_PI = 2 * math.pi
_FEISTEL_ROUNDS, _STEPS_IN_BULK = 8, 5
# A Feistel network on fewer bits would need many more rounds.
_FEWEST_BITS = 8


def _log_poisson(k: float, mean: float) -> float:
    """The logarithm of a Poisson probability, in a form with no large terms that cancel."""
    if k < 16.0:
        factorial = 1.0
        for factor in range(2, np.int64(k) + 1):
            factorial *= np.float64(factor)
        return k * log(mean) - mean - log(factorial)
    z = 1.0 / (k * k)
    stirling = (1.0 / 12.0 - z * (1.0 / 360.0 - z * (1.0 / 1260.0 - z / 1680.0))) / k
    return k * log1p((mean - k) / k) + (k - mean) - 0.5 * log(_TWO_PI * k) - stirling


def _searched(key: Key, index: int, first: float, a: float, b: float) -> int:
    """Inverts a distribution with `P(0) = first` and `P(k) = P(k - 1) (a / k - b)`."""
    attempt = 0
    k = -1
    # Rounding leaves the probabilities a little short of 1, and a value in that gap tries again.
    while k < 0:
        rest, probability, k = uniforms64(call_words(key, index, attempt))[0], first, 0
        while k >= 0 and rest >= probability:
            rest -= probability
            probability *= a / np.float64(k + 1) - b
            k = k + 1 if probability > 2.0**-80 else -1
        attempt += 1
    return k


def _candidate(key: Key, index: int, attempt: int, a: float, b: float, centre: float) -> tuple[float, float, float]:
    """For Hormann's transformed rejection: a value, its distance from the ends, and a height in (0, 1]."""
    u, v = uniforms64(call_words(key, index, attempt))
    distance = 0.5 - fabs(u - 0.5)
    return floor((2.0 * a / distance + b) * (u - 0.5) + centre), distance, 1.0 - v


def poisson(key: Key, index: int, mean: float) -> int:
    if mean < _SMALL_MEAN:
        return _searched(key, index, exp(-mean), mean, 0.0)
    # PTRS (Hormann, 1993).
    b = 0.931 + 2.53 * sqrt(mean)
    a = 0.02483 * b - 0.059
    attempt = 0
    k = -1.0
    while k < 0.0:
        k, distance, height = _candidate(key, index, attempt, a, b, mean + 0.43)
        if k >= 0.0 and (distance < 0.07 or height > 0.9277 - 3.6224 / (b - 2.0)):
            bound = height * (1.1239 + 1.1328 / (b - 3.4)) / (a / (distance * distance) + b)
            k = k if log(bound) <= _log_poisson(k, mean) else -1.0
        attempt += 1
    return np.int64(k)


def _log_binomial(k: float, n: float, p: float) -> float:
    """Up to a constant."""
    return _log_poisson(k, n * p) + _log_poisson(n - k, n - n * p)


def _rare_binomial(key: Key, index: int, n: float, p: float) -> int:
    if n * p < _SMALL_MEAN:
        odds = p / (1.0 - p)
        return min(_searched(key, index, exp(n * log1p(-p)), (n + 1.0) * odds, odds), np.int64(n))
    # BTRS (Hormann, 1993).
    spread = sqrt(n * p * (1.0 - p))
    b = 1.15 + 2.53 * spread
    a = 0.0248 * b + 0.01 * p - 0.0873
    attempt = 0
    k = -1.0
    while k < 0.0:
        k, distance, height = _candidate(key, index, attempt, a, b, n * p + 0.5)
        k = -1.0 if k > n else k
        if k >= 0.0 and (distance < 0.07 or height > 0.92 - 4.2 / b):
            bound = height * (2.83 + 5.1 / b) * spread / (a / (distance * distance) + b)
            k = k if log(bound) <= _log_binomial(k, n, p) - _log_binomial(floor((n + 1.0) * p), n, p) else -1.0
        attempt += 1
    return np.int64(k)


def binomial(key: Key, index: int, n: int, p: float) -> int:
    rare = _rare_binomial(key, index, np.float64(n), min(p, 1.0 - p))
    return rare if p <= 0.5 else n - rare


def scrambled(key: Key, index: int, length: int) -> int:
    """A keyed Feistel network, which permutes the numbers below a power of two that is at least `length`."""
    words, bits = call_words(key, 0, 0), max(bit_length(length - 1), _FEWEST_BITS)
    low_bits = np.uint64(bits >> 1)
    low_mask, high_mask = np.uint64((1 << (bits >> 1)) - 1), np.uint64((1 << (bits - (bits >> 1))) - 1)
    low, high = np.uint64(index) & low_mask, np.uint64(index) >> low_bits
    first, second = joined(words[0], words[1]), joined(words[2], words[3])
    for _ in range(_FEISTEL_ROUNDS):
        high = (high + mix(low + first)) & high_mask
        low = (low + mix(high + second)) & low_mask
        first, second = first + GOLDEN, second + GOLDEN
    return np.int64((high << low_bits) | low)


def permuted(key: Key, index: int, length: int) -> int:
    """Scrambles until the result is below `length`."""
    result = scrambled(key, index, length)
    while result >= length:
        result = scrambled(key, result, length)
    return result


def walk_into_range(key: Key, values: np.ndarray, length: int) -> None:
    """Turns `scrambled` values into `permuted` ones. A CPU vectorises one step for many, but not a loop for each."""
    flat, steps = values.reshape(-1), 0
    outside = np.flatnonzero(flat >= length)
    while len(outside):
        walked, steps = flat[outside], steps + 1
        run_map(
            scrambled if steps < _STEPS_IN_BULK else permuted, [walked], [key, walked, np.int64(length)], in_place=True
        )
        flat[outside] = walked
        outside = outside[walked >= length]
