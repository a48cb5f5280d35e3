import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    RANK_COUNTS,
    check_anywhere,
    layouts,
    meshes,
    on_device,
    on_mesh,
    placement_lists,
    seeds,
    shapes,
    shard,
)
from oracles import assert_same_bits, exact_sum, host, values

import spmd
from spmd import Partial, Replicate, Shard

real_ranks = pytest.mark.real_ranks


@real_ranks
@given(st.data(), shapes(), meshes, st.sampled_from([bool, np.int16, np.float16, np.complex128]))
def test_redistribute_between_any_layouts(data, shape, mesh_shape, dtype):
    array = values(0, shape, dtype)
    source, target = data.draw(layouts(shape, mesh_shape)), data.draw(layouts(shape, mesh_shape))

    def on_rank(mesh):
        x = shard(array, mesh, source, style=1)
        for moved in (x.redistribute(target.placements), x.redistribute(like=shard(array, mesh, target))):
            assert moved.placements == target.placements
            assert_same_bits(moved.local, array[moved.local_slices])
            np.copyto(moved, True)
        assert moved.local_slices == target.box(mesh.rank)
        gathered = x.gather(root=mesh.size - 1)
        assert gathered is None if mesh.rank < mesh.size - 1 else assert_same_bits(gathered, array) is None

    on_mesh(mesh_shape, on_rank)


class Sliceable:
    """Stands for a file variable, and notes how much is read at once."""

    def __init__(self, array):
        self.array, self.shape, self.largest_read = array, array.shape, 0

    def __getitem__(self, box):
        self.largest_read = max(self.largest_read, self.array[box].size)
        return self.array[box]


@real_ranks
@given(st.data(), shapes(), meshes, st.booleans(), st.sampled_from(["<f4", ">f8", ">i2"]))
def test_distribute_reads_block_by_block(data, shape, mesh_shape, from_root, dtype):
    array = values(0, shape, np.int8).astype(dtype)
    placements = data.draw(placement_lists(mesh_shape, len(shape)))

    def on_rank(mesh):
        source, root = Sliceable(array.copy()), mesh.size - 1 if from_root else None
        x = spmd.distribute(source if root in (None, mesh.rank) else None, mesh, placements, root=root)
        source.array[...] = 0
        assert x.placements == placements
        assert source.largest_read <= np.prod(spmd.rules.Layout(shape, mesh_shape, placements).largest_block)
        assert_same_bits(x.gather(), array.astype(dtype[1:]))

    on_mesh(mesh_shape, on_rank)


@pytest.mark.parametrize("root", [None, 0])
def test_masked_values_never_become_data(root):
    masked = np.ma.array([1, 2, 3, 99], mask=[0, 0, 0, 1])

    def on_rank(mesh):
        assert_same_bits(spmd.distribute(masked / 1, mesh, root=root).gather(), np.array([1, 2, 3, np.nan]))
        assert_same_bits(spmd.distribute(masked, mesh, root=root, fill=-1).gather(), np.array([1, 2, 3, -1]))
        with pytest.raises(ValueError, match="give a fill value"):
            spmd.distribute(masked, mesh, root=root)

    on_mesh(3, on_rank)


def test_from_local_takes_any_lengths_and_aliases():
    def on_rank(mesh):
        rows = on_device(np.full(([3, 3, 3, 1][mesh.rank], 2), mesh.rank))
        x = spmd.from_local(rows, mesh, [Shard(0)])
        x += 1
        assert (x.shape, host(rows)[0, 0]) == ((10, 2), mesh.rank + 1)
        assert x.gather()[:, 0].tolist() == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4]
        wide = spmd.from_local(on_device(np.full((1, 2 + mesh.rank), mesh.rank)), mesh, [Shard(1)])
        assert wide.gather().tolist() == [np.repeat(range(4), [2, 3, 4, 5]).tolist()]

    on_mesh(4, on_rank)


def test_a_big_endian_block_is_read_and_written():
    def on_rank():
        block = np.array([1, -2, 3], ">f8")
        x = spmd.from_local(block, spmd.Mesh(device="cpu"), [Shard(0)])
        assert (x.dtype, float(x.sum()), float(x.max())) == (np.float64, 4, 3)
        assert spmd.fingerprint(x) == spmd.fingerprint(np.tile([1.0, -2, 3], 2))
        np.maximum(x, 0, out=x)
        x *= 2
        assert block.tolist() == [2, 0, 6]

    spmd.simulate(on_rank, 2)


