"""Exact sums, small operations and uniform draws."""

import ctypes
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from timing import (
    BY_HAND,
    MESH,
    ON_GPU,
    SEED,
    allreduce,
    compare,
    from_block,
    on_gpu_too,
    ordinary,
    settled,
    wanted,
    xp,
)

import spmd

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
SIZE, SIZE_NAME = (2**28, "2^28") if ON_GPU else (30_000_000, "3e7")


def by_xsum(block):
    import xsum

    accumulator = xsum.xsum_large_accumulator()
    xsum.xsum_add(accumulator, block)
    # One rounded number a rank: less than an exact merge would have to do.
    return allreduce(np.array(xsum.xsum_round(accumulator)))


def whole_sum(dtype, limit):
    x = ordinary(SIZE, dtype)
    block, work = x.local, f"sum of {SIZE_NAME} {dtype}"
    compare(work, lambda: settled(x.sum()), {BY_HAND: lambda: allreduce(block.sum(keepdims=True))}, limit)
    if ON_GPU and shutil.which("nvcc") and wanted(f"{work} against CUB"):
        compare(f"{work} against CUB", lambda: settled(x.sum()), {"CUB gpu_to_gpu": by_cub(block)}, 1)
    compare(f"fingerprint of {SIZE_NAME} {dtype}", lambda: spmd.fingerprint(x), {"max, one pass": block.max}, 2)
    if not ON_GPU:
        comm = spmd.Communicator()
        compare(
            f"allsum of {SIZE_NAME} {dtype}",
            lambda: comm.allsum(block),
            {BY_HAND: lambda: allreduce(block.sum(keepdims=True))},
            limit,
        )
    if dtype == FLOAT64 and not ON_GPU:
        compare(work, lambda: settled(x.sum()), {"xsum": lambda: by_xsum(block)}, 1 / 3)


def wide_sum():
    normal = ordinary(SIZE).local
    block = normal * 10.0 ** xp.random.default_rng(SEED).uniform(-300, 300, len(normal))
    x = from_block(block)
    peer, limit = ({BY_HAND: block.sum}, 4) if ON_GPU else ({"xsum": lambda: by_xsum(block)}, 1)
    compare(f"sum of {SIZE_NAME} float64 over 600 decades", lambda: settled(x.sum()), peer, limit)


def axis_sums(shape, dtype):
    x = ordinary(shape, dtype)
    block, work = x.local, f"sum of {shape[0]} x {shape[1]} {dtype}"
    limit = 1.3 if ON_GPU else 1.5
    compare(
        f"{work}, axis 0",
        lambda: settled(x.sum(0)),
        {BY_HAND: lambda: allreduce(block.sum(0))} | on_gpu_too(lambda t: t.sum(0), block),
        limit,
    )
    compare(
        f"{work}, axis 1",
        lambda: settled(x.sum(1)),
        {BY_HAND: lambda: block.sum(1)} | on_gpu_too(lambda t: t.sum(1), block),
        limit,
    )


def small_operations():
    x, y = ordinary((32, 32)), ordinary((32, 32), stream=1)
    a, b = x.local, y.local
    by_hand = {BY_HAND: lambda: float(allreduce(a.sum(keepdims=True))[0, 0])}
    compare("float(x.sum()) of 32 x 32", lambda: float(x.sum()), by_hand, 1.5 if ON_GPU else 2.5)
    compare("x + y of 32 x 32", lambda: x + y, {xp.__name__: lambda: a + b}, *((1.5,) if ON_GPU else (1, 4e-6)))


def by_cub(block):
    """CUB's reduction with the same bits on any GPU, compiled from the headers that ship with CuPy."""
    source = """#include <cub/device/device_reduce.cuh>
        #include <cuda/__execution/determinism.h>
        #include <cuda/__execution/require.h>
        #include <cuda/memory_resource>
        template <class T> int sum(T* values, T* out, int count) {
            auto policy = cuda::execution::require(cuda::execution::determinism::gpu_to_gpu);
            return cub::DeviceReduce::Sum(values, out, count, policy);
        }
        extern "C" int sum4(float* values, float* out, int count) { return sum(values, out, count); }
        extern "C" int sum8(double* values, double* out, int count) { return sum(values, out, count); }"""
    headers = Path(xp.__file__).parent / "_core" / "include" / "cupy" / "_cccl"
    library = Path(tempfile.mkdtemp(), "cub.so")
    includes = [f"-I{headers / name}" for name in ("cub", "thrust", "libcudacxx")]
    options = ["-O3", "-std=c++17", "-arch=native", "-shared", "-Xcompiler=-fPIC", *includes, "-o", library]
    library.with_suffix(".cu").write_text(source)
    subprocess.run(["nvcc", *options, library.with_suffix(".cu")], check=True)
    function, out = getattr(ctypes.CDLL(library), f"sum{block.itemsize}"), xp.empty(1, block.dtype)
    return lambda: function(ctypes.c_void_p(block.data.ptr), ctypes.c_void_p(out.data.ptr), block.size)


whole_sum(FLOAT64, 1.05 if ON_GPU else 1.15)
whole_sum(FLOAT32, 1.05 if ON_GPU else 1.25)
wide_sum()
if ON_GPU or MESH.size > 1:
    for shape in [(2**14, 2**14), (2**24, 16), (16, 2**24)] if ON_GPU else [(4096, 4096)]:
        axis_sums(shape, FLOAT64)
        axis_sums(shape, FLOAT32)
    small_operations()
