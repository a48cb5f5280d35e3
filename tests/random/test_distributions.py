import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, check_anywhere, on_device, on_mesh, seeds, shapes
from oracles import assert_same_bits, host
from reference_stream import reference_draw, reference_words

import spmd
from spmd.kernels.compiler.kernel import Kernel
from spmd.kernels.random import samplers
from spmd.random import Generator, normal32_at, normal_at, uniform32_at, uniform32x4_at, uniform_at, words_at

stats = pytest.importorskip("scipy.stats")
F32 = np.float32
DRAWS = {
    "normal": lambda rng, **where: rng.normal(1.5, 2.0, **where),
    "normal32": lambda rng, **where: rng.standard_normal(dtype=F32, **where),
    "exponential": lambda rng, **where: rng.exponential(3.0, **where),
    "exponential32": lambda rng, **where: rng.standard_exponential(dtype=F32, **where),
    "strided": lambda rng, **where: rng.uniform(1, 3, dtype=F32, order="strided", **where),
    "integers": lambda rng, **where: rng.integers(-3, 4, dtype=np.int8, **where),
    "rejecting": lambda rng, **where: rng.integers(2**63 + 1, dtype=np.uint64, **where),
    "bernoulli": lambda rng, **where: rng.bernoulli(0.3, **where),
    "poisson": lambda rng, **where: rng.poisson(3.5, **where),
    "large poisson": lambda rng, **where: rng.poisson(40, **where),
    "binomial": lambda rng, **where: rng.binomial(20, 0.9, **where),
    "large binomial": lambda rng, **where: rng.binomial(300, 0.4, **where),
    "choice": lambda rng, **where: rng.choice([1.5, 2, 7], p=[0.25, 0.5, 0.25], **where),
    "sample": lambda rng, **where: rng.choice(10**6, replace=False, **where),
}
# The stream is frozen: these must never change.
FINGERPRINTS = {
    "normal": "57db55421ea66f02",
    "normal32": "04b3d03cbabda13c",
    "exponential": "e7ae03d4ff3d2c83",
    "exponential32": "5fa00645f3ea38f3",
    "strided": "f82ce08cf8f827af",
    "integers": "a441030874935394",
    "rejecting": "85f727a383ad7286",
    "bernoulli": "31c0e1db63a7e4cc",
    "poisson": "c284dcb5cf04f499",
    "large poisson": "6c24006b609dbd56",
    "binomial": "cbb9fc01110bc68d",
    "large binomial": "d1f92e778646b462",
    "choice": "0106c3af78e19c30",
    "sample": "8ed2ece8c07e8e7f",
}


def whole(function):
    return spmd.simulate(lambda: function(spmd.Mesh(1)), 1)[0]


@pytest.mark.parametrize("name", DRAWS)
def test_known_answers(name):
    assert spmd.fingerprint(DRAWS[name](Generator(2027), size=(601, 1009))) == FINGERPRINTS[name]


@pytest.mark.real_ranks
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@given(data=st.data(), shape=shapes(1, 3, 0, 14), seed=seeds, grid=st.sampled_from([1, 1024]))
def test_values_depend_only_on_the_global_index(draw, data, shape, seed, grid):
    def twice(**where):
        rng = Generator(seed, grid)
        return draw(rng, size=shape, **where), draw(rng, size=shape, **where)

    expected = whole(lambda mesh: [each.gather() for each in twice(mesh=mesh)])
    check_anywhere(data, lambda x: twice(like=x), expected, np.zeros(shape))
    ids = np.random.default_rng(seed).permutation(shape[0])[::2]
    for got, wanted in zip(twice(at=on_device(ids)), expected):
        assert_same_bits(got, wanted[ids])


@pytest.mark.real_ranks
@given(st.data(), seeds)
def test_array_valued_parameters_give_the_values_of_scalar_ones(data, seed):
    column = np.array([[0.0], [0.25], [1.0]])
    methods = [
        lambda rng, p, **where: rng.normal(p, p + 1, (3, 5), F32, **where),
        lambda rng, p, **where: rng.integers(p * 0 - 2, p * 400, (3, 5), **where),
        lambda rng, p, **where: rng.bernoulli(p, (3, 5), **where),
        lambda rng, p, **where: rng.poisson(p * 30, (3, 5), **where),
        lambda rng, p, **where: rng.binomial(100, p, (3, 5), **where),
    ]

    def by_rows(mesh):
        return [
            [method(Generator(seed), p, mesh=mesh).gather()[row] for row, p in enumerate(column.flat)]
            for method in methods
        ]

    check_anywhere(
        data,
        lambda p: tuple(method(Generator(seed), p) for method in methods),
        list(map(np.array, whole(by_rows))),
        column,
    )


