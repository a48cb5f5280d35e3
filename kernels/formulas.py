"""Elementwise functions whose bits vary in NumPy, with the machine or an array's strides. These do not."""

from __future__ import annotations

from .intrinsics import Number, bits_of, fabs, fma, imag_part, make_complex, real_part, sqrt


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


def complex_multiply(a: Number, b: Number) -> Number:
    p, q, r, s = real_part(a), imag_part(a), real_part(b), imag_part(b)
    return make_complex(p * r - q * s, p * s + q * r)


def complex_square(a: Number, unused: Number) -> Number:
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


def complex_absolute(a: Number, unused: Number) -> Number:
    p, q = fabs(real_part(a)), fabs(imag_part(a))
    larger, smaller = fmax(p, q), minimum(p, q)
    if larger + larger == larger:
        # Zero or Inf. An infinite part gives Inf even beside a NaN.
        return smaller if larger == 0 else larger
    ratio = smaller / larger
    return larger * sqrt(fma(ratio, ratio, larger / larger))


#: For the kind of a ufunc's first operand and its name.
FORMULAS = {
    ("f", "maximum"): maximum,
    ("f", "minimum"): minimum,
    ("f", "fmax"): fmax,
    ("f", "fmin"): fmin,
    ("c", "multiply"): complex_multiply,
    ("c", "square"): complex_square,
    ("c", "divide"): complex_divide,
    ("c", "absolute"): complex_absolute,
}
