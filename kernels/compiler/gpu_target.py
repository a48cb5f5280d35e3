"""Compiles kernels with `cupyx.jit` and NVRTC. Every private name of CuPy that `spmd` uses is in this file."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy._core import core
from cupyx.jit import _builtin_funcs, _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Constant, Data

from .cache import cached
from .gpu_preamble import with_preamble
from .intrinsics import BLOCK, WARP
from .kernel import Kernel, Parameter, link

# CuPy's defaults flush float32 subnormals to zero and fuse multiplies with adds. Both change bits.
_OPTIONS = ("--ftz=false", "--fmad=false", "--std=c++17", "--device-as-default-execution-space")
_INT64 = _cuda_types.Scalar(np.int64)
_VOID = _cuda_types.void


class _ComparedByName:
    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class _Pointer(_ComparedByName, _cuda_types.Ptr):
    pass


class _Tuple(_ComparedByName, _cuda_types.Tuple):
    pass


@cache
def _record_type(record: Any) -> Any:
    """A NamedTuple of ints as an array passed by value."""

    def field(index: int) -> Any:
        return lambda _, instance: Data(f"{instance.code}.at[{index}]", _INT64)

    members = {name: field(index) for index, name in enumerate(record._fields)}
    members["__str__"] = lambda _: f"Record<{len(record._fields)}>"
    return type(record.__name__, (_cuda_types.TypeBase,), members)()


_WIDE_PRODUCT = """__device__ __forceinline__ unsigned long long wide_product(unsigned a, unsigned b) {
  unsigned long long product;
  asm("mul.wide.u32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
  return product;
}
"""


class _Builtin(BuiltinFunc):
    def __init__(self, emit: Callable[..., Any]) -> None:
        self.emit = emit

    def call(self, env: Any, *arguments: Any) -> Any:
        return self.emit(env, *arguments)


def _expression(template: str, result: Any = None) -> _Builtin:
    """An intrinsic of type `result`, by default that of its first argument."""

    def emit(env: Any, *arguments: Any) -> Data:
        values = [Data.init(argument, env) for argument in arguments]
        return Data("(" + template.format(*(value.code for value in values)) + ")", result or values[0].ctype)

    return _Builtin(emit)


def _by_dtype(**variants: tuple[str, str]) -> _Builtin:
    """An intrinsic with a template and a result dtype for each dtype of its first argument."""

    def emit(env: Any, *arguments: Any) -> Data:
        template, result = variants[Data.init(arguments[0], env).ctype.dtype.name]
        return _expression(template, _cuda_types.Scalar(result)).emit(env, *arguments)

    return _Builtin(emit)


class _PrivateMemory(_cuda_types.SharedMem):
    def declvar(self, name: str, initial: Any) -> str:
        return str(super().declvar(name, initial)).replace("__shared__", "")


def _memory(kind: Any) -> _Builtin:
    def emit(env: Any, dtype: Constant, size: Constant) -> Data:
        name = env.get_fresh_variable_name(prefix="_memory")
        element = _cuda_types.Scalar(dtype.obj)
        env.decls[name] = env.locals[name] = Data(name, kind(element, size.obj))
        return Data(name, _Pointer(element))

    return _Builtin(emit)


def _vector(pointer: Data) -> tuple[Any, range, str]:
    """The element type, the indices within 16 bytes, and a declaration of both views of those bytes."""
    element = pointer.ctype.child_type
    count = 16 // element.dtype.itemsize
    return element, range(count), f"union {{ uint4 bits; {element} at[{count}]; }} vector;"


def _store_vector(env: Any, pointer: Data, items: Data) -> Data:
    element, indices, declaration = _vector(pointer)
    filling = " ".join(f"vector.at[{index}] = STD::get<{index}>(items);" for index in indices)
    singly = " ".join(f"pointer[{index}] = vector.at[{index}];" for index in indices)
    # The compiler would merge a plain 16-byte assignment with the other branch.
    env.generated.add_code(
        f"__device__ void store_vector({element}* pointer, {items.ctype} items) {{ {declaration} {filling}\n"
        f"  if ((size_t)pointer % 16 == 0) __stwb((uint4*)pointer, vector.bits); else {{ {singly} }}\n}}"
    )
    return Data(f"store_vector({pointer.code}, {items.code})", _VOID)


def _load_vector(env: Any, pointer: Data) -> Data:
    element, indices, declaration = _vector(pointer)
    result = _cuda_types.Tuple([element for _ in indices])
    env.generated.add_code(
        f"__device__ {result} load_vector({element}* pointer) {{ {declaration}\n"
        f"  vector.bits = __ldg((uint4*)pointer);\n"
        f"  return {result}({', '.join(f'vector.at[{index}]' for index in indices)});\n}}"
    )
    return Data(f"load_vector({pointer.code})", result)


def _wide_product(env: Any, *factors: Any) -> Data:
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
    "bit_length": _expression("64ll - __clzll({})", _INT64),
    "real_part": _by_dtype(complex64=("{}.real()", "f4"), complex128=("{}.real()", "f8")),
    "imag_part": _by_dtype(complex64=("{}.imag()", "f4"), complex128=("{}.imag()", "f8")),
    "make_complex": _by_dtype(float32=("complex<float>({}, {})", "c8"), float64=("complex<double>({}, {})", "c16")),
    "wide_product": _Builtin(_wide_product),
    "scratch": _memory(_cuda_types.SharedMem),
    "private": _memory(_PrivateMemory),
    "load_vector": _Builtin(_load_vector),
    "accumulate": _expression(
        "__isLocal({0}) ? (void)(*{0} += {1}) : (void)atomicAdd((unsigned long long*){0}, (unsigned long long){1})",
        _VOID,
    ),
    "fetch_add": _expression("atomicAdd({}, {})", _cuda_types.Scalar(np.float64)),
    "raise_to": _expression("(void)atomicMax({}, (long long){})", _VOID),
    "store_vector": _Builtin(_store_vector),
    "wide_vectors": _Builtin(lambda env: Constant(None)),
    "prefetch": _Builtin(lambda env, pointer: Constant(None)),
    "team": _expression(f"(long long)blockIdx.x * {BLOCK // WARP} + threadIdx.x / {WARP}", _INT64),
    "teams": _expression(f"(long long)gridDim.x * {BLOCK // WARP}", _INT64),
    "lane": _expression(f"(long long)(threadIdx.x % {WARP})", _INT64),
    "lanes": _Builtin(lambda env: Constant(WARP)),
    "sync_team": _expression("__syncwarp()", _VOID),
    "ballot": _expression("(long long)__ballot_sync(0xffffffffu, {})", _INT64),
    "block": _expression("(long long)blockIdx.x", _INT64),
    "thread": _expression("(long long)threadIdx.x", _INT64),
    "sync_block": _expression("__syncthreads()", _VOID),
}


def _intrinsic(name: str) -> _Builtin:
    return _INTRINSICS.get(name) or _ufunc_routine(name)


def _ufunc_routine(name: str) -> _Builtin:
    """CuPy's own code for one output of a ufunc, named like `"add ff->f 0"`."""
    ufunc_name, loop, output = name.split()
    ufunc = getattr(cupy, ufunc_name)
    inputs, outputs = ([_cuda_types.Scalar(code) for code in side] for side in loop.split("->"))
    op = ufunc._ops._guess_routine_from_in_types(tuple(ctype.dtype for ctype in inputs), None, np.can_cast)

    def emit(env: Any, *arguments: Data) -> Data:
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

    return _Builtin(emit)


def _hashable(ctype: Any) -> Any:
    return _Tuple(ctype.types) if isinstance(ctype, _cuda_types.Tuple) else ctype


@cache
def _device_function(function: Callable[..., Any]) -> _Builtin:
    linked = link(function, _device_function, _intrinsic)

    def emit(env: Any, *arguments: Any) -> Data:
        values = [Data.init(argument, env) for argument in arguments]
        ctypes = tuple(_hashable(value.ctype) for value in values)
        name, result = _compile._transpile_func_obj(
            linked, ["__device__", "__forceinline__"], "numpy", ctypes, None, env.generated
        )
        return Data(f"{name}({', '.join(value.code for value in values)})", result)

    return _Builtin(emit)


def offer(name: object, function: Callable[..., Any]) -> None:
    """Lets the user's own `cupyx.jit` kernels call `name`."""
    _builtin_funcs.builtin_functions_dict[name] = _device_function(function)


def _cuda_type(parameter: Parameter) -> Any:
    if isinstance(parameter, np.dtype):
        return _Pointer(_cuda_types.Scalar(parameter))
    return _record_type(parameter) if hasattr(parameter, "_fields") else _cuda_types.Scalar(parameter)


def _target(architecture: int) -> tuple[str, str]:
    """Machine code for a GPU that NVRTC knows. For a newer one PTX, which the driver compiles."""
    known = cupy.cuda.nvrtc.getSupportedArchs()
    if architecture in known:
        return "cubin", f"sm_{architecture}"
    if architecture < min(known):
        raise RuntimeError(
            f"CUDA {cupy.cuda.nvrtc.getVersion()[0]} no longer supports a GPU of compute capability "
            f"{architecture / 10}: install spmd's `cuda12` extra in place of `cuda`"
        )
    return "ptx", f"compute_{max(each for each in known if each < architecture)}"


def build(kernel: Kernel, architecture: str) -> tuple[str, bytes]:
    """The kernel's name and compiled code. This needs no GPU."""
    transpiled = _compile.transpile(
        link(kernel.function, _device_function, _intrinsic),
        ['extern "C"', "__global__", f"__launch_bounds__({BLOCK})"],
        "numpy",
        map(_cuda_type, kernel.parameters),
        _VOID,
    )
    source = with_preamble(transpiled.code)
    method, target = _target(int(architecture))

    def compile_source() -> bytes:
        folders = core._get_header_dir_path(), find_nvidia_header_directory("cudart")
        includes = (*core._get_cccl_include_options(), *(f"-I{folder}" for folder in folders if folder))
        options = (*transpiled.options, *_OPTIONS, *includes, f"-arch={target}")
        return cupy.cuda.compiler._NVRTCProgram(source, method=method).compile(options)[0]

    key = f"{source}{target}{cupy.__version__}{cupy.cuda.nvrtc.getVersion()}"
    return transpiled.func_name, cached(key, compile_source)


@lru_cache(maxsize=1024)
def _by_value(record: tuple[int, ...]) -> np.ndarray:
    return np.array([(record,)], [("at", np.int64, len(record))])


def compile_kernel(kernel: Kernel) -> Callable[..., None]:
    records = [index for index, parameter in enumerate(kernel.parameters) if hasattr(parameter, "_fields")]

    current_device = cupy.cuda.runtime.getDevice

    @cache
    def loaded(device: int) -> Any:
        name, code = build(kernel, cupy.cuda.Device(device).compute_capability)
        module = cupy.cuda.function.Module()
        module.load(code)
        return module.get_function(name)

    def launch(blocks: int, *arguments: Any) -> None:
        values = list(arguments)
        for index in records:
            values[index] = _by_value(values[index])
        if blocks:
            loaded(current_device())((blocks,), (BLOCK,), tuple(values))

    return launch
