"""A remembered launch serves only operands of its own formats, and holds none of their values."""

import math

import numpy as np
import pytest
from oracles import KINDS, assert_same_bits, exact_dot, exact_sum, extreme, values

from spmd.kernels.backend import memo
from spmd.kernels.backend.formats import DOUBLE, HALF, NAN_BITS, SINGLE
from spmd.kernels.math.ufuncs import block_function
from spmd.kernels.reduce.extremes import Extreme, arg_extreme
from spmd.kernels.reduce.sums import ExactSum
from spmd.kernels.reduce.terms import elements, products

F8 = np.dtype(np.float64)


def views_of(array):
    return [array, array.T, array[::-1], array[:1], array[:, 2:3], array[0], array[1, 1, ...], array[:0, :1]]


def test_a_block_function_on_changing_operands():
    maximum = block_function(np.maximum, (F8, F8, F8), "cpu", True)
    for seed in range(2):
        array = values(seed, (6, 6), F8)
        others = [seed, seed + 0.5, True, np.float32(seed), np.float64(seed), array[2], array[3].astype(np.float32)]
        for a in views_of(array):
            for b in others:
                assert_same_bits(maximum(a, b), np.maximum(a, b, dtype=F8))
                assert_same_bits(maximum(b, a), np.maximum(b, a, dtype=F8))
    assert not np.shares_memory(maximum(array, 0), maximum(array, 0))


@pytest.mark.parametrize("kind", KINDS)
def test_a_sum_on_changing_operands(kind):
    summing = ExactSum(elements(F8), F8, (0,))
    for a in views_of(values(0, (6, 6), F8, kind)):
        if a.ndim:
            expected = exact_sum(a, 0)
            assert_same_bits(summing.reduce(a), expected)
            for full in (True, False):
                assert_same_bits(summing.finish(summing.absorb([a], full=full)).reshape(expected.shape), expected)


@pytest.mark.parametrize("kind", ["ordinary", "ties", "special"])
def test_dot_products_broadcast_their_operands(kind):
    dots = ExactSum(products(F8), F8, (1,))
    matrix = values(0, (5, 37), F8, kind)
    for other in (matrix[1], matrix[:1], matrix[:, :1], matrix[1].astype(np.float32)):
        expected = exact_dot(matrix, other, 1)
        for pair in ((matrix, other), (other, matrix), (other, np.asfortranarray(matrix))):
            assert_same_bits(dots.reduce(*pair), expected)
            assert_same_bits(dots.finish(dots.absorb(pair, full=True)), expected)


@pytest.mark.parametrize("kind", ["ordinary", "cancelling", "special"])
@pytest.mark.parametrize("shape", [(35, 32), (3, 127), (2, 600)])
def test_rows_whose_ways_merge_side_by_side(shape, kind):
    summing, largest = ExactSum(elements(F8), F8, (1,)), Extreme(F8, (1,), largest=True)
    array = values(0, shape, F8, kind)
    for rows in (array, array[::-1, ::-1]):
        expected = exact_sum(rows, 1)
        assert_same_bits(summing.reduce(rows), expected)
        assert_same_bits(summing.finish(summing.absorb([rows], full=True)), expected)
        assert_same_bits(largest.reduce(rows), extreme(rows, 1, largest=True))
        assert_same_bits(arg_extreme(rows, 1, largest=True), rows.argmax(1))


def test_a_memo_is_bounded():
    powers = memo.Memo(pow, most_entries=4)
    assert [powers[2, exponent] for exponent in range(9)] == [2**exponent for exponent in range(9)]
    assert len(powers) <= 4


@pytest.mark.parametrize("own", [HALF, SINGLE, DOUBLE])
def test_the_float_formats_are_numpys(own):
    info = np.finfo(own.dtype)
    assert (own.precision, own.normal_exponent, own.overflow_exponent) == (info.nmant + 1, info.minexp, info.maxexp)
    assert math.ldexp(1, own.least_exponent) == info.smallest_subnormal
    assert own.infinity_bits == np.array(np.inf, own.dtype).view(f"u{own.dtype.itemsize}")
    assert own.key_dtype.itemsize == own.stored_as.itemsize
    assert np.isnan(np.array(NAN_BITS).view(F8))
