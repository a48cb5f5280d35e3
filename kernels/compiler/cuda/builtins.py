"""The GPU's version of each intrinsic."""

from __future__ import annotations

from collections.abc import Callable

import cupy
import numpy as np
from cupyx.jit import _cuda_types
from cupyx.jit._compile import Environment
from cupyx.jit._cuda_types import TypeBase
from cupyx.jit._internal_types import BuiltinFunc, Constant, Data

from ..intrinsics import BLOCK, WARP
from .values import INT64, VOID, PointerType

_WIDE_PRODUCT = """__device__ __forceinline__ unsigned long long wide_product(unsigned a, unsigned b) {
  unsigned long long product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
"""


class Builtin(BuiltinFunc):
    def __init__(self, emit: Callable[..., Data | Constant]) -> None:
        self.emit = emit

    def call(self, env: Environment, *arguments: Data | Constant) -> Data | Constant:
        return self.emit(env, *arguments)


def _expression(template: str, result: TypeBase | None = None) -> Builtin:
    """An intrinsic of type `result`, by default that of its first argument."""

    def emit(env: Environment, *arguments: Data | Constant) -> Data:
        values = [Data.init(argument, env) for argument in arguments]
        return Data("(" + template.format(*(value.code for value in values)) + ")", result or values[0].ctype)

    return Builtin(emit)


def _by_dtype(**variants: tuple[str, str]) -> Builtin:
    """An intrinsic with a template and a result dtype for each dtype of its first argument."""

    def emit(env: Environment, *arguments: Data | Constant) -> Data:
        template, result = variants[Data.init(arguments[0], env).ctype.dtype.name]
        return _expression(template, _cuda_types.Scalar(result)).emit(env, *arguments)

    return Builtin(emit)


class _PrivateMemory(_cuda_types.SharedMem):
    def declvar(self, name: str, initial: Data | None) -> str:
        return str(super().declvar(name, initial)).replace("__shared__", "")


def _memory(kind: type[_cuda_types.SharedMem]) -> Builtin:
    def emit(env: Environment, dtype: Constant, size: Constant) -> Data:
        name = env.get_fresh_variable_name(prefix="_memory")
        element = _cuda_types.Scalar(dtype.obj)
        env.decls[name] = env.locals[name] = Data(name, kind(element, size.obj))
        return Data(name, PointerType(element))

    return Builtin(emit)


def _vector(pointer: Data) -> tuple[_cuda_types.Scalar, range, str]:
    """The element type, the indices within 16 bytes, and a declaration of both views of those bytes."""
    element = pointer.ctype.child_type
    count = 16 // element.dtype.itemsize
    return element, range(count), f"union {{ uint4 bits; {element} at[{count}]; }} vector;"


def _store_vector(env: Environment, pointer: Data, items: Data) -> Data:
    element, indices, declaration = _vector(pointer)
    filling = " ".join(f"vector.at[{index}] = STD::get<{index}>(items);" for index in indices)
    singly = " ".join(f"pointer[{index}] = vector.at[{index}];" for index in indices)
    # The compiler would merge a plain 16-byte assignment with the other branch.
    env.generated.add_code(
        f"__device__ void store_vector({element}* pointer, {items.ctype} items) {{ {declaration} {filling}\n"
        f"  if ((size_t)pointer % 16 == 0) __stwb((uint4*)pointer, vector.bits); else {{ {singly} }}\n}}"
    )
    return Data(f"store_vector({pointer.code}, {items.code})", VOID)


def _load_vector(env: Environment, pointer: Data) -> Data:
    element, indices, declaration = _vector(pointer)
    result = _cuda_types.Tuple([element for _ in indices])
    env.generated.add_code(
        f"__device__ {result} load_vector({element}* pointer) {{ {declaration}\n"
        f"  vector.bits = __ldg((uint4*)pointer);\n"
        f"  return {result}({', '.join(f'vector.at[{index}]' for index in indices)});\n}}"
    )
    return Data(f"load_vector({pointer.code})", result)


def _wide_product(env: Environment, *factors: Data | Constant) -> Data:
    env.generated.add_code(_WIDE_PRODUCT)
    return _expression("wide_product({}, {})").emit(env, *factors)


