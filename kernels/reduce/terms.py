"""What an exact sum adds up: the elements themselves, their products, and so on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from ..backend.formats import FLOAT32, FLOAT64, format_of, loaded_as
from ..compiler.intrinsics import Number, bits_of, fabs, fma, imag_part, real_part
from ..floats.cascade import Cascade, add_to_levels, empty_cascade, merging, two_sum
from ..floats.digits import DIGIT_MASK, Sink, Window, decompose, deposit, deposit_integer, is_finite
from ..loops.fold import Fold, Term

# Each window holds any double that a cascade of such terms can reach.
_INTEGER_WINDOW = Window(-2, 7)
_WINDOWS = {FLOAT32: Window(-7, 8), FLOAT64: Window(-34, 34)}
_PRODUCT_WINDOWS = {FLOAT32: Window(-11, 12), FLOAT64: Window(-68, 68)}

# Below this the rounding error of a product may itself be rounded, by less than the second number.
_TINY_PRODUCT, _TINY_ERROR = 2.0**-960, 2.0**-1000
_LOW_BITS = (1 << 26) - 1

Step = Callable[[Cascade, Number, Number, int], Cascade]


def _cascade(step: Step, operands: tuple[np.dtype, ...], paired: bool = False) -> Fold:
    return Fold(operands, FLOAT64, 5 if paired else 3, empty_cascade, step, merging(paired))


def _single(value: Callable[..., float], operands: tuple[np.dtype, ...], window: Window, narrow: bool) -> Term:
    """A term that fits one double. A narrow one leaves so many bits spare that one level mostly does."""

    def one_level(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
        total, error = two_sum(state[1], value(a, b))
        return state[0] + fabs(error), total, state[2], state[3], state[4]

    def two_levels(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
        total, errors, lost = add_to_levels(state[1], state[2], value(a, b))
        return state[0] + lost, total, errors, state[3], state[4]

    def deposit_term(sink: Sink, a: Number, b: Number) -> None:
        deposit(sink, value(a, b), 0)

    careful = _cascade(two_levels, operands)
    if narrow:
        return Term(_cascade(one_level, operands), window, deposit_term, value, careful)
    return Term(careful, window, deposit_term, value)


def _pair(split: Callable[..., tuple[float, float, float]], operands: tuple[np.dtype, ...]) -> Fold:
    """The fold of a term that `split` gives as two doubles and a bound on their error."""

    def step(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
        high, low, doubt = split(a, b)
        total, errors, lost = add_to_levels(state[1], state[2], high)
        low_total, low_errors, low_lost = add_to_levels(state[3], state[4], low)
        return state[0] + (lost + low_lost + doubt), total, errors, low_total, low_errors

    return _cascade(step, operands, paired=True)


def _element(a: Number, b: Number) -> float:
    return np.float64(a)


def _split_integer(a: Number, b: Number) -> tuple[float, float, float]:
    low = np.uint32(a)
    return np.float64(a - low), np.float64(low), 0.0


def _deposit_split_integer(sink: Sink, a: Number, b: Number) -> None:
    high, low, _ = _split_integer(a, b)
    deposit(sink, high, 0)
    deposit(sink, low, 0)


@cache
def of_floats(value: Callable[..., float], dtype: np.dtype, operands: int = 1, narrow: bool = True) -> Term:
    """A term whose values are those of the float `dtype`. Not `narrow` if they will span many binades."""
    dtype = loaded_as(dtype)
    return _single(value, (dtype,) * operands, _WINDOWS[dtype], narrow and dtype == FLOAT32)


@cache
def elements(dtype: np.dtype) -> Term:
    dtype = loaded_as(dtype)
    if dtype.kind == "f":
        return of_floats(_element, dtype)
    if dtype.itemsize < 8:
        return _single(_element, (dtype,), _INTEGER_WINDOW, narrow=True)
    return Term(_pair(_split_integer, (dtype,)), _INTEGER_WINDOW, _deposit_split_integer)


def magnitude(a: Number, b: Number) -> float:
    return np.float64(fabs(a))


def unless_nan(a: Number, b: Number) -> float:
    return np.float64(a) if a == a else 0.0


def weight_unless_nan(a: Number, b: Number) -> float:
    return np.float64(b) if a == a else 0.0


def squared_deviation(a: Number, b: Number) -> float:
    return np.float64((a - b) * (a - b))


def squared_deviation_unless_nan(a: Number, b: Number) -> float:
    return squared_deviation(a, b) if a == a else 0.0


def _float32_product(a: Number, b: Number) -> float:
    return np.float64(a) * np.float64(b)


def _rough_float32_product(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
    total = fma(np.float64(a), np.float64(b), state[1])
    return fma(fabs(total), 2.0**-53, state[0]), total, state[2], state[3], state[4]


def _split_product(a: float, b: float) -> tuple[float, float, float]:
    high = a * b
    tiny = (fabs(high) < _TINY_PRODUCT) & (a != 0.0) & (b != 0.0)
    return high, fma(a, b, -high), _TINY_ERROR if tiny else 0.0


def _rough_start() -> Cascade:
    # More than all the underflows of any sum.
    return _TINY_ERROR, 0.0, 0.0, 0.0, 0.0


def _rough_product(state: Cascade, a: float, b: float, position: int) -> Cascade:
    """Dot2 of Ogita, Rump and Oishi. Its two plain additions err by less than 4 units of `errors`."""
    high = a * b
    total, error = two_sum(state[1], high)
    errors = state[2] + (error + fma(a, b, -high))
    return fma(fabs(errors), 2.0**-51, state[0]), total, errors, state[3], state[4]


def _deposit_product(sink: Sink, a: float, b: float) -> None:
    """Multiplies the significands as integers, so that nothing overflows or underflows."""
    if not (is_finite(a) and is_finite(b)):
        deposit(sink, a * b, 0)
    elif a != 0.0 and b != 0.0:
        p, p_exponent = decompose(a)
        q, q_exponent = decompose(b)
        sign, exponent = (bits_of(a) ^ bits_of(b)) >> 63, p_exponent + q_exponent
        middle = (p >> 26) * (q & _LOW_BITS) + (p & _LOW_BITS) * (q >> 26)
        low = (p & _LOW_BITS) * (q & _LOW_BITS) + ((middle & DIGIT_MASK) << 26)
        deposit_integer(sink, low, sign, exponent)
        deposit_integer(sink, (p >> 26) * (q >> 26) + ((middle >> 32) << 6), sign, exponent + 52)


@cache
def products(dtype: np.dtype) -> Term:
    """Exact products of two real operands."""
    dtype = loaded_as(dtype)
    operands, window = (dtype, dtype), _PRODUCT_WINDOWS[dtype]
    if dtype == FLOAT32:
        term = _single(_float32_product, operands, window, narrow=False)
        return replace(term, rough=_cascade(_rough_float32_product, operands))
    rough = replace(_cascade(_rough_product, operands), start=_rough_start)
    return Term(_pair(_split_product, operands), window, _deposit_product, rough=rough)


def _adapted(term: Term, factors: Callable[..., tuple], operands: tuple[np.dtype, ...], pairs: int) -> Term:
    """The sum of `term` for the one or two pairs of operands that `factors(a, b)` lists."""
    deposit_pair = term.deposit

    def adapt(fold: Fold) -> Fold:
        step_pair = fold.step

        def step(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
            listed = factors(a, b)
            if pairs == 2:
                state = step_pair(state, listed[2], listed[3], position)
            return step_pair(state, listed[0], listed[1], position)

        return replace(fold, operands=operands, step=step)

    def deposit_term(sink: Sink, a: Number, b: Number) -> None:
        listed = factors(a, b)
        if pairs == 2:
            deposit_pair(sink, listed[2], listed[3])
        deposit_pair(sink, listed[0], listed[1])

    return Term(adapt(term.fold), term.window, deposit_term, rough=term.rough and adapt(term.rough))


def _twice(a: Number, b: Number) -> tuple:
    return a, a, a, a


@cache
def squares(dtype: np.dtype) -> Term:
    return _adapted(products(dtype), _twice, (loaded_as(dtype),), 1)


@cache
def products_unless_nan(dtype: np.dtype) -> Term:
    """Leaves out the pairs whose first element is NaN."""
    zero = loaded_as(dtype).type(0)

    def factors(a: Number, b: Number) -> tuple:
        return a if a == a else zero, b if a == a else zero, zero, zero

    return _adapted(products(dtype), factors, (loaded_as(dtype),) * 2, 1)


@cache
def complex_products(dtype: np.dtype, imaginary: bool, conjugate: bool) -> Term:
    """One part of `a * b`, or of `conj(a) * b`."""

    def factors(a: Number, b: Number) -> tuple:
        a_imag = imag_part(a)
        if conjugate:
            a_imag = -a_imag
        if imaginary:
            return real_part(a), imag_part(b), a_imag, real_part(b)
        return real_part(a), real_part(b), -a_imag, imag_part(b)

    return _adapted(products(format_of(dtype).dtype), factors, (dtype, dtype), 2)
