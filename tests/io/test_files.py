import errno
import os
import pickle
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import ROOT, script
from layouts import layouts, meshes, on_mesh, placement_lists, seeds, shapes, shard
from oracles import assert_same_bits, exact_matmul, exact_sum, values

import spmd
from spmd import Replicate, Shard
from spmd.random import Generator

h5py = pytest.importorskip("h5py")
dtypes = st.sampled_from([bool, np.int8, np.uint64, np.float16, np.float64, np.complex64])


@pytest.fixture(params=["usual", "tiny slabs"])
def slabs(request, monkeypatch):
    if request.param == "tiny slabs":
        monkeypatch.setattr(spmd.io.shared_file, "_MANY_RUNS", 1)
        monkeypatch.setattr(spmd.io.shared_file, "_SLAB_BYTES", 40)
        monkeypatch.setattr(spmd.io.shared_file, "_PAGE_BYTES", 12)


@given(data=st.data(), shape=shapes(), seed=seeds, dtype=dtypes)
def test_numpy_reads_what_is_saved(slabs, tmp_path, data, shape, seed, dtype):
    array, layout = values(seed, shape, dtype, "special"), data.draw(layouts(shape, data.draw(meshes)))
    on_mesh(layout.mesh, lambda mesh: spmd.save(tmp_path / "a [1] *.npy", shard(array, mesh, layout, seed)))
    assert_same_bits(np.load(tmp_path / "a [1] *.npy"), array)
    assert len(os.listdir(tmp_path)) == 1


@given(
    data=st.data(),
    shape=shapes(),
    seed=seeds,
    dtype=dtypes,
    order=st.sampled_from("CF"),
    bytes_=st.sampled_from("<>"),
    version=st.integers(1, 3),
)
def test_load_reads_what_numpy_saves(slabs, tmp_path, data, shape, seed, dtype, order, bytes_, version):
    array, mesh_shape = values(seed, shape, dtype), data.draw(meshes)
    placements = data.draw(placement_lists(mesh_shape, len(shape)))
    with open(tmp_path / "a", "wb") as file:
        np.lib.format.write_array(file, array.astype(array.dtype.newbyteorder(bytes_), order=order), (version, 0))

    def on_rank(mesh):
        x = spmd.load(tmp_path / "a", mesh, placements)
        assert x.placements == placements
        assert_same_bits(x.gather(), array)

    on_mesh(mesh_shape, on_rank)


def cut_short(path, keep):
    np.save(path, np.zeros(100))
    os.truncate(path, keep)


@pytest.mark.parametrize(
    ("write", "kind", "cause"),
    [
        (lambda path: np.save(path, np.array([{}])), ValueError, "pickled objects"),
        (lambda path: path.write_bytes(pickle.dumps(1)), ValueError, "a pickle"),
        (lambda path: np.savez(path.open("wb"), a=1), ValueError, "npz"),
        (lambda path: h5py.File(path, "w").close(), ValueError, "HDF5"),
        (lambda path: path.write_text("1,2\n"), ValueError, "not a .npy file"),
        (lambda path: path.touch(), ValueError, "empty"),
        (lambda path: cut_short(path, 900), ValueError, "truncated: it has 900 of its 928 bytes"),
        (lambda path: cut_short(path, 40), ValueError, "cut short"),
        (lambda path: np.save(path, np.array(["a"])), TypeError, "U1 is not supported"),
        (lambda path: spmd.save_checkpoint(path, {}), ValueError, "load_checkpoint"),
        (lambda path: None, FileNotFoundError, "a.npy"),
    ],
)
def test_other_files_are_refused_by_name_on_all_ranks(tmp_path, write, kind, cause):
    write(tmp_path / "a.npy")

    def on_rank(mesh):
        with pytest.raises(kind, match=cause):
            spmd.load(tmp_path / "a.npy", mesh)

    on_mesh(3, on_rank)


@pytest.mark.parametrize("axis", [0, 1])
def test_saving_and_loading_take_little_more_than_the_blocks(tmp_path, axis, monkeypatch):
    monkeypatch.setattr(spmd.io.shared_file, "_SLAB_BYTES", 1 << 19)

    def on_rank():
        mesh = spmd.Mesh(device="cpu")
        spmd.save(tmp_path / "a", spmd.ones((200_000, 20), mesh=mesh, placements=[Shard(axis)]))
        return spmd.load(tmp_path / "a", mesh, [Shard(axis)]).shape

    tracemalloc.start()
    assert spmd.simulate(on_rank, 2) == [(200_000, 20)] * 2
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * 32e6


