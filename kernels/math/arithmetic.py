"""NumPy's results for the arithmetic that C leaves undefined, or that CuPy defines otherwise."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from ..compiler.intrinsics import Number, copysign, floor, fmod, imag_part, real_part
from ..loops.casts import conversion
from ..loops.map_loop import ScalarFunction


def _float_functions(kind: type) -> dict[str, ScalarFunction]:
    zero, half, one = kind(0), kind(0.5), kind(1)

    def quotient_and_remainder(a: Number, b: Number) -> tuple[Number, Number]:
        """`fmod` is exact, so the quotient is within rounding of a whole number."""
        remainder = fmod(a, b)
        if b == zero:
            return a / b, remainder
        quotient = (a - remainder) / b
        if remainder == zero:
            remainder = copysign(zero, b)
        elif (b < zero) != (remainder < zero):
            quotient, remainder = quotient - one, remainder + b
        whole = floor(quotient) + (one if quotient - floor(quotient) > half else zero)
        return copysign(zero, a / b) if quotient == zero else whole, remainder

    def sign(a: Number) -> Number:
        return one if a > zero else (-one if a < zero else (zero if a == zero else a))

    return {"divmod": quotient_and_remainder, "sign": sign}


def _integer_functions(kind: type) -> dict[str, ScalarFunction]:
    is_signed, bits = np.dtype(kind).kind == "i", np.uint64(8 * np.dtype(kind).itemsize)
    wide = np.int64 if is_signed else np.uint64
    zero, one, last_bit = wide(0), wide(1), wide(63)
    truncated = conversion(np.dtype(np.float64), np.dtype(kind))

    def magnitude(a: Number) -> Number:
        return np.uint64(zero) - np.uint64(wide(a)) if wide(a) < zero else np.uint64(wide(a))

    def quotient_and_remainder(a: Number, b: Number) -> tuple[Number, Number]:
        if wide(b) == zero:
            return kind(zero), kind(zero)
        if is_signed:  # noqa: SIM102 (only a plain `if` is settled at compile time)
            if wide(b) == -1:
                return kind(np.uint64(0) - np.uint64(wide(a))), kind(zero)
        quotient = wide(a) // wide(b)
        return kind(quotient), kind(np.uint64(wide(a)) - np.uint64(quotient) * np.uint64(wide(b)))

    def left_shift(a: Number, b: Number) -> Number:
        return kind(np.uint64(wide(a)) << np.uint64(b) if np.uint64(wide(b)) < bits else np.uint64(zero))

    def right_shift(a: Number, b: Number) -> Number:
        return kind(wide(a) >> wide(b) if np.uint64(wide(b)) < bits else wide(a) >> last_bit >> one)

    def power(a: Number, b: Number) -> Number:
        """Wraps. A negative exponent gives 1."""
        result, square, rest = np.uint64(one), np.uint64(wide(a)), wide(b)
        while rest > zero:
            result = result * square if rest & one else result
            square, rest = square * square, rest >> one
        return kind(result)

    def truncated_remainder(a: Number, b: Number) -> Number:
        rest = np.uint64(zero) if wide(b) == zero else magnitude(a) % magnitude(b)
        return kind(np.uint64(zero) - rest if wide(a) < zero else rest)

    def gcd(a: Number, b: Number) -> Number:
        larger, smaller = magnitude(a), magnitude(b)
        while smaller != np.uint64(zero):
            larger, smaller = smaller, larger % smaller
        return larger

    def lcm(a: Number, b: Number) -> Number:
        return kind(magnitude(a) // max(gcd(a, b), np.uint64(one)) * magnitude(b))

    def reciprocal(a: Number) -> Number:
        return truncated(1.0 / np.float64(a))

    return {
        "fmod": truncated_remainder,
        "lcm": lcm,
        "reciprocal": reciprocal,
        "divmod": quotient_and_remainder,
        "left_shift": left_shift,
        "right_shift": right_shift,
        "power": power,
    }


def _complex_less(a: Number, b: Number) -> bool:
    """By the real parts, then the imaginary ones. Any NaN gives False."""
    p, q, r, s = real_part(a), imag_part(a), real_part(b), imag_part(b)
    return ((p < r) & (q == q) & (s == s)) | ((p == r) & (q < s))


def _complex_less_equal(a: Number, b: Number) -> bool:
    return _complex_less(a, b) | ((real_part(a) == real_part(b)) & (imag_part(a) == imag_part(b)))


def _complex_greater(a: Number, b: Number) -> bool:
    return _complex_less(b, a)


def _complex_greater_equal(a: Number, b: Number) -> bool:
    return _complex_less_equal(b, a)


_COMPLEX = {
    "less": _complex_less,
    "less_equal": _complex_less_equal,
    "greater": _complex_greater,
    "greater_equal": _complex_greater_equal,
}


@cache
def numpy_arithmetic(dtype: np.dtype) -> dict[str, ScalarFunction]:
    """By the name of the ufunc."""
    if dtype.kind not in "iuf":
        return _COMPLEX if dtype.kind == "c" else {}
    functions = _float_functions(dtype.type) if dtype.kind == "f" else _integer_functions(dtype.type)
    quotient_and_remainder: Callable[..., tuple[Number, Number]] = functions["divmod"]

    def floor_divide(a: Number, b: Number) -> Number:
        return quotient_and_remainder(a, b)[0]

    def remainder(a: Number, b: Number) -> Number:
        return quotient_and_remainder(a, b)[1]

    return functions | {"floor_divide": floor_divide, "remainder": remainder}
