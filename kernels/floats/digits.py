"""The wide accumulator: a fixed-point number in int64 words, which holds any sum of floats exactly.

Words 0 and 1 count +Inf and -Inf; a NaN counts as both. The others are digits of weight 2^(32 k), lowest
first. A digit has 31 bits of headroom, so accumulators merge by plain integer addition, in any order. The top
digit takes only carries.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ..backend.formats import FRACTION_MASK, IMPLICIT_BIT, INFINITY_BITS, NAN_BITS, format_of
from ..compiler.intrinsics import Pointer, accumulate, bit_length, bits_of, float_from, raise_to

COUNTERS = 2
#: Enough for any sum of products of doubles.
MOST_WORDS = 140
DIGIT_MASK = (1 << 32) - 1
#: Added to a digit's number in a report of missed digits, so that zero means none.
REPORT_BIAS = 1000


class Window(NamedTuple):
    """The digits that an accumulator has: numbers `low` to `high - 1`."""

    low: int
    high: int

    @property
    def words(self) -> int:
        return COUNTERS + self[1] - self[0]

    def union(self, other: Window) -> Window:
        return Window(min(self.low, other.low), max(self.high, other.high))


#: Words, the distance between them, the window's two ends, and where to report digits outside the window.
Sink = tuple[Pointer, int, int, int, Pointer]


def deposit_integer(sink: Sink, magnitude: int, sign: int, exponent: int) -> None:
    """Adds `magnitude * 2**exponent`, negated if `sign` is -1 rather than 0."""
    words, pitch, low, high, missed = sink
    digit = exponent >> 5
    if digit < low or digit + 4 > high:
        raise_to(missed, REPORT_BIAS - digit)
        raise_to(missed + 1, REPORT_BIAS + digit + 4)
        return
    shift = exponent & 31
    upper = magnitude >> (32 - shift)
    first = words + (COUNTERS + digit - low) * pitch
    accumulate(first, ((((magnitude & DIGIT_MASK) << shift) & DIGIT_MASK) ^ sign) - sign)
    accumulate(first + pitch, ((upper & DIGIT_MASK) ^ sign) - sign)
    accumulate(first + 2 * pitch, ((upper >> 32) ^ sign) - sign)


def decompose(value: float) -> tuple[int, int]:
    """Integers with `abs(value) == magnitude * 2**exponent`, for a finite value."""
    bits = bits_of(value)
    field = (bits >> 52) & 0x7FF
    return (bits & FRACTION_MASK) | (IMPLICIT_BIT if field else 0), max(field, 1) - 1075


def is_finite(value: float) -> bool:
    return (bits_of(value) & INFINITY_BITS) != INFINITY_BITS


def deposit(sink: Sink, value: float, scale: int) -> None:
    """Adds `value * 2**scale`."""
    if not is_finite(value):
        accumulate(sink[0], 0 if value < 0.0 else 1)
        accumulate(sink[0] + sink[1], 0 if value > 0.0 else 1)
    elif value != 0.0:
        magnitude, exponent = decompose(value)
        deposit_integer(sink, magnitude, bits_of(value) >> 63, exponent + scale)


def carry(words: Pointer, count: int) -> None:
    """Brings every digit but the top one into 0 .. 2^32 - 1. The value stays."""
    carried = 0
    for index in range(COUNTERS, count - 1):
        carried += words[index]
        words[index] = carried & DIGIT_MASK
        carried >>= 32
    words[count - 1] += carried


def power_of_two(exponent: int) -> float:
    return float_from((exponent + 1023) << 52)


def _leading_quotient(digits: Pointer, top: int, divisor: int) -> tuple[int, int]:
    """Long division to 55 bits or more. The lowest bit also says whether anything nonzero was left."""
    index = top
    unread = digits[index]
    unread_bits = bit_length(unread)
    room = 62 - bit_length(divisor)
    quotient = 0
    remainder = 0
    while quotient < (1 << 55):
        if unread_bits == 0:
            index -= 1
            unread = digits[index] if index >= 0 else 0
            unread_bits = 32
        step = min(unread_bits, room, 61 - bit_length(quotient))
        unread_bits -= step
        remainder = (remainder << step) | (unread >> unread_bits)
        unread &= (1 << unread_bits) - 1
        part = remainder if divisor == 1 else remainder // divisor
        quotient = (quotient << step) | part
        remainder -= part * divisor
    left = remainder | unread
    for lower in range(index):
        left |= digits[lower]
    return quotient | (1 if left else 0), 32 * index + unread_bits


@cache
def rounding(dtype: np.dtype) -> Callable[[Pointer, int, int, int], float]:
    """A function that rounds `accumulator / divisor` to `dtype`'s precision. It overwrites the words."""
    target = format_of(dtype)
    precision, least_exponent, overflow_exponent = target.precision, target.least_exponent, target.overflow_exponent

    def round_words(words: Pointer, low: int, high: int, divisor: int) -> float:
        if divisor <= 0 or (words[0] != 0 and words[1] != 0):
            return float_from(NAN_BITS)
        if words[0] != 0 or words[1] != 0:
            return float_from(INFINITY_BITS) * (1.0 if words[0] else -1.0)
        digits = words + COUNTERS
        top = high - low - 1
        carry(words, COUNTERS + high - low)
        sign = -1.0 if digits[top] < 0 else 1.0
        if sign < 0.0:
            for index in range(top + 1):
                digits[index] = -digits[index]
            carry(words, COUNTERS + high - low)
        while top >= 0 and digits[top] == 0:
            top -= 1
        if top < 0:
            return 0.0
        quotient, exponent = _leading_quotient(digits, top, divisor)
        exponent += 32 * low
        if bit_length(quotient) + exponent > overflow_exponent:
            return sign * float_from(INFINITY_BITS)
        dropped = max(bit_length(quotient) - precision, least_exponent - exponent)
        if dropped > 61:
            return sign * 0.0
        # Just under half a unit, or half if the kept part is odd: ties go to even.
        kept = (quotient + (1 << (dropped - 1)) - 1 + ((quotient >> dropped) & 1)) >> dropped
        exponent += dropped
        # Two exact steps, since 2^exponent itself may be subnormal.
        return sign * np.float64(kept) * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))

    return round_words
