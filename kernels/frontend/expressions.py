"""Translates the expressions of the user's function."""

from __future__ import annotations

import ast
import builtins
import math
import operator
import types
from collections.abc import Callable
from functools import partial, reduce
from types import FunctionType

import numpy as np

from ..random.in_kernel import KernelFunction
from .callables import WrappedFunction, global_index
from .values import (
    BOOL,
    FLOAT64,
    INT64,
    KEY,
    Cases,
    Item,
    Type,
    Unsupported,
    Value,
    checked,
    common_type,
    joined,
    numbers_in,
    only,
)
from .writer import Writer

_OPERATORS: dict[type, tuple[np.ufunc, Callable[..., object]]] = {
    ast.Add: (np.add, operator.add), ast.Sub: (np.subtract, operator.sub), ast.Mult: (np.multiply, operator.mul),
    ast.Div: (np.divide, operator.truediv), ast.FloorDiv: (np.floor_divide, operator.floordiv),
    ast.Mod: (np.remainder, operator.mod),
    ast.LShift: (np.left_shift, operator.lshift), ast.RShift: (np.right_shift, operator.rshift),
    ast.BitAnd: (np.bitwise_and, operator.and_), ast.BitOr: (np.bitwise_or, operator.or_),
    ast.BitXor: (np.bitwise_xor, operator.xor), ast.Invert: (np.invert, operator.invert),
    ast.USub: (np.negative, operator.neg), ast.UAdd: (np.positive, operator.pos),
    ast.Lt: (np.less, operator.lt), ast.LtE: (np.less_equal, operator.le), ast.Eq: (np.equal, operator.eq),
    ast.Gt: (np.greater, operator.gt), ast.GtE: (np.greater_equal, operator.ge), ast.NotEq: (np.not_equal, operator.ne),
}  # fmt: skip
_MATH_NAMES = "exp log expm1 log1p sin cos tanh sqrt fabs copysign fmod isnan isinf isfinite"
_MATH = {getattr(math, name): getattr(np, name) for name in _MATH_NAMES.split()} | {math.pow: np.power}
_ROUNDINGS = {math.floor: np.floor, math.ceil: np.ceil, math.trunc: np.trunc, round: np.rint}
_PYTHON_TYPES = {int: INT64, float: FLOAT64, bool: BOOL}
#: New in Python 3.15.
_LAZY_IMPORT = getattr(types, "LazyImportType", None)


def _look_up(function: FunctionType, path: list[str]) -> object:
    name, free = path[0], function.__code__.co_freevars
    if name in free:
        found = (function.__closure__ or ())[free.index(name)].cell_contents
    else:
        found = function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
        if type(found) is _LAZY_IMPORT:
            found = eval(name, function.__globals__)  # Its first use imports it, and binds the name.
    return reduce(getattr, path[1:], found)


