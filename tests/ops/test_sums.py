import itertools
import math
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import REAL_RANKS, axis_choices, check, check_anywhere, check_on_ranks, on_mesh, seeds, shapes
from oracles import FLOATS, KINDS, assert_same_bits, exact_sum, rounded, values

import spmd
from spmd import Shard
from spmd.kernels.reduce.dispatch import reducer_for
from spmd.rules import Layout

pytestmark = pytest.mark.real_ranks
kinds = st.sampled_from(KINDS)


@pytest.mark.parametrize("dtype", [*FLOATS, np.complex64, np.complex128])
@given(data=st.data(), shape=shapes(), seed=seeds, kind=kinds, keepdims=st.booleans())
def test_sum_and_mean_are_exact(dtype, data, shape, seed, kind, keepdims):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    result_shape = np.zeros(shape).sum(axis, keepdims=keepdims).shape
    expected = tuple(exact_sum(array, axis, mean=mean).reshape(result_shape) for mean in (False, True))
    check_anywhere(
        data, lambda x: (x.sum(axis, keepdims=keepdims), np.mean(x, axis, keepdims=keepdims)), expected, array
    )


@given(st.data(), shapes(), seeds, kinds, st.sampled_from([bool, np.int8, np.int64, np.uint64]))
def test_integer_sums_wrap_but_means_do_not(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    expected = (array.sum(axis), exact_sum(array, axis, np.float64, mean=True))
    check_anywhere(data, lambda x: (np.sum(x, axis), x.mean(axis)), expected, array)


def by_integers(array, axis, mean):
    """A quicker oracle for long arrays of finite values."""
    mantissas, exponents = np.frexp(array.astype(np.float64))
    terms = (mantissas * 2.0**53).astype(np.int64).astype(object) << (exponents + 1074).astype(object)
    totals = np.asarray(terms.sum(axis), object)
    scale = (array.size // totals.size if mean else 1) << 1127
    return np.array([rounded(Fraction(total, scale), array.dtype) for total in totals.flat]).reshape(totals.shape)


LONG = [((200_003,), None), ((3, 40_001), 1), ((40_001, 3), 0), ((70, 2_100), 0), ((2_100, 70), 1), ((4_500, 9), 1)]
LONG += [((5, 300, 37), 1), ((30, 41, 50), (0, 2)), ((2, 9_000), 0)]


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_arrays(dtype, kind):
    for style, (shape, axis) in enumerate(LONG):
        array = values(style, shape, dtype, kind)
        expected = tuple(by_integers(array, axis, mean) for mean in (False, True))
        for ranks in [REAL_RANKS] if REAL_RANKS else [1, 3]:
            layout = Layout(shape, (ranks,), [Shard(int(np.min(axis or 0)))])
            check(
                lambda x, axis=axis: (x.sum(axis), x.mean(axis)), expected, [array], [layout], style * (ranks - 1) // 2
            )


@pytest.mark.parametrize("odd", [np.inf, -np.inf, np.nan])
def test_one_special_value_among_many_of_wide_range(odd):
    array = values(0, (100_000,), np.float64, "wide")
    array[70_001] = odd
    check_on_ranks(np.sum, np.float64(odd), array)


@pytest.mark.parametrize(
    ("terms", "dtype", "total"),
    [
        ([1e300, 1, -1e300], np.float64, 1.0),
        ([1, 2.0**-53, 2.0**-106], np.float64, 1 + 2.0**-52),
        ([1, 2.0**-24, 2.0**-60], np.float32, 1 + 2.0**-23),
        ([1, 2.0**-11, 2.0**-24], np.float16, 1 + 2.0**-10),
        ([1e308, 1e308, -1e308], np.float64, 1e308),
        ([1e308, 1e308, -np.inf], np.float64, -np.inf),
        ([-0.0, -0.0], np.float64, 0.0),
        ([np.finfo(float).max, 2.0**970, -5e-324], np.float64, np.finfo(float).max),
        ([np.finfo(float).max, 2.0**970], np.float64, np.inf),
        ([2.0**-149, 2.0**-149], np.float32, 2.0**-148),
    ],
)
def test_known_sums_in_every_order(terms, dtype, total):
    for order in itertools.permutations(terms):
        check_on_ranks(np.sum, dtype(total), np.array(order, dtype))


def test_known_means_and_counts():
    check_on_ranks(np.mean, np.float64(1e308), np.array([1e308, 1e308]))
    check_on_ranks(np.mean, np.float32(5.5), np.arange(12, dtype=np.float32).reshape(3, 4))
    check_on_ranks(np.mean, np.float32(1.5), np.arange(4, dtype=np.float32).reshape(1, 4))
    check_on_ranks(np.mean, np.float64(-0.0), np.array([-5e-324, 0, 0]))
    check_on_ranks(np.sum, np.int64(300), np.ones(300, bool))


def test_special_values_stay_in_their_columns():
    array = np.array([[np.inf, np.inf, np.nan, 1], [np.inf, -np.inf, 1, 2], [np.inf, 1, 1, 3]])
    check_on_ranks(lambda x: x.sum(0), np.array([np.inf, np.nan, np.nan, 6]), array)


@pytest.mark.parametrize("count", [2**32 + 1, 3 * 2**40, 2**53 - 1])
def test_a_mean_over_more_elements_than_a_digit_holds(count):
    array = values(0, (50,), np.float64, "wide")
    reducer = reducer_for("sum", array.dtype, array.dtype, (0,), count)
    expected = rounded(sum(map(Fraction, array)) / count, np.float64)
    assert reducer.reduce(array) == reducer.finish(reducer.absorb([array], full=True))[0] == expected


def test_few_terms_for_each_of_many_results():
    array = values(0, (2, 400_000), np.float64)
    layout = Layout(array.shape, (REAL_RANKS or 2,), [Shard(0)])

    def column_sums(x):
        sums = x.sum(0)
        assert sums.placements == (spmd.Partial("sum"),)
        return sums

    check(column_sums, array[0] + array[1], [array], [layout])


@pytest.mark.skipif(REAL_RANKS > 0, reason="measures one rank")
@pytest.mark.parametrize("dtype", [np.float16, np.float64, ">f8"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:-1, 1:-1], np.s_[::-2, ::3]])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_full_reduction_copies_no_input(dtype, view, threads, monkeypatch):
    monkeypatch.setattr("spmd.kernels.backend.threads.thread_count", lambda: threads)
    block = np.ones((3000, 2000), dtype)[view]
    x = spmd.from_local(block, spmd.Mesh(device="cpu"), [Shard(0)])
    assert (float(x.mean()), float(x.max())) == (1, 1)
    tracemalloc.start()
    spmd.resolve(x.mean(), x.max())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # Each thread has a small buffer of its own.
    assert peak < threads << 21


def test_sum_of_ten_million_matches_fsum():
    def on_rank(mesh):
        x = spmd.random.Generator(5).uniform(-1, 3, 10_000_000, mesh=mesh) ** 2
        assert_same_bits(x.sum().gather(), np.float64(math.fsum(x.gather())))

    on_mesh(REAL_RANKS or 2, on_rank)


@pytest.mark.parametrize("depth", [2, 3, 8])
@pytest.mark.parametrize("kind", ["ordinary", "ties", "wide"])
def test_many_short_sums(depth, kind):
    array = values(0, (4200, depth), np.float64, kind)
    check_on_ranks(lambda x, y: (x.sum(1), y.sum(0)), [by_integers(array, 1, False)] * 2, array, array.T.copy())
