"""What differs between ranks and reaches a collective is an error. What reaches none is harmless."""

import threading

import numpy as np
import pytest
from layouts import RANK_COUNTS, on_mesh

import spmd

pytestmark = pytest.mark.real_ranks
ranks = pytest.mark.parametrize("ranks", [ranks for ranks in RANK_COUNTS if ranks > 1][:2])


@spmd.kernel
def scaled(x, factor):
    return x * factor


def a_lost_write(x, rank):
    if rank == 0:
        x[5] = -1
    return x


def a_skipped_turn(x, rank):
    for turn in range(3):
        try:
            x = x + 1 / (turn != 1 or rank != 1)
        except ZeroDivisionError:
            continue
    return x


def a_write_through_a_view(x, rank):
    x[::2] += rank
    return x


def accumulated(x, rank):
    total = spmd.Accumulator()
    for _ in range(1 + (rank == 0)):
        total.add(x, axis=())
    return total


def unseeded(rank):
    return np.random.default_rng(rank)


DISAGREEMENTS = {
    "index array": "x[unseeded(rank).permutation(6)]",
    "long index array": "x[unseeded(rank).integers(6, size=100_000)]",
    "lost write": "a_lost_write(x, rank)",
    "lost write to replicas": "a_lost_write(x.redistribute([]), rank)",
    "another array": "(x + 1 if rank == 0 else x)",
    "another distributed array": "[spmd.distribute(np.full(6, n), x.mesh) for n in (1, 2)][rank == 0]",
    "other blocks": "[spmd.from_local(x.local + n, x.mesh, x.placements) for n in (1, 2)][rank == 0]",
    "another function": "[spmd.local_map(f, x) for f in (np.sin, np.cos)][rank == 0]",
    "skipped turn": "a_skipped_turn(x, rank)",
    "write through a view": "a_write_through_a_view(x, rank)",
    "scalar": "x * rank",
    "numbers with one hash in Python": "x * (-1 if rank else -2)",
    "Inf and the number with its hash": "np.minimum(x * 1e5, np.inf if rank else 314159.0)",
    "powers of two with one hash": "x * (1.0 if rank else 2.0**61)",
    "small powers of two with one hash": "x * (-(2.0**-40) if rank else -(2.0**-101))",
    "sign of zero": "x * (0.0 if rank else -0.0)",
    "NumPy scalar": "x * np.float32(rank)",
    "complex scalar": "x * complex(1, rank)",
    "ufunc": "(np.add if rank else np.multiply)(x, x)",
    "plain operand": "x + unseeded(rank).random(6)",
    "large plain operand": "x[:, None] + unseeded(rank).random((6, 1000))",
    "slice": "x.redistribute([])[int(rank == 0) :][:5]",
    "element": "x.redistribute([])[rank]",
    "fill value": "spmd.full(6, rank, mesh=x.mesh)",
    "range": "spmd.arange(rank, rank + 6, mesh=x.mesh)",
    "ends": "spmd.linspace(0, rank, 6, mesh=x.mesh)",
    "padding": "np.pad(x, 1, constant_values=rank + 1)",
    "quantile": "np.quantile(x, rank / 10)",
    "bin edges": "np.histogram(x, [0, rank + 1, 9])[0]",
    "parameter of a draw": "spmd.random.Generator(0).normal(rank, like=x)",
    "kernel's argument": "scaled(x, rank + 0.5)",
    "terms of an accumulator": "accumulated(x, rank).result()",
}


@ranks
@pytest.mark.parametrize("code", DISAGREEMENTS.values(), ids=DISAGREEMENTS)
def test_ranks_that_disagree_get_an_error_with_the_line(code, ranks):
    def on_rank(mesh):
        scope = {**globals(), "x": spmd.arange(6.0, mesh=mesh), "rank": mesh.rank}
        with pytest.raises(spmd.CollectiveError, match=r"ranks disagree[\s\S]* at the program:1"):
            eval(compile(f"({code}).gather()", "the program", "eval"), scope)

    on_mesh(ranks, on_rank)


