from fractions import Fraction
from itertools import accumulate, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, check_anywhere, check_on_ranks, on_device, on_mesh, seeds, shapes
from oracles import FLOATS, KINDS, assert_same_bits, exact_sum, rounded, values

import spmd

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
kinds = st.sampled_from(KINDS)
inexact = st.sampled_from([*FLOATS, np.complex64, np.complex128])


@given(st.data(), shapes(max_ndim=3), seeds, kinds, inexact)
def test_each_prefix_is_exact(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(st.sampled_from([None, *range(len(shape))]))
    lines = array.ravel() if axis is None else np.moveaxis(array, axis, 0)
    expected = np.array([exact_sum(lines[: end + 1], 0) for end in range(len(lines))], dtype).reshape(lines.shape)
    check_anywhere(data, lambda x: x.cumsum(axis), np.moveaxis(expected, 0, axis or 0), array)


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_running_sums(dtype, kind):
    for shape in [(9000,), (700, 11), (2, 4200)]:
        array = values(0, shape, dtype, kind)
        columns = array.reshape(len(array), -1).T.tolist()
        expected = [[rounded(total, dtype) for total in accumulate(map(Fraction, column))] for column in columns]
        check_on_ranks(lambda x: np.add.accumulate(x), np.array(expected).T.reshape(shape), array)


@given(st.data(), shapes(1), seeds, kinds, st.sampled_from([bool, np.int8, np.uint64]))
def test_integer_running_sums(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(st.integers(-len(shape), len(shape) - 1))

    def run(x):
        return x.cumsum(axis), np.nancumsum(x, dtype=np.int8), np.cumulative_sum(x, axis=axis, include_initial=True)

    check_anywhere(data, run, run(array), array)


def test_counting_along_a_sharded_axis():
    check_on_ranks(lambda x: x.cumsum(1), np.tile(np.arange(1, 1025), (8, 1)), np.ones((8, 1024), np.int32))


def added_at(target, labels, terms):
    expected = target.copy()
    for label in np.unique(labels % len(target)):
        expected[label] = exact_sum(np.concatenate([target[label][None], terms[labels % len(target) == label]]), 0)
    return expected


@given(st.data(), st.sampled_from([1, 3, 70]), shapes(0, 1), shapes(1, 2, 0, 8), seeds, kinds, inexact)
def test_add_at_is_exact(data, bins, row, shape, seed, kind, dtype):
    labels = np.random.default_rng(seed).integers(-bins, bins, shape)
    target, terms = values(seed, (bins, *row), dtype, kind), values(seed + 1, shape + row, dtype, kind)

    def ours(x, idx, v):
        plain = on_device(target.copy())
        np.add.at(x, idx, v)
        np.add.at(plain, idx, v)
        return x, spmd.distribute(plain, x.mesh)

    check_anywhere(data, ours, [added_at(target, labels, terms)] * 2, target, labels, terms)


@given(st.data(), shapes(2, 3, 1), st.integers(0, 99), seeds)
def test_add_at_with_several_indices(data, shape, count, seed):
    rows, columns = (np.random.default_rng([seed, -axis]).integers(0, shape[axis], count) for axis in (0, -1))

    def run(x, i, j):
        x = x.copy()
        np.add.at(x, (i, ..., j), 3)
        np.subtract.at(x, (..., j), j)
        np.add.at(x, 0, 1)
        return x

    target = values(seed, shape, np.int64)
    check_anywhere(data, run, run(target, rows, columns), target, rows, columns)


@pytest.mark.parametrize("bad", [5, -6])
@pytest.mark.parametrize("count", [4, 400])
def test_an_index_out_of_range_raises_everywhere_and_changes_nothing(bad, count):
    def on_rank(mesh):
        target = spmd.ones(5, mesh=mesh)
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            np.add.at(target, spmd.distribute(np.r_[np.zeros(count, int), bad], mesh), 1.0)
        assert target.gather().tolist() == [1] * 5

    for ranks in RANK_COUNTS:
        on_mesh(ranks, on_rank)


@given(st.data(), st.integers(0, 300), st.integers(1, 40), seeds, kinds)
def test_bincount(data, count, bins, seed, kind):
    labels, weights = np.random.default_rng(seed).integers(0, bins, count, np.uint8), values(seed, count, float, kind)
    counts = np.bincount(labels, minlength=3)
    expected = counts, added_at(np.zeros(len(counts)), labels.astype(int), weights)
    check_anywhere(data, lambda i, w: (np.bincount(i, minlength=3), np.bincount(i, w, 3)), expected, labels, weights)


@given(st.data(), shapes(0, 2, 0, 20), seeds, st.sampled_from([np.float32, np.float64, np.int16]))
def test_histogram(data, shape, seed, dtype):
    array, weights = values(seed, shape, dtype), values(seed, shape, np.float64, "cancelling")
    bins, span = data.draw(st.sampled_from([(7, None), (4, (-1, 1)), ([-2, -0.5, 0, 0.1, 3], None)]))
    counts, edges = np.histogram(array, bins, span)
    inside = [
        (array >= low) & ((array <= high) if high == edges[-1] else (array < high)) for low, high in pairwise(edges)
    ]

    def ours(x, w):
        assert_same_bits(np.histogram(x, bins, span)[1], edges)
        return tuple(np.histogram(x, bins, span, **each)[0] for each in [{}, {"weights": w}, {"density": True}])

    expected = counts, np.array([exact_sum(weights[each]) for each in inside]), np.histogram(array, bins, span, True)[0]
    check_anywhere(data, ours, expected, array, weights)


@pytest.mark.parametrize("kind", KINDS)
def test_bincount_of_plain_buffers(kind):
    labels, weights = np.random.default_rng(0).integers(0, 9, 500), values(0, (500, 3), np.float32, kind)

    def on_rank(mesh):
        own, comm = np.array_split(np.arange(500), mesh.size)[mesh.rank], spmd.Communicator()
        sums = comm.bincount(on_device(labels[own]), on_device(weights[own]), 10)
        assert_same_bits(sums, added_at(np.zeros((10, 3), np.float32), labels, weights))
        with pytest.raises(IndexError, match="index 10 is out of bounds"):
            comm.bincount(on_device(np.array([10 * (mesh.rank == 0)])), None, 10)

    for ranks in RANK_COUNTS:
        on_mesh(ranks, on_rank)
