"""`store` on three real ranks, into HDF5 and netCDF built for MPI. `make test-parallel-io` runs this."""

import os
from contextlib import nullcontext

import numpy as np
import pytest

import spmd
from spmd import Replicate, Shard

pytestmark = pytest.mark.skipif("PARALLEL_IO" not in os.environ, reason="needs `make test-parallel-io`")

FIELD = np.arange(1.0, 37.0).reshape(9, 4)
FORMATS = ["NETCDF4", "NETCDF3_64BIT_DATA"]


@pytest.fixture
def world():
    from mpi4py import MPI

    assert MPI.COMM_WORLD.size == 3
    return MPI.COMM_WORLD


@pytest.fixture
def alone():
    from mpi4py import MPI

    return MPI.COMM_SELF


@pytest.fixture
def pair(world):
    """Ranks 0 and 1, and rank 2 by itself."""
    return world.Split(world.rank // 2)


@pytest.fixture
def path(world, tmp_path):
    return world.bcast(str(tmp_path / "file"))


@pytest.fixture
def h5py():
    import h5py

    return h5py


@pytest.fixture
def netcdf():
    import netCDF4

    return netCDF4


@pytest.fixture(params=["rows", "columns", "replicas", "empty shards", "uneven turns"])
def x(request, world, monkeypatch):
    if request.param == "empty shards":
        return spmd.from_local(FIELD if world.rank == 1 else FIELD[:0], spmd.Mesh(), [Shard(0)])
    if request.param == "uneven turns":
        monkeypatch.setattr("spmd.io.store._STORED_AT_ONCE", 3)
    placement = {"rows": Shard(0), "replicas": Replicate()}.get(request.param, Shard(1))
    return spmd.distribute(FIELD, placements=[placement])


def create(file, lengths, dtype="f4", name="v", **options):
    dimensions = [file.createDimension(f"{name}{axis}", length) for axis, length in enumerate(lengths)]
    return file.createVariable(name, dtype, dimensions, **options)


def refused_unless(is_safe, cause):
    return nullcontext() if is_safe else pytest.raises(ValueError, match=cause)


def check(opened, expected):
    with opened as file:
        assert np.ma.array(file["v"][...]).tolist() == np.ma.array(expected).tolist()


@pytest.mark.parametrize("collective", [False, True])
@pytest.mark.parametrize("options", [{}, {"chunks": (5, 4)}, {"chunks": (5, 4), "compression": "gzip"}], ids=str)
def test_hdf5(h5py, world, path, x, options, collective):
    with h5py.File(path, "w", driver="mpio", comm=world) as file:
        dataset = file.create_dataset("v", (9, 4), ">f4", **options)
        with dataset.collective if collective else nullcontext():
            spmd.store(x, dataset)
            assert (dataset._dxpl.get_dxpl_mpio() == h5py.h5fd.MPIO_COLLECTIVE) == collective
    check(h5py.File(path), FIELD)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("written", [0, 1, 9])
def test_a_dataset_that_one_rank_made(h5py, world, path, written, compressed):
    if world.rank == 0:
        with h5py.File(path, "w") as file:
            file.create_dataset("v", (9, 4), "f8", chunks=(2, 2), compression=compressed or None)[:written] = 5
    world.Barrier()
    is_safe = compressed or written != 1
    with h5py.File(path, "r+", driver="mpio", comm=world) as file, refused_unless(is_safe, "lacks chunks"):
        spmd.store(spmd.distribute(FIELD), file["v"])
    if is_safe:
        check(h5py.File(path), FIELD)


@pytest.mark.parametrize("name", ["v", "v1"], ids=["own name", "a dimension's name"])
@pytest.mark.parametrize("made", ["together", "alone", "alone and compressed"])
def test_records_for_a_file_that_is_opened_again(netcdf, world, path, made, name):
    if made == "together" or world.rank == 0:
        with netcdf.Dataset(path, "w", parallel=made == "together") as file:
            dimensions = [file.createDimension(f"v{axis}", length) for axis, length in enumerate((None, 9, 4))]
            variable = file.createGroup("g").createVariable("v", "f4", dimensions, zlib="compressed" in made)
            if name != "v":
                variable = file.createVariable(name, "f4", dimensions, zlib="compressed" in made)
            if made == "together":
                variable.set_collective(True)
            variable[0] = 5
    world.Barrier()
    key = "g/v" if name == "v" else name
    with netcdf.Dataset(path, "r+", parallel=True) as file:
        spmd.store(spmd.distribute(FIELD), file[key], at=0)
        with refused_unless(made != "alone", "lacks chunks"):
            spmd.store(spmd.distribute(FIELD), file[key], at=1)
    with netcdf.Dataset(path) as file:
        assert file[key][...].tolist() == [FIELD.tolist()] * (1 if made == "alone" else 2)


@pytest.mark.parametrize("collective", [False, True])
@pytest.mark.parametrize("lengths", [(9, 4), (None, 4)], ids=str)
@pytest.mark.parametrize("form", FORMATS)
def test_netcdf(netcdf, world, path, x, form, lengths, collective):
    with netcdf.Dataset(path, "w", parallel=True, format=form) as file:
        variable = create(file, lengths)
        variable.set_collective(collective)
        spmd.store(x, variable)
        assert variable.shape == (9, 4)
        # Either would hang, or fail, in the other mode.
        if collective:
            variable[9 if lengths[0] is None else 0] = FIELD[0]
        elif world.rank == 1:
            variable[0] = FIELD[0]
    check(netcdf.Dataset(path), [*FIELD, FIELD[0]] if collective and lengths[0] is None else FIELD)


@pytest.mark.parametrize("form", FORMATS)
def test_a_collective_read_with_an_empty_block(netcdf, path, form):
    with netcdf.Dataset(path, "w", parallel=True, format=form) as file:
        variable = create(file, (2, 4))
        variable.set_collective(True)
        variable[:] = FIELD[:2]
        assert spmd.distribute(variable).gather().tolist() == FIELD[:2].tolist()


def test_compressed_and_packed_time_steps(netcdf, path, x):
    with netcdf.Dataset(path, "w", parallel=True) as file:
        variable = create(file, (None, 9, 4), "i2", zlib=True, chunksizes=(1, 5, 4), fill_value=-99)
        variable.scale_factor = 0.5
        spmd.store(x, variable, at=0)
        spmd.store(np.where(x > 30, np.nan, x), variable, at=1)
        with pytest.raises(ValueError, match="outside the range of int16"):
            spmd.store(np.where(x == 36, 1e9, -x), variable, at=0)
    check(netcdf.Dataset(path), np.ma.stack([FIELD, np.ma.masked_greater(FIELD, 30)]))


@pytest.fixture(params=["h5py", *FORMATS])
def opener(request, h5py, netcdf, path):
    """Opens the file on a communicator, and makes the variable if given its shape."""

    def opened(comm, shape=None):
        mode = "r+" if shape is None else "w"
        if request.param == "h5py":
            file = h5py.File(path, mode, driver="mpio", comm=comm)
            if shape is not None:
                file.create_dataset("v", shape, "f4")
        else:
            file = netcdf.Dataset(path, mode, parallel=True, comm=comm, format=request.param)
            if shape is not None:
                create(file, shape).set_collective(True)
        return file

    opened.kind = request.param
    return opened


@pytest.mark.parametrize(("shape", "at"), [((), ()), ((3, 2), (1, 1)), ((7, 5), np.s_[::-2, 1::2])], ids=str)
def test_parts_of_a_variable(opener, world, shape, at):
    expected = np.zeros(shape)
    with opener(world, shape) as file:
        spmd.store(spmd.distribute(expected), file["v"])
        expected[at] = 1 + np.arange(expected[at].size).reshape(expected[at].shape)
        spmd.store(spmd.distribute(expected[at]), file["v"], at=at)
    check(opener(world), expected)


def test_none_for_a_file_that_all_have_opened(opener, world):
    with opener(world, (9, 4)) as file:
        with pytest.raises(ValueError, match="one variable on every rank"):
            spmd.store(spmd.distribute(FIELD), file["v"] if world.rank else None)
        with refused_unless(opener.kind == "h5py", "pass the variable on every"):
            spmd.store(spmd.distribute(FIELD), file["v"] if world.rank == 1 else None)
    if opener.kind == "h5py":
        check(opener(world), FIELD)


def test_a_mesh_on_fewer_ranks_than_the_file(opener, world, pair):
    with opener(world, (9, 4)) as file:
        if world.rank < 2:
            with refused_unless(opener.kind == "h5py", "pass the variable on every"):
                spmd.store(spmd.distribute(FIELD, spmd.Mesh(comm=pair)), file["v"])
    if opener.kind == "h5py":
        check(opener(world), FIELD)


def test_a_compressed_dataset_needs_all_its_ranks(h5py, world, path):
    with h5py.File(path, "w", driver="mpio", comm=world) as file:
        dataset = file.create_dataset("v", (9, 4), "f4", compression="gzip")
        with pytest.raises(ValueError, match="all the ranks that opened the file must write"):
            spmd.store(spmd.distribute(FIELD), None if world.rank else dataset)


def test_a_file_and_a_mesh_on_part_of_the_job(opener, world, pair):
    if world.rank == 2:
        return
    is_known = opener.kind != "NETCDF3_64BIT_DATA"
    with opener(pair, (9, 4)) as file, refused_unless(is_known, "the whole job"):
        spmd.store(spmd.distribute(FIELD, spmd.Mesh(comm=pair)), file["v"])
    if is_known:
        check(opener(pair), FIELD)


def test_a_file_that_each_rank_has_opened_by_itself(opener, world, alone):
    opener(world, (9, 4)).close()
    world.Barrier()
    is_known = opener.kind != "NETCDF3_64BIT_DATA"
    with opener(alone) as file, refused_unless(not is_known, "separately"):
        spmd.store(spmd.distribute(FIELD), file["v"])
    world.Barrier()
    if not is_known:
        check(opener(world), FIELD)


def test_records_of_a_file_that_each_rank_has_opened_by_itself(netcdf, world, alone, path):
    with netcdf.Dataset(path, "w", parallel=True, format=FORMATS[1]) as file:
        create(file, (None, 4))
    world.Barrier()
    with netcdf.Dataset(path, "r+", parallel=True, comm=alone) as file, pytest.raises(ValueError, match="separately"):
        spmd.store(spmd.distribute(FIELD), file["v"])


def test_a_compact_dataset_is_refused(h5py, netcdf, world, path):
    compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    compact.set_layout(h5py.h5d.COMPACT)
    with h5py.File(path, "w", driver="mpio", comm=world, track_order=True) as file:
        dataset = file.create_dataset("v", (9, 4), "f4", dcpl=compact)
        with pytest.raises(ValueError, match="compact"):
            spmd.store(spmd.distribute(FIELD), dataset)
    with netcdf.Dataset(path, "r+", parallel=True) as file, pytest.raises(ValueError, match="compact"):
        spmd.store(spmd.distribute(FIELD), file["v"])


@pytest.mark.parametrize("form", ["h5py", *FORMATS])
def test_serial_files_of_a_parallel_build(h5py, netcdf, world, path, form):
    own = f"{path}{world.rank}"
    with h5py.File(own, "w") if form == "h5py" else netcdf.Dataset(own, "w", format=form) as file:
        variable = file.create_dataset("v", (9, 4), "f4") if form == "h5py" else create(file, (9, 4))
        with pytest.raises(ValueError, match="pass None"):
            spmd.store(spmd.distribute(FIELD), variable)
        spmd.store(spmd.distribute(FIELD), variable if world.rank == 2 else None)
        assert world.rank < 2 or variable[...].tolist() == FIELD.tolist()


def test_a_serial_file_in_a_thread_prints_nothing(netcdf, world, path, capfd):
    with netcdf.Dataset(f"{path}{world.rank}", "w") as file:
        variable = create(file, (9, 4))
        spmd.simulate(lambda: spmd.store(spmd.distribute(FIELD), variable), 2)
    assert not capfd.readouterr().err


def test_zarr(world, path, x):
    import zarr

    if world.rank == 0:
        zarr.create_array(path, shape=(9, 4), chunks=(5, 4), dtype="f4")
    world.Barrier()
    spmd.store(x, array := zarr.open_array(path))
    assert array[...].tolist() == FIELD.tolist()
