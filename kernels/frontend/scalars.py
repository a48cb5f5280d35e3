"""Operations on single numbers. Each has the type that Python or NumPy gives it, and this library's bits."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from ..compiler.intrinsics import float_from
from ..loops.casts import conversion
from ..math.arithmetic import numpy_arithmetic
from ..math.formulas import FORMULAS
from ..math.powers import SPECIAL_EXPONENTS, power_shortcut
from .rehearsal import Rehearsal
from .scalar_functions import FOR_FLOATS, FOR_INTEGERS, as_double, itself, whole_unless_negative
from .values import BOOL, FLOAT64, INT64, UINT64, PythonNumber, Type, Unsupported, Value, checked, common_type, fits

_COMPARISONS = {
    "less": ("<", operator.lt), "less_equal": ("<=", operator.le), "equal": ("==", operator.eq),
    "greater": (">", operator.gt), "greater_equal": (">=", operator.ge), "not_equal": ("!=", operator.ne),
}  # fmt: skip
_BITWISE = {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"} | _BITWISE
_SYMBOLS |= {name: symbol for name, (symbol, _) in _COMPARISONS.items()}
_FOR_TRUTHS = {
    "add": "|", "multiply": "&", "maximum": "|", "minimum": "&", "fmax": "|", "fmin": "&",
    "logical_and": "&", "logical_or": "|", "logical_xor": "^",
}  # fmt: skip
# Python's results for these depend on the machine's math library.
_INEXACT = frozenset(["exp", "log", "expm1", "log1p", "sin", "cos", "tanh", "power"])
# What an operation does to the size of integers: it adds to it, multiplies it, or keeps that of an operand.
_ADDING = frozenset(["add", "subtract"])
_MULTIPLYING = frozenset(["multiply", "power", "left_shift"])
_KEEPING = frozenset(["negative", "absolute", "maximum", "minimum"])
# The last four leave 64 bits only at the very ends, as in `-(-2**63)`.
_MAY_OUTGROW = _ADDING | _MULTIPLYING | {"negative", "absolute", "invert", "floor_divide"}
_SMALL_STEP = 1 << 16
_PAST_64_BITS = "a Python integer that varies has only 64 bits, and no negative powers: use a float, as in `2.0**i`"


def _may_wrap(name: str, types: Sequence[Type]) -> bool:
    if name in _MULTIPLYING:
        return True
    operand_may_wrap = any(own.may_wrap for own in types)
    if name in _ADDING:
        # A counter that takes small steps would not get there in a lifetime.
        is_step = any(own.number is not None and abs(own.number) < _SMALL_STEP for own in types)
        return operand_may_wrap or not is_step
    return name in _KEEPING and operand_may_wrap


def _is_whole(number: PythonNumber | None) -> bool:
    return isinstance(number, int) or (isinstance(number, float) and number.is_integer())


class Scalars:
    """Writes expressions in the subset that both compilers read alike, and collects the objects that they name."""

    def __init__(self, rehearsal: Rehearsal, refusal: Callable[[str], str]) -> None:
        self.scope: dict[str, object] = {}
        #: `refusal` adds the user's line to a cause.
        self._rehearsal, self._refusal = rehearsal, refusal

    def call(self, function: object, *arguments: str) -> str:
        name = next((name for name, known in self.scope.items() if known is function), f"known{len(self.scope)}")
        self.scope[name] = function
        return f"{name}({', '.join(arguments)})"

    def require(self, holds: Callable[..., bool], values: Sequence[Value], cause: str) -> None:
        """Refuses the kernel unless this holds, now or in the rehearsal. Of elements nothing is known."""
        if all(value.type.literal for value in values):
            if not holds(*(value.type.number for value in values)):
                raise Unsupported(cause)
        elif all(value.type.is_uniform for value in values):
            self._rehearsal.require(self._in_python(holds, values), self._refusal(cause))

    def _in_python(self, function: object, values: Sequence[Value]) -> str:
        if not all(value.type.is_uniform for value in values):
            return "None"
        return f"{self._rehearsal.name(function)}({', '.join(value.python for value in values)})"

    def _embedded(self, number: np.generic) -> str:
        # By its bits, through a function: `cupyx.jit` would compute with constants in Python, and has no Inf.
        word = self.call(itself, f"np.uint64({int(number.view(f'u{number.itemsize}'))})")
        if checked(number.dtype).kind == "f":
            return self.call(float_from, f"np.int{8 * number.itemsize}({word})")
        return self._converted(word, UINT64, number.dtype)

    def constant(self, number: PythonNumber | np.generic) -> Value:
        python = self._rehearsal.name(number)
        if isinstance(number, np.generic):
            return Value(Type(checked(number.dtype), is_uniform=True), self._embedded(number), python)
        own = Type.of_constant(number)
        # An integer past 64 bits is used only through `own.number`.
        return Value(own, self._embedded(own.dtype.type(number if own.is_storable else 0)), python)

    def _converted(self, code: str, source: np.dtype, target: np.dtype) -> str:
        return code if source == target else self.call(conversion(checked(source), checked(target)), code)

    def cast(self, value: Value, dtype: np.dtype) -> str:
        """The code of `value` in `dtype`. As in NumPy, a Python integer must fit."""
        source, number = value.type, value.type.number
        if source.is_python_int and dtype.kind in "iu" and (number is not None or source.dtype != dtype):
            cause = f"a Python integer does not fit {dtype}: cast the other operand to a wider type, or to a float"
            self.require(lambda number: fits(number, dtype), [value], cause)
        if number is not None and (source.dtype.kind != "f" or dtype.kind == "f"):
            try:
                with np.errstate(over="ignore"):
                    return self._embedded(dtype.type(float(number) if dtype.kind == "f" else number))
            except OverflowError as error:
                raise Unsupported(str(error)) from None
        if source.may_wrap and dtype.kind in "fb":
            return self._converted(self.call(as_double, value.code, value.unwrapped), FLOAT64, dtype)
        if source.is_python_int and dtype.kind == "f":
            # NumPy rounds to a double first.
            return self._converted(self._converted(value.code, source.dtype, FLOAT64), FLOAT64, dtype)
        return self._converted(value.code, source.dtype, dtype)

    def as_type(self, value: Value, dtype: np.dtype, is_python: bool = False) -> Value:
        """`np.float32(value)` and the like, or with `is_python`, `int(value)`, `float(value)` or `bool(value)`."""
        if is_python and value.type.is_python and value.type.dtype == dtype:
            return value
        convert = type(dtype.type(0).item()) if is_python else dtype.type
        if is_python and value.type.literal:
            return self._folded(convert, [value])
        if convert is int and value.type.dtype == UINT64:
            dtype = UINT64
        result = Value(Type(checked(dtype), is_python, value.type.is_uniform), self.cast(value, dtype))
        result = result._replace(python=self._in_python(convert, [value]))
        if convert is int and value.type.dtype.kind == "f":
            self.require(lambda number: fits(number, INT64), [result], _PAST_64_BITS)
        return result

    def selected(self, test: Value, first: Value, second: Value, dtype: np.dtype) -> Value:
        """`np.where`."""
        return Value(
            Type(dtype, False, all(value.type.is_uniform for value in (test, first, second))),
            f"({self.cast(first, dtype)} if {self.cast(test, BOOL)} else {self.cast(second, dtype)})",
            self._in_python(np.where, [test, first, second]),
        )

    def _folded(self, function: Callable[..., object], values: Sequence[Value]) -> Value:
        try:
            number = function(*(value.type.number for value in values))
        except (ArithmeticError, TypeError, ValueError) as error:
            raise Unsupported(f"Python gives {error!r}") from None
        return self.constant(number)

    def operate(self, ufunc: np.ufunc, function: Callable[..., object], *values: Value) -> Value:
        """Python's `function`, which on NumPy's numbers is `ufunc`."""
        if not all(value.type.is_python for value in values):
            return self.ufunc(ufunc, *values)
        name = ufunc.__name__
        is_exact = name not in _INEXACT or (name == "power" and _is_whole(values[1].type.number))
        if is_exact and all(value.type.literal for value in values):
            return self._folded(function, values)
        common = common_type([value.type for value in values]).dtype
        if name == "divide" or (name in _COMPARISONS and common == FLOAT64):
            self._require_exact_doubles(name, values)
        if name in _COMPARISONS and common.kind in "iu":
            code, dtype = self._compared(name, *values), BOOL
        else:
            # Python's bools are integers, except among themselves under `&`, `|` and `^`.
            working = INT64 if common == BOOL and name not in _BITWISE else common
            *loop, dtype = self._loop(ufunc, [working] * len(values))
            code = self._code(name, loop[0], dtype, [self.cast(*each) for each in zip(values, loop)])
        result = Value(Type(dtype, True, all(value.type.is_uniform for value in values)), code)
        result = result._replace(python=self._in_python(function, values))
        if name in _MAY_OUTGROW and result.type.is_python_int:
            self.require(lambda number: fits(number, dtype), [result], _PAST_64_BITS)
        if dtype == INT64 and not result.type.is_uniform and _may_wrap(name, [value.type for value in values]):
            return Value(result.type._replace(may_wrap=True), code, unwrapped=self._in_doubles(name, values))
        return result

    def _in_doubles(self, name: str, values: Sequence[Value]) -> str:
        if name == "left_shift":
            factor = self._in_doubles("power", [self.constant(2), values[1]])
            return f"({self.cast(values[0], FLOAT64)} * {factor})"
        doubles = [self.cast(value, FLOAT64) for value in values]
        code = self._code(name, FLOAT64, FLOAT64, doubles)
        return self.call(whole_unless_negative, code, doubles[1]) if name == "power" else code

    def _require_exact_doubles(self, name: str, values: Sequence[Value]) -> None:
        """Python divides integers, and compares one with a float, without rounding them first."""
        integers = [value for value in values if value.type.is_python_int]
        if all(value.type.is_uniform for value in values) and (name != "divide" or len(integers) == 2):
            for value in integers:
                cause = "a Python integer has more bits than a float: convert it with `float` first"
                self.require(lambda number: abs(number) < 1 << 1000 and float(number) == number, [value], cause)

    def _loop(self, ufunc: np.ufunc, kinds: Sequence[np.dtype | type]) -> list[np.dtype]:
        if len(kinds) != ufunc.nin or ufunc.nout != 1:
            raise Unsupported(f"{ufunc.__name__} takes {ufunc.nin} arguments here, and must give one result")
        try:
            return list(map(checked, ufunc.resolve_dtypes((*kinds, None))))
        except TypeError as error:
            raise Unsupported(str(error)) from None

    def ufunc(self, ufunc: np.ufunc, *values: Value) -> Value:
        """Its result is NumPy's, also for Python numbers."""
        name, types = ufunc.__name__, [value.type for value in values]
        dtypes = [checked(each.dtype) for each in types]
        python = self._in_python(ufunc, values)
        if name.startswith("logical_"):
            kinds: list[np.dtype | type] = [BOOL] * len(values)
        elif all(each.is_python for each in types):
            kinds = [common_type(types).dtype] * len(values)
        else:
            kinds = [each.for_promotion for each in types]
        *loop, result = self._loop(ufunc, kinds)
        if name in _COMPARISONS and all(dtype.kind in "biu" for dtype in dtypes) and loop[0] != BOOL:
            code = self._compared(name, *values)
        else:
            if name == "power" and result.kind in "iu":
                self.require(
                    lambda exponent: exponent >= 0, values[1:], "integers have no negative powers: use a float"
                )
            code = self._code(name, loop[0], result, [self.cast(*each) for each in zip(values, loop)])
        return Value(Type(result, False, all(each.is_uniform for each in types)), code, python)

    def _compared(self, name: str, left: Value, right: Value) -> str:
        """Integers compare by their values, whatever their types."""
        exact = self._compared_in_64_bits(name, left, right)
        if not (left.type.may_wrap or right.type.may_wrap):
            return exact
        # Rounding to doubles keeps the order of those that it tells apart.
        first, second = self.cast(left, FLOAT64), self.cast(right, FLOAT64)
        return f"({exact} if {first} == {second} else {first} {_SYMBOLS[name]} {second})"

    def _compared_in_64_bits(self, name: str, left: Value, right: Value) -> str:
        symbol, compare = _COMPARISONS[name]
        if not (left.type.is_storable and right.type.is_storable):
            return self._embedded(np.bool_(compare(left.type.number or 0, right.type.number or 0)))
        dtypes = [UINT64 if value.type.dtype == UINT64 else INT64 for value in (left, right)]
        codes = [self.cast(left, dtypes[0]), self.cast(right, dtypes[1])]
        if dtypes[0] == dtypes[1]:
            return f"({codes[0]} {symbol} {codes[1]})"
        signed = dtypes.index(INT64)
        if_negative = self._embedded(np.bool_(compare(signed, 1 - signed)))
        return f"({if_negative} if {codes[signed]} < 0 else np.uint64({codes[0]}) {symbol} np.uint64({codes[1]}))"

    def _code(self, name: str, dtype: np.dtype, result: np.dtype, codes: list[str]) -> str:
        if name == "square":
            return self._code("multiply", dtype, result, codes * 2)
        if name == "reciprocal" and dtype.kind == "f":
            return self._code("divide", dtype, result, [self._embedded(dtype.type(1)), *codes])
        if name == "positive" or (dtype == BOOL and name in ("absolute", "floor", "ceil", "trunc")):
            return codes[0]
        if dtype == BOOL and name in ("invert", "logical_not"):
            return f"(not {codes[0]})"
        symbol = (_SYMBOLS | _FOR_TRUTHS if dtype == BOOL else _SYMBOLS).get(name)
        if dtype.kind == "f" or result == BOOL:
            if symbol or name == "negative":
                return f"({codes[0]} {symbol} {codes[1]})" if symbol else f"(-{codes[0]})"
        elif symbol or name in ("negative", "invert"):
            # Signed integers wrap only as unsigned ones do.
            wide = [f"np.uint64({code})" for code in codes]
            unary = f"~{wide[0]}" if name == "invert" else f"np.uint64(0) - {wide[0]}"
            return f"np.{result.name}({f' {symbol} '.join(wide) if symbol else unary})"
        others = FORMULAS[dtype.char] | FOR_FLOATS if dtype.kind == "f" else FOR_INTEGERS
        if not (function := numpy_arithmetic(dtype).get(name) or others.get(name)):
            raise Unsupported(f"{name} of {dtype} has no version with the same bits on every device")
        return self.call(function, *codes) if result == BOOL else f"np.{result.name}({self.call(function, *codes)})"

    def power(self, base: Value, exponent: Value) -> Value:
        """`**`, with NumPy's shortcuts."""
        own, number = exponent.type, exponent.type.number
        if own.is_python_int and base.type == Type(BOOL):
            if shortcut := power_shortcut(number, BOOL):
                return self.ufunc(shortcut, base)
            self.require(lambda exponent: exponent != 2, [exponent], "the square of a bool is an int8: cast it first")
        result = self.operate(np.power, operator.pow, base, exponent)
        if base.type.dtype.kind != "f" or result.type.literal or not own.is_python or own.dtype == BOOL:
            return result
        dtype, code = result.type.dtype, self.cast(base, result.type.dtype)
        # An exponent that is not a constant may turn out to be any special one of its type.
        candidates = SPECIAL_EXPONENTS if number is None else (number,)
        for special in candidates:
            shortcut = power_shortcut(special, dtype)
            if shortcut is None or isinstance(special, int) != own.is_python_int:
                continue
            shortened = self._code(shortcut.__name__, dtype, dtype, [code])
            if number is None:
                test = self.operate(np.equal, operator.eq, exponent, self.constant(special))
                shortened = f"({shortened} if {test.code} else {result.code})"
            result = result._replace(code=shortened)
        return result
