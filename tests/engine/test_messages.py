"""What is sent, and how in-process ranks fail."""

import time

import numpy as np
import pytest
from layouts import on_mesh
from traffic import traffic

import spmd
from spmd import Partial, Shard


def test_any_over_a_sharded_axis_is_a_max_on_bytes():
    def on_rank(mesh):
        result = spmd.zeros((4, 6, 8), bool, mesh=mesh, placements=[Shard(1)]).any(axis=1)
        assert (result.shape, result.placements) == ((4, 8), (Partial("any"),))
        share = result._source.share()
        assert (share.reducer.merge, share.tally.words.dtype) == (np.maximum, np.uint8)

    on_mesh(2, on_rank)


def test_local_work_sends_nothing():
    def on_rank(mesh):
        with traffic(mesh) as sent:
            x = spmd.random.Generator(0).random((4, 8, 6), mesh=mesh, placements=[Shard(0)])
            result = (x.T.T * np.arange(6) > 0.5).any(axis=1)
            repr(x.sum()), str(x), x.shape, x.local_slices
        assert (result.shape, result.placements, sent.messages) == ((4, 6), (Shard(0),), 0)

    on_mesh(2, on_rank)


@pytest.mark.parametrize(("ranks", "rounds"), [(2, 1), (8, 3), (64, 6), (256, 8)])
def test_small_results_resolve_in_one_round(ranks, rounds):
    def on_rank():
        x = spmd.ones((64, 3), mesh=(mesh := spmd.Mesh(device="cpu")))
        pieces = spmd.from_local(np.ones(2), mesh, [Partial("sum")])
        with traffic(mesh) as sent:
            results = spmd.resolve(x.sum(), x.max(0), x.mean(0), x.all(), pieces)
        assert [each.local.tolist() for each in results] == [192, [1] * 3, [1] * 3, True, [ranks] * 2]
        return sent.messages

    assert spmd.simulate(on_rank, ranks) == [rounds] * ranks


@pytest.mark.parametrize("ranks", [4, 32])
def test_a_large_allreduce_sends_what_a_ring_would(ranks):
    def on_rank(mesh):
        with traffic(mesh) as sent:
            spmd.Communicator().allreduce(np.ones(128_000))
        assert sent.bytes < 1.01 * 2 * (ranks - 1) / ranks * 1_024_000

    on_mesh(ranks, on_rank)


def test_simulate_raises_the_failing_ranks_own_error():
    def on_rank(mesh):
        if mesh.rank == 1:
            raise KeyError("the cause")
        float(spmd.ones(9, mesh=mesh).sum())

    with pytest.raises(KeyError, match="the cause"):
        on_mesh(5, on_rank)


def test_a_collective_on_one_rank_names_the_line():
    def on_rank(mesh):
        total = spmd.ones(9, mesh=mesh).sum()
        return float(total) if mesh.rank == 0 else None

    with pytest.raises(spmd.CollectiveError, match=r"test_messages.py:\d+. This is a collective: all ranks must"):
        on_mesh(3, on_rank)


@pytest.mark.parametrize(
    ("work", "rows"),
    [
        (lambda x: x[2:] - x[:-2], 2),
        (lambda x: np.roll(x, 3, 0), 3),
        (lambda x: spmd.halo(x, 1), 2),
        (lambda x: x.reshape(-1, 50), 0),
    ],
)
def test_only_borders_are_sent(work, rows):
    def on_rank(mesh):
        x = spmd.zeros((400, 100), mesh=mesh)
        with traffic(mesh) as sent, spmd.log_collectives() as log:
            work(x)
        assert log.bytes == sent.bytes - 16 * sent.notes
        return log.bytes

    sent = on_mesh(4, on_rank)
    assert max(sent) in (rows * 800, rows * 816)


@pytest.mark.parametrize(("width", "messages"), [(1024, [1, 1]), (1025, [1, 2])])
def test_a_small_border_travels_with_the_header(width, messages):
    whole = np.arange(6.0 * width).reshape(6, width) ** 2

    def on_rank():
        x = spmd.distribute(whole, mesh := spmd.Mesh(device="cpu"), [Shard(0)])
        with traffic(mesh) as sent:
            change = x[1:] - x[:-1]
        assert change.gather().tolist() == np.diff(whole, axis=0).tolist()
        return sent.messages

    assert sorted(spmd.simulate(on_rank, 2)) == messages


def test_the_log_names_the_users_line_and_the_picture_the_ranks():
    def on_rank(mesh):
        x = spmd.zeros((5, 4), mesh=mesh, placements=[Shard(1)])
        with spmd.log_collectives() as log:
            picture = spmd.visualize(x)
            x.gather()
        (entry,) = log
        assert (entry.bytes, "test_messages.py" in entry.line, "a move of float64" in str(log)) == (80, True, True)
        assert "| 0:5 | ranks 0, 1 | ranks 2, 3 |" in str(picture)
        assert "<td>ranks 2, 3</td>" in picture._repr_html_()

    on_mesh((2, 2), on_rank)


def test_replicas_that_differ_are_refused():
    def on_rank(mesh):
        with pytest.raises(ValueError, match="same array"):
            spmd.distribute(np.arange(4) * mesh.rank, mesh)
        with pytest.raises(ValueError, match="ranks 0 and 1 need equal blocks"):
            spmd.from_local(np.arange(4) * mesh.rank, spmd.Mesh((2, 2), device="cpu"), [Shard(0)])

    on_mesh((2, 2), on_rank)


def test_a_long_wait_among_simulated_ranks(monkeypatch):
    monkeypatch.setenv("SPMD_TIMEOUT", "0.1")
    with pytest.raises(spmd.CollectiveError, match=r"rank 0 has waited .* for rank 1"):
        on_mesh(2, lambda mesh: time.sleep(1.5) if mesh.rank else spmd.Communicator().allsum(1))


def test_sixty_four_ranks_give_the_bits_of_one():
    def on_rank():
        x = spmd.random.Generator(0).normal(size=(100, 70), mesh=spmd.Mesh(-1, device="cpu"))
        return [spmd.fingerprint(each) for each in (x.var(0), x.cumsum(0), x.T @ x, np.median(x), np.roll(x, 9, 0))]

    assert spmd.simulate(on_rank, 64) == spmd.simulate(on_rank, 1) * 64
