"""Lowers the expressions of one function. What is known when compiling stays a Python object."""

from __future__ import annotations

import ast
import builtins
import operator
from collections.abc import Callable
from functools import partial
from types import FunctionType

import numpy as np
from llvmlite import ir

from ..intrinsics import Intrinsic, private, scratch
from . import builtins as cpu
from .operators import advanced, allocate, binary, compared, load, unary
from .values import (
    BOOL,
    CompileError,
    PointerType,
    TupleType,
    Value,
    as_value,
    cast,
    common_type,
    in_registers,
    is_same,
    item,
    make_tuple,
)

_OPERATORS: dict[type, tuple[str, Callable[..., object]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv), ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow), ast.LShift: ("<<", operator.lshift), ast.RShift: (">>", operator.rshift),
    ast.BitAnd: ("&", operator.and_), ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
    ast.USub: ("-", operator.neg), ast.Invert: ("~", operator.invert), ast.Not: ("not", operator.not_),
    ast.Lt: ("<", operator.lt), ast.LtE: ("<=", operator.le), ast.Eq: ("==", operator.eq),
    ast.Gt: (">", operator.gt), ast.GtE: (">=", operator.ge), ast.NotEq: ("!=", operator.ne),
}  # fmt: skip


class Expressions:
    """`call` writes the call of another Python function, and gives its result."""

    def __init__(
        self, function: FunctionType, builder: ir.IRBuilder, call: Callable[[FunctionType, list[Value]], Value | None]
    ) -> None:
        self._function, self._builder, self._call_function = function, builder, call
        #: Each variable's type, with the address of its memory.
        self._variables: dict[str, Value] = {}

    def assign(self, name: str, value: Value) -> None:
        if name not in self._variables:
            self._variables[name] = Value(value.type, allocate(self._builder, value.code.type))
        variable = self._variables[name]
        if not is_same(variable.type, value.type):
            raise CompileError(f"{name} is {variable.type}, so it cannot become {value.type}")
        self._builder.store(value.code, variable.code)

    def _look_up(self, name: str) -> object:
        code = self._function.__code__
        if name in self._variables:
            variable = self._variables[name]
            return Value(variable.type, self._builder.load(variable.code, typ=in_registers(variable.type)))
        if name in code.co_varnames:
            raise CompileError(f"{name} has no value yet")
        if name in code.co_freevars:
            return (self._function.__closure__ or ())[code.co_freevars.index(name)].cell_contents
        if name in self._function.__globals__:
            return self._function.__globals__[name]
        return getattr(builtins, name)

    def value(self, node: ast.expr) -> Value:
        return as_value(self.evaluate(node))

    def evaluate(self, node: ast.expr) -> object:
        """A `Value`, or else the Python object that `node` stands for."""
        match node:
            case ast.Name(name):
                return self._look_up(name)
            case ast.Constant(known):
                return known
            case ast.BinOp(left, op, right):
                return self.operate(binary, op, self.evaluate(left), self.evaluate(right))
            case ast.UnaryOp(unary_op, operand):
                return self.operate(unary, unary_op, self.evaluate(operand))
            case ast.Compare(left, [comparison], [right]):
                return self.operate(compared, comparison, self.evaluate(left), self.evaluate(right))
            case ast.BoolOp(logical, operands):
                return self._short_circuit(logical, operands)
            case ast.IfExp(test, first, second):
                return self._either(self.evaluate(test), partial(self.evaluate, first), partial(self.evaluate, second))
            case ast.Tuple(parts):
                return make_tuple(self._builder, [self.value(part) for part in parts])
            case ast.Attribute(whole, name):
                return self._attribute(self.evaluate(whole), name)
            case ast.Subscript(whole, index):
                return self._element(self.value(whole), self.evaluate(index))
            case ast.Call(callee, arguments, []):
                return self._call(self.evaluate(callee), [self.evaluate(argument) for argument in arguments])
        raise CompileError(f"`{ast.unparse(node)}` is not supported")

    def operate(self, lower: Callable[..., Value], op: ast.AST, *operands: object) -> object:
        if type(op) not in _OPERATORS:
            raise CompileError(f"the operator {type(op).__name__} is not supported")
        symbol, in_python = _OPERATORS[type(op)]
        if all(type(operand) in (bool, int, float) for operand in operands):
            return in_python(*operands)
        return lower(self._builder, symbol, *map(as_value, operands))

    def _attribute(self, whole: object, name: str) -> object:
        if not isinstance(whole, Value):
            return getattr(whole, name)
        if not isinstance(whole.type, TupleType) or name not in whole.type.fields:
            raise CompileError(f"{whole.type} has no field {name}")
        return item(self._builder, whole, whole.type.fields.index(name))

    def _element(self, whole: Value, index: object) -> Value:
        if isinstance(whole.type, PointerType):
            return load(self._builder, advanced(self._builder, whole, as_value(index)))
        if not isinstance(index, int):
            raise CompileError("a tuple needs a constant index")
        return item(self._builder, whole, index)

    def _either(self, test: object, first: Callable[[], object], second: Callable[[], object]) -> object:
        """`first() if test else second()`."""
        if not isinstance(test, Value):
            return first() if test else second()
        builder = self._builder
        starts = builder.append_basic_block(), builder.append_basic_block()
        builder.cbranch(cast(builder, test, BOOL).code, *starts)
        values, ends = [], []
        for start, compute in zip(starts, (first, second)):
            builder.position_at_end(start)
            values.append(as_value(compute()))
            ends.append(builder.block)
        common, after = common_type(values[0].type, values[1].type), builder.append_basic_block()
        builder.position_at_end(after)
        result = builder.phi(in_registers(common))
        for value, end in zip(values, ends):
            with builder.goto_block(end):
                result.add_incoming(cast(builder, value, common).code, end)
                builder.branch(after)
        return Value(common, result)

    def _short_circuit(self, logical: ast.boolop, operands: list[ast.expr]) -> object:
        first = self.evaluate(operands[0])
        if len(operands) == 1:
            return first
        rest = partial(self._short_circuit, logical, operands[1:])
        if isinstance(logical, ast.And):
            return self._either(first, rest, lambda: first)
        return self._either(first, lambda: first, rest)

    def _call(self, callee: object, arguments: list[object]) -> object:
        if callee in (scratch, private):
            return cpu.scratch(self._builder, *arguments)
        values = [as_value(argument) for argument in arguments]
        if isinstance(callee, FunctionType):
            return self._call_function(callee, values)
        if isinstance(callee, Intrinsic):
            return cpu.INTRINSICS[callee.name](self._builder, *values)
        if callee is min or callee is max:
            return cpu.extreme(self._builder, "<" if callee is min else ">", *values)
        if isinstance(callee, type) and issubclass(callee, np.generic):
            return cast(self._builder, values[0], np.dtype(callee))
        raise CompileError(f"{callee!r} cannot be called")
