"""Compiles kernels with Numba."""

from __future__ import annotations

import math
import operator
import pickle
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, serialize
from numba.core.caching import NullCache
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import NativeValue, intrinsic, lower_builtin, models, overload, register_model, unbox

from .cache import Entry, cache_entry, digest
from .kernel import Kernel, Parameter, link

if numba.config.DISABLE_JIT:
    raise RuntimeError("spmd's kernels run only when compiled: unset NUMBA_DISABLE_JIT")

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


class _Pointer(types.CPointer):
    """Taken straight from an array object, which costs far less than Numba's own array type."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"pointer({dtype})"


@register_model(_Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: _Pointer) -> None:
        super().__init__(manager, pointer, manager.lookup(pointer.dtype).get_data_type().as_pointer())


@unbox(_Pointer)
def _unbox_pointer(pointer: _Pointer, array: Any, unboxer: Any) -> NativeValue:
    # In NumPy's C ABI the data address is the first field after the object header.
    field = cgutils.pointer_add(
        unboxer.builder, array, object.__basicsize__, unboxer.context.get_value_type(pointer).as_pointer()
    )
    return NativeValue(unboxer.builder.load(field))


# Numba's own pointers do not convert a bool to its byte, and move a complex number as a record, which LLVM
# does not vectorise.
@lower_builtin(operator.getitem, _Pointer, types.Integer)
def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    dtype, address = signature.args[0].dtype, builder.gep(values[0], [values[1]])
    if not isinstance(dtype, types.Complex):
        return context.unpack_value(builder, dtype, address)
    return cgutils.pack_struct(
        builder, [builder.load(cgutils.gep_inbounds(builder, address, 0, part)) for part in (0, 1)]
    )


@lower_builtin(operator.setitem, _Pointer, types.Integer, types.Any)
def _store(context: Any, builder: Any, signature: Any, values: Any) -> None:
    dtype, address = signature.args[0].dtype, builder.gep(values[0], [values[1]])
    if not isinstance(dtype, types.Complex):
        return context.pack_value(builder, dtype, values[2], address)
    for part in (0, 1):
        builder.store(builder.extract_value(values[2], part), cgutils.gep_inbounds(builder, address, 0, part))


@intrinsic
def _advance(typer: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda _, builder, __, values: builder.gep(values[0], [values[1]])


@overload(operator.add, jit_options=_OPTIONS)
def _add_to_pointer(pointer: Any, offset: Any) -> Any:
    def add(pointer: Any, offset: Any) -> Any:
        return _advance(pointer, offset)

    return add if isinstance(pointer, _Pointer) else None


def _bit_cast(source: Any, target: Any) -> Any:
    return target(source), lambda context, builder, _, values: builder.bitcast(
        values[0], context.get_value_type(target)
    )


@intrinsic
def _bits_of(typer: Any, value: Any) -> Any:
    return _bit_cast(value, types.Integer(f"int{value.bitwidth}"))


@intrinsic
def _float_from(typer: Any, bits: Any) -> Any:
    return _bit_cast(bits, types.Float(f"float{bits.bitwidth}"))


def _float_function(name: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.module.declare_intrinsic(name, [values[0].type]), values)

    return intrinsic(lambda typer, value: (value(value), generate))


@intrinsic
def _fma(typer: Any, a: Any, b: Any, c: Any) -> Any:
    return a(a, a, a), lambda _, builder, __, values: builder.fma(*values)


@intrinsic
def _difference(typer: Any, a: Any, b: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        double, module = ir.DoubleType(), builder.module
        # LLVM would simplify a product with a constant -1, but may not assume the value of a weak symbol.
        minus_one = module.globals.get("spmd_minus_one") or ir.GlobalVariable(module, double, "spmd_minus_one")
        minus_one.linkage, minus_one.initializer, minus_one.global_constant = "weak", double(-1.0), True
        multiply_add = module.declare_intrinsic("llvm.fmuladd", [double], ir.FunctionType(double, [double] * 3))
        return builder.call(multiply_add, [values[1], builder.load(minus_one), values[0]])

    return types.float64(types.float64, types.float64), generate


@intrinsic
def _bit_length(typer: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(values[0].type(64), builder.ctlz(values[0], cgutils.false_bit))

    return types.int64(types.int64), generate


@intrinsic(prefer_literal=True)
def _scratch(typer: Any, dtype: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, context.get_data_type(dtype.dtype), size.literal_value)
        memory.align = 64
        return memory

    return _Pointer(dtype.dtype)(dtype, size), generate


@intrinsic
def _store_vector(typer: Any, pointer: Any, items: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for index, item in enumerate(cgutils.unpack_tuple(builder, values[1])):
            builder.store(item, builder.gep(values[0], [ir.IntType(64)(index)]))

    return types.void(pointer, items), generate


@intrinsic
def _prefetch(typer: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(values[0], cgutils.voidptr_t), word(1), word(3), word(1)])

    return types.void(pointer), generate


@intrinsic
def _wide_vectors(typer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        # llvmlite's own `add` admits only attributes without a value.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), generate


def _accumulate(pointer: Any, value: int) -> None:
    pointer[0] += value


def _fetch_add(pointer: Any, value: float) -> float:
    before = pointer[0]
    pointer[0] = before + value
    return before


def _raise_to(pointer: Any, value: int) -> None:
    pointer[0] = max(pointer[0], value)


class _ForInlining(Compiler):
    """Leaves optimisation to the kernel that a function becomes part of, which saves a third of the time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.state.library = self.state.targetctx.codegen().create_library("inlined")
        self.state.library._optimize_final_module = lambda: None


