from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import REAL_RANKS, check, check_anywhere, layouts, meshes, on_mesh, seeds, shapes, shard
from oracles import FLOATS, KINDS, assert_same_bits, exact_dot, exact_matmul, exact_sum, rounded, values

import spmd
from spmd import Replicate, Shard
from spmd.engine.plans import PLANS
from spmd.rules import Layout

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
kinds = st.sampled_from(KINDS)
inexact = st.sampled_from([*FLOATS, np.complex64, np.complex128])


@given(st.data(), shapes(1), seeds, kinds, inexact, inexact)
def test_dot_products_are_exact(data, shape, seed, kind, dtype, other):
    a, b = values(seed, shape, dtype, kind), values(seed + 1, shape, data.draw(st.sampled_from([dtype, other])), kind)
    row = values(seed + 2, shape[-1], dtype, kind)
    expected = exact_dot(a, b, None, True), exact_dot(a, b, 0, True), exact_dot(a, row, -1)
    check_anywhere(data, lambda x, y, v: (np.vdot(x, y), np.vecdot(x, y, axis=0), x.dot(v)), expected, a, b, row)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_dot_products(dtype, kind):
    a, b = values(0, 70_000, dtype, kind), values(1, 70_000, dtype, kind)
    expected = exact_dot(a, b, None)
    for cuts in [None] if REAL_RANKS else [None, [(0, 10, 70_000)]]:
        check(np.dot, expected, [a, b], [Layout(a.shape, (REAL_RANKS or 2,), [Shard(0)], cuts)] * 2)


@given(st.data(), shapes(1, 3, 1), seeds, kinds, inexact, st.booleans())
def test_norms(data, shape, seed, kind, dtype, keepdims):
    array, axis = values(seed, shape, dtype, kind), data.draw(st.integers(0, len(shape) - 1))
    parts = np.stack([array.real, array.imag], -1)
    expected = [np.sqrt(exact_dot(parts, parts, None)), np.sqrt(exact_dot(parts, parts, (axis, -1)))]
    orders = [(None, None), (2, axis)]
    if array.dtype.kind == "f":
        expected += [exact_sum(abs(array), axis), abs(array).max(axis)]
        orders += [(1, axis), (np.inf, axis)]
    if array.dtype.kind == "f" and len(shape) > 1:
        expected += [exact_sum(abs(array), 0).max(0), np.sqrt(exact_dot(array, array, (0, 1)))]
        orders += [(1, (0, 1)), ("fro", (1, 0))]
    expected = [each.reshape(array.sum(axes, keepdims=keepdims).shape) for each, (_, axes) in zip(expected, orders)]
    check_anywhere(data, lambda x: tuple(np.linalg.norm(x, *each, keepdims) for each in orders), expected, array)


@pytest.fixture(params=["exact dots", "BLAS"])
def either_path(request, monkeypatch):
    if request.param == "BLAS":
        monkeypatch.setattr(spmd.ops.products, "suits_dots", lambda *arguments: False)
    PLANS.cache_clear()
    yield
    PLANS.cache_clear()


@given(data=st.data(), batch=shapes(0, 2, 0, 3), sides=shapes(3, 3), seed=seeds, kind=kinds, dtype=inexact)
def test_matmul_is_correctly_rounded(either_path, data, batch, sides, seed, kind, dtype):
    a = values(seed, batch[data.draw(st.integers(0, 2)) :] + sides[:2], dtype, kind)
    b = values(seed + 1, batch + sides[1:], dtype, data.draw(st.sampled_from([kind, "ordinary"])))
    check_anywhere(data, np.matmul, exact_matmul(a, b), a, b)


def by_integers(a, b):
    """A quicker oracle for finite values."""

    def whole(array):
        mantissas, exponents = np.frexp(array.astype(np.float64))
        return (mantissas * 2.0**53).astype(np.int64).astype(object) << (exponents - exponents.min()).astype(
            object
        ), int(exponents.min()) - 53

    (left, left_scale), (right, right_scale) = whole(a), whole(b)
    scale = Fraction(2) ** (left_scale + right_scale)
    return np.array([[rounded(total * scale, a.dtype) for total in row] for row in left @ right])


