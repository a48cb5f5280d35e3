"""Distributions that make two or four values of each Philox call. `docs/random.md` specifies them.

Every product that feeds a sum is exact or an explicit fma, so the values are the same inside a user's kernel,
whose compiler may fuse what it likes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ..compiler.generating import polynomial
from ..compiler.intrinsics import Number, bits_of, float_from, fma, sqrt, wide_product
from ..math import coefficients
from ..math.exponentials import log_of_normal
from .philox import Key, Words, call_words, joined, unit_float32, unit_float64

#: The two or four values that one call's words give.
Values = tuple[Number, ...]

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_ZERO, _ONE, _HALF_WORD, _LOW = np.uint64(0), np.uint64(1), np.uint64(32), np.uint64(0xFFFFFFFF)
_WORD_STEP, _HALF_WORD_STEP, _LN2 = np.float32(2.0**-32), np.float32(2.0**-33), np.float32(coefficients.LN2[0])
_SQRT_HALF_BITS = 0x3F3504F3
_QUARTER_TURN_32, _QUARTER_TURN_64 = np.float32(coefficients.HALF_PI[0] * 2.0**-32), coefficients.HALF_PI[0] * 2.0**-53

_log1p_series = polynomial([1, *coefficients.LOG1P_SHORT], np.float32)
_sin32, _cos32 = (
    polynomial(each, np.float32) for each in ([1, *coefficients.SIN_SHORT], [1, -0.5, *coefficients.COS_SHORT])
)
_sin64, _cos64 = polynomial([1, *coefficients.SIN]), polynomial([1, -0.5, *coefficients.COS])


def _never(words: Words, p: Number, q: Number) -> bool:
    return False


def _alone(value: Number, x: Number) -> Number:
    return value


@dataclass(frozen=True, eq=False)
class Sampler:
    dtype: np.dtype
    per_call: int
    #: The type of its two parameters, p and q.
    parameter: type
    #: `values(words, p, q)` gives one call's elements, and `element(key, index, p, q)` any one element.
    values: Callable[[Words, Number, Number], Values]
    element: Callable[[Key, int, Number, Number], Number]
    #: `rejects(words, p, q)` says that `values` may be wrong, since an element may need another try.
    rejects: Callable[[Words, Number, Number], bool] = _never
    #: `applied(value, x)` is what is stored, given another array's element.
    applied: Callable[[Number, Number], Number] = _alone


@cache
def picking(per_call: int) -> Callable[[Values, int], Number]:
    def pick(values: Values, index: int) -> Number:
        value = values[1] if index & 1 else values[0]
        if per_call == 4:
            value = (values[3] if index & 1 else values[2]) if index & 2 else value
        return value

    return pick


def _sampler(
    dtype: np.dtype,
    per_call: int,
    parameter: type,
    standard: Callable[[Words], Values],
    scale: Callable[[Number, Number, Number], Number],
) -> Sampler:
    """`scale(value, p, q)` of each of `standard(words)`."""
    pick, shift = picking(per_call), per_call // 2

    def values(words: Words, p: Number, q: Number) -> Values:
        drawn = standard(words)
        return scale(drawn[0], p, q), scale(drawn[1], p, q), scale(drawn[2], p, q), scale(drawn[3], p, q)

    def pair(words: Words, p: Number, q: Number) -> Values:
        drawn = standard(words)
        return scale(drawn[0], p, q), scale(drawn[1], p, q)

    def element(key: Key, index: int, p: Number, q: Number) -> Number:
        return scale(pick(standard(call_words(key, index >> shift, 0)), index), p, q)

    return Sampler(dtype, per_call, parameter, values if per_call == 4 else pair, element)


def uniforms32(words: Words) -> Values:
    return unit_float32(words[0]), unit_float32(words[1]), unit_float32(words[2]), unit_float32(words[3])


def uniforms64(words: Words) -> Values:
    return unit_float64(words[0], words[1]), unit_float64(words[2], words[3])


def _exponential32(word: Number) -> Number:
    unit = fma(np.float32(np.uint32(word)), _WORD_STEP, _HALF_WORD_STEP)
    k = np.int32(bits_of(unit) - _SQRT_HALF_BITS) >> 23
    f = float_from(np.int32(bits_of(unit) - (k << 23))) - np.float32(1)
    return fma(-f, _log1p_series(f), np.float32(np.int32(-k)) * _LN2)


def _exponential64(low: Number, high: Number) -> float:
    return 0.0 - log_of_normal(1.0 - unit_float64(low, high))


def exponentials32(words: Words) -> Values:
    return _exponential32(words[0]), _exponential32(words[1]), _exponential32(words[2]), _exponential32(words[3])


def exponentials64(words: Words) -> Values:
    return _exponential64(words[0], words[1]), _exponential64(words[2], words[3])


def _on_circle(exponential: Number, quarters: Number, cosine: Number, sine: Number) -> tuple[Number, Number]:
    """Box and Muller's pair, for an angle of so many `quarters` plus one with this cosine and sine."""
    radius = sqrt(exponential + exponential)
    radius = -radius if quarters & np.uint64(2) else radius
    return radius * (-sine if quarters & _ONE else cosine), radius * (cosine if quarters & _ONE else sine)


