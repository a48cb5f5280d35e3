"""The fast form of an exact sum: a few doubles, and a bound on what they lost.

Each addition's rounding error is itself a double, and goes into the next level. Errors of the last level add
up in `lost`. While that is zero the levels hold the sum exactly; otherwise they are within `2 * lost` of it.
Overflow, Inf and NaN all make `lost` NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from ..backend.formats import DOUBLE, INFINITY_BITS, NAN_BITS, SINGLE, format_of
from ..compiler.intrinsics import bits_of, copysign, difference, fabs, float_from, fma

#: Lost, sum, its errors, and the same two levels for the low halves of terms that need two doubles.
Cascade = tuple[float, float, float, float, float]

# Below this a quotient's remainder may underflow.
_TINY_TOTAL = 2.0**-800
_TINY_MARGIN = 2.0**-1000
_RELATIVE_MARGIN = 2.0**-50


def two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, difference(a, difference(total, from_b)) + difference(b, from_b)


def empty_cascade() -> Cascade:
    return 0.0, 0.0, 0.0, 0.0, 0.0


def add_to_levels(total: float, errors: float, value: float) -> tuple[float, float, float]:
    """Both levels after adding `value`, and the size of what was lost."""
    total, error = two_sum(total, value)
    errors, missed = two_sum(errors, error)
    return total, errors, fabs(missed)


def _merge_levels(total: float, errors: float, other: float, other_errors: float) -> tuple[float, float, float]:
    total, errors, lost = add_to_levels(total, errors, other)
    errors, missed = two_sum(errors, other_errors)
    return total, errors, lost + fabs(missed)


@cache
def merging(paired: bool) -> Callable[[Cascade, Cascade], Cascade]:
    def merge(a: Cascade, b: Cascade) -> Cascade:
        total, errors, lost = _merge_levels(a[1], a[2], b[1], b[2])
        if not paired:
            return a[0] + b[0] + lost, total, errors, a[3], a[4]
        low, low_errors, low_lost = _merge_levels(a[3], a[4], b[3], b[4])
        return a[0] + b[0] + lost + low_lost, total, errors, low, low_errors

    return merge


def _round_to_odd(a: float, b: float) -> float:
    """`a + b`, with an odd last bit if it is inexact, so that a second rounding to fewer bits is right."""
    total, error = two_sum(a, b)
    bits = bits_of(total)
    toward_zero = (bits ^ bits_of(error)) >> 63
    return float_from((bits + toward_zero) | 1) if fabs(error) > 0.0 else total


@cache
def sum_rounding(dtype: np.dtype) -> Callable[[float, float], float]:
    """A function that gives `a + b` rounded once to `dtype`'s precision."""
    target = format_of(dtype)
    is_double, is_single = target is DOUBLE, target is SINGLE
    least_normal, spare_bits = (1023 + target.normal_exponent) << 52, (DOUBLE.precision - target.precision) << 52

    def round_sum(a: float, b: float) -> float:
        if is_double:
            return a + b
        odd = _round_to_odd(a, b)
        if is_single:
            return np.float64(np.float32(odd))
        # Adding a number whose last place is the format's rounds there.
        shifter = 1.5 * float_from(max(bits_of(odd) & INFINITY_BITS, least_normal) + spare_bits)
        return copysign((odd + shifter) - shifter, odd)

    return round_sum


@cache
def deciding(dtype: np.dtype, paired: bool, divides: bool) -> Callable[[Cascade, float], float]:
    """A function that gives `cascade / divisor` correctly rounded, or NaN if the error bound leaves it open."""
    round_sum = sum_rounding(dtype)

    def decide(state: Cascade, divisor: float) -> float:
        lost, high, low = state[0], state[1], state[2]
        if paired:
            high, low, missed = _merge_levels(high, low, state[3], state[4])
            lost += missed
        high, low = two_sum(high, low)
        if divides:
            lost += divisor if fabs(high) < _TINY_TOTAL and high != 0.0 else 0.0
            quotient = high / divisor
            # The remainder of a correctly rounded quotient is a double, so each fma is exact.
            rest, missed = two_sum(fma(-quotient, divisor, high), low)
            high, low = quotient, rest / divisor
            lost += fabs(missed) + fabs(fma(-low, divisor, rest))
            margin = 0.0 if lost == 0.0 else 2.0 * lost / divisor + fabs(low) * _RELATIVE_MARGIN + _TINY_MARGIN
        else:
            margin = 0.0 if lost == 0.0 else 2.0 * lost + fabs(low) * _RELATIVE_MARGIN
        # Rounding is monotonic: if both ends of the interval round alike, so does all between them.
        below = round_sum(high, low - margin)
        above = round_sum(high, low + margin)
        return below if bits_of(below) == bits_of(above) else float_from(NAN_BITS)

    return decide