def _inlined(function: Callable[..., Any]) -> Any:
    return numba.njit(function, forceinline=True, no_cpython_wrapper=True, pipeline_class=_ForInlining, **_OPTIONS)


_ZERO, _ONE = _inlined(lambda: 0), _inlined(lambda: 1)
_INTRINSICS = {
    "bits_of": _bits_of,
    "float_from": _float_from,
    "fabs": abs,
    "copysign": math.copysign,
    "sqrt": math.sqrt,
    "floor": _float_function("llvm.floor"),
    "rint": _float_function("llvm.rint"),
    "fmod": np.fmod,
    "fma": _fma,
    "difference": _difference,
    "bit_length": _bit_length,
    "real_part": _inlined(lambda value: value.real),
    "imag_part": _inlined(lambda value: value.imag),
    "make_complex": complex,
    "scratch": _scratch,
    "private": _scratch,
    "wide_product": _inlined(lambda a, b: np.uint64(np.uint32(a)) * np.uint64(np.uint32(b))),
    "accumulate": _inlined(_accumulate),
    "fetch_add": _inlined(_fetch_add),
    "raise_to": _inlined(_raise_to),
    "store_vector": _store_vector,
    "wide_vectors": _wide_vectors,
    "prefetch": _prefetch,
    "team": _ZERO,
    "teams": _ONE,
    "lane": _ZERO,
    "lanes": _ONE,
    "sync_team": _ZERO,
    "ballot": int,
}


@cache
def device_function(function: Callable[..., Any]) -> Any:
    return _inlined(link(function, device_function, _INTRINSICS.__getitem__))


def _numba_type(parameter: Parameter) -> Any:
    if isinstance(parameter, np.dtype):
        return _Pointer(numba.from_dtype(parameter))
    if hasattr(parameter, "_fields"):
        return types.NamedUniTuple(types.int64, len(parameter._fields), parameter)
    return numba.from_dtype(np.dtype(parameter))


class _DiskCache(NullCache):
    """Numba's own cache knows a function by its file, which all generated kernels would share."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry

    def load_overload(self, signature: Any, context: Any) -> CompileResult | None:
        if (stored := self._entry.read()) is None:
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, compiled: CompileResult) -> None:
        if not compiled.library.has_dynamic_globals:
            self._entry.write(serialize.dumps(compiled._reduce()))


def _toolchain() -> str:
    processor = cpu_target.target_context.codegen().magic_tuple()
    return f"{sys.version} {np.__version__} {numba.__version__} {llvmlite.__version__} {processor} {numba.config.OPT}"


def compile_kernel(kernel: Kernel) -> Callable[..., Any]:
    function = link(kernel.function, device_function, _INTRINSICS.__getitem__)
    dispatcher = numba.njit(function, nogil=True, **_OPTIONS)
    with global_compiler_lock, cache_entry(f"{kernel!r} {_toolchain()}") as entry:
        # Symbols are named after the function, and kernels from different runs meet in one process.
        function.__qualname__ = f"{function.__name__}_{digest(repr(kernel))}"
        dispatcher._cache = _DiskCache(entry)
        binding.set_option("spmd", f"-force-vector-interleave={4 * kernel.interleaved}")
        try:
            entry_point = dispatcher.compile(tuple(map(_numba_type, kernel.parameters)))
        finally:
            binding.set_option("spmd", "-force-vector-interleave=0")
    _compiled.append(dispatcher)
    return entry_point


# An entry point skips Numba's dispatch on types, but its code lives only as long as the dispatcher.
_compiled: list[Any] = []
