import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import axis_choices, check_anywhere, check_on_ranks, seeds, shapes
from oracles import FLOATS, KINDS, exact_dot, exact_sum, exact_total, extreme, over_axes, rounded, values

import spmd

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
kinds, floats = st.sampled_from(KINDS), st.sampled_from(FLOATS)
inexact = st.sampled_from([*FLOATS, np.complex64, np.complex128])


def exact_product(row, dtype):
    if not np.isfinite(row).all() or not row.all():
        return np.prod(np.where(np.isfinite(row) & (row != 0), np.sign(row), row))
    return rounded(math.prod(map(Fraction, row.tolist()), start=Fraction(1)), dtype)


@given(st.data(), shapes(), seeds, kinds, floats)
def test_prod_is_the_exact_product_rounded_once(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    expected = [
        over_axes(lambda row: exact_product(row, dtype), axis, dtype, each)
        for each in (array, np.where(array == array, array, 1))
    ]
    check_anywhere(data, lambda x: (x.prod(axis), np.nanprod(x, axis)), expected, array)


def test_products_too_close_to_a_tie_for_two_doubles():
    # (2^k - 1)(2^k + 1)(2^2k + 1) is just under a power of two, and the last two factors make a tie.
    row = np.array([2.0**26 - 1, 2.0**26 + 1, 2.0**52 + 1, 2.0**26 - 1, 2.0**26 + 1, 2.0**52 + 1, 3, 2.0**52 + 1])
    rows = np.stack([row, -row[::-1], np.r_[row[:7], 1]])
    check_on_ranks(lambda x: x.prod(1), np.array([exact_product(each, np.float64) for each in rows]), rows)


def test_complex_prod_is_refused():
    with pytest.raises(TypeError, match="prod of complex128"):
        spmd.ones(3, complex).prod()


@given(st.data(), shapes(), seeds, kinds, inexact, st.booleans())
def test_where_initial_and_the_nan_forms(data, shape, seed, kind, dtype, keepdims):
    array, mask = values(seed, shape, dtype, kind), values(seed, shape[data.draw(st.integers(0, len(shape))) :], bool)
    axis, real = data.draw(axis_choices(len(shape))), np.finfo(dtype).dtype

    def oracle(chosen, mean=False, initial=()):
        def of_part(part, start):
            return over_axes(
                lambda row, kept: exact_total([*row[kept], *start], real, int(kept.sum()) if mean else 1),
                axis,
                real,
                part,
                chosen,
            )

        result = np.empty(np.zeros(shape).sum(axis, keepdims=keepdims).shape, dtype)
        result.real = of_part(array.real, initial).reshape(result.shape)
        if array.dtype.kind == "c":
            result.imag = of_part(array.imag, ()).reshape(result.shape)
        return result

    def ours(x, where):
        options = {"axis": axis, "keepdims": keepdims}
        sums = x.sum(where=where, initial=0.5, **options), np.nansum(x, **options), np.nansum(x, where=where, **options)
        return *sums, x.mean(where=where, **options), np.nanmean(x, **options)

    numbers = array == array
    expected = (
        oracle(mask, initial=[0.5]),
        oracle(numbers),
        oracle(mask & numbers),
        oracle(mask, True),
        oracle(numbers, True),
    )
    check_anywhere(data, ours, expected, array, mask)


@given(st.data(), shapes(), seeds, kinds, floats, floats)
def test_dtype_and_out_round_once(data, shape, seed, kind, source, dtype):
    array, axis = values(seed, shape, source, kind), data.draw(axis_choices(len(shape)))
    expected = exact_sum(array, axis, dtype)

    def ours(x, out):
        assert np.add.reduce(x, axis, out=out) is out
        return x.sum(axis, dtype), out, np.mean(x, axis, dtype)

    check_anywhere(
        data, ours, (expected, expected, exact_sum(array, axis, dtype, True)), array, np.zeros_like(expected)
    )


@given(st.data(), shapes(), seeds, kinds, st.sampled_from([bool, np.int8, np.uint64]))
def test_integer_reductions_are_numpys(data, shape, seed, kind, dtype):
    array, mask, axis = (
        values(seed, shape, dtype, kind),
        values(seed + 1, shape, bool),
        data.draw(axis_choices(len(shape))),
    )

    def run(x, where):
        counts = x.prod(axis), np.count_nonzero(x, axis), x.sum(axis, np.int16, initial=3, where=where)
        truths = x.any(axis, where=where), np.logical_and.reduce(x, axis, where=where)
        return *counts, *truths, x.max(axis, initial=1, where=where), np.nanmin(x, axis, initial=1)

    check_anywhere(data, run, run(array, mask), array, mask)


def variance(array, axis, ddof, skips_nan):
    """The formula in docs/guarantees.md."""
    real = np.finfo(array.dtype).dtype
    working = np.promote_types(array.dtype, np.float32)

    def of_row(row):
        row = (row[row == row] if skips_nan else row).astype(working)
        deviations = row - exact_sum(row, mean=True)
        squares = [*deviations.real**2, *deviations.imag**2]
        if len(row) <= ddof and not skips_nan:
            return exact_total(squares, real) / real.type(0)
        return exact_total(squares, real, len(row) - ddof)

    return over_axes(of_row, axis, real, array)


@given(st.data(), shapes(), seeds, kinds, inexact, st.integers(0, 2), st.booleans())
def test_variance(data, shape, seed, kind, dtype, ddof, keepdims):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    result_shape = np.zeros(shape).sum(axis, keepdims=keepdims).shape
    plain, skipping = (variance(array, axis, ddof, skips_nan).reshape(result_shape) for skips_nan in (False, True))

    def ours(x):
        return tuple(each(x, axis, ddof=ddof, keepdims=keepdims) for each in (np.var, np.std, np.nanvar, np.nanstd))

    check_anywhere(data, ours, (plain, np.sqrt(plain), skipping, np.sqrt(skipping)), array)


def test_variance_options_agree_with_numpy():
    array, mask = np.arange(24).reshape(4, 6) ** 2, np.arange(6) < 4

    def run(x):
        return (
            np.var(x, 0, correction=2),
            x.var(1, where=mask),
            x.var(0, ddof=1.5),
            np.var(x, 0, mean=np.ones((1, 6))),
            x.var(0, np.float32),
        )

    check_on_ranks(run, run(array), array)


@given(st.data(), shapes(1, min_length=1), seeds, kinds, floats)
def test_weighted_averages(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(st.integers(0, len(shape) - 1))
    weights = np.abs(values(seed + 1, shape[axis], dtype)) + 1
    along = weights.reshape(-1, *[1] * (len(shape) - 1 - axis))
    counted = np.where(array == array, along, 0)
    expected = (
        exact_dot(array, along, axis) / exact_sum(weights),
        exact_dot(np.where(array == array, array, 0), along, axis) / exact_sum(counted, axis),
    )
    check_anywhere(data, lambda x, w: (np.average(x, axis, w), spmd.nanaverage(x, axis, w)), expected, array, weights)


def test_known_averages():
    check_on_ranks(lambda x: spmd.nanaverage(x, weights=[1, 5, 1]), np.float64(15), np.array([10, np.nan, 20]))
    check_on_ranks(lambda x: np.average(x, weights=x, returned=True), (np.float64(3), np.float64(10)), np.arange(5))
    with pytest.raises(ZeroDivisionError):
        np.average(spmd.ones(2), weights=[1, -1])


@given(
    st.data(),
    shapes(min_length=1),
    seeds,
    kinds,
    st.sampled_from([*FLOATS, bool, np.int8, np.uint64, np.complex64]),
    st.booleans(),
)
def test_argmax_is_numpys(data, shape, seed, kind, dtype, keepdims):
    array = values(seed, shape, dtype, kind)
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1)) if shape else None

    def run(x):
        return x.argmax(axis, keepdims=keepdims), np.argmin(x, axis, keepdims=keepdims)

    check_anywhere(data, run, run(array), array)