def test_samplers_follow_their_specification():
    words = reference_words(5, np.zeros(200, np.uint64), np.arange(200, dtype=np.uint64))
    long = words[:, 1::2] << 32 | words[:, ::2]
    assert Generator(5).integers(3, 1000, 400).gather().tolist() == [3 + (997 * int(word) >> 64) for word in long.flat]
    exponentials = -np.log(1 - (long >> 11) * 2.0**-53)
    np.testing.assert_allclose(Generator(5).exponential(size=(200, 2)).gather(), exponentials, rtol=1e-15)
    pairs = np.sqrt(2 * exponentials[:, 0]) * np.exp(2j * np.pi * long[:, 1] * 2.0**-64)
    np.testing.assert_allclose(Generator(5).normal(size=400).gather(), pairs.view(float), atol=1e-14)
    pairs = np.sqrt(-2 * np.log((words[:, ::2] + 0.5) * 2.0**-32)) * np.exp(2j * np.pi * words[:, 1::2] * 2.0**-32)
    np.testing.assert_allclose(Generator(5).normal(size=800, dtype=F32).gather(), pairs.view(float).ravel(), atol=3e-6)


@pytest.mark.parametrize(
    "standard", [samplers.normals32, samplers.normals64, samplers.exponentials32, samplers.exponentials64]
)
def test_extreme_words_give_finite_values(standard):
    def of_word(word):
        return standard((word, word, word, word))

    compiled = Kernel(of_word, np.uint64).cpu
    assert np.isfinite([compiled(0), compiled(2**32 - 1)]).all()


@pytest.mark.parametrize("dtype", [F32, np.float64])
@pytest.mark.parametrize(
    ("method", "law"), [("random", "uniform"), ("standard_normal", "norm"), ("standard_exponential", "expon")]
)
def test_continuous_laws(method, law, dtype):
    assert stats.kstest(getattr(Generator(1), method)(400_000, dtype).gather(), law).pvalue > 1e-3


def fits(drawn, law):
    edges = np.unique(law.ppf(np.linspace(0.001, 0.999, 60)))
    counts = np.bincount(np.searchsorted(edges, drawn), minlength=len(edges) + 1)
    expected = np.diff([0, *law.cdf(edges), 1]) * len(drawn)
    return (
        not counts[expected == 0].any() and stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
    )


@pytest.mark.parametrize("mean", [0.02, 3, 9.99, 10, 25, 1e4, 1e9])
def test_poisson_law(mean):
    assert fits(Generator(2).poisson(mean, 300_000).gather(), stats.poisson(mean))


@pytest.mark.parametrize(
    ("n", "p"), [(1, 0.5), (19, 0.5), (21, 0.5), (50, 0.93), (1000, 0.011), (10**12, 1e-12), (10**9, 0.7)]
)
def test_binomial_law(n, p):
    assert fits(Generator(3).binomial(n, p, 300_000).gather(), stats.binom(n, p))


def test_integers_are_unbiased_where_a_quarter_of_the_words_is_rejected():
    drawn = Generator(4).integers(3 << 62, size=90_000, dtype=np.uint64).gather()
    assert fits(drawn % 3, stats.randint(0, 3)) and fits(drawn >> 62, stats.randint(0, 3))
    assert set(Generator(4).integers(-128, 127, 9000, np.int8, endpoint=True).gather()) == set(range(-128, 128))
    assert Generator(4).integers(0, 2, 99, bool).gather().sum() in range(30, 70)


def test_permutations():
    for length in (0, 1, 5, 256, 70_001):
        assert np.sort(Generator(0).permutation(length).gather()).tolist() == list(range(length))
    rng = Generator(5)
    orders = [rng.permutation(4, at=np.arange(4)) @ 4 ** np.arange(4) for _ in range(3000)]
    assert stats.chisquare(np.unique(orders, return_counts=True)[1]).pvalue > 1e-3
    long = rng.permutation(100_000).gather()
    assert min(stats.spearmanr(long, np.arange(len(long))).pvalue, stats.spearmanr(long[1:], long[:-1]).pvalue) > 1e-3


@pytest.mark.real_ranks
@given(st.data(), seeds)
def test_picking_from_sharded_arrays(data, seed):
    rows, p = np.arange(22.0).reshape(11, 2), np.arange(11) / 55
    order, chosen = whole(
        lambda mesh: [
            Generator(seed).permutation(11, mesh=mesh).gather(),
            Generator(seed).choice(11, 30, p=p, mesh=mesh).gather(),
        ]
    )

    def ours(x, weights):
        shuffled = x.copy()
        Generator(seed).shuffle(shuffled)
        return Generator(seed).permutation(x), shuffled, Generator(seed).choice(x, 30, p=weights)

    check_anywhere(data, ours, (rows[order], rows[order], rows[chosen]), rows, p)


