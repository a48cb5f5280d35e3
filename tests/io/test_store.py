"""`store` loses no value. `test_parallel_io.py` has the files that need MPI."""

import os
import tracemalloc
from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import layouts, meshes, on_mesh, shard
from oracles import assert_same_bits

import spmd
from spmd.io.distribution import FILE_LIBRARY_LOCK

h5py = pytest.importorskip("h5py")
FIELD = np.arange(1.0, 37.0).reshape(9, 4)


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


@pytest.fixture
def netcdf(tmp_path):
    """Makes a variable, in a file of its own."""
    library = pytest.importorskip("netCDF4")
    with ExitStack() as files:

        def create(dtype, lengths=(3,), fill=None, form="NETCDF4", **attributes):
            file = files.enter_context(library.Dataset(tmp_path / f"{len(os.listdir(tmp_path))}.nc", "w", format=form))
            dimensions = [file.createDimension(f"d{axis}", length) for axis, length in enumerate(lengths)]
            digits = attributes.pop("least_significant_digit", None)
            variable = file.createVariable("v", dtype, dimensions, fill_value=fill, least_significant_digit=digits)
            variable.setncatts(attributes)
            return variable

        yield create


@pytest.fixture
def hdf5(tmp_path):
    with h5py.File(tmp_path / "file.h5", "w") as file:
        yield file


def store(values, variable, ranks=3, **options):
    """From all ranks, through the last."""

    def on_rank(mesh):
        spmd.store(spmd.distribute(values, mesh), variable if mesh.rank == ranks - 1 else None, **options)

    on_mesh(ranks, on_rank)


def refused(values, variable_of, cause, kind=ValueError, **options):
    def on_rank(mesh):
        with FILE_LIBRARY_LOCK:
            variable = variable_of(mesh.rank)
        with pytest.raises(kind, match=cause):
            spmd.store(spmd.distribute(values, mesh), variable, **options)

    on_mesh(3, on_rank)


def test_masked_cells_stay_masked(netcdf):
    a, b = (netcdf("i2", fill=-32768, scale_factor=0.01, add_offset=273.0) for _ in "ab")
    a[:] = np.ma.array([280, 0, 290], mask=[0, 1, 0])
    store(a, b)
    assert b[:].tolist() == [280, None, 290]


@pytest.mark.parametrize(
    ("dtype", "options", "stored"),
    [
        ("i2", {}, [1, -32767, 200]),
        ("i4", {"fill": -1, "missing_value": np.int32([-5, -6])}, [1, -5, 200]),
        ("i2", {"fill": -1, "missing_value": 1e20}, [1, -1, 200]),
        ("f4", {"fill": -999}, [1, -999, 200]),
        ("f8", {"missing_value": -1.0, "scale_factor": 2.0}, [0.5, -1, 100]),
        ("i1", {"fill": -1, "_Unsigned": "true"}, [1, -1, -56]),
        ("i1", {"fill": -1, "_Unsigned": "true", "scale_factor": 0.8}, [1, -1, -6]),
    ],
)
@pytest.mark.filterwarnings("ignore:WARNING", "ignore:invalid value")
def test_nan_becomes_the_variables_marker(netcdf, dtype, options, stored):
    store(np.array([1, np.nan, 200]), variable := netcdf(dtype, **options))
    assert variable[:].mask.tolist() == [False, True, False]
    variable.set_auto_maskandscale(False)
    assert variable[:].tolist() == stored


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int16])
@pytest.mark.parametrize(
    ("stored", "options"),
    [
        ("i2", {"scale_factor": np.float32(0.1), "add_offset": np.float32(7.3)}),
        ("i4", {"scale_factor": 0.003}),
        ("f4", {"add_offset": 0.1}),
        ("f4", {"least_significant_digit": 1}),
    ],
)
def test_packing_gives_the_bits_of_netcdf4(netcdf, dtype, stored, options):
    values = np.random.default_rng(0).uniform(-900, 900, 500).astype(dtype)
    ours, theirs = netcdf(stored, (500,), **options), netcdf(stored, (500,), **options)
    store(values, ours)
    theirs[:] = values
    assert_same_bits(ours[:].data, theirs[:].data)