@real_ranks
@pytest.mark.parametrize("length", [3, 5_000])
@given(mesh_shape=meshes, op=st.sampled_from(["sum", "max", "any"]), seed=seeds)
def test_partial_pieces(length, mesh_shape, op, seed):
    pieces = values(seed, (mesh_shape[0], length), np.float32, "ties")
    expected = np.tile(exact_sum(pieces[:, :9], 0), length)[:length] if op == "sum" else getattr(pieces, op)(0)
    pieces = np.tile(pieces[:, :9], length)[:, :length] if op == "sum" else pieces

    def on_rank(mesh):
        x, y = (spmd.from_local(on_device(pieces[mesh.coords[0]]), mesh, [Partial(op)]) for _ in range(2))
        assert_same_bits(x.redistribute([Shard(0)]).gather(), expected)
        assert_same_bits(spmd.resolve(y)[0].local, expected)

    on_mesh(mesh_shape, on_rank)


def test_a_partial_resolves_before_anything_computes():
    def on_rank(mesh):
        total = spmd.arange(10, mesh=mesh).sum()
        assert total.placements == (Partial("sum"),)
        assert "pending" in repr(total)
        with pytest.raises(spmd.CollectiveError, match="resolve"):
            _ = total.local
        assert int(total + 10) == 55
        assert total.placements == (Replicate(),)
        pieces = spmd.from_local(on_device(np.array([72.0])), mesh, [Partial("sum")])
        assert np.clip(pieces, None, 2, out=pieces).item() == 2

    on_mesh(2, on_rank)


@pytest.mark.parametrize("array", [values(0, (4, 3), np.float64, "special"), np.array(7)])
def test_replicate_to_partial_and_back(array):
    def on_rank(mesh):
        x = spmd.distribute(array, mesh, [Replicate()]).redistribute([Partial("sum")])
        assert x.placements == (Partial("sum"),)
        assert_same_bits(x.redistribute([Replicate()]).local, array)

    on_mesh(3, on_rank)


@real_ranks
@given(st.data(), st.sampled_from([(7,), (0,), (2, 30, 7), (9, -3, -2), (0.1, 2.3, 0.07), (np.float32(1), 5), (5, 6)]))
def test_arange(data, arguments):
    dtype = data.draw(st.sampled_from([None, np.float32, np.int32]))
    check_anywhere(
        data,
        lambda x: spmd.arange(*arguments, dtype=dtype, mesh=x.mesh),
        np.arange(*arguments, dtype=dtype),
        np.zeros(1),
    )


@real_ranks
@given(
    st.data(),
    st.sampled_from([(0, 1), (-3.3, 1e5), (0, 5e-324), (np.float32(1), 7), (1j, 2)]),
    st.integers(0, 20),
    st.booleans(),
)
def test_linspace(data, ends, num, endpoint):
    expected = np.linspace(*ends, num, endpoint)
    check_anywhere(data, lambda x: spmd.linspace(*ends, num, endpoint, like=x), expected, np.zeros(num))


@real_ranks
@given(st.data(), shapes(min_ndim=1, min_length=1))
def test_filled_arrays(data, shape):
    row = np.arange(shape[-1])

    def make(x):
        assert spmd.empty(like=x).local_slices == x.local_slices
        filled = spmd.full(shape, row, mesh=x.mesh), spmd.full(fill_value=x.max(), like=x)
        return spmd.zeros(like=x), spmd.ones(shape, np.int8, mesh=x.mesh, placements=[]), *filled

    expected = (np.zeros(shape), np.ones(shape, np.int8), np.full(shape, row), np.full(shape, 2.5))
    check_anywhere(data, make, expected, np.full(shape, 2.5))


@real_ranks
@given(st.data(), shapes(), meshes, st.sampled_from([bool, np.float16, np.int32, np.complex128]))
def test_a_fingerprint_ignores_the_layout(data, shape, mesh_shape, dtype):
    array, layout = values(1, shape, dtype, "special"), data.draw(layouts(shape, mesh_shape))
    assert set(on_mesh(mesh_shape, lambda mesh: spmd.fingerprint(shard(array, mesh, layout, 2)))) == {
        spmd.fingerprint(array)
    }