@pytest.mark.real_ranks
@given(
    st.data(),
    shapes(max_length=11),
    seeds,
    st.sampled_from([np.float16, F32, np.float64]),
    st.sampled_from([0, 0.3, 1]),
)
def test_dropout(data, shape, seed, dtype, p):
    array, working = np.random.default_rng(seed).normal(size=shape).astype(dtype), np.promote_types(dtype, F32).type
    kept = reference_draw(seed, 1024, 0, shape, F32)[0] >= F32(p)
    expected = np.where(kept, array.astype(working) * working(1 / (1 - p) if p < 1 else 0), 0).astype(dtype)
    check_anywhere(data, lambda x: Generator(seed).dropout(x, p, return_mask=True), (expected, kept), np.asarray(array))


def test_streams_are_uncorrelated():
    rng = Generator(6)
    streams = [each.normal(size=50_000).gather() for each in (rng, rng, *rng.spawn(3), Generator(7))]
    streams += on_mesh(3, lambda mesh: host(Generator(6).per_rank(mesh).normal(size=50_000)))
    assert (abs(np.corrcoef(streams) - np.eye(len(streams))) < 4.5 / np.sqrt(50_000)).all()


def test_state_and_scalars():
    rng, other = Generator(8, grid=3), Generator(0)
    rng.random(5000)
    other.state = rng.state
    scalars = [
        [each.normal(), each.integers(9), each.poisson(), each.choice(4), each.bernoulli()] for each in (rng, other)
    ]
    assert scalars[0] == scalars[1]
    assert list(map(type, scalars[0])) == [float, int, int, int, bool]
    with pytest.raises(ValueError, match="newer spmd"):
        other.state = {**rng.state, "version": 2}


@pytest.mark.parametrize(
    "mistake",
    [
        lambda rng: rng.normal(0, -1),
        lambda rng: rng.normal(0, [1, 2], 3),
        lambda rng: rng.exponential([-1.0]),
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(300, dtype=np.uint8),
        lambda rng: rng.integers(3, dtype=float),
        lambda rng: rng.poisson(np.nan),
        lambda rng: rng.poisson(1e30),
        lambda rng: rng.binomial(-1, 0.5),
        lambda rng: rng.binomial(3, 1.5),
        lambda rng: rng.choice(0),
        lambda rng: rng.choice(3, 4, replace=False),
        lambda rng: rng.choice(2, p=[0.5, 0.6]),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: rng.choice(3, p=[0.5, 0.5]),
    ],
)
def test_bad_parameters_raise_as_numpys_do_and_leave_the_stream(mistake):
    with pytest.raises((TypeError, ValueError)) as numpys:
        mistake(np.random.default_rng(0))
    with pytest.raises(numpys.type):
        mistake(rng := Generator(0))
    assert rng.state["position"] == 0


@pytest.mark.real_ranks
@pytest.mark.parametrize("ranks", [ranks for ranks in RANK_COUNTS if ranks > 1])
def test_seeds_that_differ_are_caught_at_the_next_collective(ranks):
    def on_rank(mesh):
        x = Generator(mesh.rank).random(9, mesh=mesh)
        with pytest.raises(
            spmd.CollectiveError, match=r"rank 1: .* after a random draw with seed, grid and position \(1, 1024, 0\)"
        ):
            float(x.sum())

    on_mesh(ranks, on_rank)


def test_draws_inside_a_numba_kernel_are_the_array_draws():
    @numba.njit
    def fill(key, out):
        for index in range(out.shape[1]):
            out[0, index], out[1, index] = uniform_at(key, index, 0), normal_at(key, index, 0)
            out[2, index], out[3, index] = uniform32_at(key, index, 0), normal32_at(key, index, 0)
            out[4, index], out[5, index] = uniform32x4_at(key, index // 4, 0)[index % 4], uniform_at(key, index, 300)

    fill(Generator(9, 1).key(3000), out := np.empty((6, 3000)))
    for row, (method, dtype) in enumerate(
        [("random", float), ("standard_normal", float), ("random", F32), ("standard_normal", F32), ("random", F32)]
    ):
        assert_same_bits(out[row].astype(dtype), getattr(Generator(9, 1), method)(3000, dtype).gather())
    assert_same_bits(out[5], reference_draw(9, 1, 1 << 40, (3000,), np.float64, high=300 % 256)[0])


@given(st.integers(0, 2**53 - 1), st.integers(1, 2**24))
def test_words_at_any_call(call, grid):
    advance, subsequence = divmod(call, 256 * grid)
    assert list(words_at(Generator(1, grid).key(0), call, 0)) == reference_words(1, advance, subsequence).tolist()