def hard_pair(style, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(40, 700)), rng.normal(size=(700, 30))
    if style == "integers":
        a, b = np.rint(a * 3), np.rint(b * 3)
    elif style == "sparse":
        a, b = a * (rng.random(a.shape) < 0.02), b * (rng.random(b.shape) < 0.02)
    elif style == "orthogonal":
        a = np.linalg.qr(a.T)[0].T
        b = a.T
    elif style == "lognormal":
        a, b = a * np.exp(8 * rng.normal(size=a.shape)), b * np.exp(8 * rng.normal(size=b.shape))
    elif style == "cancelling":
        a[:, 350:], b[350:] = a[:, :350], -b[:350]
    return a.astype(dtype), b.astype(dtype)


@pytest.mark.parametrize("style", ["ordinary", "integers", "sparse", "orthogonal", "lognormal", "cancelling"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_larger_products_in_small_tiles(dtype, style, monkeypatch):
    from spmd.kernels.linalg import matmul

    for name in ("_ON_CPU", "_ON_GPU"):
        monkeypatch.setattr(matmul, name, getattr(matmul, name)._replace(entries=600, elements=8000))
    a, b = hard_pair(style, dtype)
    expected, mesh = by_integers(a, b), (REAL_RANKS or 3,)
    for left, right in [(Shard(0), Replicate()), (Shard(1), Shard(0))]:
        check(np.matmul, expected, [a, b], [Layout(a.shape, mesh, [left]), Layout(b.shape, mesh, [right])])


@given(st.data(), shapes(3, 3), seeds, st.sampled_from([bool, np.int8, np.int64]))
def test_integer_products_are_numpys(data, sides, seed, dtype):
    a, b = values(seed, (2, *sides[:2]), dtype, "wide"), values(seed + 1, sides[1:], dtype, "wide")
    row = values(seed, sides[1], dtype)

    def run(x, y, v):
        return x @ y, x @ v, v @ y, v @ v, np.dot(y.T, x.mT), np.inner(x, y.T), np.tensordot(x, y, 1), np.outer(v, y)

    check_anywhere(data, run, run(a, b, row), a, b, row)


def test_misaligned_operands():
    for a, b in [((3, 1), (4, 2)), ((3,), (1,)), ((), (3,))]:
        with pytest.raises(ValueError, match="matmul"):
            spmd.ones(a) @ spmd.ones(b)


@given(st.data(), shapes(3, 3), seeds, kinds, inexact)
def test_an_accumulator_does_not_depend_on_its_batches(data, sides, seed, kind, dtype):
    a, b = values(seed, sides[:2], dtype, kind), values(seed + 1, (sides[0], sides[2]), dtype, kind)
    mesh_shape = data.draw(meshes)
    batches = np.split(np.arange(len(a)), sorted(data.draw(st.lists(st.integers(0, len(a)), max_size=3))))
    placed = [[data.draw(layouts(each[rows].shape, mesh_shape)) for each in (a, b)] for rows in batches]

    def on_rank(mesh):
        sums, products, counts = spmd.Accumulator(), spmd.Accumulator(), spmd.Accumulator()
        for rows, (of_a, of_b) in zip(batches, placed):
            x, y = shard(a[rows], mesh, of_a), shard(b[rows], mesh, of_b)
            sums.add(x, axis=0)
            products.add_matmul(x.T, y)
            counts.add(x == x)
            sums.result()
        assert_same_bits(sums.result().gather(), exact_sum(a, 0))
        assert_same_bits(products.result().gather(), exact_matmul(a.T, b))
        assert int(counts.result()) == (a == a).sum()

    on_mesh(mesh_shape, on_rank)


def test_an_accumulator_refuses_other_terms():
    total = spmd.Accumulator()
    with pytest.raises(ValueError, match="nothing has been added"):
        total.result()
    total.add(spmd.ones((2, 3)), axis=0)
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        total.add(spmd.ones((2, 3)))
    with pytest.raises(TypeError, match="float32"):
        total.add(spmd.ones(3, np.float32), axis=())
    assert total.result().gather().tolist() == [2, 2, 2]
