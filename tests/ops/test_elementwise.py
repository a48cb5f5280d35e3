import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, check_anywhere, check_on_ranks, layouts, meshes, on_mesh, seeds, shapes, shard
from oracles import KINDS, assert_same_bits, from_parts, values

import spmd

pytestmark = pytest.mark.real_ranks
kinds = st.sampled_from(KINDS)
REALS = [bool, np.int8, np.int64, np.float16, np.float32, np.float64]


def quietly(function, *arguments):
    with np.errstate(all="ignore"):
        return function(*arguments)


@st.composite
def broadcasting_shapes(draw):
    shape = draw(shapes())
    narrowed = tuple(1 if draw(st.booleans()) else length for length in shape)
    return draw(st.permutations([shape, narrowed[draw(st.integers(0, len(shape))) :]]))


@given(
    st.data(),
    broadcasting_shapes(),
    st.sampled_from([operator.add, operator.mul, operator.truediv, operator.lt, operator.eq, np.logical_xor]),
    st.tuples(st.sampled_from(REALS), st.sampled_from(REALS)),
    seeds,
    kinds,
)
def test_binary_operations_are_numpys(data, operand_shapes, function, dtypes, seed, kind):
    a, b = (values(seed + index, *each, kind) for index, each in enumerate(zip(operand_shapes, dtypes)))
    expected = quietly(function, a, b)
    check_anywhere(data, function, expected, a, b)
    check_anywhere(data, lambda x: function(x, b), expected, a)
    check_anywhere(data, lambda y: function(a, y), expected, b)


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: 2 - x * 0.1,
        lambda x: (-abs(x), x**2, np.sign(x), np.sqrt(x), np.floor(x), np.isnan(x), x > 0),
        lambda x: (np.float64(3) * x, x + np.float32(1), True + x, x < 10**9),
        lambda x: (*np.modf(x), *np.frexp(x)),
        lambda x: (np.add(x, x, dtype=np.float64), np.where(x > 1, x, 0), np.where(x, 1.5, x)),
    ],
)
def test_expressions_are_numpys(function, dtype):
    for kind in ("ordinary", "tiny", "special"):
        array = values(3, (7, 9), dtype, kind)
        check_on_ranks(function, quietly(function, array), array)


def edge_values(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.smallest_normal, 0.5, 1, 1.5, 2.5, limits.max, np.inf]
    return np.array([*sizes, *(-np.array(sizes, dtype)), np.nan], dtype)


def where_equal_the_second(a, b):
    """C's `nextafter`. Before 2.5, NumPy gives the first of two float16 zeros."""
    return np.where(a == b, b, np.nextafter(a, b))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "names",
    [
        "sqrt square reciprocal negative positive absolute fabs sign signbit isnan isinf isfinite logical_not",
        "floor ceil trunc rint modf",
        "add subtract multiply divide equal less greater_equal logical_and logical_xor",
        "copysign nextafter heaviside fmod divmod",
    ],
)
def test_what_ieee_754_fixes_is_numpys_at_the_edges(names, dtype):
    edges = edge_values(dtype)
    for name in names.split():
        ufunc = getattr(np, name)
        operands = np.meshgrid(edges, edges)[: ufunc.nin]
        expected = quietly(where_equal_the_second if name == "nextafter" else ufunc, *operands)
        check_on_ranks(partial(quietly, ufunc), expected, *operands)


@pytest.mark.parametrize("towards", [-np.inf, 0, np.inf])
def test_the_neighbours_of_every_float16(towards):
    every, target = np.arange(2**16, dtype=np.uint16).view(np.float16), np.float16(towards)
    expected = quietly(where_equal_the_second, every, target)
    check_on_ranks(lambda x: quietly(np.nextafter, x, target), expected, every)


def test_integer_operators():
    def function(x):
        return x // 3, 7 % (x | 1), *divmod(x, -4), x << 2, ~x ^ 5, (x & 3) ** 3

    array = values(0, (5, 6), np.int32)
    check_on_ranks(function, function(array), array)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@given(
    st.data(),
    st.sampled_from([*REALS, np.complex64]),
    st.sampled_from([bool, np.float32, np.float64, np.complex128]),
    kinds,
)
def test_astype(data, source, target, kind):
    array = values(0, (4, 5), source, kind)
    check_anywhere(data, lambda x: x.astype(target), quietly(array.astype, target), array)


