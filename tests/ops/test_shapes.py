import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import (
    REAL_RANKS,
    axis_choices,
    check_anywhere,
    check_on_ranks,
    layouts,
    meshes,
    on_mesh,
    seeds,
    shapes,
    shard,
)
from oracles import assert_same_bits, values
from test_indexing import numbered

import spmd
from spmd import Shard

pytestmark = pytest.mark.real_ranks
modes = st.sampled_from(["constant", "edge", "reflect", "symmetric", "wrap"])


@given(st.data(), st.lists(st.sampled_from([1, 2, 2, 3, 3, 5, 0]), max_size=5), st.sampled_from("CCF"))
def test_reshape(data, factors, order):
    def grouped():
        cuts = sorted(data.draw(st.lists(st.integers(0, len(factors)), max_size=3)))
        return [int(part.prod()) for part in np.split(np.array(data.draw(st.permutations(factors)), int), cuts)]

    array, shape = numbered(grouped()), grouped()

    def run(x):
        return x.reshape(shape, order=order), x.ravel(order), x.T.flatten(), x.squeeze(), np.expand_dims(x, (0, -1))

    check_anywhere(data, run, run(array), array)


def test_known_reshapes():
    check_on_ranks(lambda x: x.reshape(16, -1), numbered((16, 6)), numbered((12, 8)))
    check_on_ranks(lambda x: x.reshape(()), numbered(()), numbered((1, 1)))


@pytest.mark.skipif(REAL_RANKS > 0, reason="needs many ranks")
def test_a_short_first_axis_leaves_no_rank_with_everything():
    def on_rank(mesh):
        flat = spmd.distribute(numbered((2, 70_000)), mesh, [Shard(1)]).ravel()
        for result in (flat, flat.reshape(2, -1)):
            assert result.local.size <= 140_000 // mesh.size + 2
            assert_same_bits(result.gather(), numbered(result.shape))

    on_mesh(REAL_RANKS or 7, on_rank)


@given(st.data(), shapes(1), st.lists(st.integers(0, 5), min_size=2, max_size=2))
def test_joining(data, shape, lengths):
    axis = data.draw(st.integers(0, len(shape) - 1))
    a, b = (numbered((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths)

    def run(x, y):
        joined = np.concatenate([x, y, a.astype(np.int8)], axis), np.concatenate([x, y], None)
        return *joined, np.stack([x, -x], axis - 1), np.vstack([x, a]), np.hstack([x, x]), np.column_stack([x, x])

    check_anywhere(data, run, run(a, b), a, b)


@given(st.data(), shapes(1), st.integers(-9, 9))
def test_shifts(data, shape, shift):
    array, axes, axis = (
        numbered(shape) ** 2,
        data.draw(axis_choices(len(shape))),
        data.draw(st.integers(-len(shape), -1)),
    )
    wider = (2, *(3 if length == 1 else length for length in shape))

    def run(x):
        moves = np.roll(x, shift, axes), np.roll(x, (1, shift), (0, axis)), np.flip(x, axes), np.moveaxis(x, 0, axis)
        return *moves, np.diff(x, 2, axis), np.diff(x, axis=axis, prepend=3), np.broadcast_to(x, wider)

    check_anywhere(data, run, run(array), array)


@given(st.data(), shapes(1, 3, 1), modes)
def test_pad_and_halo(data, shape, mode):
    widths = [data.draw(st.tuples(st.integers(0, 7), st.integers(0, 7))) for _ in shape]
    array, layout = numbered(shape), data.draw(layouts(shape, data.draw(meshes)))
    options = {"constant_values": [(-axis - 1, -0.0) for axis in range(len(shape))]} if mode == "constant" else {}
    padded = np.pad(array, widths, mode, **options)

    def on_rank(mesh):
        x = shard(array, mesh, layout)
        assert_same_bits(np.pad(x, widths, mode, **options).gather(), padded)
        own = tuple(slice(part.start, part.stop + sum(width)) for part, width in zip(x.local_slices, widths))
        assert_same_bits(spmd.halo(x, widths, mode, **options), padded[own])

    on_mesh(layout.mesh, on_rank)


def test_a_halo_wider_than_the_neighbours():
    def on_rank(mesh):
        x = spmd.arange(10, mesh=mesh)
        (own,) = x.local_slices
        assert_same_bits(spmd.halo(x, 4), np.pad(np.arange(10), 4, "wrap")[own.start : own.stop + 8])

    on_mesh(REAL_RANKS or 5, on_rank)


@given(st.data(), shapes(), seeds, st.sampled_from([np.float32, np.float64, np.int16]))
def test_comparing_rounding_and_filling(data, shape, seed, dtype):
    a = values(seed, shape, dtype, "special")
    b = np.asarray(a * np.where(values(seed, shape, bool), 1, 1.00002)).astype(dtype) if a.dtype.kind == "f" else a // 2

    def run(x, y):
        answers = [
            np.allclose(x, y),
            np.array_equal(x, y),
            np.array_equal(x, x, equal_nan=True),
            np.array_equal(x, [[]]),
        ]
        filled = (
            np.zeros_like(x),
            np.ones_like(x, bool, shape=(2, 3)),
            np.full_like(x, y),
            np.full_like(x, answers, bool, shape=4),
        )
        return (
            np.isclose(x, y),
            np.isclose(x, y, 1e-3, equal_nan=True),
            np.round(x, 2),
            x.round(-1),
            np.nan_to_num(x),
            *filled,
        )

    with np.errstate(all="ignore"):
        check_anywhere(data, run, run(a, b), a, b)


def test_a_broadcast_array_is_read_only():
    with pytest.raises(ValueError, match="read-only"):
        np.broadcast_to(spmd.ones(3), (2, 3))[0] = 1