def _normal_pair32(first: Number, second: Number) -> tuple[Number, Number]:
    angle = np.float32(np.int32(second << np.uint64(2))) * _QUARTER_TURN_32
    quarters = (second + np.uint64(1 << 29)) >> np.uint64(30)
    return _on_circle(_exponential32(first), quarters, _cos32(angle * angle), angle * _sin32(angle * angle))


def normals32(words: Words) -> Values:
    first, second = _normal_pair32(words[0], words[1]), _normal_pair32(words[2], words[3])
    return first[0], first[1], second[0], second[1]


def normals64(words: Words) -> Values:
    turn = joined(words[2], words[3])
    angle = np.float64(np.int64(turn << np.uint64(2)) >> 11) * _QUARTER_TURN_64
    quarters = (turn + np.uint64(1 << 61)) >> np.uint64(62)
    return _on_circle(
        _exponential64(words[0], words[1]), quarters, _cos64(angle * angle), angle * _sin64(angle * angle)
    )


STANDARD = {
    "uniform": {_FLOAT32: uniforms32, _FLOAT64: uniforms64},
    "exponential": {_FLOAT32: exponentials32, _FLOAT64: exponentials64},
    "normal": {_FLOAT32: normals32, _FLOAT64: normals64},
}


def _unscaled(value: Number, offset: Number, scale: Number) -> Number:
    return value


def scaled(value: Number, offset: Number, scale: Number) -> Number:
    return offset + scale * value


@cache
def continuous(name: str, dtype: np.dtype, is_scaled: bool) -> Sampler:
    """If it `is_scaled`, `p + q * value`."""
    return _sampler(dtype, 16 // dtype.itemsize, dtype.type, STANDARD[name][dtype], scaled if is_scaled else _unscaled)


def _is_below(value: Number, p: Number, q: Number) -> bool:
    return value < p


def _is_kept(value: Number, p: Number, q: Number) -> bool:
    return value >= np.float32(p)


def _factor(value: Number, p: Number, scale: Number) -> Number:
    return scale if _is_kept(value, p, scale) else scale - scale


def _scaled_or_dropped(factor: Number, x: Number) -> Number:
    return x * factor if factor != 0 else factor


BERNOULLI = _sampler(np.dtype(bool), 2, np.float64, uniforms64, _is_below)
DROPOUT_MASK = _sampler(np.dtype(bool), 4, np.float32, uniforms32, _is_kept)


@cache
def dropout(dtype: np.dtype) -> Sampler:
    """p is the share that is dropped, and q the factor for the rest."""
    return replace(_sampler(dtype, 4, dtype.type, uniforms32, _factor), applied=_scaled_or_dropped)


def _long_words(words: Words) -> Values:
    return joined(words[0], words[1]), joined(words[2], words[3])


def _high_product(a: Number, b: Number) -> Number:
    a_high, b_high = a >> _HALF_WORD, b >> _HALF_WORD
    middle = wide_product(a_high, b) + (wide_product(a, b) >> _HALF_WORD)
    carried = (wide_product(a, b_high) + (middle & _LOW)) >> _HALF_WORD
    return a if b == _ZERO else wide_product(a_high, b_high) + (middle >> _HALF_WORD) + carried


def _middle_of_short_product(a: Number, span: Number) -> Number:
    """Bits 32 to 95, for a span under 2^32."""
    return wide_product(a >> _HALF_WORD, span) + (wide_product(a, span) >> _HALF_WORD)


def _high_short_product(a: Number, span: Number) -> Number:
    return _middle_of_short_product(a, span) >> _HALF_WORD


def _may_reject_short(words: Words, low: Number, span: Number) -> bool:
    first, second = _long_words(words)
    return min(_middle_of_short_product(first, span) & _LOW, _middle_of_short_product(second, span) & _LOW) == _ZERO


def _may_reject(words: Words, low: Number, span: Number) -> bool:
    first, second = _long_words(words)
    return ((first * span < span) | (second * span < span)) & ((span & (span - _ONE)) != _ZERO)


@cache
def integers(dtype: np.dtype, is_short: bool = False) -> Sampler:
    """Lemire's method on 64 bits, for q values from p on. Both are uint64 and wrap, so a q of 0 stands for 2^64.

    If q is from 1 to 2^32 - 1, it `is_short`, and the same values take fewer multiplications.
    """
    high_product = _high_short_product if is_short else _high_product
    kind, pick, is_truth = dtype.type, picking(2), dtype.kind == "b"

    def in_range(word: Number, low: Number, span: Number) -> Number:
        value = low + high_product(word, span)
        if is_truth:
            return value != _ZERO
        return kind(value)

    def element(key: Key, index: int, low: Number, span: Number) -> Number:
        attempt = 0
        word = pick(_long_words(call_words(key, index >> 1, attempt)), index)
        # Without the 2^64 mod span lowest remainders, each value has equally many words.
        while word * span < span and word * span < (_ZERO - span) % span:
            attempt += 1
            word = pick(_long_words(call_words(key, index >> 1, attempt)), index)
        return in_range(word, low, span)

    return replace(
        _sampler(dtype, 2, np.uint64, _long_words, in_range),
        element=element,
        rejects=_may_reject_short if is_short else _may_reject,
    )
