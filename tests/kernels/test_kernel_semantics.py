"""A kernel computes what its Python function computes, or is refused."""

import functools
import importlib.util
import math
import re
import sys

import numpy as np
import pytest
from kernel_bodies import assert_numpys_results, random_branching_kernel, random_kernel
from layouts import on_device
from oracles import assert_same_bits

import spmd

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
E = -2
SINGLES, DOUBLES = np.float32([1, 0.1, -2.7, 3e-3]), np.array([1, 0.3, -7.1, 1e-3])
SMALL, LARGE = np.uint8([5, 0, 255, 17]), np.uint64([5, 0, 2**63 + 1, 2**64 - 1])


def run(function, *arguments):
    results = spmd.kernel(function)(*(on_device(each) if type(each) is np.ndarray else each for each in arguments))
    return [each.get() if hasattr(each, "get") else each for each in (results if type(results) is tuple else [results])]


@pytest.mark.parametrize("generate", [random_kernel, random_branching_kernel])
def test_random_bodies(generate, request):
    first, count = request.config.getoption("--program-seed"), request.config.getoption("--kernels")
    seeds, refused = range(first, first + count), []
    for seed in seeds:
        function, arguments, expected, description = generate(seed)
        try:
            assert_numpys_results(run(function, *arguments), expected)
        except spmd.KernelError as error:
            refused.append(f"{error}\n{description}")
        except AssertionError as error:
            raise AssertionError(description) from error
    assert len(refused) <= 1 + len(seeds) // 5, "\n".join(refused)


def large_constants(x):
    return x * 6.022 * 10**23, x / 2**64, x * 10**E, x * math.pow(10, -3), x * (2**70 >> 69), x * (True + True)


def comparisons(x, y):
    return x > -1, x == -1, x < 2**64, x <= -(2**70), x > y, y >= x, x != y


def numpys_numbers_do_not_adapt(x):
    return x * np.sqrt(2.0), x * math.sqrt(2.0), x * np.where(x > 0, 0.1, 0.2), x * np.add(1, 2)


def changing_types(x, y):
    z = x * 0.1
    first = z * z
    z = z + y
    total = x * 1
    total += y
    weight = 0.1
    for _ in range(3):
        weight = weight * 3 + x
    return first, z, total, weight


def python_arguments(x, n, t, flag):
    return x * 10**n, x * (n * n * n), x**t, x * (flag + flag), (x * 0.1 if flag else x * np.float64(0.1)) / 3


def loop_integers(x, n):
    total, factorial = 0.0, 1
    for i in range(1, n):
        factorial *= i
        total += x / factorial + x * 10**-i
    return np.sqrt(abs(total))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (large_constants, [DOUBLES]),
        (comparisons, [LARGE, np.array([-1, 0, -(2**63) + 1, -1])]),
        (numpys_numbers_do_not_adapt, [SINGLES]),
        (changing_types, [SINGLES, DOUBLES]),
        (python_arguments, [abs(SINGLES), 3, 0.5, True]),
        (python_arguments, [abs(SINGLES), 2, 0.5, False]),
        (python_arguments, [abs(SINGLES), -2, 0.5, True]),
        (python_arguments, [abs(DOUBLES), 30, 0.5, True]),
        (loop_integers, [SINGLES, 20]),
    ],
)
def test_numpys_results(function, arguments):
    expected = function(*arguments)
    assert_numpys_results(run(function, *arguments), expected if type(expected) is tuple else [expected])


def on_one_element(x, n):
    count = 0
    if x > 0:
        count = (int(x) > 0) + (int(n) > 0)
    return count * math.pow(n, -2) + math.fmod(n, 2) + round(n)


def test_pythons_results_on_scalars():
    n = np.array([1, 2, 4, 8])
    assert_same_bits(
        run(on_one_element, DOUBLES, n)[0], np.array(list(map(on_one_element, DOUBLES.tolist(), n.tolist())))
    )


def taylor(x):
    total = term = 1.0
    factorial, turn = 1, 0
    while abs(term) > 1e-17 and turn < 200:
        turn += 1
        factorial *= turn
        term = x**turn / factorial
        total += term
    digits = 0
    while 10**digits < abs(x) * 1e20 and 1 << digits < 10**18:
        digits += 1
    return total, digits, 10 ** int(x), (not x > 0) + bool(x) + math.isfinite(x)


def as_floats(x):
    total, digits, power, count = taylor(x)
    return total, digits, power * 1.0, count


