import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, check_anywhere, on_mesh, shapes
from oracles import assert_same_bits, host
from reference_stream import LOW, reference_draw, reference_philox

import spmd
from spmd import Replicate, Shard
from spmd.kernels.compiler.kernel import Kernel
from spmd.kernels.random.philox import philox
from spmd.random import Generator


# Published with Random123 (D. E. Shaw Research).
@pytest.mark.parametrize(
    ("counter", "key", "output"),
    [
        ([0] * 4, [0] * 2, (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
        ([LOW] * 4, [LOW] * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ),
    ],
)
def test_philox_known_answers(counter, key, output):
    assert reference_philox(counter, key) == output
    compiled = Kernel(philox, np.uint64, np.uint64, np.uint64).cpu
    assert compiled(*(low | high << 32 for low, high in (key, counter[:2], counter[2:]))) == output


STREAMS = [(np.float32, "C"), (np.float64, "C"), (np.float32, "strided")]


@pytest.mark.real_ranks
@pytest.mark.parametrize(("dtype", "order"), STREAMS)
@given(
    data=st.data(),
    shape=shapes(max_ndim=3, max_length=23),
    seed=st.integers(0, 2**64 - 1),
    grid=st.sampled_from([1, 3, 1024]),
)
def test_draws_follow_the_specified_stream(dtype, order, data, shape, seed, grid):
    first, position = reference_draw(seed, grid, 0, shape, dtype, order)
    second, _ = reference_draw(seed, grid, position, shape, dtype, order)

    def draw(x):
        rng = Generator(seed, grid)
        return rng.random(shape, dtype, order=order, like=x), rng.uniform(-1.5, 0.1, None, dtype, order=order, like=x)

    check_anywhere(data, draw, (first, dtype(-1.5) + (dtype(0.1) - dtype(-1.5)) * second), np.zeros(shape))


@pytest.mark.real_ranks
@pytest.mark.parametrize(("dtype", "order"), STREAMS)
def test_a_draw_larger_than_the_grid(dtype, order):
    shape = (1031, 2053)
    expected = spmd.fingerprint(reference_draw(9, 1024, 0, shape, dtype, order)[0])

    def on_rank(mesh):
        for placement in (Shard(0), Shard(1)):
            assert (
                spmd.fingerprint(Generator(9).random(shape, dtype, order=order, mesh=mesh, placements=[placement]))
                == expected
            )

    on_mesh(RANK_COUNTS[-1], on_rank)


def test_strided_order_gives_the_values_of_torch_and_paddle():
    def last_eight(grid):
        return Generator(42, grid).random(1_000_000, np.float32, order="strided").gather()[-8:]

    torch_on_h200 = [0.72325003, 0.87289095, 0.30289018, 0.94449264, 0.40140915, 0.17609702, 0.00038952788, 0.41026676]
    assert_same_bits(last_eight(1056), np.array(torch_on_h200, np.float32))
    assert [float(f"{value:.3g}") for value in last_eight(864)] == [
        0.415,
        0.143,
        0.431,
        0.818,
        0.612,
        0.392,
        0.0685,
        0.567,
    ]


def test_replicas_share_values_and_shards_do_not():
    blocks = on_mesh(
        (2, 2), lambda mesh: host(Generator(0).random(64, mesh=mesh, placements=[Shard(0), Replicate()]).local)
    )
    assert (blocks[0] == blocks[1]).all() and (blocks[2] == blocks[3]).all()
    assert not np.isin(blocks[0], blocks[2]).any()


def test_neighbouring_seeds_share_nothing():
    assert not np.isin(Generator(7).random(100_000).gather(), Generator(8).random(100_000).gather()).any()


def test_per_rank_streams():
    def on_rank(mesh):
        rng, position = Generator(3), 0
        for length in (5 + mesh.rank, 9):
            expected, position = reference_draw(3, 1024, position, (length,), np.float64, high=(mesh.rank + 1) << 8)
            assert_same_bits(rng.per_rank(mesh).random(length), expected)
        assert rng.random() == reference_draw(3, 1024, 0, (), np.float64)[0]

    on_mesh(3, on_rank)


def test_array_valued_ends_and_out():
    low, unit = np.arange(3.0), reference_draw(1, 1024, 0, (4, 3), np.float64)[0]

    def on_rank(mesh):
        assert_same_bits(
            Generator(1).uniform(low, spmd.full((4, 1), 7.1, mesh=mesh)).gather(), low + (7.1 - low) * unit
        )
        out = spmd.empty((3, 4), mesh=mesh)
        Generator(1).random(out=out.T)
        assert_same_bits(out.gather(), unit.T)

    on_mesh(3, on_rank)


@pytest.mark.parametrize(
    ("mistake", "kind", "cause"),
    [
        (lambda: Generator(None), TypeError, "seed"),
        (lambda: Generator(-1), ValueError, "seed"),
        (lambda: Generator(0, grid=0), ValueError, "grid"),
        (lambda: Generator(0).random(3, np.int32), TypeError, "float32 or float64"),
        (lambda: Generator(0).random(3, order="strided"), TypeError, "float32 stream"),
        (lambda: Generator(0).random(-3), ValueError, "negative"),
        (lambda: Generator(0).uniform(1, 0, 3), ValueError, "high - low < 0"),
        (lambda: Generator(0).uniform(0, np.inf, 3), OverflowError, "exceeds"),
        (lambda: Generator(0).per_rank().random(3, mesh=spmd.Mesh()), TypeError, "plain arrays"),
    ],
)
def test_bad_arguments(mistake, kind, cause):
    with pytest.raises(kind, match=cause):
        mistake()
