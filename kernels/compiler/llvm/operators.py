"""Python's operators on the values of a kernel.

Integers are computed in 64 bits, which are unsigned only if both operands are. Floats have NumPy's common dtype.
"""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from .values import (
    ADDRESS,
    BOOL,
    FLOAT64,
    INT64,
    UINT64,
    CompileError,
    PointerType,
    Value,
    cast,
    in_memory,
    in_registers,
    items,
    make_complex,
    part_dtype,
)

#: The names of the builder's methods.
_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul"}
_FOR_FLOATS = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}
_BITWISE = {"&": "and_", "|": "or_", "^": "xor"}


def _result_dtype(symbol: str, left: np.dtype, right: np.dtype) -> np.dtype:
    if left.kind in "fc" or right.kind in "fc":
        return np.promote_types(left, right)
    if symbol == "/":
        return FLOAT64
    if symbol in _BITWISE and left == right == BOOL:
        return BOOL
    if left.kind == "u" and (right.kind == "u" or symbol in ("<<", ">>")):
        return UINT64
    return INT64


def _divided(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, is_signed: bool) -> tuple[ir.Value, ir.Value]:
    """Python's `divmod`, but two zeros where the processor would trap."""
    word = a.type
    traps = builder.icmp_signed("==", b, word(0))
    if is_signed:
        overflows = builder.and_(builder.icmp_signed("==", a, word(-(1 << 63))), builder.icmp_signed("==", b, word(-1)))
        traps = builder.or_(traps, overflows)
    a, b = builder.select(traps, word(0), a), builder.select(traps, word(1), b)
    if not is_signed:
        return builder.udiv(a, b), builder.urem(a, b)
    quotient, remainder = builder.sdiv(a, b), builder.srem(a, b)
    signs_differ = builder.icmp_signed("<", builder.xor(remainder, b), word(0))
    is_too_high = builder.and_(builder.icmp_signed("!=", remainder, word(0)), signs_differ)
    return (
        builder.select(is_too_high, builder.sub(quotient, word(1)), quotient),
        builder.select(is_too_high, builder.add(remainder, b), remainder),
    )


def _of_integers(builder: ir.IRBuilder, symbol: str, a: ir.Value, b: ir.Value, is_signed: bool) -> ir.Value:
    if symbol in _ARITHMETIC:
        # As in C, signed integers must not overflow. Only so can LLVM follow a loop's addresses.
        return getattr(builder, _ARITHMETIC[symbol])(a, b, flags=["nsw"] if is_signed else [])
    if symbol in _BITWISE:
        return getattr(builder, _BITWISE[symbol])(a, b)
    if symbol == "<<":
        return builder.shl(a, b)
    if symbol == ">>":
        return builder.ashr(a, b) if is_signed else builder.lshr(a, b)
    if symbol == "//":
        return _divided(builder, a, b, is_signed)[0]
    if symbol == "%":
        return _divided(builder, a, b, is_signed)[1]
    raise CompileError(f"integers have no {symbol}")


def binary(builder: ir.IRBuilder, symbol: str, left: Value, right: Value) -> Value:
    if symbol == "+" and isinstance(left.type, PointerType):
        return advanced(builder, left, right)
    dtype = _result_dtype(symbol, left.dtype, right.dtype)
    a, b = cast(builder, left, dtype).code, cast(builder, right, dtype).code
    if dtype.kind in "biu":
        return Value(dtype, _of_integers(builder, symbol, a, b, dtype == INT64))
    if dtype.kind == "f" and symbol in _FOR_FLOATS:
        return Value(dtype, getattr(builder, _FOR_FLOATS[symbol])(a, b))
    raise CompileError(f"{dtype} has no {symbol}")


def unary(builder: ir.IRBuilder, symbol: str, value: Value) -> Value:
    if symbol == "not":
        return Value(BOOL, builder.not_(cast(builder, value, BOOL).code))
    if symbol == "-" and value.dtype.kind == "f":
        return Value(value.type, builder.fneg(value.code))
    if value.dtype.kind not in "iu":
        raise CompileError(f"{value.dtype} has no unary {symbol}")
    wide = cast(builder, value, INT64 if value.dtype.kind == "i" else UINT64)
    return Value(wide.type, builder.neg(wide.code) if symbol == "-" else builder.not_(wide.code))


def compared(builder: ir.IRBuilder, symbol: str, left: Value, right: Value) -> Value:
    dtype = np.promote_types(left.dtype, right.dtype)
    if dtype.kind == "f":
        compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    else:
        compare = builder.icmp_signed if dtype.kind == "i" else builder.icmp_unsigned
    return Value(BOOL, compare(symbol, cast(builder, left, dtype).code, cast(builder, right, dtype).code))


def advanced(builder: ir.IRBuilder, pointer: Value, offset: Value) -> Value:
    if offset.dtype.kind not in "biu":
        raise CompileError(f"an index must be an integer, not {offset.dtype}")
    index = cast(builder, offset, INT64).code
    return Value(pointer.type, builder.gep(pointer.code, [index], source_etype=in_memory(pointer.element)))


def _parts(builder: ir.IRBuilder, pointer: Value) -> list[Value]:
    """Pointers to both parts of a complex number. LLVM would not vectorise its move as one record."""
    first = Value(PointerType(part_dtype(pointer.element)), pointer.code)
    return [first, advanced(builder, first, Value(INT64, in_registers(INT64)(1)))]


def load(builder: ir.IRBuilder, pointer: Value) -> Value:
    dtype = pointer.element
    if dtype.kind == "c":
        return make_complex(builder, *(load(builder, part) for part in _parts(builder, pointer)))
    loaded = builder.load(pointer.code, typ=in_memory(dtype))
    if dtype == BOOL:
        return cast(builder, Value(np.dtype(np.uint8), loaded), BOOL)
    return Value(dtype, loaded)


def store(builder: ir.IRBuilder, pointer: Value, value: Value) -> None:
    value = cast(builder, value, pointer.element)
    if value.dtype.kind == "c":
        for target, part in zip(_parts(builder, pointer), items(builder, value)):
            store(builder, target, part)
    elif value.dtype == BOOL:
        builder.store(builder.zext(value.code, in_memory(BOOL)), pointer.code)
    else:
        builder.store(value.code, pointer.code)


def allocate(builder: ir.IRBuilder, own: ir.Type, alignment: int | None = None) -> ir.Value:
    """Memory on the stack. In the function's first block it is taken once, and LLVM can keep it in registers."""
    with builder.goto_entry_block():
        memory = builder.alloca(own)
    memory.type, memory.align = ADDRESS, alignment
    return memory


def call_external(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Calls a function that the module at hand does not define."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [each.type for each in arguments]), name)
    return builder.call(function, arguments)
