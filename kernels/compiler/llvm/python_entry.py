"""A kernel as a function that CPython can call: it unpacks the arguments, and runs without the GIL."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from ..kernel import Kernel
from .functions import lowered, symbols_of
from .operators import call_external
from .values import (
    ADDRESS,
    FLOAT64,
    INT32,
    INT64,
    UINT64,
    PointerType,
    TupleType,
    Type,
    Value,
    cast,
    in_registers,
    items,
    make_complex,
    make_tuple,
    part_dtype,
    type_of_parameter,
)

_INT, _WORD = in_registers(INT32), in_registers(INT64)
#: For each kind of dtype, CPython's function from an object or to one, and the dtype of its number.
_FROM_OBJECT = {
    "b": ("PyObject_IsTrue", INT32),
    "i": ("PyLong_AsLongLong", INT64),
    "u": ("PyLong_AsUnsignedLongLongMask", UINT64),
    "f": ("PyFloat_AsDouble", FLOAT64),
    "c": ("PyComplex_AsCComplex", np.dtype(np.complex128)),
}
_TO_OBJECT = {
    "b": ("PyBool_FromLong", INT64),
    "i": ("PyLong_FromLongLong", INT64),
    "u": ("PyLong_FromUnsignedLongLong", UINT64),
    "f": ("PyFloat_FromDouble", FLOAT64),
}


def _field(builder: ir.IRBuilder, record: ir.Value, offset: int) -> ir.Value:
    """The address that is stored `offset` bytes into `record`."""
    return builder.load(builder.gep(record, [_WORD(offset)], source_etype=ir.IntType(8)), typ=ADDRESS)


def _symbol(builder: ir.IRBuilder, name: str) -> ir.Value:
    """The address of a variable of CPython's."""
    symbol = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, ir.IntType(8), name)
    symbol.type = ADDRESS
    return symbol


def _fail_if(builder: ir.IRBuilder, test: ir.Value) -> None:
    """Raises the exception that is set, or else a TypeError."""
    with builder.if_then(test):
        is_unset = builder.icmp_unsigned("==", call_external(builder, "PyErr_Occurred", ADDRESS), ADDRESS(None))
        with builder.if_then(is_unset):
            call_external(builder, "PyErr_BadArgument", _INT)
        builder.ret(ADDRESS(None))


def _from_object(builder: ir.IRBuilder, given: ir.Value, own: Type) -> Value:
    if isinstance(own, PointerType):
        # In NumPy's C ABI the data address is the first field after the object header.
        return Value(own, _field(builder, given, object.__basicsize__))
    if isinstance(own, TupleType):
        size = call_external(builder, "PyTuple_Size", _WORD, given)
        _fail_if(builder, builder.icmp_signed("!=", size, _WORD(len(own.items))))
        parts = [call_external(builder, "PyTuple_GetItem", ADDRESS, given, _WORD(at)) for at in range(len(own.items))]
        return make_tuple(builder, [_from_object(builder, *each) for each in zip(parts, own.items)], own.fields)
    name, dtype = _FROM_OBJECT[own.kind]
    number = Value(dtype, call_external(builder, name, in_registers(dtype), given))
    if own.kind == "c":
        return make_complex(builder, *(cast(builder, part, part_dtype(own)) for part in items(builder, number)))
    return cast(builder, number, own)


def _to_object(builder: ir.IRBuilder, value: Value | None) -> ir.Value:
    if value is None:
        none = _symbol(builder, "_Py_NoneStruct")
        call_external(builder, "Py_IncRef", ir.VoidType(), none)
        return none
    if isinstance(value.type, TupleType):
        whole = call_external(builder, "PyTuple_New", ADDRESS, _WORD(len(value.type.items)))
        _fail_if(builder, builder.icmp_unsigned("==", whole, ADDRESS(None)))
        for index, part in enumerate(items(builder, value)):
            call_external(builder, "PyTuple_SetItem", _INT, whole, _WORD(index), _to_object(builder, part))
        return whole
    name, dtype = _TO_OBJECT[value.dtype.kind]
    return call_external(builder, name, ADDRESS, cast(builder, value, dtype).code)


def module_text(kernel: Kernel, name: str) -> str:
    """A module whose function `name` follows CPython's convention `METH_FASTCALL`."""
    types = tuple(map(type_of_parameter, kernel.parameters))
    body, module = lowered(kernel.function, types, is_kernel=True), ir.Module()
    entry = ir.Function(module, ir.FunctionType(ADDRESS, [ADDRESS, ADDRESS, _WORD]), name)
    builder, (_, given, count) = ir.IRBuilder(entry.append_basic_block()), entry.args
    _fail_if(builder, builder.icmp_signed("!=", count, _WORD(len(types))))
    arguments = [_from_object(builder, _field(builder, given, 8 * index), own) for index, own in enumerate(types)]
    _fail_if(builder, builder.icmp_unsigned("!=", call_external(builder, "PyErr_Occurred", ADDRESS), ADDRESS(None)))
    thread = call_external(builder, "PyEval_SaveThread", ADDRESS)
    result = body.call(builder, arguments)
    call_external(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    builder.ret(_to_object(builder, result))
    return "\n".join(symbols_of(module, [body]).values())