def test_integers_that_an_element_lets_grow():
    x = np.array([1.5, 2.75, 20.0, -1.0])
    for got, expected in zip(run(as_floats, x), zip(*map(as_floats, x)), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-14)


def adds(x, n):
    return x + n


def counts_up(x, n):
    for i in range(n):
        x = x + i
    return x


def halves(x, n):
    for i in range(n):
        if x < 1e-40:
            break
        x = x / 2**i
    return x


def has_a_marker(x, n):
    if x > n:
        return -1
    return x


@pytest.mark.parametrize(
    ("function", "array", "good", "bad", "cause", "line"),
    [
        (adds, SMALL, 255, 256, "does not fit uint8", "return x + n"),
        (counts_up, SMALL, 256, 257, "does not fit uint8", "x = x + i"),
        (loop_integers, DOUBLES, 21, 22, "has only 64 bits", "factorial *= i"),
        (halves, DOUBLES, 63, 64, "has only 64 bits", "x = x / 2**i"),
    ],
)
def test_what_64_bits_cannot_hold_is_refused(function, array, good, bad, cause, line):
    assert_same_bits(run(function, array, good)[0], np.array([function(each, good) for each in array]))
    with pytest.raises(spmd.KernelError, match=f"(?s){cause}.*{re.escape(line)}"):
        run(function, array, bad)


def test_a_result_that_its_dtype_cannot_hold_is_refused():
    with pytest.raises(spmd.KernelError, match="does not fit uint8"):
        run(has_a_marker, SMALL, 3)


def test_changing_numbers_compile_nothing_new():
    translator = spmd.kernel(loop_integers)
    assert len({translator.translation_for([SINGLES, n]).function for n in range(2, 9)}) == 1


def clipping(function):
    @functools.wraps(function)
    def wrapper(x):
        return min(function(x), 1.0)

    return wrapper


def test_a_decorator_runs():
    @clipping
    def doubled(x):
        return 2 * x

    @clipping
    @spmd.kernel
    def tripled(x):
        return 3 * x

    def both(x):
        return doubled(x), tripled(x)

    for got, factor in zip([*run(both, DOUBLES), *run(doubled, DOUBLES)], (2, 3, 2), strict=True):
        assert_same_bits(got, np.minimum(factor * DOUBLES, 1))

    @functools.wraps(doubled)
    def passing_all(*arguments):
        return -doubled(*arguments)

    with pytest.raises(spmd.KernelError, match="plain parameter"):
        run(passing_all, DOUBLES)


MODULE = """
import spmd

@spmd.kernel
def scaled(x):
    return helper(x) * 2

def helper(x):
    return x + 1
"""


def imported(path, text):
    path.write_text(text)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(path.stem, path))
    exec(compile(text, path, "exec"), vars(module))
    return module


def test_an_edited_file_does_not_change_the_kernel(tmp_path):
    module = imported(tmp_path / "edited.py", MODULE)
    (tmp_path / "edited.py").write_text("\n\n" + MODULE.replace("* 2", "* 20").replace("+ 1", "- 1"))
    assert_same_bits(module.scaled(on_device(DOUBLES)), (DOUBLES + 1) * 2)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazily_imported_names(tmp_path):
    text = "lazy import numpy as np\nlazy from math import pi\n\ndef helper(x):\n    return np.abs(x) + pi\n"
    kernel = spmd.kernel(imported(tmp_path / "lazily.py", text).helper)
    assert_same_bits(kernel(on_device(DOUBLES)), np.abs(DOUBLES) + math.pi)


def test_source_that_is_gone_is_refused(tmp_path):
    module = imported(tmp_path / "gone.py", "def helper(x):\n    return x + 1\n")
    (tmp_path / "gone.py").write_text("def helper(x):\n    return x + 2\n")
    with pytest.raises(spmd.KernelError, match="has changed since it was imported"):
        run(module.helper, DOUBLES)


def test_replaced_code_runs(tmp_path):
    module = imported(tmp_path / "reloaded.py", MODULE)
    assert_same_bits(module.scaled(on_device(DOUBLES)), (DOUBLES + 1) * 2)
    module.helper.__code__ = imported(tmp_path / "reloaded.py", MODULE.replace("+ 1", "+ 15")).helper.__code__
    assert_same_bits(module.scaled(on_device(DOUBLES)), (DOUBLES + 15) * 2)