def test_values_that_are_missing_already_are_kept(netcdf):
    store(np.array([1, -99, 3]), whole := netcdf("i2", fill=-99, valid_min=np.int16(0)))
    store(np.array([1, 1e20, 3]), rounded := netcdf("f4", fill=1e20))
    store(np.array([1, np.nan, 3]), plain := netcdf("f4"))
    assert whole[:].tolist() == rounded[:].tolist() == [1, None, 3]
    assert np.isnan(plain[:].tolist()[1])


@pytest.mark.parametrize(
    ("dtype", "options", "value", "cause"),
    [
        ("i2", {"scale_factor": 0.01}, 400.0, "once packed it is outside the range of int16"),
        ("i2", {"scale_factor": 0.01}, np.inf, "once packed"),
        ("i2", {"scale_factor": 0.5, "fill": -99}, -49.6, "packs onto the fill value"),
        ("i2", {"scale_factor": 0.5}, -16383.5, "packs onto the fill value"),
        ("i2", {"valid_range": np.int16([0, 10])}, 11, "valid range"),
        ("f8", {"valid_min": 0.0}, -1.0, "valid range"),
        ("i2", {}, 0.5, "no fractions"),
        ("i1", {"_Unsigned": "true"}, -1, "range of uint8"),
        ("i1", {"_Unsigned": "true"}, np.nan, "no such value"),
        ("i1", {"fill": False}, np.nan, "no such value"),
        ("f4", {}, 1e300, "range of float32"),
        ("f4", {"scale_factor": 2.0**-100}, 1e30, "range of float32"),
        ("f8", {"least_significant_digit": 3}, 1e308, "overflow"),
    ],
)
def test_what_netcdf_cannot_hold_is_refused_before_any_write(netcdf, monkeypatch, dtype, options, value, cause):
    monkeypatch.setattr("spmd.io.store._STORED_AT_ONCE", 1, raising=False)
    variable = netcdf(dtype, **options)
    variable[:] = 5
    refused(np.array([1, 2, value]), lambda rank: variable, cause)
    assert variable[:].tolist() == [5, 5, 5]


def test_netcdf_enums_complex_numbers_and_byte_orders(tmp_path):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "v", "w", auto_complex=True) as file:
        axis, sky = file.createDimension("x", 3), file.createEnumType("u1", "sky", {"clear": 1, "cloudy": 2})
        variables = [file.createVariable("a", sky, axis), file.createVariable("b", "c8", axis)]
        for variable in [*variables, file.createVariable("c", ">i4", axis, endian="big")]:
            store(np.array([1, 2, 1]), variable)
            assert variable[:].tolist() == [1, 2, 1]
        refused(np.array([1, 2, 3], np.uint8), lambda rank: variables[0], "enum")


def test_netcdf_without_masking_or_scaling(netcdf):
    variable = netcdf("i2", fill=-99, scale_factor=0.5)
    variable.set_auto_maskandscale(False)
    store(np.array([1.0, -99, 3]), variable)
    refused(np.array([1, np.nan, 3]), lambda rank: variable, "no such value")
    assert variable[:].tolist() == [1, -99, 3]


EDGES = [0, 1, -1, 2, 127, 128, 255, 256, 2049, 65504, 2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**64 - 1]
DTYPES = list(map(np.dtype, ["?", "i1", "u1", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]))


def edges_of(dtype):
    if dtype.kind in "fc":
        return np.array([*EDGES, 0.5, 1e300, np.inf, np.nan, *([1j, 1e300j] if dtype.kind == "c" else [])]).astype(
            dtype
        )
    return np.array([each % 2**64 for each in EDGES], np.uint64).astype(dtype)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("given", DTYPES, ids=str)
def test_a_value_is_kept_or_refused_exactly_when_it_should_be(hdf5, given):
    for dtype in DTYPES:
        dataset = hdf5.create_dataset(dtype.name, (1,), dtype)
        for value in np.unique(edges_of(given)):
            cast = value.astype(dtype)
            if given.kind in "fc" and dtype.kind in "fc":
                fits = np.isinf(cast) == np.isinf(value) and (dtype.kind == "c" or not value.imag)
            else:
                fits = np.isfinite([value, cast]).all() and not value.imag
                fits = fits and Fraction(cast.real.item()) == Fraction(value.real.item())
            if fits:
                spmd.store(spmd.distribute(value[None]), dataset)
                assert np.array_equal(dataset[0], cast, equal_nan=True)
            else:
                with pytest.raises(ValueError, match="cannot store"):
                    spmd.store(spmd.distribute(value[None]), dataset)


