"""Who may read and write which memory: pending results, `local_map` and `.local`."""

import copy
import operator
import pickle
import weakref

import numba
import numpy as np
import pytest
from layouts import RANK_COUNTS, on_device, on_mesh
from oracles import assert_same_bits, values

import spmd
from spmd import Partial, Replicate, Shard
from spmd.kernels.backend.devices import module_of

RANKS = 2 if 2 in RANK_COUNTS else RANK_COUNTS[0]
PROPERTIES = ["T", "mT", "real", "imag", "T.real.mT"]


@pytest.mark.real_ranks
def test_partial_pieces_are_read_at_once():
    def on_rank(mesh):
        buffer, sums = on_device(np.zeros(1)), []
        for turn in range(3):
            buffer[:] = turn
            sums.append(spmd.from_local(buffer, mesh, [Partial("sum")]))
        assert [each.item() for each in sums] == [0, mesh.size, 2 * mesh.size]

    on_mesh(RANKS, on_rank)


@pytest.mark.real_ranks
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
@pytest.mark.parametrize("name", PROPERTIES)
def test_one_rank_may_use_the_properties_of_a_pending_result(name, dtype):
    array, taken = np.arange(24).reshape(4, 2, 3).astype(dtype), operator.attrgetter(name)

    def on_rank(mesh):
        total = spmd.distribute(array, mesh).sum(axis=0)
        if mesh.rank == 0:
            with spmd.log_collectives() as log:
                view = taken(total)
                assert (view.shape, view.dtype) == (taken(array[0]).shape, taken(array[0]).dtype)
            assert not log
        assert_same_bits(taken(total).gather(), taken(array.sum(axis=0)))

    on_mesh(RANKS, on_rank)


@pytest.mark.parametrize("first", ["base", "view", "both", "write"])
def test_a_view_of_a_pending_result_becomes_a_true_view(first):
    array = np.arange(24.0).reshape(4, 2, 3)

    def on_rank(mesh):
        x = spmd.distribute(array, mesh, [Shard(0), Shard(2)])
        total, largest, expected = x.sum(axis=0), x.max(), array.sum(axis=0)
        view = total.T.real
        assert view.placements == (Partial("sum"), Shard(0))
        spmd.resolve(*{"base": [total], "view": [view], "both": [view, largest, total.T], "write": []}[first])
        if first != "write":
            assert_same_bits(view.local, total.local.T)
        view[1:] += 1
        expected.T[1:] += 1
        total *= 2
        assert view.placements == (Replicate(), Shard(0))
        assert_same_bits(total.gather(), 2 * expected)
        assert_same_bits(view.gather(), 2 * expected.T)

    on_mesh((2, 2), on_rank)


def test_views_are_resolved_in_one_round():
    def on_rank(mesh):
        x = spmd.ones((4, 3), mesh=mesh)
        with spmd.log_collectives() as log:
            spmd.resolve(x.sum(axis=0).T, x.max().real)
        assert len(log) == 1

    on_mesh(2, on_rank)


@pytest.mark.gpu
def test_a_pending_result_and_its_views_share_a_home_stream():
    import cupy

    total = spmd.ones((4, 3)).redistribute([Partial("sum")])
    first, second = total.T, total.real
    with spmd.policy(stream=cupy.cuda.Stream(non_blocking=True)):
        first += 1
    assert total._family is first._family is second._family and len(total._family.homes) == 1
    assert second.gather().tolist() == [[2] * 3] * 4


@pytest.mark.parametrize("rule", ["i->i", "i->1 sum(i)"])
@pytest.mark.parametrize("holder", ["buffer", "view", "tuple"])
def test_local_map_copies_a_result_that_is_held_elsewhere(holder, rule):
    held = []

    def keeping(block):
        result = block + 1
        returned = (result,) if holder == "tuple" else result
        held.append(result[:] if holder == "view" else returned)
        return returned

    mapped = spmd.local_map(keeping, spmd.ones(1), rule=rule)
    if holder == "tuple":
        held, (mapped,) = list(held[0]), mapped
    held[0][...] = 0
    assert mapped.item() == 2


def test_local_map_separates_a_block_that_is_returned_twice():
    first, second = spmd.local_map(lambda block: (block + 1,) * 2, spmd.ones(2))
    first += 1
    assert second.gather().tolist() == [2, 2]


