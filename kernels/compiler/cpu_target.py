"""Compiles kernels for the CPU with LLVM, and loads them into this process."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections.abc import Callable
from functools import cache

import llvmlite
import numpy as np
from llvmlite import binding

from ..backend import config
from ..backend.float_modes import ieee_mode
from .cache import cached, digest
from .kernel import Kernel

_METH_FASTCALL = 0x80
# One engine holds all kernels, and LLVM's options are global.
_LOCK = threading.RLock()


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
#: By symbol. A function only borrows its definition, so that is kept for good.
_loaded: dict[str, _MethodDefinition] = {}


@cache
def _processor() -> tuple[str, str]:
    """LLVM's name for it, and its features."""
    if name := config.cpu_name():
        return name, ""
    try:
        return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    except RuntimeError:  # Not every system tells its features.
        return binding.get_host_cpu_name(), ""


@cache
def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target, (name, features) = binding.Target.from_triple(binding.get_process_triple()), _processor()
    # What LLVM's loader can relocate on each family of processors.
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(name, features, opt=3, reloc=relocation, codemodel="jitdefault", jit=True)


@cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _passes() -> binding.PassBuilder:
    """Each serves for one run."""
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization, options.slp_vectorization = True, False
    return binding.create_pass_builder(_machine(), options)


def optimised(kernel: Kernel, symbol: str) -> binding.ModuleRef:
    from .llvm.python_entry import module_text  # A warm cache never needs the lowering.

    # Python reads the literals and works out the constants.
    with ieee_mode():
        module = binding.parse_assembly(module_text(kernel, symbol))
    module.triple, module.data_layout = _machine().triple, str(_machine().target_data)
    module.verify()
    # Branches become selects first. After inlining, loads would move into them, and be masked in vectors.
    for function in module.functions:
        if not function.is_declaration:
            passes = _passes()
            passes.getFunctionPassManager().run(function, passes)
    passes = _passes()
    binding.set_option("spmd", f"-force-vector-interleave={4 if kernel.interleaved else 0}")
    try:
        passes.getModulePassManager().run(module, passes)
    finally:
        binding.set_option("spmd", "-force-vector-interleave=0")
    return module


def _load(kernel: Kernel, key: str, symbol: str) -> _MethodDefinition:
    code = cached(key, lambda: _machine().emit_object(optimised(kernel, symbol)))
    _engine().add_object_file(binding.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return _MethodDefinition(kernel.function.__name__.encode(), _engine().get_function_address(symbol), _METH_FASTCALL)


def compile_kernel(kernel: Kernel) -> Callable[..., object]:
    key = f"{kernel!r} {sys.version} {np.__version__} {llvmlite.__version__} {_processor()}"
    symbol = f"{kernel.function.__name__}_{digest(key)}"
    with _LOCK:
        if symbol not in _loaded:
            _loaded[symbol] = _load(kernel, key, symbol)
    return _new_function(ctypes.addressof(_loaded[symbol]), None, None)
