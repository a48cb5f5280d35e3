"""The CPU's compiler gives what Python gives, and refuses what is outside its subset."""

import linecache
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numba
import numpy as np
import pytest
from jobs import finished, script

import spmd
from spmd.kernels.compiler.generating import generated
from spmd.kernels.compiler.intrinsics import imag_part, real_part
from spmd.kernels.compiler.kernel import Kernel
from spmd.kernels.compiler.llvm.values import CompileError
from spmd.kernels.random.philox import Key
from spmd.random import normal_at, uniform32_at, words_at

LEAST, LARGEST = -(2**63), 2**63 - 1


def function_of(body, parameters="a, b", **scope):
    """Its source is part of its key in the cache, as that of a function in this file would not be."""
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    return generated(f"def function({parameters}):\n{lines}", **scope)


def test_division_rounds_down_and_never_traps():
    compiled = Kernel(function_of("return a // b, a % b"), int, int).cpu
    for a, b in product([LEAST, -7, -6, 0, 6, 7, LARGEST], [LEAST, -3, -1, 0, 1, 3, LARGEST]):
        assert compiled(a, b) == ((0, 0) if b == 0 or (a, b) == (LEAST, -1) else divmod(a, b))


def test_ranges_with_any_ends_and_step():
    body = "turns, last = 0, 0\nfor index in range(a, b, step):\n    turns, last = turns + 1, index\nreturn turns, last"
    function = function_of(body, "a, b, step")
    compiled = Kernel(function, int, int, int).cpu
    short = product([-5, 0, 6], [-6, 0, 7], [-4, -1, 1, 3])
    wide = product([LEAST, 0, LARGEST], [LEAST, 1, LARGEST], [LEAST, -(2**62), 2**62, LARGEST])
    for ends in (*short, *wide):
        assert compiled(*ends) == function(*ends), ends


@pytest.mark.parametrize(
    "body",
    [
        "total = 0\nfor index in range(3, 0, -1):\n    total = total * a + index\nreturn total + index",
        "for index in range(9):\n    if index == a:\n        continue\n    if index > b:\n        break\nreturn index",
        "while a < b:\n    a += 2\n    if a == 3:\n        return -1\nreturn a",
        "return (a and b) or 7, not a, a if a > b else 0.5, min(a, b, 2), ~a >> 1",
        "(a, b), c = (b, a), a\nreturn a, (b, c)",
    ],
)
def test_control_flow(body):
    function = function_of(body)
    compiled = Kernel(function, int, int).cpu
    for a, b in product(range(-2, 5), repeat=2):
        assert compiled(a, b) == function(a, b)


def test_arguments_and_results_of_every_kind():
    body = "return truth, small, large, single, real_part(pair), imag_part(pair), key.domain, array[1]"
    function = function_of(
        body, "truth, small, large, single, pair, key, array", real_part=real_part, imag_part=imag_part
    )
    compiled = Kernel(function, np.bool_, np.int8, np.uint64, np.float32, np.complex64, Key, np.dtype(bool)).cpu
    key, array = Key(1, 2, -3, 4, 5), np.array([False, True])
    result = compiled(np.True_, np.int8(-3), 2**64 - 1, np.float32(0.1), np.complex64(1 - 2j), key, array)
    assert result == (True, -3, 2**64 - 1, float(np.float32(0.1)), 1.0, -2.0, -3, True)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ([1], TypeError),
        (["one", Key(0, 0, 0, 0, 0)], TypeError),
        ([1, (0, 0)], TypeError),
        ([2**63, Key(0, 0, 0, 0, 0)], OverflowError),
    ],
)
def test_wrong_arguments_raise(arguments, error):
    with pytest.raises(error):
        Kernel(function_of("return a + b[0]"), int, Key).cpu(*arguments)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("a = 0.5", "a is int64, so it cannot become float64"),
        ("if a:\n    return 1\nreturn 0.5", "int64 on one path and float64 on another"),
        ("return 0 < a < b", "is not supported"),
        ("return abs(a)", "cannot be called"),
        ("return (a, b)[a]", "constant index"),
    ],
)
def test_code_outside_the_subset_is_refused_with_its_line(body, cause):
    with pytest.raises(CompileError, match=rf"(?s){cause}.*line \d, in function"):
        Kernel(function_of(body), int, int).cpu(0, 0)


def test_generated_code_outlives_pythons_cache_of_lines(tmp_path, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(linecache, "cache", dict(linecache.cache))
    function = function_of("return a - 3 * b")
    del linecache.cache[function.__code__.co_filename]
    assert Kernel(function, int, int).cpu(1, 2) == -5


def test_threads_compile_at_once(tmp_path, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path))
    kernels = [Kernel(function_of(f"return a * b + {index % 3}"), int, int) for index in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda kernel: kernel.cpu(2, 5), kernels)) == [10, 11, 12] * 2


def test_numba_is_not_imported_for_the_librarys_own_kernels(tmp_path):
    path = script(tmp_path, "float(np.exp(spmd.ones(3)).sum()); assert 'numba' not in sys.modules")
    assert finished([sys.executable, path], SPMD_DEVICE="cpu").returncode == 0


def test_numba_code_takes_a_key_in_any_form_and_shares_functions():
    @numba.njit
    def helper(key, index):
        return normal_at(key, index, 1)

    @numba.njit
    def drawn(key, index):
        return (
            helper(key, index) + normal_at(key, index, 2),
            uniform32_at(key, index, 0),
            words_at(key, index, 0)[index],
        )

    key = spmd.random.Generator(2**63 + 5).key(9)
    expected = normal_at(key, 3, 1) + normal_at(key, 3, 2), uniform32_at(key, 3, 0), words_at(key, 3, 0)[3]
    assert drawn(key, 3) == drawn(np.array(key), np.uint8(3)) == expected
