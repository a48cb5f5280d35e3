import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from layouts import RANK_COUNTS, check_anywhere, check_on_ranks, on_mesh, seeds, shapes
from oracles import values

import spmd

pytestmark = pytest.mark.real_ranks


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float64).reshape(shape)


def broadcastable(data, shape):
    shape = shape[data.draw(st.integers(0, len(shape))) :]
    return -1 - numbered([data.draw(st.sampled_from([length, length, 1])) for length in shape])


def assigned(array, key, value):
    array = array.copy()
    array[key] = value
    return array


@given(st.data(), shapes())
def test_basic_indexing(data, shape):
    array, key = numbered(shape), data.draw(basic_indices(shape, allow_newaxis=True))
    value = np.asarray(broadcastable(data, array[key].shape))

    def run(x, v):
        updated = x.copy()
        updated[key] += v
        return x[key], assigned(x, key, v), assigned(x, key, 0.5), assigned(x, key, value), updated

    check_anywhere(data, run, run(array, value), array, value)


@st.composite
def keys_with_arrays(draw, shape):
    rng, common, key, axis = np.random.default_rng(draw(seeds)), draw(shapes(1, 2, 0, 4)), [], 0
    special = draw(st.integers(0, len(shape) - 1))
    while axis < len(shape):
        kind = draw(st.sampled_from(["array"] if axis == special else ["array", "slice", "slice", "int", "new"]))
        length = shape[axis]
        if kind == "array":
            key.append(rng.integers(-length, length, common[draw(st.integers(0, len(common) - 1)) :]))
        else:
            key.append(
                None
                if kind == "new"
                else draw(st.slices(length) if kind == "slice" else st.integers(-length, length - 1))
            )
        axis += kind != "new"
    return tuple(key)


def check_key(data, array, key):
    value = np.asarray(broadcastable(data, array[key].shape))
    places = [place for place, each in enumerate(key) if isinstance(each, np.ndarray) and data.draw(st.booleans())]

    def run(x, v, *indices):
        given = dict(zip(places, indices))
        own = tuple(given.get(place, each) for place, each in enumerate(key))
        return x[own], assigned(x, own, v), assigned(x, own, 0.5)

    arrays = array, value, *(key[place] for place in places)
    check_anywhere(data, run, run(*arrays), *arrays)


@given(st.data(), shapes(1, 4, 1))
def test_integer_arrays(data, shape):
    check_key(data, numbered(shape), data.draw(keys_with_arrays(shape)))


@given(st.data(), shapes(1), seeds)
def test_masks(data, shape, seed):
    first = data.draw(st.sampled_from([0, *range(len(shape))]))
    mask = values(seed, shape[first : data.draw(st.integers(first, len(shape)))], bool)
    check_key(data, numbered(shape), (*[slice(None)] * first, mask))


@given(st.data(), shapes(1, 3, 1), seeds)
def test_take_and_put(data, shape, seed):
    axis, rng = data.draw(st.integers(0, len(shape) - 1)), np.random.default_rng(seed)
    indices, array = rng.integers(-shape[axis], shape[axis], (*shape[:axis], 3, *shape[axis + 1 :])), numbered(shape)

    def run(x, idx, take=np.take):
        put = x.copy()
        np.put_along_axis(put, idx, idx * 10, axis)
        wrapped = x.take(idx * 7, axis, mode="wrap"), np.take(x, idx * 7, mode="clip")
        return np.take_along_axis(x, idx, axis), put, *wrapped, take(array, idx, axis), *np.nonzero(x % 3)

    check_anywhere(data, lambda x, idx: run(x, idx, spmd.take), run(array, indices), array, indices)


def test_picking_one_class_for_each_row():
    logp, labels = numbered((11, 4)), np.arange(11) % 4
    check_on_ranks(lambda x, y: x[np.arange(11), y], logp[np.arange(11), labels], logp, labels)
    check_on_ranks(lambda x: x[x.argmax(0)[0]], logp[10], logp)


@pytest.mark.parametrize(
    "key", [4, (0, -4), (0, 0, 0), (..., ...), 1.0, [0, 4], np.array([0.0]), np.ones(3, bool), ([0, 1], [0, 1, 2]), "a"]
)
def test_bad_indices(key):
    def on_rank(mesh):
        x = spmd.ones((4, 3), mesh=mesh)
        for attempt in (lambda: x[key], lambda: x.__setitem__(key, 0)):
            with pytest.raises((IndexError, TypeError) if isinstance(key, str) else IndexError):
                attempt()
        assert bool((x == 1).all())

    on_mesh(RANK_COUNTS[-1], on_rank)


def test_iteration_and_membership():
    x = spmd.distribute(numbered((3, 2)))
    assert [row.gather().tolist() for row in x] == [[0, 1], [2, 3], [4, 5]]
    assert 5 in x and 6 not in x