def test_hdf5_filters_that_would_lose_a_value(hdf5):
    bits, digits = (hdf5.create_dataset(dtype, (3,), dtype, scaleoffset=4) for dtype in ("i4", "f8"))
    refused(np.array([1, 2, 100], np.int32), lambda rank: bits, "scaleoffset")
    refused(np.array([1, 2, np.inf]), lambda rank: digits, "scaleoffset")
    store(np.array([0, 1, 14]), bits)
    hdf5.flush()
    with h5py.File(hdf5.filename, locking=False, driver="core") as file:
        assert file["i4"][:].tolist() == [0, 1, 14]


@pytest.mark.filterwarnings("ignore:Numcodecs")
@pytest.mark.parametrize("form", [2, 3])
def test_zarr_filters_that_would_lose_a_value(zarr, form):
    codecs = pytest.importorskip("numcodecs" if form == 2 else "zarr.codecs.numcodecs")
    packing = codecs.FixedScaleOffset(offset=0, scale=10, dtype="f8", astype="u1")
    packed = zarr.create_array({}, shape=(3,), dtype="f8", filters=[packing], zarr_format=form)
    store(np.array([1, 2.5, 25]), packed)
    refused(np.array([1.0, 2, 26]), lambda rank: packed, "once packed")
    assert packed[:].tolist() == [1, 2.5, 25]
    differences = [codecs.Delta(dtype="i8", astype="i1")]
    narrowed = zarr.create_array({}, shape=(3,), dtype="i8", filters=differences, zarr_format=form)
    refused(np.array([-100, 100, 0]), lambda rank: narrowed, "Delta")


def test_targets_that_hold_no_numbers(hdf5):
    text = hdf5.create_dataset("text", (3,), "S2")
    for target in (text, [0, 0, 0], "file.nc", spmd.zeros(3)):
        refused(np.arange(3) * 1000, lambda rank, target=target: target, "store writes to", TypeError)


def test_arrays_and_serial_files_on_every_rank_are_refused(tmp_path):
    refused(FIELD, lambda rank: np.zeros((9, 4)), "pass None")
    with ExitStack() as stack:
        files = [stack.enter_context(h5py.File(tmp_path / str(rank), "w")) for rank in range(3)]
        refused(FIELD, lambda rank: files[rank].create_dataset("v", (9, 4), "f8"), "pass None")
        refused(FIELD, lambda rank: files[rank]["v"] if rank else None, "pass None")
        assert not any(file["v"][:].any() for file in files)


def test_serial_netcdf_on_every_rank_is_refused(netcdf):
    refused(FIELD, lambda rank: netcdf("f8", (9, 4), form="NETCDF3_CLASSIC"), "pass None")


def test_zarr_stores_that_ranks_do_not_share_are_refused(zarr, tmp_path):
    def array_in(store, **options):
        return zarr.create_array(store, **{"shape": (9, 4), "chunks": (3, 4), "dtype": "f8", **options})

    refused(FIELD, lambda rank: array_in({}), "pass None")
    refused(FIELD, lambda rank: array_in(tmp_path / str(rank)), "pass None")
    assert os.listdir(tmp_path / "0") == ["zarr.json"]
    refused(FIELD, lambda rank: array_in(zarr.storage.ZipStore(tmp_path / f"{rank}.zip", mode="w")), "pass None")
    refused(FIELD, lambda rank: array_in(tmp_path / "group", name=str(rank)), "one variable on every rank")
    refused(FIELD, lambda rank: array_in(tmp_path / "again", chunks=(rank + 1, 4), overwrite=True), "chunks differ")
    refused(FIELD, lambda rank: zarr.open_array(tmp_path / "0", mode="r" if rank else "r+"), "read-only", OSError)


