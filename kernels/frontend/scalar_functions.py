"""Device functions that the translated code calls, for what has no operator."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..compiler.intrinsics import Number, bits_of, copysign, fabs, floor, fmod, rint, sqrt


def itself(a: Number) -> Number:
    return a


def _ceil(a: Number) -> Number:
    return -floor(-a)


def _trunc(a: Number) -> Number:
    return copysign(floor(fabs(a)), a)


def _is_nan(a: Number) -> bool:
    return a != a


def _is_finite(a: Number) -> bool:
    return a - a == 0


def _is_inf(a: Number) -> bool:
    return (a == a) & (a - a != 0)


def _has_sign_bit(a: Number) -> bool:
    return bits_of(a) < 0


def _larger(a: Number, b: Number) -> Number:
    return a if a > b else b


def _smaller(a: Number, b: Number) -> Number:
    return a if a < b else b


def _magnitude(a: Number) -> Number:
    return np.uint64(0) - np.uint64(a) if a < 0 else np.uint64(a)


def as_double(integer: int, unwrapped: float) -> float:
    """The integer is exact, unless it has outgrown 64 bits or stands for a negative power."""
    is_exact = (fabs(unwrapped) < 9.2233720368e18) & (unwrapped == floor(unwrapped))
    return np.float64(integer) if is_exact else unwrapped


def whole_unless_negative(power: float, exponent: float) -> float:
    return power if exponent < 0.0 else rint(power)


#: By the name of the ufunc.
FOR_FLOATS: dict[str, Callable[..., Number | bool]] = {
    "sqrt": sqrt, "absolute": fabs, "fabs": fabs, "floor": floor, "rint": rint, "ceil": _ceil, "trunc": _trunc,
    "fmod": fmod, "copysign": copysign,
    "isnan": _is_nan, "isinf": _is_inf, "isfinite": _is_finite, "signbit": _has_sign_bit,
}  # fmt: skip
FOR_INTEGERS: dict[str, Callable[..., Number]] = {
    "maximum": _larger,
    "minimum": _smaller,
    "fmax": _larger,
    "fmin": _smaller,
    "absolute": _magnitude,
}
FOR_INTEGERS |= dict.fromkeys(["floor", "ceil", "trunc"], itself)
