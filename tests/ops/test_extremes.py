import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import axis_choices, check, check_anywhere, check_on_ranks, on_mesh, seeds, shapes
from oracles import FLOATS, KINDS, extreme, values

import spmd
from spmd import Shard
from spmd.rules import Layout


@pytest.mark.real_ranks
@pytest.mark.parametrize("dtype", [*FLOATS, bool, np.int16, np.uint64])
@given(data=st.data(), shape=shapes(min_length=1), seed=seeds, kind=st.sampled_from(KINDS))
def test_max_and_min(dtype, data, shape, seed, kind):
    array, axis = values(seed, shape, dtype, kind), data.draw(axis_choices(len(shape)))
    expected = (extreme(array, axis, True), extreme(array, axis, False))
    check_anywhere(data, lambda x: (x.max(axis), np.min(x, axis)), expected, array)


@pytest.mark.real_ranks
@pytest.mark.parametrize("shape", [(300_001,), (3, 20_001), (20_001, 3), (150, 9_000)])
def test_long_arrays(shape):
    array = values(0, shape, np.float32, "wide")
    for axis in range(len(shape)):
        check_on_ranks(lambda x, axis=axis: (x.max(axis), x.min(axis)), (array.max(axis), array.min(axis)), array)


@pytest.mark.real_ranks
@given(st.data(), shapes(), seeds, st.sampled_from([bool, np.int8, np.float32, np.complex64]), st.booleans())
def test_any_and_all(data, shape, seed, dtype, keepdims):
    array = values(seed, shape, dtype, "tiny") * values(seed, shape, bool)
    options = {"axis": data.draw(axis_choices(len(shape))), "keepdims": keepdims}
    expected = (array.any(**options), array.all(**options))
    check_anywhere(data, lambda x: (x.any(**options), np.all(x, **options)), expected, np.asarray(array))


@pytest.mark.real_ranks
def test_known_extremes():
    check_on_ranks(np.min, np.float64(np.nan), np.array([1, np.nan, 3, 4]))
    check_on_ranks(np.max, np.uint64(2**64 - 1), np.array([0, 2**64 - 1], np.uint64))
    for zeros in ([0.0, -0.0], [-0.0, 0.0]):
        check_on_ranks(lambda x: (x.min(), x.max()), (np.float64(-0.0), np.float64(0.0)), np.array(zeros))


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_only_a_globally_empty_axis_raises(dtype):
    check(np.max, dtype(9), [np.arange(10, dtype=dtype)], [Layout((10,), (3,), [Shard(0)], [(0, 5, 5, 10)])])

    def on_rank(mesh):
        with pytest.raises(ValueError, match="zero-size array"):
            spmd.zeros((0, 3), dtype, mesh=mesh).max(0)
        assert spmd.zeros((0, 3), dtype, mesh=mesh).max(1).gather().shape == (0,)

    on_mesh(2, on_rank)
