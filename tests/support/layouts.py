"""Meshes and layouts to try, on in-process ranks or, if pytest runs under MPI, on the real ones."""

import math
import os

import numpy as np
from hypothesis import strategies as st
from oracles import assert_same_bits

import spmd
from spmd import Replicate, Shard
from spmd.rules import Layout

REAL_RANKS = int(os.environ.get("EXPECTED_RANKS", 0))
ALL_MESHES = [(1,), (2,), (3,), (4,), (5,), (1, 1), (2, 1), (1, 3), (2, 2), (3, 2), (2, 1, 2), (2, 2, 2)]
MESHES = [shape for shape in ALL_MESHES if not REAL_RANKS or math.prod(shape) == REAL_RANKS]
RANK_COUNTS = [REAL_RANKS] if REAL_RANKS else [1, 2, 3, 4, 7]

meshes = st.sampled_from(MESHES)
seeds = st.integers(0, 2**32)


def on_mesh(shape, function):
    """Runs `function(mesh)` on every rank, and gives the results of those in this process."""

    def on_rank():
        mesh = spmd.Mesh(shape)
        assert mesh.size == np.prod(shape)
        with np.errstate(all="ignore"):
            return function(mesh)

    return [on_rank()] if REAL_RANKS else spmd.simulate(on_rank, int(np.prod(shape)))


def on_device(array):
    """The array on the device under test, with the same strides where that is possible."""
    if os.environ["SPMD_DEVICE"] == "cpu":
        return array
    import cupy

    array = np.asarray(array)
    return cupy.asarray(array.astype(array.dtype.newbyteorder("=")).ravel()).reshape(array.shape)


def shapes(min_ndim=0, max_ndim=4, min_length=0, max_length=6):
    lengths = st.integers(max(min_length, 1), max_length) | st.integers(min_length, max_length)
    return st.lists(lengths, min_size=min_ndim, max_size=max_ndim).map(tuple)


def placement_lists(mesh, ndim):
    return st.tuples(*[st.sampled_from([*map(Shard, range(ndim)), Replicate()])] * len(mesh))


@st.composite
def layouts(draw, shape, mesh):
    """Any placements, with even or arbitrary cuts, empty and nested shards included."""
    even = Layout(shape, mesh, draw(placement_lists(mesh, len(shape))))
    if draw(st.booleans()):
        return even
    inner = [[draw(st.integers(0, length)) for _ in cuts[2:]] for length, cuts in zip(shape, even.cuts)]
    return Layout(shape, mesh, even.placements, [[0, *sorted(cuts), length] for cuts, length in zip(inner, shape)])


@st.composite
def axis_choices(draw, ndim):
    if not ndim:
        return None
    several = st.lists(st.integers(0, ndim - 1), unique=True).map(tuple)
    return draw(st.none() | st.integers(-ndim, ndim - 1) | several)


def oddly_strided(block, style):
    """The same values in another memory layout."""
    if style % 4 == 1:
        return block.T.copy().T
    if style % 4 == 2 and block.ndim:
        return block[..., ::-1].copy()[..., ::-1]
    if style % 4 == 3 and block.ndim:
        return block.repeat(2, axis=0)[::2]
    return block.copy()


def shard(array, mesh, layout, style=0):
    """A sharded copy of `array` in exactly this layout."""
    block = on_device(array[*layout.box(mesh.rank), ...])
    return spmd.from_local(oddly_strided(block, style), mesh, layout.placements)


def check(function, expected, arrays, array_layouts, style=0):
    """`function` of the sharded arrays gives `expected` on every rank."""

    def on_rank(mesh):
        result = function(*(shard(array, mesh, layout, style) for array, layout in zip(arrays, array_layouts)))
        for got, wanted in zip(result, expected, strict=True) if isinstance(result, tuple) else [(result, expected)]:
            assert_same_bits(got.gather(), wanted)

    on_mesh(array_layouts[0].mesh, on_rank)


def check_anywhere(data, function, expected, *arrays):
    """As `check`, on a drawn mesh with drawn layouts and strides."""
    mesh = data.draw(meshes)
    check(
        function,
        expected,
        arrays,
        [data.draw(layouts(array.shape, mesh)) for array in arrays],
        data.draw(st.integers(0, 3)),
    )


def check_on_ranks(function, expected, *arrays):
    """As `check`, on several rank counts with the first and with the last axis sharded."""
    for ranks in RANK_COUNTS:
        for axis in (0, -1):
            array_layouts = [Layout(array.shape, (ranks,), [Shard(axis)] if array.ndim else []) for array in arrays]
            check(function, expected, arrays, array_layouts)