@given(
    st.data(), st.sampled_from([np.exp, np.log, np.tan, np.cbrt, np.arctan2, np.power]), st.sampled_from("fd"), seeds
)
def test_math_functions_ignore_strides_and_lengths(data, ufunc, dtype, seed):
    arrays = [abs(values(seed + index, (5, 7), dtype)) for index in range(ufunc.nin)]
    arrays[-1][::2] = 0.5
    (alone,) = spmd.simulate(lambda: ufunc(*map(spmd.distribute, arrays)).gather(), 1)
    np.testing.assert_allclose(alone, ufunc(*arrays), rtol=8 * np.finfo(dtype).eps)
    check_anywhere(data, ufunc, alone, *arrays)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_maximum_orders_zeros_and_keeps_nan(dtype):
    a, b = np.array([[0.0, -0.0, np.nan, 1, 2], [-0.0, 0.0, 1, np.nan, 3]], dtype)
    expected = [[0, 0, np.nan, np.nan, 3], [-0.0, -0.0, np.nan, np.nan, 2], [0, 0, 1, 1, 3], [-0.0, -0.0, 1, 1, 2]]
    ufuncs = (np.maximum, np.minimum, np.fmax, np.fmin)
    check_on_ranks(lambda x, y: tuple(ufunc(x, y) for ufunc in ufuncs), tuple(np.array(expected, dtype)), a, b)
    check_on_ranks(lambda x: x.clip(0.5, 1.5), a.clip(0.5, 1.5), a)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_arithmetic_has_one_formula(dtype):
    a, b = values(0, (6, 7), dtype), values(1, (6, 7), dtype)
    product = from_parts(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)
    check_on_ranks(operator.mul, product, a, b)
    edges = np.array([0, 3 + 4j, complex(np.inf, np.nan), complex(np.nan, 0), complex(1, np.nan), 1e-40j], dtype)
    check_on_ranks(abs, abs(edges), edges)

    def on_rank(mesh):
        x, y = spmd.distribute(a, mesh), spmd.distribute(b, mesh)
        for got, wanted in ((x / y, a / b), (abs(x), abs(a)), (x**2, a**2)):
            np.testing.assert_allclose(got.gather(), wanted, rtol=4 * np.finfo(dtype).eps)

    on_mesh(RANK_COUNTS[-1], on_rank)


@given(st.data(), meshes, st.sampled_from([np.float32, np.float64]))
def test_writes_reach_their_target_on_any_layout(data, mesh_shape, dtype):
    arrays = [values(seed, (5, 5), dtype) for seed in range(2)]
    array_layouts = [data.draw(layouts((5, 5), mesh_shape)) for _ in arrays]

    def program(x, y):
        alias, view = x, x.T
        x += y
        x -= view
        view *= y.max(0)
        np.maximum(x, x.T, out=x)
        np.divide(x, y, out=y, where=y > 0)
        np.modf(x * 3, out=(x, None))
        np.copyto(y, 7, where=x > 0.5)
        peak = kept = x.max()
        peak += 1
        return alias, view, y, peak, kept

    expected = program(*(array.copy() for array in arrays))

    def on_rank(mesh):
        results = program(*(shard(array, mesh, layout) for array, layout in zip(arrays, array_layouts)))
        for got, wanted in zip(results, expected):
            assert_same_bits(got.gather(), wanted)

    on_mesh(mesh_shape, on_rank)


def test_masked_arrays_without_masked_cells_in_either_order():
    masked, array = np.ma.array([1.0, 2, 3], mask=False), np.arange(3.0)
    expected = np.array([0.0, 2, 6])
    check_on_ranks(lambda x: (masked * x, x * masked), (expected, expected), array)


def test_float32_subnormals_survive():
    least = np.full(3, 2.0**-149, np.float32)
    expected = (least * 2, np.float32(3 * 2.0**-149), least > 0, least.astype(np.float64), np.float32(2.0**-149))
    check_on_ranks(lambda x: (x + x, x.sum(), x > 0, x.astype(np.float64), x.max()), expected, least)


@given(st.data(), shapes())
def test_transpose(data, shape):
    array, order = values(0, shape, np.complex64), data.draw(st.permutations(range(len(shape))))
    expected = (array.T, array.transpose(order), array.real, array.imag)
    check_anywhere(data, lambda x: (x.T, x.transpose(order), x.real, x.imag), expected, array)
