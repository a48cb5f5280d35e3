"""The CPU's version of each intrinsic, and of `min` and `max`. Each takes a builder, then its arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir

from .operators import advanced, allocate, binary, call_external, compared, load, store
from .values import (
    BOOL,
    FLOAT64,
    INT64,
    UINT64,
    PointerType,
    Value,
    as_value,
    cast,
    common_type,
    constant,
    in_memory,
    in_registers,
    item,
    items,
    make_complex,
)


def extreme(builder: ir.IRBuilder, symbol: str, best: Value, *others: Value) -> Value:
    """`max` for the symbol `>`, and `min` for `<`. As in Python, the first stays if two do not compare."""
    for other in others:
        common = common_type(best.type, other.type)
        best, other = cast(builder, best, common), cast(builder, other, common)
        best = Value(common, builder.select(compared(builder, symbol, other, best).code, other.code, best.code))
    return best


def _reinterpreted(kind: str, builder: ir.IRBuilder, value: Value) -> Value:
    dtype = np.dtype(f"{kind}{value.dtype.itemsize}")
    return Value(dtype, builder.bitcast(value.code, in_registers(dtype)))


def _float_function(name: str, builder: ir.IRBuilder, *values: Value) -> Value:
    dtype = np.result_type(np.float32, *(value.dtype for value in values))
    arguments = [cast(builder, value, dtype).code for value in values]
    return Value(dtype, call_external(builder, f"llvm.{name}.f{8 * dtype.itemsize}", in_registers(dtype), *arguments))


def _fma(builder: ir.IRBuilder, a: Value, b: Value, c: Value) -> Value:
    return _float_function("fma", builder, a, cast(builder, b, a.type), cast(builder, c, a.type))


def _fmod(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    return Value(a.type, builder.frem(a.code, b.code))


def _difference(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    # LLVM would simplify a product with a constant -1, but may not assume the value of a weak symbol.
    minus_one = builder.module.globals.get("spmd_minus_one")
    if minus_one is None:
        minus_one = ir.GlobalVariable(builder.module, ir.DoubleType(), "spmd_minus_one")
        minus_one.linkage, minus_one.initializer, minus_one.global_constant = "weak", ir.DoubleType()(-1.0), True
    return _float_function("fmuladd", builder, b, Value(FLOAT64, builder.load(minus_one)), a)


def _bit_length(builder: ir.IRBuilder, value: Value) -> Value:
    word = cast(builder, value, INT64).code
    zeros = call_external(builder, "llvm.ctlz.i64", word.type, word, constant(False, BOOL).code)
    return Value(INT64, builder.sub(word.type(64), zeros))


def _wide_product(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    low_half = constant(0xFFFFFFFF, UINT64)
    return binary(builder, "*", *(binary(builder, "&", cast(builder, each, UINT64), low_half) for each in (a, b)))


def scratch(builder: ir.IRBuilder, kind: type, size: int) -> Value:
    dtype = np.dtype(kind)
    return Value(PointerType(dtype), allocate(builder, ir.ArrayType(in_memory(dtype), size), alignment=64))


def _fetch_add(builder: ir.IRBuilder, pointer: Value, value: Value) -> Value:
    before = load(builder, pointer)
    store(builder, pointer, binary(builder, "+", before, value))
    return before


def _raise_to(builder: ir.IRBuilder, pointer: Value, value: Value) -> None:
    store(builder, pointer, extreme(builder, ">", load(builder, pointer), value))


def _store_vector(builder: ir.IRBuilder, pointer: Value, values: Value) -> None:
    for index, value in enumerate(items(builder, values)):
        store(builder, advanced(builder, pointer, as_value(index)), value)


def _wide_vectors(builder: ir.IRBuilder) -> None:
    # llvmlite's own `add` admits only attributes without a value.
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')


def _prefetch(builder: ir.IRBuilder, pointer: Value) -> None:
    for_writing, into_every_cache, as_data = map(ir.IntType(32), (1, 3, 1))
    call_external(builder, "llvm.prefetch.p0", ir.VoidType(), pointer.code, for_writing, into_every_cache, as_data)


#: By name. Those that give a Python number let the lowering leave out the branches for a GPU.
INTRINSICS: dict[str, Callable[..., Value | int | None]] = {
    "bits_of": partial(_reinterpreted, "i"),
    "float_from": partial(_reinterpreted, "f"),
    **{name: partial(_float_function, name) for name in ("fabs", "copysign", "sqrt", "floor", "rint")},
    "fmod": _fmod,
    "fma": _fma,
    "difference": _difference,
    "bit_length": _bit_length,
    "wide_product": _wide_product,
    "real_part": partial(item, index=0),
    "imag_part": partial(item, index=1),
    "make_complex": make_complex,
    "accumulate": _fetch_add,
    "fetch_add": _fetch_add,
    "raise_to": _raise_to,
    "store_vector": _store_vector,
    "wide_vectors": _wide_vectors,
    "prefetch": _prefetch,
    "team": lambda builder: 0,
    "teams": lambda builder: 1,
    "lane": lambda builder: 0,
    "lanes": lambda builder: 1,
    "sync_team": lambda builder: None,
    "ballot": partial(cast, target=INT64),
}
