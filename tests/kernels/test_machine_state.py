"""Neither the disk cache nor a floating-point mode changes a result."""

import ctypes
import fcntl
import os
import platform
import struct
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from jobs import finished, script
from oracles import assert_same_bits, exact_matmul, exact_sum, values

import spmd
from spmd.kernels.backend import threads
from spmd.kernels.compiler import cache

THREE_FUNCTIONS = """
    x = spmd.full(1, 2.0)
    print(*(f"{function(x).item():.4f}" for function in (np.exp, np.log, np.sin)))
"""
RIGHT = "7.3891 0.6931 0.9093\n"


def in_new_process(tmp_path, start="", **environment):
    path = script(tmp_path, f"    {start}{THREE_FUNCTIONS}")
    return finished([sys.executable, path], timeout=120, SPMD_CACHE_DIR=str(tmp_path / "cache"), **environment)


def entries(tmp_path):
    return sorted(path for path in (tmp_path / "cache").glob("*/*") if path.suffix != ".lock")


def test_a_full_disk_only_means_no_caching(tmp_path):
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert in_new_process(tmp_path, no_room).stdout == RIGHT
    assert not entries(tmp_path)


def test_damaged_entries(tmp_path):
    assert in_new_process(tmp_path).stdout == RIGHT
    paths = entries(tmp_path)
    first, second, third = (path.read_bytes() for path in paths)
    for path, damaged in zip(paths, (second, second[:999], third[:-99] + bytes([third[-99] ^ 1]) + third[-98:])):
        path.write_bytes(damaged)
    assert in_new_process(tmp_path).stdout == RIGHT
    assert paths[0].read_bytes() not in (second, b"") and len(paths[1].read_bytes()) > len(first) // 4


def test_no_lock_holds_a_job_up(tmp_path, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_LONGEST_WAIT", 0.1)
    assert cache.cached("key", lambda: cache.cached("key", lambda: b"past a stopped job")) == b"past a stopped job"

    def unsupported(*arguments):
        raise OSError(38, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert cache.cached("another key", lambda: b"without a lock") == b"without a lock"
    assert cache.cached("another key", lambda: b"compiled again") == b"without a lock"


def test_numba_switched_off(tmp_path):
    assert in_new_process(tmp_path, NUMBA_DISABLE_JIT="1").stdout == RIGHT


# Where glibc's `fenv_t` has the control register, and its bits for flushing subnormals and for rounding upward.
REGISTERS = {"x86_64": (28, 0x8040, 0x4000), "aarch64": (0, 1 << 24, 1 << 22)}


@contextmanager
def mode(flushing):
    if platform.machine() not in REGISTERS or sys.platform != "linux":
        pytest.skip("this processor's modes are not known")
    offset, flush, upward = REGISTERS[platform.machine()]
    library, usual = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    library.fegetenv(usual)
    changed = ctypes.create_string_buffer(usual.raw)
    struct.pack_into("I", changed, offset, struct.unpack_from("I", usual, offset)[0] | (flush if flushing else upward))
    library.fesetenv(changed)
    try:
        yield
    finally:
        library.fesetenv(usual)


@pytest.mark.parametrize("flushing", [True, False], ids=["flush to zero", "round upward"])
def test_a_floating_point_mode_changes_no_bit(flushing, monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    monkeypatch.setattr(threads, "ELEMENTS_FOR_A_THREAD", 64)
    tiny, exponents = values(0, 40_000, float, "tiny"), np.linspace(-745, -700, 40_000)

    def work():
        threads._pool.cache_clear()
        x, y = spmd.distribute(tiny), spmd.distribute(exponents)
        return [each.gather() for each in (x.sum(), np.exp(y), x / 3, y / 3, np.cumsum(x), (x > 0).sum())]

    usual, least, third = work(), tiny[tiny > 0].min(), exponents / 3
    with mode(flushing):
        results = work()
        assert not least + least > 0 if flushing else (exponents / 3 != third).any()
    for result, expected in zip(results, [exact_sum(tiny), *usual[1:]]):
        assert_same_bits(result, expected)


@pytest.mark.gpu
def test_emulated_doubles_in_cublas(monkeypatch):
    import cupy

    array, handle, emulated = values(0, (24, 300), float), cupy.cuda.device.get_cublas_handle(), 8
    x = spmd.distribute(array)
    cupy.cuda.cublas.setMathMode(handle, emulated)
    try:
        assert_same_bits((x @ x.T).gather(), exact_matmul(array, array.T))
        assert cupy.cuda.cublas.getMathMode(handle) == emulated
    finally:
        cupy.cuda.cublas.setMathMode(handle, 0)
    monkeypatch.setitem(os.environ, "CUBLAS_EMULATE_DOUBLE_PRECISION", "1")
    with pytest.raises(spmd.GuaranteeError, match="unset CUBLAS_EMULATE_DOUBLE_PRECISION"):
        x @ x.T
