"""exp, log and their relatives, from IEEE operations alone and within one unit in the last place.

There are no branches, so a CPU runs them on whole vectors. float32 versions compute in doubles, with shorter
polynomials. A pair of doubles stands for their sum.
"""

from __future__ import annotations

import numpy as np

from ..backend.formats import INFINITY_BITS, NAN_BITS
from ..compiler.generating import polynomial
from ..compiler.intrinsics import Number, bits_of, copysign, fabs, float_from, floor, fma
from ..floats.cascade import two_sum
from ..floats.digits import power_of_two
from . import coefficients

#: Adding this rounds a double to an integer, which then stands in the low bits.
SHIFTER = 1.5 * 2.0**52
SHIFTER_BITS = 0x4338 << 48
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_LN2, _LN2_LOW = coefficients.LN2
_LOG2_E = 1 / _LN2
_LN2_HEAD, _LN2_TAIL = coefficients.LN2_FOR_EXPONENTS
_TWO_THIRDS, _TWO_THIRDS_LOW = coefficients.TWO_THIRDS
_TWO_FIFTHS, _TWO_FIFTHS_LOW = coefficients.TWO_FIFTHS
# Below this, expm1, log1p and tanh round to their argument.
_TINY = 2.0**-54

_exp_series, _short_exp_series = polynomial(coefficients.EXP), polynomial([1, 0.5, *coefficients.EXP_SHORT])
_atanh_series, _short_atanh_series = polynomial(coefficients.ATANH), polynomial([2, *coefficients.ATANH_SHORT])
_atanh_tail_series = polynomial(coefficients.ATANH_TAIL)
_short_log1p_series = polynomial([1, *coefficients.LOG1P_SHORT])


def ordered_sum(larger: float, smaller: float) -> tuple[float, float]:
    """The rounded sum and its error (Dekker)."""
    total = larger + smaller
    return total, smaller - (total - larger)


def _clamped(x: float, low: float, high: float) -> float:
    """NaN stays."""
    x = low if x < low else x
    return high if x > high else x


def _halvings(x: float) -> tuple[int, float, float]:
    """k, r and a small rest with `x = k ln 2 + r + rest`. The difference r is exact."""
    shifted = fma(x, _LOG2_E, SHIFTER)
    k = shifted - SHIFTER
    return bits_of(shifted) - SHIFTER_BITS, fma(k, -_LN2, x), k * -_LN2_LOW


def _exp_of_sum(x: float, low: float) -> float:
    k, r, rest = _halvings(_clamped(x, -746.0, 710.0))
    rest += low
    whole = r + rest
    high, error = ordered_sum(1.0, r)
    significand = high + fma(whole * whole, fma(whole, _exp_series(whole), 0.5), rest + error)
    # In two steps, since 2^k itself may be out of range.
    return significand * power_of_two(k >> 1) * power_of_two(k - (k >> 1))


def exp(x: float) -> float:
    return _exp_of_sum(x, -0.0)


def _half_expm1(x: float) -> tuple[float, float]:
    """Halved, so that the largest results do not overflow on the way."""
    k, r, rest = _halvings(x)
    square = r * r
    series = _exp_series(r)
    small = fma(r * square, series, fma(rest, fma(fma(r, series, 0.5), square, 1.0 + r), 0.5 * fma(r, r, -square)))
    scale = power_of_two(k - 1)
    base, base_error = two_sum(scale, -0.5)
    high, error = ordered_sum(base, scale * r)
    return high, fma(scale, fma(0.5, square, small), base_error + error)


def expm1(x: float) -> float:
    high, low = _half_expm1(_clamped(x, -60.0, 710.0))
    return x if fabs(x) < _TINY else 2.0 * (high + low)


def tanh(x: float) -> float:
    """`t / (t + 1)` with `t = expm1(2 |x|) / 2`, corrected by the division's remainder."""
    high, low = _half_expm1(_clamped(2.0 * fabs(x), 0.0, 40.0))
    high, low = ordered_sum(high, low)
    divisor, divisor_low = two_sum(high, 1.0)
    inverse = 1.0 / divisor
    quotient = high * inverse
    remainder = fma(-quotient, divisor_low + low, fma(-quotient, divisor, high) + low)
    return x if fabs(x) < _TINY else copysign(fma(remainder, inverse, quotient), x)


def _doublings(x: float) -> tuple[float, float]:
    """k and f with `x = 2^k (1 + f)` and `1 + f` between the roots of 1/2 and 2, for a normal x."""
    k = (bits_of(x) - _SQRT_HALF_BITS) >> 52
    return float_from(k + SHIFTER_BITS) - SHIFTER, float_from(bits_of(x) - (k << 52)) - 1.0


def _any_doublings(x: float) -> tuple[float, float]:
    is_subnormal = x < 2.0**-1022
    k, f = _doublings(x * 2.0**54 if is_subnormal else x)
    return k - 54.0 if is_subnormal else k, f


def _atanh_argument(f: float) -> tuple[float, float]:
    """`s = f / (2 + f)`, for which `log(1 + f) = 2 atanh(s)`."""
    inverse = 1.0 / (2.0 + f)
    s = f * inverse
    return s, fma(-s, f, fma(-2.0, s, f)) * inverse


def _log_of_parts(k: float, f: float, extra: float) -> float:
    s, s_low = _atanh_argument(f)
    z = s * s
    # Both products are exact.
    high, error = ordered_sum(k * _LN2_HEAD, 2.0 * s)
    return high + fma(s * z, _atanh_series(z), fma(2.0, s_low, fma(k, _LN2_TAIL, error + extra)))


