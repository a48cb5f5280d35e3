"""Small and thin matrix products against rational arithmetic, on each of their routes."""

import numpy as np
import pytest
from oracles import FLOATS, KINDS, assert_same_bits, exact_matmul, values

from spmd.kernels.backend import threads
from spmd.kernels.backend.devices import CPU
from spmd.kernels.linalg import matmul, panels
from spmd.kernels.linalg.dots import MatrixDots, suits_dots
from spmd.kernels.loops.states import alone

F8 = np.dtype(np.float64)


def dots_for(a, b):
    return MatrixDots(a.dtype, max(a.ndim, b.ndim))


def open_entries(a, b):
    plan = panels.plan_for(a, b, a.dtype)
    return plan.run(np.empty(plan.shape, a.dtype), 0, a, b)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_hard_values(dtype, kind):
    for seed, (depth, other_kind) in enumerate([(1, kind), (2, kind), (7, kind), (7, "ordinary"), (131, kind)]):
        a, b = values(seed, (5, depth), dtype, kind), values(seed + 10, (depth, 9), dtype, other_kind)
        expected = exact_matmul(a, b)
        assert_same_bits(dots_for(a, b).reduce(a, b), expected)
        assert_same_bits(dots_for(a, b).reduce_among(alone, a, b), expected)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((131, 3), (3, 9)),
        ((4, 5), (5, 67)),
        ((70, 4), (4, 3)),
        ((3, 4, 1, 5), (5, 6)),
        ((3, 5, 2), (2, 6)),
        ((2, 1, 5, 3), (3, 3, 6)),
        ((2, 40, 3), (2, 3, 3)),
        ((2, 1, 2, 5, 3), (2, 1, 3, 4)),
        ((1, 6), (6, 7)),
        ((3, 3), (3, 3)),
        ((5, 0), (0, 6)),
        ((0, 4), (4, 6)),
    ],
)
def test_shapes_and_strides(a_shape, b_shape):
    a, b = values(0, a_shape, F8), values(1, b_shape, F8)
    expected = exact_matmul(a, b)

    def backward(array):
        return np.flip(np.flip(array).copy())

    def unaligned(array):
        records = np.zeros(array.shape, [("value", F8), ("padding", np.uint8)])
        records["value"] = array
        return records["value"]

    for arranged in (np.asarray, np.asfortranarray, backward, unaligned):
        assert_same_bits(dots_for(a, b).reduce(arranged(a), arranged(b)), expected)
        assert_same_bits(dots_for(a, b).reduce_among(alone, arranged(a), b), expected)


def test_products_that_underflow_or_fill_the_anchors_range():
    tiny = np.tile([2.0**-540, 2.0**-541, 0], (5, 1))
    largest = np.full((5, 128), np.nextafter(2.0, 0))
    for a, b in [(tiny, tiny.T * 2.0**8), (tiny, tiny.T), (largest, largest.T), (largest, -largest.T)]:
        assert_same_bits(dots_for(a, b).reduce(a, b), exact_matmul(a, b))


def test_the_estimate_decides_everyday_matrices():
    rng = np.random.default_rng(0)
    ordinary = rng.normal(size=(40, 300))
    sparse = ordinary * (rng.random(ordinary.shape) < 0.02)
    with_tiny_values = np.where(rng.random(ordinary.shape) < 0.1, 1e-300, ordinary)
    for a in (ordinary, np.rint(ordinary), sparse, with_tiny_values):
        assert open_entries(a, a.T) == 0


def test_ranks_that_share_the_depth():
    """Each has its own strides and depth, so some take panels and others do not."""
    a, b = values(0, (6, 9), F8), values(1, (9, 7), F8)
    parts = [(a[:, cut], b[cut]) for cut in (slice(0, 5), slice(5, 5), slice(5, 9))]
    pieces = []

    def collect(piece, function):
        pieces.append(piece)
        return function(np.stack(pieces)) if len(pieces) == len(parts) else np.zeros(piece.shape[-1])

    results = [dots_for(a, b).reduce_among(collect, *part) for part in parts]
    assert_same_bits(results[-1], exact_matmul(a, b))


def test_threads_and_blas_give_the_same_bits(monkeypatch):
    a, b = values(0, (150, 140), F8), values(1, (140, 130), F8)
    monkeypatch.setattr(threads, "thread_count", lambda: 3)
    threads._pool.cache_clear()
    in_panels = dots_for(a, b).reduce(a, b)
    assert_same_bits(in_panels[::37, ::41], exact_matmul(a[::37], b[:, ::41]))
    assert_same_bits(matmul.exact_matmul(a, b.T, F8, 140, alone), in_panels)
    monkeypatch.setattr(matmul, "_THIN_SIDE", 0)
    assert_same_bits(matmul.exact_matmul(a, b.T, F8, 140, alone), in_panels)


@pytest.mark.parametrize("thin_side", [0, 512])
def test_blas_takes_over_where_panels_leave_many_entries_open(thin_side, monkeypatch):
    monkeypatch.setattr(matmul, "_THIN_SIDE", thin_side)
    rows = np.linalg.qr(values(0, (300, 20), F8))[0].T
    assert open_entries(rows, rows.T) > 300
    assert_same_bits(matmul.exact_matmul(rows, rows, F8, 300, alone), exact_matmul(rows, rows.T))


def test_the_choice_of_method():
    assert suits_dots((100, 100), (100, 100), F8, CPU)
    assert suits_dots((10**6, 8, 8), (8, 8), F8, CPU)
    assert suits_dots((10**4, 10**4), (10**4, 2), F8, CPU)
    assert not suits_dots((100, 100), (100, 100), np.dtype(complex), CPU)
    assert not suits_dots((1000, 1000), (1000, 1000), F8, CPU)
