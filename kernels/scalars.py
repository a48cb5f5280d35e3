"""Typed expressions for the user's kernels. Each operation has NumPy's result type and this library's bits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .arithmetic import numpy_arithmetic
from .formulas import FORMULAS, conversion
from .intrinsics import Number, bits_of, copysign, fabs, float_from, floor, fmod, rint, sqrt

#: A dtype; `int` or `float` for a Python number, which adapts to the dtypes that it meets; `Key`; or a tuple.
Kind = Any

BOOL = np.dtype(bool)
_SYMBOLS = {
    "add": "+", "subtract": "-", "multiply": "*", "divide": "/",
    "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^",
    "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">=", "equal": "==", "not_equal": "!=",
}  # fmt: skip
_FOR_TRUTHS = {"add": "|", "multiply": "&", "maximum": "|", "minimum": "&", "logical_and": "&", "logical_or": "|"}


class Unsupported(Exception):
    """The translator adds the user's line."""


class Value(NamedTuple):
    code: str
    kind: Kind


def _itself(a: Number) -> Number:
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


_FOR_FLOATS: dict[str, Any] = {
    "sqrt": sqrt, "absolute": fabs, "fabs": fabs, "floor": floor, "rint": rint, "ceil": _ceil, "trunc": _trunc,
    "fmod": fmod, "copysign": copysign,
    "isnan": _is_nan, "isinf": _is_inf, "isfinite": _is_finite, "signbit": _has_sign_bit,
}  # fmt: skip
_FOR_INTEGERS = {"maximum": _larger, "minimum": _smaller, "absolute": _magnitude, "floor": _itself, "ceil": _itself}


def stored(kind: Kind) -> np.dtype:
    """The dtype of a variable that holds a number."""
    if kind is int or kind is float:
        return np.dtype(kind)
    if not isinstance(kind, np.dtype) or kind.kind not in "biuf" or kind == np.float16:
        found = "a tuple" if isinstance(kind, tuple) else getattr(kind, "__name__", kind)
        raise Unsupported(f"this needs a bool, an integer, float32 or float64, not {found}")
    return kind


def common_kind(one: Kind, other: Kind) -> Kind:
    if isinstance(one, tuple) and isinstance(other, tuple) and len(one) == len(other):
        return tuple(map(common_kind, one, other))
    if one is other:
        return one
    stored(one), stored(other)
    if not isinstance(one, np.dtype) and not isinstance(other, np.dtype):
        return float
    return np.result_type(*(kind if isinstance(kind, np.dtype) else kind(0) for kind in (one, other)))


class Expressions:
    """Writes code in the subset that both compilers read alike, and collects the objects that it names."""

    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}

    def call(self, function: Any, *arguments: str) -> str:
        name = next((name for name, known in self.scope.items() if known is function), f"known{len(self.scope)}")
        self.scope[name] = function
        return f"{name}({', '.join(arguments)})"

    def constant(self, number: Any) -> Value:
        kind = BOOL if type(number) is bool else number.dtype if isinstance(number, np.generic) else type(number)
        if kind is int and not -(1 << 63) <= number < 1 << 63:
            if not 0 <= number < 1 << 64:
                raise Unsupported(f"{number} does not fit 64 bits")
            kind = np.dtype(np.uint64)
        dtype = stored(kind)
        # By its bits, through a function: `cupyx.jit` would compute with constants in Python, and has no Inf.
        bits = np.array(number, dtype).view(f"u{dtype.itemsize}")
        word = self.call(_itself, f"np.uint64({bits})")
        if dtype.kind == "f":
            return Value(self.call(float_from, f"np.int{8 * dtype.itemsize}({word})"), kind)
        return Value(self.cast(Value(word, np.dtype(np.uint64)), dtype), kind)

    def cast(self, value: Value, kind: Kind) -> str:
        if isinstance(kind, tuple) and isinstance(value.kind, tuple):
            parts = (Value(f"{value.code}[{index}]", each) for index, each in enumerate(value.kind))
            return value.code if kind == value.kind else f"({', '.join(map(self.cast, parts, kind))},)"
        if value.kind is kind or stored(value.kind) == stored(kind):
            return value.code
        return self.call(conversion(stored(value.kind), stored(kind)), value.code)

    def truth(self, value: Value) -> str:
        return self.cast(value, BOOL)

    def _function_for(self, name: str, dtype: np.dtype) -> Callable[..., Any] | None:
        others = FORMULAS[dtype.char] | _FOR_FLOATS if dtype.kind == "f" else _FOR_INTEGERS
        return numpy_arithmetic(dtype).get(name) or others.get(name)

    def ufunc(self, ufunc: np.ufunc, *values: Value) -> Value:
        name = ufunc.__name__
        if len(values) != ufunc.nin or ufunc.nout != 1:
            raise Unsupported(f"{name} takes {ufunc.nin} arguments here, and must give one result")
        if name == "square":
            return self.ufunc(np.multiply, *values * 2)
        if name.startswith("logical_"):
            values = tuple(Value(self.truth(value), BOOL) for value in values)
        are_weak = not any(isinstance(value.kind, np.dtype) for value in values)
        try:
            *loop, result = ufunc.resolve_dtypes(
                (*(stored(v.kind) if are_weak or not isinstance(v.kind, type) else v.kind for v in values), None)
            )
        except TypeError as error:
            raise Unsupported(str(error)) from None
        if result == BOOL and loop[0].kind in "iu" and name in _SYMBOLS:
            # A Python integer may be past the other operand's range.
            loop = [np.dtype(np.uint64 if set(loop) == {np.dtype(np.uint64)} else np.int64)] * 2
        codes = [self.cast(value, stored(dtype)) for value, dtype in zip(values, loop)]
        kind = {"f": float, "i": int}.get(result.kind, result) if are_weak else result
        return Value(self._code(name, stored(loop[0]), result, codes), kind)

    def _code(self, name: str, dtype: np.dtype, result: np.dtype, codes: list[str]) -> str:
        if name == "positive":
            return codes[0]
        if dtype == BOOL and name in ("invert", "logical_not"):
            return f"(not {codes[0]})"
        symbol = (_SYMBOLS | _FOR_TRUTHS | {"logical_xor": "^"} if dtype == BOOL else _SYMBOLS).get(name)
        if dtype.kind == "f" or result == BOOL:
            if symbol or name == "negative":
                return f"({codes[0]} {symbol} {codes[1]})" if symbol else f"(-{codes[0]})"
        elif symbol or name in ("negative", "invert"):
            # Signed integers wrap only as unsigned ones do.
            wide = [f"np.uint64({code})" for code in codes]
            unary = f"~{wide[0]}" if name == "invert" else f"np.uint64(0) - {wide[0]}"
            return f"np.{result.name}({f' {symbol} '.join(wide) if symbol else unary})"
        if not (function := self._function_for(name, dtype)):
            raise Unsupported(f"{name} of {dtype} has no version with the same bits on every device")
        return self.call(function, *codes) if result == BOOL else f"np.{result.name}({self.call(function, *codes)})"
