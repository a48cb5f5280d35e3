import threading

import numpy as np
import pytest
from layouts import check_on_ranks
from oracles import assert_same_bits, values

import spmd
from spmd.kernels.backend import threads


def work(mesh):
    rng = spmd.random.Generator(0)
    x = rng.normal(size=(900, 1001), mesh=mesh) ** 3
    y = x.copy()
    y[1:] += y[:-1]
    y *= x
    return [
        x,
        y,
        np.exp(x.T),
        x + x[0],
        x.sum(),
        x.sum(0),
        x.var(1),
        x.max(),
        np.vdot(x, y),
        x.prod(),
        rng.poisson(3, like=x),
    ]


def test_threads_change_no_bit(monkeypatch):
    results = []
    for count in (1, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        threads._pool.cache_clear()
        results.append([each.gather() for each in work(spmd.Mesh(device="cpu"))])
    assert any(thread.name.startswith("spmd") for thread in threading.enumerate())
    for alone, together in zip(*results):
        assert_same_bits(together, alone)


@pytest.mark.real_ranks
def test_large_shifted_and_overlapping_operands():
    array = values(0, (2000, 600), np.float32)

    def run(x):
        y = x.copy()
        y[3:] = y[:-3]
        y[:-1] = x[1:] * 2
        return (
            y,
            x[2:] - x[:-2],
            x[:, 1:] * x[0, 1:] > x[:, :-1],
            np.concatenate([x, x[5:]]),
            x.T + x.T,
            np.clip(x, -1, x[0]),
        )

    check_on_ranks(run, run(array), array)