def test_a_fingerprint_sees_values_positions_shape_and_dtype():
    base = np.array([0.0, 1, 2, np.nan])
    variants = [base, base[::-1], base.reshape(2, 2), base.view(np.int64), base * [-1, 1, 1, 1], np.nextafter(base, 1)]
    assert len(set(map(spmd.fingerprint, variants))) == len(variants)
    assert spmd.fingerprint(np.copysign(base, [1, 1, 1, -1])) == spmd.fingerprint(base)


@pytest.mark.parametrize("shape", [(), (3, 2), (2000,), (40, 5, 30)])
def test_print_shows_numpys_text_once(shape, capsys):
    array = values(0, shape, np.float32)
    on_mesh((2, 2), lambda mesh: spmd.print("x", x := spmd.distribute(array, mesh), {"top": x.max()}, sep="|"))
    assert capsys.readouterr().out == f"x|{array!s}|{{'top': {array.max()!s}}}\n"


@real_ranks
def test_python_conversions():
    def on_rank(mesh):
        x = spmd.arange(6, mesh=mesh)
        assert (float(x.sum()), complex(x.max()), bool(x.any()), f"{x.mean():.2f}") == (15, 5, True, "2.50")
        assert (range(9)[x.max()], x.min().item(), len(x), x.nbytes, np.shape(x), np.size(x)) == (5, 0, 6, 48, (6,), 6)
        copied = copy.deepcopy(x)
        copied += 1
        assert int(x.sum()) == 15

    on_mesh(RANK_COUNTS[-1], on_rank)


def test_a_replicated_block_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        spmd.zeros(3, mesh=spmd.Mesh(device="cpu"), placements=[Replicate()]).local[0] = 1


@pytest.mark.parametrize(
    ("mistake", "kind", "cause"),
    [
        (lambda x: x.redistribute([Shard(2)]), ValueError, "out of range for a 2-D array"),
        (lambda x: x.redistribute([Shard(0), Shard(1)]), ValueError, "at most one per mesh axis"),
        (lambda x: x.redistribute(Shard(0)), TypeError, "must be a list"),
        (lambda x: x.redistribute(["rows"]), TypeError, "not a placement"),
        (lambda x: x.redistribute([Partial("avg")]), ValueError, "unknown reduction"),
        (lambda x: x.sum(axis=2), np.exceptions.AxisError, "out of bounds"),
        (lambda x: x.sum(axis=(0, 0)), ValueError, "repeated axis"),
        (lambda x: spmd.Mesh((2, 2)), ValueError, "does not fit 2 ranks"),
        (lambda x: spmd.Mesh(device="tpu"), ValueError, "unknown device"),
        (lambda x: x.astype(np.longdouble), TypeError, "is not supported"),
        (lambda x: spmd.distribute(np.array(["a"])), TypeError, "<U1 is not supported"),
        (lambda x: spmd.distribute(np.zeros(3 + x.mesh.rank)), ValueError, "blocks with from_local"),
        (lambda x: spmd.distribute(None if x.mesh.rank else [1]), TypeError, "root="),
        (lambda x: x + spmd.zeros((4, 3), mesh=spmd.Mesh((1, 2))), ValueError, "different meshes"),
        (lambda x: x + np.zeros(2), ValueError, "could not be broadcast"),
        (
            lambda x: spmd.from_local(on_device(np.zeros((1, 1 + x.mesh.rank))), x.mesh, [Shard(0)]),
            ValueError,
            "same length on axis 1",
        ),
        (
            lambda x: spmd.from_local(on_device(np.zeros(1, "fd"[x.mesh.rank])), x.mesh, [Shard(0)]),
            ValueError,
            "one dtype",
        ),
        (lambda x: x.gather(root=2), ValueError, "root 2"),
        (lambda x: np.add(x, 1, out=np.zeros((4, 3))), TypeError, "gather"),
        (lambda x: x.astype(int).__iadd__(0.5), TypeError, "Cannot cast"),
        (np.asarray, TypeError, "gather"),
        (np.linalg.svd, TypeError, "numpy.linalg.svd is not supported"),
        (lambda x: np.add.outer(x, x), TypeError, "add.outer is not supported"),
        (pickle.dumps, TypeError, "cannot be pickled"),
        (bool, ValueError, "ambiguous"),
    ],
)
def test_bad_input_raises_the_same_on_every_rank(mistake, kind, cause):
    def on_rank(mesh):
        x = spmd.ones((4, 3), mesh=mesh)
        with pytest.raises(kind, match=cause) as raised:
            mistake(x)
        assert float(x.sum()) == 12
        return str(raised.value)

    assert len(set(on_mesh(2, on_rank))) == 1