class Expressions:
    """For one function. `call_helper` translates a call of another."""

    def __init__(
        self, function: FunctionType, writer: Writer, call_helper: Callable[[FunctionType, list[Item]], Item]
    ) -> None:
        self._function, self._writer, self._call_helper = function, writer, call_helper
        self._scalars, self._context = writer.scalars, writer.context
        self.variables: dict[str, Item] = {}
        self.line = 0

    def outer(self, node: ast.expr) -> object:
        """What a name from outside the function, or an attribute of one, stands for."""
        path = ast.unparse(node).split(".")
        if not all(map(str.isidentifier, path)) or path[0] in self._function.__code__.co_varnames:
            raise Unsupported(f"`{ast.unparse(node)}` has no value here")
        look_up = partial(_look_up, self._function, path)
        try:
            found = look_up()
        except (AttributeError, ValueError):
            raise Unsupported(f"`{'.'.join(path)}` is not defined") from None
        self._context.reads.append((look_up, found))
        return found

    def value(self, node: ast.expr) -> Item:
        self.line = node.lineno
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Constant() | ast.Name() | ast.Attribute():
                number = node.value if isinstance(node, ast.Constant) else self.outer(node)
                if type(number) not in _PYTHON_TYPES and not isinstance(number, np.generic):
                    raise Unsupported(f"`{ast.unparse(node)}` is not a real number; pass arrays and keys as arguments")
                return only(self._scalars.constant(number))
            case ast.BinOp(left, op, right):
                return self._binary(op, self.value(left), self.value(right), right)
            case ast.UnaryOp(ast.Not(), operand):
                return self._writer.each(self._not, self.value(operand))
            case ast.UnaryOp(unary, operand):
                return self._writer.each(self._operation(unary), self.value(operand))
            case ast.BoolOp(logical, operands):
                return self._short_circuit(logical, self.value(operands[0]), operands[1:])
            case ast.Compare(left, ops, others):
                return self._compared(self.value(left), ops, others)
            case ast.IfExp(test, first, second):
                return self._either(self.value(test), partial(self.value, first), partial(self.value, second))
            case ast.Tuple(parts) if len(parts) > 1:
                return [self.value(part) for part in parts]
            case ast.Subscript(whole, index):
                items, position = self.value(whole), self.value(index)
                number = position.types[0].number if isinstance(position, Cases) and len(position.values) == 1 else None
                if isinstance(items, list) and isinstance(number, int) and -len(items) <= number < len(items):
                    return items[number]
            case ast.Call(callee, arguments, []):
                return self._call(self.outer(callee), callee, arguments)
            case ast.Call():
                raise Unsupported("a call in a kernel takes its arguments by position")
        raise Unsupported(f"`{ast.unparse(node)}` is not arithmetic on scalars")

    def _operation(self, op: ast.AST) -> Callable[..., Value]:
        if type(op) not in _OPERATORS:
            raise Unsupported("this operator is not supported")
        return partial(self._scalars.operate, *_OPERATORS[type(op)])

    def _binary(self, op: ast.operator, left: Item, right: Item, written: ast.expr) -> Item:
        """`written` is the right operand's source."""
        each, scalars = self._writer.each, self._scalars
        if not isinstance(op, ast.Pow):
            return each(self._operation(op), left, right)
        is_negated = isinstance(written, ast.UnaryOp) and isinstance(written.op, ast.USub)
        if not is_negated or not all(own.is_python_int for cases in numbers_in([left, right]) for own in cases.types):
            return each(scalars.power, left, right)
        # Among Python integers `10**-n` is a float, unless n is 0.
        as_float = partial(scalars.as_type, dtype=FLOAT64, is_python=True)
        return self._either(
            each(self._operation(ast.Lt()), right, only(scalars.constant(0))),
            lambda: each(scalars.power, each(as_float, left), right),
            lambda: each(scalars.power, left, right),
        )

    def _on_one_element(self, *values: Value) -> None:
        """For what Python does only with one number."""
        if not all(value.type.is_uniform for value in values):
            self._context.need_scalars()

    def _not(self, value: Value) -> Value:
        self._on_one_element(value)
        truth = self._scalars.as_type(value, BOOL, is_python=True)
        return self._scalars.operate(np.equal, operator.eq, truth, self._scalars.constant(False))

    def test(self, item: Item) -> Value:
        """Whether a number counts as true."""
        truths = self._writer.each(partial(self._scalars.as_type, dtype=BOOL, is_python=True), item)
        return truths.values[0]

    def _either(self, condition: Item, first: Callable[[], Item], second: Callable[[], Item]) -> Item:
        test = self.test(condition)
        if test.type.literal:
            return first() if test.type.number else second()
        place, results = self._context.new_place(), []
        for taken_if, compute in ((True, first), (False, second)):
            with self._writer.branch(test, taken_if):
                results.append(self._writer.store(place, compute()))
        return self._writer.where_paths_meet(joined(results), test.type.is_uniform)

    def _short_circuit(self, logical: ast.boolop, first: Item, others: list[ast.expr]) -> Item:
        if not others:
            return first
        first = self._writer.held(first)

        def rest() -> Item:
            return self._short_circuit(logical, self.value(others[0]), others[1:])

        if isinstance(logical, ast.And):
            return self._either(first, rest, lambda: first)
        return self._either(first, lambda: first, rest)

    def _compared(self, left: Item, ops: list[ast.cmpop], others: list[ast.expr]) -> Item:
        right = self.value(others[0])
        first = self._writer.each(self._operation(ops[0]), left, right)
        if len(ops) == 1:
            return first
        return self._either(first, lambda: self._compared(right, ops[1:], others[1:]), lambda: first)

    def _call(self, callee: object, named: ast.expr, arguments: list[ast.expr]) -> Item:
        items, each = [self.value(argument) for argument in arguments], self._writer.each
        self.line = named.lineno
        if callee is global_index and not items:
            self._context.need_scalars()
            self._context.uses_index = True
            return only(Value(Type(INT64), "position"))
        if isinstance(callee, KernelFunction):
            return self._draw(callee, items)
        if isinstance(callee, np.ufunc):
            return each(partial(self._scalars.ufunc, callee), *items)
        if callee is np.where and len(items) == 3:
            return each(self._where, *items)
        if callee is abs and len(items) == 1:
            return each(partial(self._scalars.operate, np.absolute, abs), *items)
        if callee is pow and len(items) == 2:
            return self._binary(ast.Pow(), items[0], items[1], arguments[1])
        if (callee is min or callee is max) and len(items) > 1:
            return reduce(partial(self._extreme, callee), items)
        if isinstance(callee, type) and len(items) == 1 and (callee in _PYTHON_TYPES or issubclass(callee, np.generic)):
            return each(partial(self._converted, callee), *items)
        if isinstance(callee, WrappedFunction):
            callee = callee.function
        if isinstance(callee, FunctionType) and callee.__globals__.get("__name__", "").partition(".")[0] != "numpy":
            return self._call_helper(callee, items)
        if any(callee is known for known in _ROUNDINGS) and len(items) == 1:
            return each(partial(self._rounded, callee), *items)
        if any(callee is known for known in _MATH) and len(items) == _MATH[callee].nin:
            return each(partial(self._math, callee), *items)
        raise Unsupported(f"`{ast.unparse(named)}` cannot be called in a kernel like this")

    def _draw(self, callee: KernelFunction, items: list[Item]) -> Item:
        self._context.need_scalars()
        values = [item.values[0] for item in items if isinstance(item, Cases)]
        kinds = "".join(value.type.dtype.kind.replace("u", "i") for value in values)
        if len(items) != 3 or kinds != f"{KEY.kind}ii":
            raise Unsupported(f"{callee.__name__} takes a key, an index and a draw number")
        code = self._scalars.call(callee.function, values[0].code, *(self._scalars.cast(n, INT64) for n in values[1:]))
        if len(callee.dtypes) == 1:
            return only(Value(Type(callee.dtypes[0]), code))
        drawn = f"drawn_{self._context.new_place()}"
        self._writer.kernel.add(f"{drawn} = {code}")
        return [only(Value(Type(dtype), f"{drawn}[{index}]")) for index, dtype in enumerate(callee.dtypes)]

    def _where(self, test: Value, first: Value, second: Value) -> Value:
        common = common_type([first.type, second.type])
        return self._scalars.selected(test, first, second, INT64 if common.is_python_int else common.dtype)

    def _extreme(self, callee: Callable[..., object], first: Item, second: Item) -> Item:
        types = [own for item in (first, second) if isinstance(item, Cases) for own in item.types]
        if not all(own.is_uniform for own in types):
            self._context.need_scalars()
        if self._context.on_arrays or all(own.is_python and own.is_uniform for own in types):
            # Python gives one of the two as it is, and the first if they do not compare.
            op = ast.Lt() if callee is min else ast.Gt()
            return self._either(self._writer.each(self._operation(op), second, first), lambda: second, lambda: first)
        ufunc = np.minimum if callee is min else np.maximum
        return self._writer.each(partial(self._scalars.operate, ufunc, callee), first, second)

    def _converted(self, callee: type, value: Value) -> Value:
        if callee not in _PYTHON_TYPES:
            return self._scalars.as_type(value, checked(np.dtype(callee)))
        self._on_one_element(value)
        return self._scalars.as_type(value, _PYTHON_TYPES[callee], is_python=True)

    def _rounded(self, callee: Callable[..., object], value: Value) -> Value:
        self._on_one_element(value)
        if value.type.literal:
            return self._scalars.operate(_ROUNDINGS[callee], callee, value)
        if value.type.dtype.kind == "f":
            value = self._scalars.ufunc(_ROUNDINGS[callee], value)
        return self._scalars.as_type(value, INT64, is_python=True)

    def _math(self, callee: Callable[..., object], *values: Value) -> Value:
        """It computes in floats. On elements it has the type of NumPy's function, so float32 stays."""
        self._on_one_element(*values)
        are_uniform = all(value.type.is_uniform for value in values)
        has_floats = any(value.type.dtype.kind == "f" and not value.type.is_python for value in values)
        floats = []
        for value in values:
            if value.type.is_python or are_uniform:
                value = self._scalars.as_type(value, FLOAT64, is_python=True)
            elif not has_floats and callee in (math.pow, math.fmod, math.isnan, math.isinf, math.isfinite):
                value = self._scalars.as_type(value, FLOAT64)
            floats.append(value)
        result = self._scalars.operate(_MATH[callee], callee, *floats)
        return self._scalars.as_type(result, BOOL, is_python=True) if result.type.dtype == BOOL else result

    def in_place(self, op: ast.operator, target: ast.expr, right: ast.expr) -> Item:
        """`+=` and the like. An array keeps its dtype where NumPy allows the cast."""

        def update(old: Value, operand: Value) -> Value:
            new = (self._scalars.power if isinstance(op, ast.Pow) else self._operation(op))(old, operand)
            is_array = self._context.on_arrays and not old.type.is_uniform
            if is_array and np.can_cast(new.type.dtype, old.type.dtype, "same_kind"):
                return self._scalars.as_type(new, old.type.dtype)
            return new

        return self._writer.each(update, self.value(target), self.value(right))