def test_in_process_ranks_may_share_a_file_or_an_array(hdf5):
    hdf5.create_dataset("v", (9, 4), "f8")
    array = np.zeros((9, 4))
    on_mesh(3, lambda mesh: [spmd.store(spmd.distribute(FIELD, mesh), each) for each in (hdf5["v"], array)])
    assert hdf5["v"][:].tolist() == array.tolist() == FIELD.tolist()


@st.composite
def places(draw):
    """A variable's shape and chunks, and an index."""
    shape = draw(st.lists(st.integers(1, 9), max_size=3).map(tuple))
    at = [draw(st.integers(-length, length - 1) | st.slices(length)) for length in shape]
    start = draw(st.integers(0, len(at)))
    at[start : draw(st.integers(start, len(at)))] = [...]
    return shape, tuple(draw(st.integers(1, length)) for length in shape), tuple(at)


def check_part(data, shape, at, variable_of):
    expected = np.zeros(shape)
    values = 1.0 + np.arange(expected[at].size).reshape(expected[at].shape)
    expected[at], layout = values, data.draw(layouts(values.shape, data.draw(meshes)))
    on_mesh(layout.mesh, lambda mesh: spmd.store(shard(values, mesh, layout), variable_of(), at=at))
    assert variable_of()[...].tolist() == expected.tolist()


@given(data=st.data(), place=places(), limit=st.sampled_from([1, 7, 1000]))
def test_at_is_an_index_and_each_zarr_chunk_is_written_once(zarr, monkeypatch, data, place, limit):
    monkeypatch.setattr("spmd.io.store._STORED_AT_ONCE", limit, raising=False)
    (shape, chunks, at), written = place, []

    class Contents(dict):
        def __setitem__(self, key, value):
            written.append(key)
            super().__setitem__(key, value)

    zarr.create_array(contents := Contents(), shape=shape, chunks=chunks, dtype="f8", compressors=None)
    check_part(data, shape, at, lambda: zarr.open_array(contents))
    assert not shape or len(written) == len(set(written))


@given(data=st.data(), place=places())
def test_at_is_an_index_of_hdf5(hdf5, data, place):
    dataset = hdf5.create_dataset(None, place[0], "f8", chunks=place[1] or None)
    check_part(data, place[0], place[2], lambda: dataset)


@given(data=st.data(), place=places())
def test_at_is_an_index_of_netcdf(netcdf, data, place):
    variable = netcdf("f8", place[0], form=data.draw(st.sampled_from(["NETCDF4", "NETCDF3_CLASSIC"])))
    variable[...] = 0
    check_part(data, place[0], place[2], lambda: variable)


def test_at_along_an_unlimited_dimension(netcdf):
    variable = netcdf("i4", (None,))
    for at, values in [
        (np.s_[0:3], [1, 2, 3]),
        (np.s_[4:], [5, 6]),
        (7, 8),
        (-2, 7),
        (np.s_[10:7:-2], [11, 9]),
        ((), [0]),
    ]:
        store(np.array(values), variable, at=at)
    assert variable[:].tolist() == [0, 2, 3, None, 5, 6, 7, 8, 9, None, 11]


def test_bad_indices_are_refused(hdf5):
    dataset = hdf5.create_dataset("v", (2, 4), "f8")
    for at, kind in [(2, IndexError), (-3, IndexError), ((0, 0, 0), IndexError), (True, TypeError), ([0], TypeError)]:
        refused(FIELD[0], lambda rank: dataset, "at=", kind, at=at)

    def on_rank(mesh):
        with pytest.raises(ValueError, match="the same at= on every rank"):
            spmd.store(spmd.distribute(FIELD[0], mesh), dataset, at=mesh.rank)

    on_mesh(2, on_rank)
    assert not dataset[:].any()


def test_checking_and_writing_take_little_memory(hdf5, monkeypatch):
    monkeypatch.setattr("spmd.io.store._STORED_AT_ONCE", 1 << 14)
    dataset = hdf5.create_dataset("v", (1000, 1000), "i2", chunks=(1000, 10))
    x = spmd.ones((1000, 1000), mesh=spmd.Mesh(device="cpu"))
    tracemalloc.start()
    spmd.store(x, dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8 and dataset[:].all()
