"""What an exact sum adds up: the elements themselves, their products, and so on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from .cascade import Cascade, add_to_levels, empty_cascade, merging, two_sum
from .digits import Sink, Window, deposit
from .fold import Fold
from .intrinsics import Number, fabs

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

# Each window holds any double that a cascade of such terms can reach.
_FLOAT32_WINDOW = Window(-7, 8)
_FLOAT64_WINDOW = Window(-34, 34)
_INTEGER_WINDOW = Window(-2, 7)


@dataclass(frozen=True, eq=False)
class Term:
    fold: Fold
    #: Digits enough for any sum of these terms.
    window: Window
    #: `deposit(sink, a, b)` adds one term to a wide accumulator.
    deposit: Callable[..., None]
    #: `value(a, b)` is the term, if it always fits one double.
    value: Callable[..., float] | None

    @property
    def paired(self) -> bool:
        return self.value is None


def _single(value: Callable[..., float], operands: tuple[np.dtype, ...], window: Window, narrow: bool) -> Term:
    """A term that fits one double. A narrow one leaves so many bits spare that one level mostly does."""

    def step(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
        if narrow:
            total, error = two_sum(state[1], value(a, b))
            return state[0] + fabs(error), total, state[2], state[3], state[4]
        total, errors, lost = add_to_levels(state[1], state[2], value(a, b))
        return state[0] + lost, total, errors, state[3], state[4]

    def deposit_term(sink: Sink, a: Number, b: Number) -> None:
        deposit(sink, value(a, b), 0)

    return Term(Fold(operands, _FLOAT64, 3, empty_cascade, step, merging(False)), window, deposit_term, value)


def _pair(
    split: Callable[..., tuple[float, float, float]],
    deposit_term: Callable[..., None],
    operands: tuple[np.dtype, ...],
    window: Window,
) -> Term:
    """A term that `split` gives as two doubles and a bound on their error."""

    def step(state: Cascade, a: Number, b: Number, position: int) -> Cascade:
        high, low, doubt = split(a, b)
        total, errors, lost = add_to_levels(state[1], state[2], high)
        low_total, low_errors, low_lost = add_to_levels(state[3], state[4], low)
        return state[0] + (lost + low_lost + doubt), total, errors, low_total, low_errors

    return Term(Fold(operands, _FLOAT64, 5, empty_cascade, step, merging(True)), window, deposit_term, None)


def loaded_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels read values of `dtype`."""
    return {"e": _FLOAT32, "?": np.dtype(np.uint8)}.get(dtype.char, dtype)


def _element(a: Number, b: Number) -> float:
    return np.float64(a)


def _split_integer(a: Number, b: Number) -> tuple[float, float, float]:
    low = np.uint32(a)
    return np.float64(a - low), np.float64(low), 0.0


def _deposit_split_integer(sink: Sink, a: Number, b: Number) -> None:
    high, low, _ = _split_integer(a, b)
    deposit(sink, high, 0)
    deposit(sink, low, 0)


def _in_own_precision(value: Callable[..., float], dtype: np.dtype, operands: int) -> Term:
    """A term whose values are all of the float `dtype`."""
    narrow = dtype == _FLOAT32
    return _single(value, (dtype,) * operands, _FLOAT32_WINDOW if narrow else _FLOAT64_WINDOW, narrow)


@cache
def elements(dtype: np.dtype) -> Term:
    dtype = loaded_as(dtype)
    if dtype.kind == "f":
        return _in_own_precision(_element, dtype, 1)
    if dtype.itemsize < 8:
        return _single(_element, (dtype,), _INTEGER_WINDOW, narrow=True)
    return _pair(_split_integer, _deposit_split_integer, (dtype,), _INTEGER_WINDOW)
