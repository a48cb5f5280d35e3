"""NumPy's results for the arithmetic that C leaves undefined, or that CuPy defines otherwise."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .intrinsics import Number, copysign, floor, fmod


def _float_functions(kind: type) -> dict[str, Callable[..., Any]]:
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


def _integer_functions(kind: type) -> dict[str, Callable[..., Any]]:
    is_signed, bits = np.dtype(kind).kind == "i", np.uint64(8 * np.dtype(kind).itemsize)
    wide = np.int64 if is_signed else np.uint64
    zero, one, last_bit = wide(0), wide(1), wide(63)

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

    return {"divmod": quotient_and_remainder, "left_shift": left_shift, "right_shift": right_shift, "power": power}


@cache
def numpy_arithmetic(dtype: np.dtype) -> dict[str, Callable[..., Any]]:
    """By the name of the ufunc."""
    if dtype.kind not in "iuf":
        return {}
    functions = _float_functions(dtype.type) if dtype.kind == "f" else _integer_functions(dtype.type)
    quotient_and_remainder = functions["divmod"]

    def floor_divide(a: Number, b: Number) -> Number:
        return quotient_and_remainder(a, b)[0]

    def remainder(a: Number, b: Number) -> Number:
        return quotient_and_remainder(a, b)[1]

    return functions | {"floor_divide": floor_divide, "remainder": remainder}