def test_a_full_disk_leaves_the_previous_file(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", [1, 2])
    write = os.pwritev

    def with_little_room(descriptor, buffers, offset):
        if offset > 20_000:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, [buffers[0][:999]], offset)

    def on_rank(mesh):
        with pytest.raises(OSError, match="No space left"):
            spmd.save(tmp_path / "a.npy", spmd.zeros(3000, mesh=mesh))

    monkeypatch.setattr(os, "pwritev", with_little_room)
    on_mesh(3, on_rank)
    assert (os.listdir(tmp_path), np.load(tmp_path / "a.npy").tolist()) == (["a.npy"], [1, 2])


def test_a_kill_at_any_moment_leaves_a_whole_checkpoint(tmp_path):
    body = """
        for step in range(10**6):
            spmd.save_checkpoint(sys.argv[1], {"step": step, "x": spmd.full(1_000_000, step)})
            print(flush=True)
    """
    for delay in (0.0, 0.013, 0.031):
        with subprocess.Popen(
            [sys.executable, script(tmp_path, body), tmp_path / "state"], stdout=subprocess.PIPE
        ) as job:
            job.stdout.readline()
            time.sleep(delay)
            job.kill()
        state = spmd.load_checkpoint(tmp_path / "state")
        assert bool((state["x"] == state["step"]).all())
    spmd.save_checkpoint(tmp_path / "state", {})
    assert sorted(os.listdir(tmp_path)) == ["job.py", "state"]


FIELD = values(0, (9, 7), np.float32, "cancelling")
PLAIN = {
    "none": None,
    3: [True, -(2**70), "é\n", b"\0"],
    (1, 2): (-0.0, float("inf"), 1 - 2j),
    "nested": {"float": 0.1},
}


def example_state(mesh):
    x, rng, sums, products, counts = (
        spmd.distribute(FIELD, mesh),
        Generator(3, grid=2),
        *(spmd.Accumulator() for _ in range(3)),
    )
    rng.random(5000, mesh=mesh)
    sums.add(x, axis=0)
    products.add_matmul(x.T, x)
    counts.add(x > 0)
    return {
        "x": x,
        "pending": [x.sum(0)],
        "rng": rng,
        "totals": (sums, products, counts),
        "table": np.eye(2),
        "half": np.float16(1),
        **PLAIN,
    }


def check_example_state(path, mesh):
    state, x, rng = spmd.load_checkpoint(path, mesh), spmd.distribute(FIELD, mesh), Generator(3, grid=2)
    rng.random(5000, mesh=mesh)
    assert repr({key: state[key] for key in PLAIN}) == repr(PLAIN)
    assert (repr(state["table"]), repr(state["half"]), state["rng"].random()) == (
        repr(np.eye(2)),
        "np.float16(1.0)",
        rng.random(),
    )
    assert_same_bits(state["x"].gather(), FIELD)
    assert_same_bits(state["pending"][0].gather(), exact_sum(FIELD, 0))
    sums, products, counts = state["totals"]
    sums.add(-x[1:], axis=0)
    assert_same_bits(sums.result().gather(), FIELD[0])
    assert_same_bits(products.result().gather(), exact_matmul(FIELD.T, FIELD))
    assert int(counts.result()) == (FIELD > 0).sum()


@pytest.mark.parametrize(("saving", "loading"), [(1, 4), (4, 3), ((2, 2), 5), (3, (3, 2))])
def test_a_checkpoint_moves_between_rank_counts(tmp_path, saving, loading):
    on_mesh(saving, lambda mesh: spmd.save_checkpoint(tmp_path / "state", example_state(mesh)))
    on_mesh(loading, lambda mesh: check_example_state(tmp_path / "state", mesh))


def test_a_checkpoint_of_format_1_still_opens():
    on_mesh(2, lambda mesh: check_example_state(ROOT / "tests" / "io" / "format_1.ckpt", mesh))


def test_placements_on_loading(tmp_path):
    def on_rank(mesh):
        spmd.save_checkpoint(tmp_path / "s", {"a": spmd.ones((4, 4), placements=[Shard(1)]), "b": spmd.ones(4)})
        found = [spmd.load_checkpoint(tmp_path / "s", mesh, each) for each in (None, [Shard(1)], {"a": []})]
        assert [state["a"].placements + state["b"].placements for state in found] == [
            (Shard(1), Shard(0)),
            (Shard(1), Replicate()),
            (Replicate(), Shard(0)),
        ]

    on_mesh(2, on_rank)


