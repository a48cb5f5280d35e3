"""The exact product of floats, rounded once.

A state is a significand of two doubles, a bound on its relative error, an exponent of its own, and the
product of the signs, zeros, infinities and NaNs. The few results that this leaves open are redone in integers.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from fractions import Fraction
from functools import cache, partial

import numpy as np

from ..backend.devices import Array, backend_of, module_of, to_host
from ..backend.formats import FLOAT64, FRACTION_MASK, NAN_BITS, format_of, loaded_as
from ..backend.shapes import Axes, kept_shape
from ..compiler.intrinsics import Number, Pointer, bits_of, copysign, fabs, float_from, fma
from ..floats.cascade import add_to_levels, deciding
from ..floats.digits import power_of_two
from ..loops.casts import cast
from ..loops.fold import Finish, Fold
from ..loops.states import Combine, alone, finished, fold_states
from .reducer import Reducer

_ONE_BITS = 1023 << 52
# A NaN that no operation gives, since NaN is also a decided result.
_UNDECIDED_BITS = NAN_BITS | 1
# Four roundings and one neglected term, each at most 2^-104 of the product.
_STEP_ERROR = 2.0**-100
_FIRST_BYTES = 32
_LARGEST = sys.float_info.max

#: Relative error, the significand in [1, 2] as two doubles, its exponent, and the sign or special value.
State = tuple[float, float, float, float, float]


def _start() -> State:
    return 0.0, 1.0, 0.0, 0.0, 1.0


def _merge(a: State, b: State) -> State:
    rounded = a[1] * b[1]
    rest = fma(a[1], b[1], -rounded) + fma(a[1], b[2], a[2] * b[1])
    high = rounded + rest
    low = rest - (high - rounded)
    # Two single doubles multiply exactly, and so does anything with a power of two.
    exact = ((a[2] == 0.0) & ((b[2] == 0.0) | (a[1] == 1.0))) | ((b[2] == 0.0) & (b[1] == 1.0))
    scale = 0.5 if high >= 2.0 else 1.0
    exponent = a[3] + b[3] + (1.0 if high >= 2.0 else 0.0)
    return a[0] + b[0] + (0.0 if exact else _STEP_ERROR), high * scale, low * scale, exponent, a[4] * b[4]


def _step(state: State, a: Number, b: Number, position: int) -> State:
    value = np.float64(a)
    subnormal = fabs(value) < 2.0**-1022
    bits = bits_of(value * 2.0**64 if subnormal else value)
    exponent = np.float64(np.int32((bits >> 52) & 0x7FF)) - (1087.0 if subnormal else 1023.0)
    # Finite and not zero. LLVM turns the plain test into one on the bits, which takes twice as many steps.
    special = copysign(1.0, value) if (fabs(value) > 0.0) & (fabs(value) <= _LARGEST) else value
    return _merge(state, (0.0, float_from((bits & FRACTION_MASK) | _ONE_BITS), 0.0, exponent, special))


@cache
def product_fold(dtype: np.dtype) -> Fold:
    return Fold((dtype,), FLOAT64, 5, _start, _step, _merge)


@cache
def product_finish(dtype: np.dtype) -> Finish:
    """Writes doubles that are rounded to `dtype`'s precision."""
    target, decide = format_of(dtype), deciding(dtype, False, False)
    least, lowest, highest = target.normal_exponent, target.least_exponent - 3, target.overflow_exponent + 1

    def round_double(state: State, exponent: int) -> float:
        # A subnormal has fewer bits: add a number whose last place is the subnormals'.
        shifter = power_of_two(least - exponent) if exponent < least else 0.0
        high, low, lost = add_to_levels(state[1], state[2], shifter)
        significand = decide((lost + 2.0 * state[0], high, low, 0.0, 0.0), 1.0) - shifter
        return significand * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1))

    def round_narrow(state: State, exponent: int) -> float:
        scale = power_of_two(exponent)
        return decide((2.0 * state[0] * scale, state[1] * scale, state[2] * scale, 0.0, 0.0), 1.0)

    rounded = round_double if dtype == FLOAT64 else round_narrow

    def write(state: State, out: Pointer, index: int, divisor: int, divisors: Pointer) -> bool:
        result = rounded(state, min(max(np.int64(state[3]), lowest), highest))
        if fabs(state[4]) == 1.0:
            out[index] = result * state[4] if result == result else float_from(_UNDECIDED_BITS)
        else:
            out[index] = state[4] if state[4] == state[4] else float_from(NAN_BITS)
        return False

    return Finish(FLOAT64, write)


