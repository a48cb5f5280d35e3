"""Lowers a Python function for given types of arguments, once in a process."""

from __future__ import annotations

import ast
from functools import cache
from itertools import count
from types import FunctionType
from typing import NamedTuple

from llvmlite import ir

from ..sources import definition_of
from .expressions import Expressions
from .operators import advanced, allocate, binary, call_external, store
from .values import (
    ADDRESS,
    BOOL,
    INT64,
    UINT64,
    CompileError,
    Type,
    Value,
    as_value,
    cast,
    in_registers,
    is_same,
    items,
)

_FEW_TURNS, _FEW_STATEMENTS = 16, 4
_serial_numbers = count()


class Lowered(NamedTuple):
    """A function that takes its arguments, and last the address for its result."""

    name: str
    result: Type | None
    #: The text of each symbol that it needs, its own included.
    symbols: dict[str, str]

    def call(self, builder: ir.IRBuilder, arguments: list[Value]) -> Value | None:
        codes = [argument.code for argument in arguments]
        if self.result is None:
            call_external(builder, self.name, ir.VoidType(), *codes, ADDRESS(None))
            return None
        memory = allocate(builder, in_registers(self.result))
        call_external(builder, self.name, ir.VoidType(), *codes, memory)
        return Value(self.result, builder.load(memory, typ=in_registers(self.result)))


def symbols_of(module: ir.Module, callees: list[Lowered]) -> dict[str, str]:
    """The callees' definitions take the place of the module's declarations."""
    symbols = {name: str(symbol) for name, symbol in module.globals.items()}
    for callee in callees:
        symbols |= callee.symbols
    return symbols


@cache
def lowered(function: FunctionType, types: tuple[Type, ...], is_kernel: bool = False) -> Lowered:
    name = f"{function.__name__}.{next(_serial_numbers)}"
    module = ir.Module()
    own = ir.Function(module, ir.FunctionType(ir.VoidType(), [*map(in_registers, types), ADDRESS]), name)
    own.linkage = "internal"
    own.attributes.add("noinline" if is_kernel or _only_copies(definition_of(function)) else "alwaysinline")
    body = _Body(function, own)
    try:
        body.write(types)
    except CompileError as error:
        error.add_note(f'  File "{function.__code__.co_filename}", line {body.line}, in {function.__name__}')
        raise
    return Lowered(name, body.result, symbols_of(module, body.callees))


def _only_copies(definition: ast.FunctionDef) -> bool:
    """Whether it is nested loops that call nothing. Inlining those gains no speed, and takes long to compile."""
    nodes = list(ast.walk(definition))
    loops = [node for node in nodes if isinstance(node, ast.For)]
    is_nested = any(isinstance(statement, ast.For) for loop in loops for statement in loop.body)
    # Each loop calls `range`.
    return is_nested and sum(isinstance(node, ast.Call) for node in nodes) == len(loops)


class _Loop(NamedTuple):
    """The blocks that `continue` and `break` go to."""

    next_turn: ir.Block
    after: ir.Block