def _or_special(x: float, logarithm: float) -> float:
    """The logarithm of a zero, negative, infinite or NaN x instead."""
    special = -float_from(INFINITY_BITS) if x == 0.0 else (float_from(NAN_BITS) if x < 0.0 else x)
    return logarithm if (x > 0.0) & (x < float_from(INFINITY_BITS)) else special


def log_of_normal(x: float) -> float:
    k, f = _doublings(x)
    return _log_of_parts(k, f, -0.0)


def log(x: float) -> float:
    k, f = _any_doublings(x)
    return _or_special(x, _log_of_parts(k, f, -0.0))


def log1p(x: float) -> float:
    whole, error = two_sum(1.0, x)
    k, f = _doublings(whole)
    logarithm = _log_of_parts(k, x if k == 0.0 else f, 0.0 if k == 0.0 else error / whole)
    return x if fabs(x) < _TINY else _or_special(whole, logarithm)


def _long_log(k: float, f: float) -> tuple[float, float]:
    """To about 66 bits, since a power multiplies this error by up to 745."""
    s, s_low = _atanh_argument(f)
    z = s * s
    z_low = fma(s, s, -z)
    inner = _TWO_FIFTHS + fma(z, _atanh_tail_series(z), _TWO_FIFTHS_LOW)
    factor = fma(z, inner, _TWO_THIRDS)
    factor_low = fma(z, inner, _TWO_THIRDS - factor) + fma(z_low, inner, _TWO_THIRDS_LOW)
    cube = s * z
    term = cube * factor
    term_low = fma(cube, factor_low, fma(fma(s, z_low, fma(s, z, -cube)), factor, fma(cube, factor, -term)))
    high, error = ordered_sum(k * _LN2_HEAD, 2.0 * s)
    high, more = ordered_sum(high, term)
    slope = fma(z, fma(z, fma(z, 2.0, 2.0), 2.0), 2.0)
    return ordered_sum(high, fma(k, _LN2_TAIL, fma(s_low, slope, term_low) + (error + more)))


def _with_sign_of_power(x: float, y: float, magnitude: float) -> float:
    """From `|x|^y`, with the special cases of IEEE 754."""
    is_whole = floor(y) == y
    is_odd = is_whole & (floor(0.5 * y) != 0.5 * y)
    magnitude = 1.0 if (y == 0.0) | (x == 1.0) | ((x == -1.0) & is_whole) else magnitude
    is_invalid = (x < 0.0) & (x > -float_from(INFINITY_BITS)) & (floor(y) != y)
    return float_from(NAN_BITS) if is_invalid else (copysign(magnitude, x) if is_odd else magnitude)


def _exp_of_product(y: float, high: float, low: float) -> float:
    product = y * high
    return _exp_of_sum(product, fma(y, low, fma(y, high, -product)) if fabs(product) < 746.0 else 0.0)


def power(x: float, y: float) -> float:
    k, f = _any_doublings(fabs(x))
    high, low = _long_log(k, f)
    return _with_sign_of_power(x, y, _exp_of_product(y, _or_special(fabs(x), high), low))


def power_of_normal(x: float, y: float) -> float:
    k, f = _doublings(x)
    high, low = _long_log(k, f)
    return _exp_of_product(y, high, low)


def is_special(x: Number) -> bool:
    """Whether it is anything but a positive, finite number that is normal as a double."""
    return not ((np.float64(x) >= 2.0**-1022) & (x - x == 0))


def is_special_power(x: Number, y: Number) -> bool:
    return is_special(x) | (y - y != 0)


def _short_exp_parts(x: float) -> tuple[float, float]:
    """2^k and e with `exp(x) = 2^k (1 + e)`."""
    k, r, _ = _halvings(_clamped(x, -110.0, 100.0))
    return power_of_two(k), r * _short_exp_series(r)


def _short_expm1(x: float) -> float:
    scale, excess = _short_exp_parts(x)
    return fma(scale, excess, scale - 1.0)


def _short_exp(x: float) -> float:
    scale, excess = _short_exp_parts(x)
    return fma(scale, excess, scale)


def exp32(x: Number) -> Number:
    return np.float32(_short_exp(np.float64(x)))


def expm1_32(x: Number) -> Number:
    return copysign(np.float32(_short_expm1(np.float64(x))), x)


def tanh32(x: Number) -> Number:
    excess = _short_expm1(2.0 * np.float64(fabs(x)))
    return copysign(np.float32(excess / (excess + 2.0)), x)


def _short_log(k: float, f: float) -> float:
    return fma(f, _short_log1p_series(f), k * _LN2)


def log32_of_normal(x: Number) -> Number:
    k, f = _doublings(np.float64(x))
    return np.float32(_short_log(k, f))


def log32(x: Number) -> Number:
    return np.float32(_or_special(np.float64(x), np.float64(log32_of_normal(x))))


def log1p32_of_normal(x: Number) -> Number:
    k, f = _doublings(1.0 + np.float64(x))
    return copysign(np.float32(_short_log(k, np.float64(x) if k == 0.0 else f)), x)


def log1p32(x: Number) -> Number:
    return np.float32(_or_special(1.0 + np.float64(x), np.float64(log1p32_of_normal(x))))


def is_special_plus_one(x: Number) -> bool:
    return not ((x > -1) & (x - x == 0))


def _log_for_power32(x: float) -> float:
    k, f = _doublings(x)
    s = f / (2.0 + f)
    return fma(s, _short_atanh_series(s * s), k * _LN2)


def power32_of_normal(x: Number, y: Number) -> Number:
    return np.float32(_short_exp(np.float64(y) * _log_for_power32(np.float64(x))))


def power32(x: Number, y: Number) -> Number:
    size = np.float64(fabs(x))
    magnitude = _short_exp(np.float64(y) * _or_special(size, _log_for_power32(size)))
    return np.float32(_with_sign_of_power(np.float64(x), np.float64(y), magnitude))