def test_any_damage_is_detected(tmp_path):
    spmd.save_checkpoint(tmp_path / "good", {"x": spmd.arange(6.0), "step": 1, "mask": np.ones(3, bool)})
    good = (tmp_path / "good").read_bytes()
    flipped = (good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :] for place in range(len(good)))
    for bad in (*flipped, *(good[:length] for length in range(0, len(good), 7)), good + b"\0"):
        (tmp_path / "bad").write_bytes(bad)
        os.utime(tmp_path / "bad", (0, 0))  # A load waits a moment for a file that has only just been written.
        with pytest.raises(ValueError, match="damaged"):
            spmd.load_checkpoint(tmp_path / "bad")


def test_nothing_is_dropped_silently(tmp_path):
    def saving(mesh):
        rng = Generator(0)
        for value in (mesh.rank, np.arange(2) * mesh.rank, Generator(mesh.rank)):
            with pytest.raises(ValueError, match="differs between ranks 0 and 1"):
                spmd.save_checkpoint(tmp_path / "s", {"v": value})
        with pytest.raises(TypeError, match=r"state\['v'\]\[0\] is a set"):
            spmd.save_checkpoint(tmp_path / "s", {"v": [set()]})
        rng.per_rank(mesh).random(10**6 * mesh.rank)
        spmd.save_checkpoint(tmp_path / "s", {"rng": rng, "own": rng.per_rank(mesh)})
        state = spmd.load_checkpoint(tmp_path / "s")
        assert state["rng"].per_rank(mesh) is state["own"]
        assert state["own"].random() == rng.per_rank(mesh).random()

    on_mesh(2, saving)
    with pytest.raises(ValueError, match="per-rank random streams for 2 ranks"):
        spmd.load_checkpoint(tmp_path / "s")


class Watched:
    def __init__(self, variable):
        self.variable, self.shape, self.read = variable, variable.shape, 0

    def __getitem__(self, box):
        self.read += (block := self.variable[box]).size
        return block


@pytest.fixture(params=["h5py", "netCDF4", "zarr"])
def variable(request, tmp_path):
    if request.param == "zarr":
        yield pytest.importorskip("zarr").create_array(tmp_path / "v", shape=(2, 9, 7), chunks=(1, 4, 3), dtype="f4")
    elif request.param == "h5py":
        with h5py.File(tmp_path / "v", "w") as file:
            yield file.create_dataset("v", (2, 9, 7), ">f4")
    else:
        with pytest.importorskip("netCDF4").Dataset(tmp_path / "v", "w") as file:
            yield file.createVariable("v", "f4", [file.createDimension(*each) for each in zip("tyx", (None, 9, 7))])


def test_variables_of_other_libraries(variable):
    def on_rank(mesh):
        x = spmd.distribute(FIELD, mesh)
        spmd.store(x, variable, at=0)
        spmd.store(-x, variable if mesh.rank == 1 else None, at=1)
        with pytest.raises(ValueError, match="cannot store"):
            spmd.store(x.T, variable, at=0)
        with spmd.io.distribution.FILE_LIBRARY_LOCK:
            watched = Watched(variable)
        loaded = spmd.distribute(watched, mesh, [Shard(1), Shard(2)])
        assert watched.read == loaded.local.size
        assert_same_bits(loaded.gather(), np.stack([FIELD, -FIELD]))

    on_mesh((2, 2), on_rank)


def test_masked_and_packed_netcdf_variables(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "v", "w") as file:
        packed, whole = (
            file.createVariable(name, "i2", [file.createDimension(name, 3)], fill_value=-99) for name in "ab"
        )
        packed.scale_factor = np.float32(0.5)
        packed[:] = whole[:] = np.ma.array([1, 2, 3], mask=[0, 0, 1])

        def on_rank(mesh):
            assert_same_bits(spmd.distribute(packed, mesh).gather(), np.array([1, 2, np.nan], np.float32))
            assert spmd.distribute(whole, mesh, fill=0).gather().tolist() == [1, 2, 0]
            with pytest.raises(ValueError, match="give a fill value"):
                spmd.distribute(whole, mesh)

        on_mesh(5, on_rank)


def test_an_accumulator_alone_brings_its_mesh(tmp_path):
    def on_rank(mesh):
        total = spmd.Accumulator()
        total.add(spmd.distribute(FIELD, mesh), axis=0)
        spmd.save_checkpoint(tmp_path / "s", {"total": total})
        assert_same_bits(spmd.load_checkpoint(tmp_path / "s")["total"].result().gather(), exact_sum(FIELD, 0))

    on_mesh((2, 2), on_rank)