#: A magnitude of `significand * 2**exponent`, a sign, and how often the significand was cut short.
_Wide = tuple[int, int, int, int]


def _wide_product(factors: Iterable[_Wide], bits: int) -> _Wide:
    significand, exponent, sign, cuts = 1, 0, 1, 0
    for factor, its_exponent, its_sign, its_cuts in factors:
        significand *= factor
        dropped = max(significand.bit_length() - bits, 0)
        cuts += its_cuts + (significand & ((1 << dropped) - 1) != 0)
        significand, exponent, sign = significand >> dropped, exponent + its_exponent + dropped, sign * its_sign
    return significand, exponent, sign, cuts


def _round_wide(significand: int, exponent: int, dtype: np.dtype) -> float:
    target = format_of(dtype)
    dropped = max(significand.bit_length() - target.precision, target.least_exponent - exponent, 0)
    kept = round(Fraction(significand, 1 << min(dropped, significand.bit_length() + 2)))
    if kept.bit_length() + exponent + dropped > target.overflow_exponent:
        return math.inf
    return math.ldexp(kept, exponent + dropped)


def _redo(rows: list[np.ndarray], dtype: np.dtype, combine: Combine) -> np.ndarray:
    """The products of finite, nonzero rows, with ever more bits until each is decided."""
    size = _FIRST_BYTES

    def as_wide(value: float) -> _Wide:
        numerator, denominator = abs(value).as_integer_ratio()
        return numerator, 1 - denominator.bit_length(), -1 if value < 0 else 1, 0

    def packed(row: np.ndarray) -> np.ndarray:
        significand, *others = _wide_product(map(as_wide, map(float, row.flat)), 8 * size)
        return np.frombuffer(np.array(others, np.int64).tobytes() + significand.to_bytes(size), np.int64)

    def decide(parts: np.ndarray) -> float:
        factors = ((int.from_bytes(part[3:].tobytes()), *part[:3].tolist()) for part in parts)
        significand, exponent, sign, cuts = _wide_product(factors, 8 * size)
        # Each cut took less than two units of the last place from the final significand.
        below, above = (_round_wide(significand + margin, exponent, dtype) for margin in (0, 4 * cuts))
        return sign * below if below == above else math.nan

    while True:
        piece = np.stack([packed(row) for row in rows], axis=-1)
        results = combine(piece, lambda stack: np.array([decide(parts) for parts in stack.transpose(2, 0, 1)]))
        if not np.isnan(results).any():
            return results
        size *= 4


class ExactProduct(Reducer):
    """It has no tally, since an exact product has no bounded size."""

    can_absorb = False
    full_bytes = usual_bytes = 5 * 8

    def __init__(self, source: np.dtype, dtype: np.dtype, axes: Axes) -> None:
        self.dtype, self.axes = dtype, axes
        self._fold, self._finish = product_fold(loaded_as(source)), product_finish(dtype)

    def reduce(self, *operands: Array) -> Array:
        return self.reduce_among(alone, *operands)

    def reduce_among(self, combine: Combine, *operands: Array) -> Array:
        array, xp = operands[0], module_of(operands[0])
        shape = kept_shape(array.shape, self.axes)
        out = combine(fold_states(self._fold, operands, self.axes), partial(finished, self._fold, self._finish))
        undecided = to_host(xp.flatnonzero(out.view(np.int64) == _UNDECIDED_BITS))
        if len(undecided):
            kept_first = xp.moveaxis(array, self.axes, range(len(shape), array.ndim))
            rows = [to_host(kept_first[*map(int, np.unravel_index(index, shape)), ...]) for index in undecided]
            out[undecided] = backend_of(array).adopt(_redo(rows, self.dtype, combine))
        with np.errstate(over="ignore"):
            return cast(out, self.dtype).reshape(shape)