_INTRINSICS = {
    "bits_of": _by_dtype(float32=("__float_as_int({})", "i4"), float64=("__double_as_longlong({})", "i8")),
    "float_from": _by_dtype(int32=("__int_as_float({})", "f4"), int64=("__longlong_as_double({})", "f8")),
    "fabs": _expression("fabs({})"),
    "copysign": _expression("copysign({}, {})"),
    "sqrt": _expression("sqrt({})"),
    "floor": _expression("floor({})"),
    "rint": _expression("rint({})"),
    "fmod": _expression("fmod({}, {})"),
    "fma": _expression("fma({}, {}, {})"),
    "difference": _expression("{} - {}"),
    "bit_length": _expression("64ll - __clzll({})", INT64),
    "real_part": _by_dtype(complex64=("{}.real()", "f4"), complex128=("{}.real()", "f8")),
    "imag_part": _by_dtype(complex64=("{}.imag()", "f4"), complex128=("{}.imag()", "f8")),
    "make_complex": _by_dtype(float32=("complex<float>({}, {})", "c8"), float64=("complex<double>({}, {})", "c16")),
    "wide_product": Builtin(_wide_product),
    "scratch": _memory(_cuda_types.SharedMem),
    "private": _memory(_PrivateMemory),
    "load_vector": Builtin(_load_vector),
    "accumulate": _expression(
        "__isLocal({0}) ? (void)(*{0} += {1}) : (void)atomicAdd((unsigned long long*){0}, (unsigned long long){1})",
        VOID,
    ),
    "fetch_add": _expression("atomicAdd({}, {})", _cuda_types.Scalar(np.float64)),
    "raise_to": _expression("(void)atomicMax({}, (long long){})", VOID),
    "store_vector": Builtin(_store_vector),
    "wide_vectors": Builtin(lambda env: Constant(None)),
    "prefetch": Builtin(lambda env, pointer: Constant(None)),
    "team": _expression(f"(long long)blockIdx.x * {BLOCK // WARP} + threadIdx.x / {WARP}", INT64),
    "teams": _expression(f"(long long)gridDim.x * {BLOCK // WARP}", INT64),
    "lane": _expression(f"(long long)(threadIdx.x % {WARP})", INT64),
    "lanes": Builtin(lambda env: Constant(WARP)),
    "sync_team": _expression("__syncwarp()", VOID),
    "ballot": _expression("(long long)__ballot_sync(0xffffffffu, {})", INT64),
    "block": _expression("(long long)blockIdx.x", INT64),
    "thread": _expression("(long long)threadIdx.x", INT64),
    "sync_block": _expression("__syncthreads()", VOID),
}


def intrinsic(name: str) -> Builtin:
    return _INTRINSICS.get(name) or _ufunc_routine(name)


def _ufunc_routine(name: str) -> Builtin:
    """CuPy's own code for one output of a ufunc, named like `"add ff->f 0"`."""
    ufunc_name, loop, output = name.split()
    ufunc = getattr(cupy, ufunc_name)
    inputs, outputs = ([_cuda_types.Scalar(code) for code in side] for side in loop.split("->"))
    op = ufunc._ops._guess_routine_from_in_types(tuple(ctype.dtype for ctype in inputs), None, np.can_cast)

    def emit(env: Environment, *arguments: Data) -> Data:
        named = [(f"in{index}", dtype) for index, dtype in enumerate(op.in_types)]
        named += [(f"out{index}", dtype) for index, dtype in enumerate(op.out_types)]
        declared = [f"{_cuda_types.Scalar(dtype)} {variable}" for variable, dtype in named]
        typedefs = "".join(f"typedef {declaration}_type; " for declaration in declared)
        env.generated.add_code("#include <cupy/math_constants.h>\n" + ufunc._preamble)
        env.generated.add_code(
            f"__device__ {outputs[int(output)]} routine{output}({', '.join(declared[: ufunc.nin])}) {{\n"
            f"{typedefs}{'; '.join(declared[ufunc.nin :])};\n{op.routine};\nreturn out{output};\n}}"
        )
        return Data(
            f"routine{output}({', '.join(value.code for value in arguments[: ufunc.nin])})", outputs[int(output)]
        )

    return Builtin(emit)
