"""Elementwise functions whose bits vary with the machine, the library or an array's strides. These do not."""

from __future__ import annotations

import numpy as np

from ..compiler.intrinsics import (
    Number,
    bits_of,
    copysign,
    fabs,
    float_from,
    fma,
    imag_part,
    make_complex,
    real_part,
    sqrt,
)
from ..loops.map_loop import ScalarFunction, Shortcut
from .exponentials import (
    exp,
    exp32,
    expm1,
    expm1_32,
    is_special,
    is_special_plus_one,
    is_special_power,
    log,
    log1p,
    log1p32,
    log1p32_of_normal,
    log32,
    log32_of_normal,
    log_of_normal,
    power,
    power32,
    power32_of_normal,
    power_of_normal,
    tanh,
    tanh32,
)
from .trigonometry import is_huge, sine

_LEAST_FLOAT16 = 2.0**-24


def _above(a: Number, b: Number) -> bool:
    """`a > b`, where +0 is above -0."""
    return (a > b) | ((a == b) & (bits_of(a) > bits_of(b)))


def maximum(a: Number, b: Number) -> Number:
    return a if (a != a) | _above(a, b) else b


def minimum(a: Number, b: Number) -> Number:
    return a if (a != a) | _above(b, a) else b


def fmax(a: Number, b: Number) -> Number:
    return a if (b != b) | _above(a, b) else b


def fmin(a: Number, b: Number) -> Number:
    return a if (b != b) | _above(b, a) else b


def clipped(a: Number, low: Number, high: Number) -> Number:
    return minimum(maximum(a, low), high)


def next_float16(a: Number, b: Number) -> Number:
    """`nextafter` of float16 values held in float32. CuPy's fails at Inf, and NumPy's versions differ at zero."""
    if (a != a) | (b != b):
        return a + b
    if a == b:
        return b
    # Inf is one step past the largest value.
    size = min(np.float64(fabs(a)), 65536.0)
    grows = (a == 0) | ((b > a) == (a > 0))
    # Below a power of two the steps are half as long.
    power_of_two = float_from((bits_of(size) - (0 if grows else 1)) >> 52 << 52)
    step = max(power_of_two / 1024.0, _LEAST_FLOAT16)
    return np.float32(copysign(size + step if grows else size - step, np.float64(b if a == 0 else a)))


def complex_multiply(a: Number, b: Number) -> Number:
    p, q, r, s = real_part(a), imag_part(a), real_part(b), imag_part(b)
    return make_complex(p * r - q * s, p * s + q * r)


def complex_square(a: Number) -> Number:
    return complex_multiply(a, a)


def complex_divide(a: Number, b: Number) -> Number:
    """Smith's method, which avoids the overflow of `abs(b)**2`."""
    p, q, r, s = real_part(a), imag_part(a), real_part(b), imag_part(b)
    if r == 0 and s == 0:
        return make_complex(p / fabs(r), q / fabs(r))
    if fabs(r) >= fabs(s):
        ratio = s / r
        scale = r + s * ratio
        return make_complex((p + q * ratio) / scale, (q - p * ratio) / scale)
    ratio = r / s
    scale = s + r * ratio
    return make_complex((p * ratio + q) / scale, (q * ratio - p) / scale)


def complex_absolute(a: Number) -> Number:
    p, q = fabs(real_part(a)), fabs(imag_part(a))
    larger, smaller = fmax(p, q), minimum(p, q)
    if larger + larger == larger:
        # Zero or Inf. An infinite part gives Inf even beside a NaN.
        return smaller if larger == 0 else larger
    ratio = smaller / larger
    return larger * sqrt(fma(ratio, ratio, larger / larger))


_sin, _moderate_sin = sine(np.float64, 0)
_cos, _moderate_cos = sine(np.float64, 1)
_sin32, _moderate_sin32 = sine(np.float32, 0)
_cos32, _moderate_cos32 = sine(np.float32, 1)

_REAL: dict[str, ScalarFunction] = {"maximum": maximum, "minimum": minimum, "fmax": fmax, "fmin": fmin}
_DOUBLE: dict[str, ScalarFunction] = dict(exp=exp, expm1=expm1, log=log, log1p=log1p, tanh=tanh, power=power)
_SINGLE: dict[str, ScalarFunction] = dict(
    exp=exp32, expm1=expm1_32, log=log32, log1p=log1p32, tanh=tanh32, power=power32
)
_COMPLEX: dict[str, ScalarFunction] = {
    "multiply": complex_multiply,
    "square": complex_square,
    "divide": complex_divide,
    "absolute": complex_absolute,
}
#: By the character code of the first operand's dtype, then by the ufunc's name.
FORMULAS: dict[str, dict[str, ScalarFunction]] = {
    "d": _REAL | _DOUBLE | {"sin": _sin, "cos": _cos},
    "f": _REAL | _SINGLE | {"sin": _sin32, "cos": _cos32},
    "D": _COMPLEX,
    "F": _COMPLEX,
}
SHORTCUTS: dict[ScalarFunction, Shortcut] = {
    log: (log_of_normal, is_special),
    log32: (log32_of_normal, is_special),
    log1p32: (log1p32_of_normal, is_special_plus_one),
    power: (power_of_normal, is_special_power),
    power32: (power32_of_normal, is_special_power),
    _sin: (_moderate_sin, is_huge),
    _cos: (_moderate_cos, is_huge),
    _sin32: (_moderate_sin32, is_huge),
    _cos32: (_moderate_cos32, is_huge),
}
