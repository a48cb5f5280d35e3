import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, oddly_strided, on_device, on_mesh, seeds, shapes
from oracles import FLOATS, KINDS, assert_same_bits, exact_sum, extreme, values

import spmd

pytestmark = pytest.mark.real_ranks
rank_counts, kinds = st.sampled_from(RANK_COUNTS), st.sampled_from(KINDS)


def on_ranks(ranks, function):
    return on_mesh(ranks, lambda mesh: function(spmd.Communicator()))


def reduced(pieces, op):
    if op in ("max", "min"):
        return extreme(pieces, 0, op == "max")
    if op in ("any", "all"):
        return getattr(pieces, op)(0)
    return exact_sum(pieces, 0) if pieces.dtype.kind in "fc" else getattr(pieces, op)(0, pieces.dtype)


CASES = [("sum", dtype) for dtype in [*FLOATS, np.complex64, np.int16, bool]]
CASES += [("max", np.float32), ("min", np.float64), ("max", np.uint64), ("prod", np.int32), ("any", bool), ("all", "d")]


@pytest.mark.parametrize(("op", "dtype"), CASES)
@given(ranks=rank_counts, shape=shapes(max_ndim=3), seed=seeds, kind=kinds, style=st.integers(0, 3))
def test_allreduce_and_reduce_scatter(op, dtype, ranks, shape, seed, kind, style):
    pieces = values(seed, (ranks, *shape), dtype, kind)
    expected = np.asarray(reduced(pieces, op))

    def on_rank(comm):
        own = oddly_strided(on_device(pieces[comm.rank, ...]), style)
        assert_same_bits(comm.allreduce(own, op), expected)
        out = oddly_strided(on_device(np.zeros_like(expected)), style + 1)
        assert comm.allreduce(own, op, out=out) is out
        assert_same_bits(out, expected)
        if shape:
            assert_same_bits(comm.reduce_scatter(own, op), np.array_split(expected, ranks)[comm.rank])
        assert_same_bits(own, pieces[comm.rank])

    on_ranks(ranks, on_rank)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_a_long_allreduce_in_place(ranks):
    pieces = values(0, (ranks, 101), np.float64, "cancelling")

    def on_rank(comm):
        own = on_device(np.tile(pieces[comm.rank], 3001))
        comm.allreduce(own, out=own)
        assert_same_bits(own, np.tile(exact_sum(pieces, 0), 3001))

    on_ranks(ranks, on_rank)


@given(st.data(), rank_counts, st.sampled_from([1, 3, 200]), seeds, kinds)
def test_allsum_ignores_how_the_rows_are_split(data, ranks, width, seed, kind):
    array = values(seed, (9, width), np.float64, kind)
    blocks = np.split(array, sorted(data.draw(st.integers(0, 9)) for _ in range(ranks - 1)))
    total, columns = exact_sum(array), exact_sum(array, 0)

    def on_rank(comm):
        assert_same_bits(comm.allsum(on_device(blocks[comm.rank])), total)
        assert_same_bits(comm.allsum(on_device(blocks[comm.rank]), axis=0), columns)

    on_ranks(ranks, on_rank)


@given(st.data(), rank_counts, shapes(max_ndim=2), st.sampled_from([bool, np.int16, np.complex128]))
def test_moving_collectives(data, ranks, row, dtype):
    blocks = [values(rank, (data.draw(st.integers(0, 9)), *row), dtype) for rank in range(ranks)]
    root = data.draw(st.integers(0, ranks - 1))

    def on_rank(comm):
        own = oddly_strided(on_device(blocks[comm.rank]), comm.rank)
        assert_same_bits(comm.allgather(own), np.concatenate(blocks))
        assert_same_bits(
            comm.alltoall(own), np.concatenate([np.array_split(each, ranks)[comm.rank] for each in blocks])
        )
        assert_same_bits(comm.broadcast(own if comm.rank == root else None, root), blocks[root])

    on_ranks(ranks, on_rank)


@pytest.mark.parametrize("length", [2, 50_000])
def test_big_endian_read_only_and_python_input(length):
    ranks = RANK_COUNTS[-1]

    def on_rank(comm):
        own, out = np.broadcast_to(np.array(1.5, ">f8"), length), np.zeros(length, ">f8")
        assert (comm.allreduce(own, out=out) == 1.5 * ranks).all()
        assert (comm.allsum(own), comm.allreduce(2)) == (1.5 * ranks * length, 2 * ranks)
        assert comm.allgather(comm.rank).tolist() == list(range(ranks))

    on_ranks(ranks, on_rank)


@pytest.mark.parametrize("ranks", [ranks for ranks in RANK_COUNTS if ranks > 1])
@pytest.mark.parametrize(
    ("odd_one", "others", "named"),
    [
        (
            lambda c: c.allreduce(np.zeros((100, 64))),
            lambda c: c.allreduce(np.zeros((200, 64))),
            ["(100, 64)", "(200, 64)"],
        ),
        (lambda c: c.allreduce(np.zeros(3, "f4")), lambda c: c.allreduce(np.zeros(3, "i4")), ["float32", "int32"]),
        (lambda c: c.allreduce(1, "max"), lambda c: c.allsum(1), ["allreduce(max)", "allsum"]),
        (lambda c: c.broadcast(1, 0), lambda c: c.broadcast(1, 1), ["root=0", "root=1"]),
    ],
)
def test_ranks_that_disagree_all_get_one_error(ranks, odd_one, others, named):
    def on_rank(comm):
        for odd_rank in (0, ranks - 1):
            with pytest.raises(spmd.CollectiveError) as raised:
                (odd_one if comm.rank == odd_rank else others)(comm)
            for text in [*named, f"rank {odd_rank}:", "test_communicator.py:"]:
                assert text in str(raised.value)
        assert comm.allsum(1) == ranks

    on_ranks(ranks, on_rank)


@pytest.mark.parametrize("ranks", [ranks for ranks in RANK_COUNTS if ranks > 1])
def test_pending_sums_resolved_in_another_order(ranks):
    def on_rank(mesh):
        sums = [spmd.full(8, value, mesh=mesh).sum() for value in (1.0, 2.0)]
        with pytest.raises(spmd.CollectiveError, match="same order"):
            float(sums[mesh.rank == 0])
        assert list(map(float, sums)) == [8, 16]

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_bad_input_on_one_rank_raises_its_error_on_all(ranks):
    def on_rank(comm):
        with pytest.raises(TypeError, match="<U4 is not supported"):
            comm.allreduce("text" if comm.rank == ranks - 1 else 1)
        assert comm.allsum(1) == ranks

    on_ranks(ranks, on_rank)