def test_known_positions():
    check_on_ranks(np.argmax, np.intp(0), np.array([9.0, 1, 2, 9]))
    check_on_ranks(np.nanargmin, np.intp(2), np.array([4, np.nan, 3, 3]))
    cube = np.abs(np.arange(27.0) - 14).reshape(3, 3, 3)
    check_on_ranks(np.argmin, np.intp(14), cube)
    long = values(0, (3000, 70), np.float32, "ties")
    check_on_ranks(lambda x: (x.argmax(0), x.T.argmin()), (long.argmax(0), long.T.argmin()), long)


@given(st.data(), shapes(min_length=1), seeds, kinds, floats)
def test_nanmax_and_ptp(data, shape, seed, kind, dtype):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    skipping = over_axes(
        lambda row: extreme(row[row == row], None, True) if (row == row).any() else np.nan, axis, dtype, array
    )
    spread = extreme(array, axis, True) - extreme(array, axis, False)
    check_anywhere(data, lambda x: (np.nanmax(x, axis), np.ptp(x, axis)), (skipping, spread), array)


@given(st.data(), shapes(min_length=1), seeds)
def test_complex_extremes_are_lexicographic(data, shape, seed):
    array, axis = values(seed, shape, np.complex64, "ties"), data.draw(axis_choices(len(shape)))
    check_anywhere(data, lambda x: (x.max(axis), x.min(axis)), (array.max(axis), array.min(axis)), array)


METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf closest_observation
    interpolated_inverted_cdf hazen weibull median_unbiased normal_unbiased""".split()  # noqa: SIM905
fractions = st.sampled_from([0, 1, 0.25, 0.5]) | st.floats(0, 1)


@given(
    st.data(),
    shapes(min_length=1, max_length=9),
    seeds,
    kinds,
    st.sampled_from([*FLOATS, np.int16, np.uint64]),
    st.sampled_from(METHODS),
)
def test_quantiles_are_numpys(data, shape, seed, kind, dtype, method):
    # NumPy leaves the order of -0 and +0 to chance.
    array, axis = np.asarray(values(seed, shape, dtype, kind) + dtype(0)), data.draw(axis_choices(len(shape)))
    q, keepdims = data.draw(fractions | st.lists(fractions, min_size=1, max_size=3)), data.draw(st.booleans())

    def run(x):
        options = {"axis": axis, "keepdims": keepdims}
        return np.quantile(x, q, method=method, **options), np.percentile(x, 30, **options), np.median(x, **options)

    check_anywhere(data, run, run(array), array)


@given(st.data(), shapes(2, 2, 1, 90), seeds, st.sampled_from([None, 0, 1]))
def test_quantiles_without_nans(data, shape, seed, axis):
    array = np.where(values(seed, shape, bool), np.nan, values(seed, shape, np.float64))

    def run(x):
        return np.nanmedian(x, axis), np.nanquantile(x, [0.1, 0.7], axis), np.nanpercentile(x, 80, axis)

    check_anywhere(data, run, run(array), array)


def test_the_median_orders_zeros():
    check_on_ranks(lambda x: np.quantile(x, [0, 1], method="lower"), np.array([-0.0, 0.0]), np.array([0.0, -0.0, 0.0]))


@given(st.data(), shapes(min_length=1), seeds, st.sampled_from(["sum", "mean", "max", "min"]), st.booleans())
def test_gradients_have_the_layout_of_the_input(data, shape, seed, op, keepdims):
    array, axis = values(seed, shape, np.int8).astype(float), data.draw(axis_choices(len(shape)))
    full = values(seed, array.sum(axis, keepdims=True).shape, float)
    share = np.ones(shape, bool) if op in ("sum", "mean") else array == getattr(array, op)(axis, keepdims=True)
    expected = np.where(share, full / (1 if op == "sum" else share.sum(axis, keepdims=True)), 0)
    gradient = full.reshape(array.sum(axis, keepdims=keepdims).shape)

    def ours(x, out_grad):
        result = spmd.reduction_grad(op, x, out_grad, axis, keepdims)
        assert (result.placements, result.local_slices) == (x.placements, x.local_slices)
        return result

    check_anywhere(data, ours, expected, array, gradient)
