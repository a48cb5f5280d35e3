"""The types that a kernel's values can have, and casts between them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np
from llvmlite import ir

from ..kernel import Parameter, fields_of

BOOL, INT32, INT64, UINT64, FLOAT64 = map(np.dtype, (bool, np.int32, np.int64, np.uint64, np.float64))
ADDRESS = ir.PointerType()


class CompileError(TypeError):
    """A function of this library is not written in the subset of Python that kernels use."""


@dataclass(frozen=True)
class PointerType:
    element: np.dtype


@dataclass(frozen=True)
class TupleType:
    items: tuple[Type, ...]
    #: The items' names, if it is a NamedTuple.
    fields: tuple[str, ...] = ()


type Type = np.dtype | PointerType | TupleType


@dataclass(frozen=True)
class Value:
    """What is computed while the kernel runs."""

    type: Type
    code: ir.Value

    @property
    def dtype(self) -> np.dtype:
        if not isinstance(self.type, np.dtype):
            raise CompileError(f"this needs a number, not {self.type}")
        return self.type

    @property
    def element(self) -> np.dtype:
        if not isinstance(self.type, PointerType):
            raise CompileError(f"this needs a pointer, not {self.type}")
        return self.type.element


def type_of_parameter(parameter: Parameter) -> Type:
    if isinstance(parameter, np.dtype):
        return PointerType(parameter)
    if fields := fields_of(parameter):
        return TupleType((INT64,) * len(fields), fields)
    return np.dtype(parameter)


@cache
def in_registers(own: Type) -> ir.Type:
    if isinstance(own, PointerType):
        return ADDRESS
    if isinstance(own, TupleType):
        return ir.LiteralStructType([in_registers(item) for item in own.items])
    if own.kind == "c":
        return ir.LiteralStructType([in_registers(part_dtype(own))] * 2)
    if own.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[own.itemsize]
    return ir.IntType(1 if own.kind == "b" else 8 * own.itemsize)


def in_memory(dtype: np.dtype) -> ir.Type:
    return ir.IntType(8) if dtype == BOOL else in_registers(dtype)


def part_dtype(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype


def constant(number: int | float, dtype: np.dtype) -> Value:
    return Value(dtype, in_registers(dtype)(number))


def as_value(known: object) -> Value:
    """Python's numbers have 64 bits. They do not adapt to the dtypes that they meet."""
    if isinstance(known, Value):
        return known
    if isinstance(known, np.generic):
        return constant(known.item(), known.dtype)
    if isinstance(known, bool):
        return constant(known, BOOL)
    if isinstance(known, float):
        return constant(known, FLOAT64)
    if isinstance(known, int) and -(1 << 63) <= known < 1 << 64:
        return constant(known, INT64 if known < 1 << 63 else UINT64)
    raise CompileError(f"{known!r} cannot be a value in a kernel")


def _joined(builder: ir.IRBuilder, own: Type, parts: list[Value]) -> Value:
    whole = in_registers(own)(ir.Undefined)
    for index, part in enumerate(parts):
        whole = builder.insert_value(whole, part.code, index)
    return Value(own, whole)


def make_tuple(builder: ir.IRBuilder, items: list[Value], fields: tuple[str, ...] = ()) -> Value:
    return _joined(builder, TupleType(tuple(item.type for item in items), fields), items)


def make_complex(builder: ir.IRBuilder, real: Value, imaginary: Value) -> Value:
    dtype = np.result_type(real.dtype, imaginary.dtype, np.complex64)
    return _joined(builder, dtype, [cast(builder, part, part_dtype(dtype)) for part in (real, imaginary)])


def _item_types(own: Type) -> tuple[Type, ...]:
    if isinstance(own, TupleType):
        return own.items
    if isinstance(own, np.dtype) and own.kind == "c":
        return (part_dtype(own),) * 2
    raise CompileError(f"this needs a tuple, not {own}")


def item(builder: ir.IRBuilder, whole: Value, index: int) -> Value:
    """An item of a tuple, or a part of a complex number."""
    return Value(_item_types(whole.type)[index], builder.extract_value(whole.code, index))


def items(builder: ir.IRBuilder, whole: Value) -> list[Value]:
    return [item(builder, whole, index) for index in range(len(_item_types(whole.type)))]


def is_same(first: Type, second: Type) -> bool:
    # A dtype raises if it is compared with what is none.
    return type(first) is type(second) and first == second


def common_type(first: Type, second: Type) -> Type:
    if isinstance(first, np.dtype) and isinstance(second, np.dtype):
        return np.promote_types(first, second)
    if is_same(first, second):
        return first
    raise CompileError(f"{first} and {second} have no common type")


def cast(builder: ir.IRBuilder, value: Value, target: Type) -> Value:
    """As C does it."""
    if is_same(value.type, target):
        return value
    source = value.dtype
    if not isinstance(target, np.dtype) or "c" in (source.kind, target.kind):
        raise CompileError(f"{source} cannot become {target}")
    if target == BOOL:
        compare = builder.fcmp_unordered if source.kind == "f" else builder.icmp_unsigned
        return Value(BOOL, compare("!=", value.code, value.code.type(0)))
    widens = source == BOOL or target.itemsize > source.itemsize
    if source.kind == "f" and target.kind == "f":
        convert = builder.fpext if widens else builder.fptrunc
    elif source.kind == "f":
        convert = builder.fptosi if target.kind == "i" else builder.fptoui
    elif target.kind == "f":
        convert = builder.sitofp if source.kind == "i" else builder.uitofp
    elif widens:
        convert = builder.sext if source.kind == "i" else builder.zext
    else:
        convert = builder.trunc
    return Value(target, convert(value.code, in_registers(target)))
