import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, axis_choices, check_anywhere, check_on_ranks, on_device, on_mesh, seeds, shapes
from oracles import KINDS, assert_same_bits, exact_sum, values
from reference_stream import reference_draw

import spmd
from spmd.engine.plans import PLANS
from spmd.kernels.backend.devices import backend_for
from spmd.random import Generator, uniform32x4_at, uniform_at

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
kinds = st.sampled_from(KINDS)
SCALE = 3


def arithmetic(a, b):
    c = a * b + 0.1 - SCALE * a / b
    return np.where(c > a, c**2, -c), a // b + a % b, np.maximum(abs(a) + 1, b), (a < b) | (b == 0)


def bit_twiddling(a, b):
    return (a * b + 7) ^ (a >> (b & 15)) | ~(a << b), a // b - a % b, -a, a <= 300, abs(b) ** 3


@pytest.mark.parametrize(
    ("function", "dtypes"),
    [
        (arithmetic, "ff"),
        (arithmetic, "df"),
        (arithmetic, "ld"),
        (bit_twiddling, "bb"),
        (bit_twiddling, "Ih"),
        (bit_twiddling, "LL"),
    ],
)
@given(data=st.data(), shape=shapes(), seed=seeds, kind=kinds)
def test_a_kernel_gives_what_numpy_gives_for_arrays(function, dtypes, data, shape, seed, kind):
    a, b = values(seed, shape, dtypes[0], kind), values(seed + 1, shape[1:], dtypes[1], kind)
    check_anywhere(data, spmd.kernel(function), function(*np.broadcast_arrays(a, b)), a, b)


@spmd.kernel
def multiply_add(a, b, c=-1.0):
    return a * b + c


def test_nothing_is_fused_and_subnormals_stay():
    check_on_ranks(multiply_add, np.zeros(3), np.full(3, 1 + 2.0**-30), np.full(3, 1 - 2.0**-30))
    tiny = np.full(3, 2.0**-149, np.float32)
    check_on_ranks(lambda x: multiply_add(x, 2, c=x), 3 * tiny, tiny)


def collatz_steps(n):
    steps = 0
    while True:
        if n == 1:
            return steps
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1


def control_flow(n, x):
    """One of its names is a keyword in C."""
    double = 0
    for turn in range(1, n, 2):
        if 3 < turn <= 7 and not turn == 5:  # noqa: SIM201
            continue
        if turn > 20 or x < -1:
            break
        double += x / turn
    return double + collatz_steps(n) + math.floor(x) + min(n, 4, int(x * 3)) + math.sqrt(float(n))


def test_branches_loops_and_helpers():
    n, x = np.arange(1, 41), values(0, 40, float)
    check_on_ranks(spmd.kernel(control_flow), np.array(list(map(control_flow, n.tolist(), x.tolist()))), n, x)


@spmd.kernel
def transcendental(x):
    return math.exp(x), np.log(x), math.sin(x * 1e10), np.tanh(x), x**x


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_math_in_a_kernel_is_that_of_arrays(dtype):
    x = spmd.distribute(values(0, 200, dtype, "special"))
    for got, wanted in zip(transcendental(x), (np.exp(x), np.log(x), np.sin(x * 1e10), np.tanh(x), x**x), strict=True):
        assert_same_bits(got.gather(), wanted.gather())


@spmd.kernel
def noisy(x, key):
    index = spmd.global_index()
    _, second, _, _ = uniform32x4_at(key, 0, 0)
    return x * uniform_at(key, index, 0) + index + second


@given(st.data(), shapes(), seeds, kinds)
def test_global_index_draws_and_exact_sums(data, shape, seed, kind):
    array, axis = values(seed, shape, float, kind), data.draw(axis_choices(len(shape)))
    second = reference_draw(seed, 1024, 0, (4,), np.float32)[0][1]
    terms = np.asarray(
        array * reference_draw(seed, 1024, 0, shape, float)[0] + np.arange(array.size).reshape(shape) + second
    )

    def ours(x):
        key, out = Generator(seed).key(shape), x.copy()
        return noisy(x, key), noisy(out, key, out=out), noisy.sum(x, key, axis=axis)

    check_anywhere(data, ours, (terms, terms, exact_sum(terms, axis)), array)


@pytest.mark.parametrize("axis", [None, 0, 1, (0, 2)])
def test_a_sum_over_many_slabs(axis, monkeypatch):
    monkeypatch.setattr(backend_for(spmd.Mesh().device), "slab", 50)
    PLANS.cache_clear()
    array = values(0, (70, 9, 5), float, "cancelling")
    check_on_ranks(lambda x: multiply_add.sum(x, 0.5, axis=axis), exact_sum(array * 0.5 - 1, axis), array)


def test_plain_arrays_and_changed_constants():
    offset = 1

    @spmd.kernel
    def shifted(x):
        return x + offset

    for offset in (1, 2.5):
        assert_same_bits(shifted(on_device(np.arange(6))[::2]), np.arange(0, 6, 2) + offset)


def uses_a_list(x):
    return [x][0]


def uses_arctan(x):
    y = x + 1
    return np.arctan(y)


def may_not_return(x):
    if x > 0:
        return x


def recursive(x):
    return recursive(x)


def calls_the_broken(x):
    return uses_a_list(x)


@pytest.mark.parametrize(
    ("function", "line"),
    [
        (uses_a_list, "return [x][0]"),
        (calls_the_broken, "return [x][0]"),
        (uses_arctan, "return np.arctan(y)"),
        (may_not_return, "def may_not_return(x):"),
        (recursive, "return recursive(x)"),
    ],
)
def test_an_error_points_at_the_users_line(function, line):
    with open(__file__) as source:
        number = [each.strip() for each in source].index(line) + 1
    with pytest.raises(spmd.KernelError) as raised:
        spmd.kernel(function)(spmd.ones(3))
    assert f'test_user_functions.py", line {number}\n    {line}' in str(raised.value)


@given(st.data(), shapes(2, 2, 1), seeds)
def test_local_map_under_rules(data, shape, seed):
    array = values(seed, shape, np.int64)
    padded = np.pad(array, 1, "edge")

    def ours(x):
        xp = backend_for(x.device).xp
        return (
            spmd.local_map(lambda a, b: a * b, x, np.arange(shape[1])),
            spmd.local_map(lambda a: xp.sort(a, axis=1), x, rule="ij->ij whole(j)"),
            spmd.local_map(lambda a: xp.tile(a, (1, 2)), x, rule="ij->ik"),
            spmd.local_map(lambda a: a.sum(0), x, rule="ij->j sum(i)"),
            *spmd.local_map(lambda a: (a[:-2, :-2], a[1:-1, 2:]), x, halo=1, mode="edge"),
        )

    expected = (
        array * np.arange(shape[1]),
        np.sort(array),
        np.tile(array, (1, 2)),
        array.sum(0),
        padded[:-2, :-2],
        padded[1:-1, 2:],
    )
    check_anywhere(data, ours, expected, array)


def test_local_map_checks_the_blocks():
    def on_rank(mesh):
        x = spmd.ones(20, mesh=mesh)
        with pytest.raises(ValueError, match="the rule calls for"):
            spmd.local_map(lambda a: a[1:], x)
        if mesh.size > 1:
            with pytest.raises(spmd.CollectiveError, match="local_map of <lambda>, which gave float32"):
                spmd.local_map(lambda a: a.astype("f" if mesh.rank else "d"), x).gather()
        same = spmd.local_map(lambda a: a, x)
        same += 1
        assert float(x.sum()) == 20

    for ranks in RANK_COUNTS:
        on_mesh(ranks, on_rank)