def test_local_map_copies_a_weakly_held_result():
    pool = weakref.WeakValueDictionary()

    def pooled(block):
        out = pool.setdefault("out", module_of(block).empty(block.shape))
        out[...] = block
        return out

    first = spmd.local_map(pooled, spmd.ones(2))
    spmd.local_map(pooled, spmd.zeros(2))
    assert first.gather().tolist() == [1, 1]


def test_local_map_does_not_copy_fresh_results():
    def address(block):
        return block.ctypes.data if isinstance(block, np.ndarray) else block.data.ptr

    made = []

    def fresh(block):
        results = block + 1, module_of(block).sort(block)
        made.extend(map(address, results))
        return results

    assert [address(each.local) for each in spmd.local_map(fresh, spmd.ones(9))] == made


def test_a_write_by_local_maps_function_reaches_no_operand():
    def writing(a, b):
        a += 1
        b += 1
        return a + b

    x, plain = spmd.ones(2), on_device(np.ones(2))
    if x.device == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            spmd.local_map(writing, x, plain)
    else:
        assert spmd.local_map(writing, x, plain).gather().tolist() == [4, 4]
    assert x.gather().tolist() == plain.tolist() == [1, 1]


@spmd.kernel
def doubled(a):
    return a + a


@pytest.fixture
def replica():
    return spmd.distribute(values(0, (3, 3), np.float64), spmd.Mesh(device="cpu"), []).local


def test_read_only_blocks_refuse_dlpack(replica):
    x = spmd.ones((3, 3), mesh=spmd.Mesh(device="cpu"))
    for block in (
        replica,
        replica[1:],
        replica.T,
        replica.reshape(-1),
        np.flip(replica),
        np.broadcast_to(x, (2, 3, 3)).local,
    ):
        with pytest.raises(BufferError, match=r"block\.copy\(\)"):
            block.__dlpack__(max_version=(1, 0))
        for exported in (np.from_dlpack(block, copy=True), np.from_dlpack(block.copy())):
            assert_same_bits(exported, block)
            assert not np.shares_memory(exported, block)
    assert np.shares_memory(np.from_dlpack(x.local), x.local)
    with pytest.raises(BufferError):
        spmd.local_map(np.from_dlpack, x)


def test_results_from_a_read_only_block_are_plain(replica):
    codes = """a+1 a@a a.sum() a.sum(0) a.mean(0) a.std(0) a.copy() a.astype('f') a[[0]] a[a>0] a[0,0] a.T.ravel()
        a.cumsum() a.argsort() a.argmax(0) a.nonzero()[0] a.dot(a) a.round() a.clip(0) a.trace() a.take([0]) np.sort(a)
        np.zeros_like(a) np.concatenate([a,a]) np.where(a>0,a,0) np.linalg.inv(a) np.fft.fft(a) np.roll(a,1)
        np.modf(a)[0] copy.copy(a) copy.deepcopy(a) pickle.loads(pickle.dumps(a))"""
    for code in codes.split():
        got, expected = (
            eval(code, {"np": np, "copy": copy, "pickle": pickle, "a": a}) for a in (replica, replica.copy())
        )
        assert type(got) is type(expected), code
        assert_same_bits(got, expected)
    assert repr(replica) == repr(np.array(replica))


def test_a_read_only_block_is_taken_like_a_plain_array(replica):
    mesh, plain = spmd.Mesh(device="cpu"), np.array(replica)
    assert_same_bits(spmd.Communicator().allreduce(replica), plain)
    assert_same_bits(doubled(replica), 2 * plain)
    assert_same_bits(numba.njit(lambda a: a + a)(replica), 2 * plain)
    assert_same_bits((spmd.ones(3, mesh=mesh) * replica).gather(), plain)
    assert_same_bits(spmd.from_local(replica, mesh, []).gather(), plain)
    assert spmd.fingerprint(replica) == spmd.fingerprint(plain)


def test_distribute_compares_read_only_blocks():
    def on_rank():
        mesh = spmd.Mesh(device="cpu")
        block = spmd.ones(2, mesh=mesh, placements=[]).local
        assert float(spmd.distribute(block if mesh.rank else block.copy(), mesh).sum()) == 2

    spmd.simulate(on_rank, 2)


def test_a_checkpoint_holds_a_read_only_block(replica, tmp_path):
    spmd.save_checkpoint(tmp_path / "state", {"block": replica})
    assert_same_bits(spmd.load_checkpoint(tmp_path / "state")["block"], replica)


def test_a_kernel_does_not_write_to_a_read_only_block(replica):
    before = replica.copy()
    with pytest.raises(ValueError, match="read-only"):
        doubled(before, out=replica)
    assert_same_bits(replica, before)