class _Body:
    def __init__(self, function: FunctionType, own: ir.Function) -> None:
        self._definition, self._own = definition_of(function), own
        self._builder = ir.IRBuilder(own.append_basic_block())
        self._expressions = Expressions(function, self._builder, self._call)
        self._loops: list[_Loop] = []
        self.callees: list[Lowered] = []
        self.result: Type | None = None
        self.line = self._definition.lineno

    def write(self, types: tuple[Type, ...]) -> None:
        parameters = self._definition.args.args
        if len(parameters) != len(types):
            raise CompileError(f"it takes {len(parameters)} arguments, not {len(types)}")
        self._go_on_in(self._builder.append_basic_block())
        for parameter, own, argument in zip(parameters, types, self._own.args):
            self._expressions.assign(parameter.arg, Value(own, argument))
        self._block(self._definition.body)
        if not self._builder.block.is_terminated:
            self._builder.ret_void()

    def _call(self, function: FunctionType, arguments: list[Value]) -> Value | None:
        callee = lowered(function, tuple(argument.type for argument in arguments))
        self.callees.append(callee)
        return callee.call(self._builder, arguments)

    def _jump(self, target: ir.Block) -> None:
        if not self._builder.block.is_terminated:
            self._builder.branch(target)

    def _go_on_in(self, block: ir.Block) -> None:
        self._jump(block)
        self._builder.position_at_end(block)

    def _block(self, body: list[ast.stmt]) -> None:
        for statement in body:
            if self._builder.block.is_terminated:
                return
            self.line = statement.lineno
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        expressions = self._expressions
        match node:
            case ast.Assign(targets, source):
                value = expressions.value(source)
                for each in targets:
                    self._assign(each, value)
            case ast.AugAssign(target, op, source):
                result = expressions.operate(binary, op, expressions.value(target), expressions.value(source))
                self._assign(target, as_value(result))
            case ast.Expr(source):
                expressions.evaluate(source)
            case ast.Return(None):
                self._builder.ret_void()
            case ast.Return(source) if source:
                self._return(expressions.value(source))
            case ast.If(test, body, otherwise):
                self._if(expressions.evaluate(test), body, otherwise)
            case ast.While(test, body, []):
                self._while(test, body)
            case ast.For(target, ast.Call(ast.Name("range"), arguments, []), body, []):
                ends = [expressions.evaluate(each) for each in arguments]
                if indices := _indices_to_unroll(ends, body):
                    self._unrolled(target, indices, body)
                else:
                    self._for(target, [cast(self._builder, as_value(end), INT64) for end in ends], body)
            case ast.Continue():
                self._jump(self._loops[-1].next_turn)
            case ast.Break():
                self._jump(self._loops[-1].after)
            case ast.Pass():
                pass
            case _:
                raise CompileError("this statement is not supported")

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name("_"):
                pass
            case ast.Name(name):
                self._expressions.assign(name, value)
            case ast.Subscript(pointer, index):
                address = advanced(self._builder, self._expressions.value(pointer), self._expressions.value(index))
                store(self._builder, address, value)
            case ast.Tuple(targets):
                for each, part in zip(targets, items(self._builder, value), strict=True):
                    self._assign(each, part)
            case _:
                raise CompileError(f"`{ast.unparse(target)}` cannot be assigned to")

    def _return(self, value: Value) -> None:
        if self.result is not None and not is_same(self.result, value.type):
            raise CompileError(f"it returns {self.result} on one path and {value.type} on another")
        self.result = value.type
        self._builder.store(value.code, self._own.args[-1])
        self._builder.ret_void()

    def _if(self, test: object, body: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        if not isinstance(test, Value):
            self._block(body if test else otherwise)
            return
        builder = self._builder
        first, second, after = (builder.append_basic_block() for _ in range(3))
        builder.cbranch(cast(builder, test, BOOL).code, first, second)
        for start, statements in ((first, body), (second, otherwise)):
            builder.position_at_end(start)
            self._block(statements)
            self._jump(after)
        builder.position_at_end(after)

    def _enter_loop(self) -> None:
        loop = _Loop(self._builder.append_basic_block(), self._builder.append_basic_block())
        self._go_on_in(loop.next_turn)
        self._loops.append(loop)

    def _leave_unless(self, test: Value) -> None:
        inside = self._builder.append_basic_block()
        self._builder.cbranch(cast(self._builder, test, BOOL).code, inside, self._loops[-1].after)
        self._builder.position_at_end(inside)

    def _end_loop(self) -> None:
        loop = self._loops.pop()
        self._jump(loop.next_turn)
        self._builder.position_at_end(loop.after)

    def _while(self, test: ast.expr, body: list[ast.stmt]) -> None:
        self._enter_loop()
        self._leave_unless(self._expressions.value(test))
        self._block(body)
        self._end_loop()

    def _unrolled(self, target: ast.expr, indices: range, body: list[ast.stmt]) -> None:
        for index in indices:
            self._assign(target, as_value(index))
            self._block(body)

    def _for(self, target: ast.expr, ends: list[Value], body: list[ast.stmt]) -> None:
        builder, word = self._builder, in_registers(INT64)
        start = ends[0].code if len(ends) > 1 else word(0)
        stop = ends[1].code if len(ends) > 1 else ends[0].code
        step = ends[2].code if len(ends) > 2 else word(1)
        # Turns are counted, since the step past the last one may overflow.
        index_memory, left_memory = allocate(builder, word), allocate(builder, word)
        builder.store(start, index_memory)
        builder.store(_turns(builder, start, stop, step), left_memory)
        self._enter_loop()
        index, left = builder.load(index_memory, typ=word), builder.load(left_memory, typ=word)
        self._leave_unless(Value(INT64, left))
        builder.store(builder.add(index, step, flags=["nsw"]), index_memory)
        builder.store(builder.sub(left, word(1), flags=["nuw"]), left_memory)
        self._assign(target, Value(INT64, index))
        self._block(body)
        self._end_loop()


def _indices_to_unroll(ends: list[object], body: list[ast.stmt]) -> range | None:
    """A short, plain `for` loop is unrolled, so that the one around it can be vectorised. Others are left to LLVM."""
    known = [end for end in ends if isinstance(end, int)]
    if len(known) < len(ends) or range(*known)[_FEW_TURNS:] or len(body) > _FEW_STATEMENTS:
        return None
    jumps = ast.For, ast.While, ast.Break, ast.Continue, ast.Return
    if any(isinstance(node, jumps) for statement in body for node in ast.walk(statement)):
        return None
    return range(*known)


def _turns(builder: ir.IRBuilder, start: ir.Value, stop: ir.Value, step: ir.Value) -> ir.Value:
    """`len(range(start, stop, step))`, or none for a step of zero."""
    zero, one = step.type(0), step.type(1)
    if step == one:
        return builder.select(builder.icmp_signed("<", start, stop), builder.sub(stop, start), zero)
    goes_up = builder.icmp_signed(">", step, zero)
    low, high = builder.select(goes_up, start, stop), builder.select(goes_up, stop, start)
    has_turns = builder.and_(builder.icmp_signed("<", low, high), builder.icmp_signed("!=", step, zero))
    distance = Value(UINT64, builder.sub(builder.sub(high, low), one))
    stride = Value(UINT64, builder.select(goes_up, step, builder.neg(step)))
    return builder.select(has_turns, builder.add(binary(builder, "//", distance, stride).code, one), zero)
