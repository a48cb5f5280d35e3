"""Lets the user's own `numba.njit` code call a function of this library.

Nothing else needs Numba.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from types import FunctionType

import numba
from llvmlite import binding, ir
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from ..backend.float_modes import ieee_mode
from .cache import digest
from .kernel import describe
from .llvm.functions import lowered, symbols_of
from .llvm.operators import call_external
from .llvm.values import INT64, TupleType, Type, Value, in_registers, items, make_tuple

_KEY = TupleType((INT64,) * 5)
_jitted: list[Callable[..., object]] = []


def _numba_type(own: Type) -> numba.types.Type:
    if isinstance(own, TupleType):
        return numba.types.Tuple([_numba_type(item) for item in own.items])
    return numba.from_dtype(own)


def _module_text(function: FunctionType, name: str, result: ir.Type) -> str:
    """Defines `name` with the key's numbers one by one, and with Numba's form of the `result`."""
    body, module = lowered(function, (_KEY, INT64, INT64)), ir.Module()
    entry = ir.Function(module, ir.FunctionType(result, [in_registers(INT64)] * (len(_KEY.items) + 2)), name)
    # Several of the user's functions may each bring a copy.
    entry.linkage = "weak_odr"
    entry.attributes.add("alwaysinline")
    builder = ir.IRBuilder(entry.append_basic_block())
    *key, index, draw = (Value(INT64, argument) for argument in entry.args)
    value = body.call(builder, [make_tuple(builder, key), index, draw])
    assert value is not None
    if isinstance(value.type, TupleType):
        whole = result(ir.Undefined)
        for place, part in enumerate(items(builder, value)):
            whole = builder.insert_value(whole, part.code, place)
        builder.ret(whole)
    else:
        builder.ret(value.code)
    return "\n".join(symbols_of(module, [body]).values())


@cache
def numba_type_of(function: FunctionType) -> numba.types.Type:
    """That of a jitted version of `function(key, index, draw)`."""
    with ieee_mode():
        result = _numba_type(lowered(function, (_KEY, INT64, INT64)).result)

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
        name, result_type = f"spmd_{digest(describe(function))}", context.get_value_type(result)
        module = binding.parse_assembly(_module_text(function, name, result_type))
        module.triple = builder.module.triple
        context.active_code_library.add_llvm_module(module)
        return call_external(builder, name, result_type, *values)

    @intrinsic
    def native(typer, seed, position, domain, subsequences, reciprocal, index, draw):  # type: ignore[no-untyped-def]
        return result(*[numba.int64] * 7), generate

    @numba.njit(forceinline=True)
    def jitted(key: tuple[int, ...], index: int, draw: int) -> object:
        return native(key[0], key[1], key[2], key[3], key[4], index, draw)

    # The type holds the function only weakly.
    _jitted.append(jitted)
    return numba.typeof(jitted)