COLLECTIVES = [
    "float(x.sum())",
    "x.cumsum()",
    "np.roll(x, 1)",
    "x[1:] - x[:-1]",
    "x[0]",
    "x[x > 2]",
    "x[::-1]",
    "np.median(x)",
    "np.add.at(x, [0, 5], 1)",
    "spmd.halo(x, 1)",
    "spmd.fingerprint(x)",
    "spmd.print(x)",
    "spmd.resolve(x.sum(), x.max())",
    "spmd.save(path, x)",
    "spmd.save_checkpoint(path, {'x': x})",
    "spmd.store(x, np.zeros(6) if x.mesh.rank == 0 else None)",
]


@ranks
@pytest.mark.parametrize("code", COLLECTIVES)
def test_every_collective_compares_lineages(code, ranks, tmp_path):
    def on_rank(mesh):
        path = bytes(spmd.Communicator().broadcast(np.frombuffer(bytes(tmp_path / "x"), np.uint8)))
        x = a_lost_write(spmd.arange(6.0, mesh=mesh), mesh.rank)
        with pytest.raises(spmd.CollectiveError, match="disagree about the arrays"):
            eval(code, {"np": np, "spmd": spmd, "x": x, "path": path})

    on_mesh(ranks, on_rank)


@ranks
@pytest.mark.parametrize("shape", [9, 9000, (3000, 300)])
def test_distribute_refuses_arrays_that_differ(ranks, shape):
    def on_rank(mesh):
        with pytest.raises(ValueError, match=r"distribute at .*test_lineage.py:\d+ needs the same array"):
            spmd.distribute(unseeded(mesh.rank).permutation(np.prod(shape)).reshape(shape), mesh)

    on_mesh(ranks, on_rank)


@ranks
def test_work_on_one_rank_that_reaches_no_collective_is_harmless(ranks):
    def on_rank(mesh):
        x = spmd.arange(6.0, mesh=mesh)
        if mesh.rank == 0:
            scratch = x * 2
            scratch[1:] += 1
            x.sum(), x.T, x[1:], x.local, repr(x)
        x += 1
        # Equal numbers and arrays count as equal, whatever their types and strides.
        weights = np.ones(6) if mesh.rank else np.ones(12, ">f8")[::2]
        y = x * (2 if mesh.rank else np.float64(2)) * weights + (np.nan if mesh.rank else float("nan"))
        assert float(np.nansum(y)) == 0
        x.local[...] = mesh.rank
        assert x.gather()[0] == 0

    on_mesh(ranks, on_rank)


def in_two_threads(work):
    outcomes = {}

    def run(index):
        try:
            outcomes[index] = work(index)
        except spmd.CollectiveError as error:
            outcomes[index] = error

    threads = [threading.Thread(target=run, args=(index,)) for index in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return outcomes


@ranks
def test_threads_that_come_in_another_order_get_an_error(ranks):
    def on_rank(mesh):
        arrays, first_is_done = [spmd.full(4, value, mesh=mesh) for value in (1, 2)], threading.Event()

        def work(index):
            if index != mesh.rank % 2:
                first_is_done.wait()
            try:
                return arrays[index].gather()
            finally:
                first_is_done.set()

        for outcome in in_two_threads(work).values():
            assert "disagree about the arrays" in str(outcome)
            assert "test_lineage.py:" in str(outcome)

    on_mesh(ranks, on_rank)


@ranks
def test_threads_that_race_never_mix_their_arrays(ranks):
    def on_rank(mesh):
        arrays = [spmd.full(5000, value, mesh=mesh) for value in (1, 2)]
        for _ in range(30):
            for index, outcome in in_two_threads(lambda index: arrays[index].gather()).items():
                assert isinstance(outcome, spmd.CollectiveError) or (outcome == index + 1).all()

    on_mesh(ranks, on_rank)


@ranks
def test_equal_values_in_other_bytes_agree(ranks):
    def on_rank(mesh):
        x = spmd.distribute(np.array([1, np.nan if mesh.rank else -np.nan, 3]), mesh)
        picked = x[np.array([2, 0], np.int32 if mesh.rank else np.int64)]
        assert (picked * (2**40 if mesh.rank else 2.0**40)).gather().tolist() == [3 * 2**40, 2**40]

    on_mesh(ranks, on_rank)
