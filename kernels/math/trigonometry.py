"""sin and cos, from IEEE operations alone and within one unit in the last place for any argument."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from ..backend.formats import NAN_BITS
from ..compiler.generating import polynomial, table
from ..compiler.intrinsics import Number, bits_of, fabs, float_from, fma
from ..floats.cascade import two_sum
from ..floats.digits import decompose, is_finite, power_of_two
from . import coefficients
from .exponentials import SHIFTER

_HALF_PI, _HALF_PI_LOW, _HALF_PI_LOWER = coefficients.HALF_PI
_TWO_OVER_PI = 1 / _HALF_PI
_LIMB_MASK = (1 << 28) - 1

_sin_series, _short_sin_series = polynomial(coefficients.SIN), polynomial([1, *coefficients.SIN_SHORT])
_cos_series, _short_cos_series = polynomial(coefficients.COS), polynomial([1, -0.5, *coefficients.COS_SHORT])
_digit_of_two_over_pi = table(coefficients.TWO_OVER_PI)

#: Quarter turns, of which only the lowest two bits count, and the angle that is left as two doubles.
Reduced = tuple[int, float, float]


def is_huge(x: Number) -> bool:
    return fabs(x) >= np.float32(2.0**30)


def _reduced(x: float) -> Reduced:
    """Takes off multiples of pi / 2, given as three doubles (Cody and Waite). The first step is exact."""
    shifted = fma(x, _TWO_OVER_PI, SHIFTER)
    k = shifted - SHIFTER
    part = k * -_HALF_PI_LOW
    high, low = two_sum(fma(k, -_HALF_PI, x), part)
    return bits_of(shifted), high, fma(k, -_HALF_PI_LOWER, low + fma(k, -_HALF_PI_LOW, -part))


def _roughly_reduced(x: float) -> Reduced:
    shifted = fma(x, _TWO_OVER_PI, SHIFTER)
    k = shifted - SHIFTER
    return bits_of(shifted), fma(k, -_HALF_PI_LOW, fma(k, -_HALF_PI, x)), 0.0


def _hugely_reduced(x: float) -> Reduced:
    """Multiplies by the 196 bits of 2 / pi that matter modulo 4 (Payne and Hanek), in limbs of 28."""
    if not is_finite(x):
        return 0, float_from(NAN_BITS), 0.0
    significand, exponent = decompose(x)
    carried = 0
    previous = 0
    high = 0.0
    low = 0.0
    for limb in range(7):
        last_bit = exponent + 194 - 28 * limb
        place = (last_bit + 27) // 28
        pair = (_digit_of_two_over_pi(place - 1) << 28) | _digit_of_two_over_pi(place)
        digit = (pair >> (28 * place - last_bit)) & _LIMB_MASK
        total = (significand & _LIMB_MASK) * digit + (significand >> 28) * previous + carried
        # Limbs of either sign, so that an angle near zero suffers no cancellation. The last has 2 whole bits.
        width = 26 if limb == 6 else 28
        carried, previous = (total + (1 << (width - 1))) >> width, digit
        high, error = two_sum(np.float64(total - (carried << width)) * power_of_two(28 * limb - 194), high)
        low += error
    sign = -1.0 if x < 0.0 else 1.0
    angle = high * _HALF_PI
    rest = fma(low, _HALF_PI, fma(high, _HALF_PI_LOW, fma(high, _HALF_PI, -angle)))
    return -carried if x < 0.0 else carried, sign * angle, sign * rest


def _sine(quarters: int, r: float, low: float) -> float:
    z = r * r
    leading = fma(z, -0.5, 1.0)
    sine = r + fma(r * z, _sin_series(z), low * leading)
    lost = fma(r * -0.5, r, 1.0 - leading)
    cosine = leading + fma(z * z, _cos_series(z), fma(-r, low, lost))
    return float_from(bits_of(cosine if quarters & 1 else sine) ^ (quarters >> 1 << 63))


def _short_sine(quarters: int, r: float, low: float) -> float:
    z = r * r
    return float_from(
        bits_of(_short_cos_series(z) if quarters & 1 else r * _short_sin_series(z)) ^ (quarters >> 1 << 63)
    )


@cache
def sine(kind: type, quarters: int) -> tuple[Callable[[Number], Number], Callable[[Number], Number]]:
    """The sine so many `quarters` of a turn on: for any argument, and with no branch for one that is not huge."""
    reduced, evaluated = (_reduced, _sine) if kind is np.float64 else (_roughly_reduced, _short_sine)

    def finished(x: Number, angle: Reduced) -> Number:
        value = kind(evaluated(angle[0] + quarters, angle[1], angle[2]))
        if quarters == 0:
            return x if x == 0 else value
        return value

    def of_moderate(x: Number) -> Number:
        return finished(x, reduced(np.float64(x)))

    def of_any(x: Number) -> Number:
        if is_huge(x):
            return finished(x, _hugely_reduced(np.float64(x)))
        return of_moderate(x)

    return of_any, of_moderate
