"""Compiles kernels for the GPU with NVRTC, and launches them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

import cupy
import numpy as np
from cuda.pathfinder import find_nvidia_header_directory
from cupy._core import core

from .cache import cached
from .cuda.transpiling import transpiled
from .intrinsics import BLOCK
from .kernel import Kernel, fields_of

# CuPy's defaults flush float32 subnormals to zero and fuse multiplies with adds. Both change bits.
_OPTIONS = ("--ftz=false", "--fmad=false", "--std=c++17", "--device-as-default-execution-space")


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
    name, source, own_options = transpiled(kernel)
    method, target = _target(int(architecture))

    def compile_source() -> bytes:
        folders = core._get_header_dir_path(), find_nvidia_header_directory("cudart")
        includes = (*core._get_cccl_include_options(), *(f"-I{folder}" for folder in folders if folder))
        options = (*own_options, *_OPTIONS, *includes, f"-arch={target}")
        return cupy.cuda.compiler._NVRTCProgram(source, method=method).compile(options)[0]

    key = f"{source}{target}{cupy.__version__}{cupy.cuda.nvrtc.getVersion()}"
    return name, cached(key, compile_source)


@lru_cache(maxsize=1024)
def _by_value(record: tuple[int, ...]) -> np.ndarray:
    return np.array([(record,)], [("at", np.int64, len(record))])


def compile_kernel(kernel: Kernel) -> Callable[..., None]:
    records = [index for index, parameter in enumerate(kernel.parameters) if fields_of(parameter)]

    current_device = cupy.cuda.runtime.getDevice

    @cache
    def loaded(device: int) -> cupy.cuda.function.Function:
        name, code = build(kernel, cupy.cuda.Device(device).compute_capability)
        module = cupy.cuda.function.Module()
        module.load(code)
        return module.get_function(name)

    def launch(blocks: int, *arguments: object) -> None:
        values = list(arguments)
        for index in records:
            values[index] = _by_value(values[index])
        if blocks:
            loaded(current_device())((blocks,), (BLOCK,), tuple(values))

    return launch
