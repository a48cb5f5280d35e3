"""Random programs against NumPy, bit for bit.

For a long run, with more dtypes: `--programs 5000 --program-seed 1`. A failure names its seed, and comes first in a
run with that `--program-seed`.
"""

from collections import Counter

import pytest
from layouts import REAL_RANKS
from programs import Program

import spmd
from spmd.collectives import algorithms
from spmd.engine import maps, plans, reduces, scans, steps, transfers, views
from spmd.kernels.backend import threads
from spmd.kernels.linalg import dots
from spmd.kernels.loops import mapping, operands, states
from spmd.kernels.math import library
from spmd.kernels.reduce import dispatch, sums
from spmd.ops import products

QUICK_COUNT = 15 if REAL_RANKS else 120
# Each dtype has kernels of its own to compile.
QUICK_DTYPES = ["float64", "float64", "int64"]
ALL_DTYPES = [*QUICK_DTYPES, "float32", "float16", "complex128", "uint8", "int32", "bool"]

LOWERED = [
    (maps, "LARGE_BLOCK", 6),
    (library, "ELEMENTS_FOR_A_THREAD", 2),
    (operands, "ELEMENTS_FOR_A_THREAD", 2),
    (threads, "ELEMENTS_FOR_A_THREAD", 2),
    (threads, "thread_count", lambda: 3),
    (mapping, "_MANY", 4),
    (sums, "_EAGER_TERMS", 12),
    (algorithms, "PAYLOAD_BYTES", 2048),
    (dots, "_FEW_FOR_DOTS", 0),
    (dots, "_FEW_FOR_PANELS", 0),
    (dots, "_FEW_IN_A_MATRIX", 0),
    (reduces, "_SPARE_BYTES", 1024),
    (scans, "_FEW_LINES", 4),
    (steps, "_SMALL_BLOCK", 0),
    (views, "_ROUTING_COST", 1),
]
#: What remembers a choice that a threshold made.
CACHES = [threads._pool, plans.PLANS, dispatch.reducer_for, algorithms.piece_reducer]
LARGE_PATHS = [(transfers.Transfer, "parts"), (products, "_on_blas"), (views, "_indices_at")]
THREADED_PATHS = [(module, "in_threads") for module in (library, mapping, operands, states)]


@pytest.fixture
def low_thresholds(monkeypatch):
    for module, name, value in LOWERED:
        monkeypatch.setattr(module, name, value)
    for cache in CACHES:
        cache.cache_clear()
    yield
    for cache in CACHES:
        cache.cache_clear()


def count_calls(monkeypatch, paths):
    calls = Counter()

    def spy(module, name):
        function = getattr(module, name)

        def counted(*arguments):
            calls[module, name] += 1
            return function(*arguments)

        monkeypatch.setattr(module, name, counted)

    for path in paths:
        spy(*path)
    return calls


def run_programs(config):
    """Gives whether there were enough of them to expect any path to be taken."""
    count, first = config.getoption("--programs"), config.getoption("--program-seed")
    dtypes = QUICK_DTYPES if count is None else ALL_DTYPES
    seeds = range(first, first + (count or QUICK_COUNT))
    for seed in seeds:
        Program(seed, dtypes).run()
    return len(seeds) >= 100


@pytest.mark.real_ranks
def test_random_programs(pytestconfig):
    run_programs(pytestconfig)


@pytest.mark.real_ranks
def test_random_programs_on_the_paths_for_large_arrays(pytestconfig, monkeypatch, low_thresholds):
    paths = LARGE_PATHS + THREADED_PATHS if spmd.Mesh().device == "cpu" else LARGE_PATHS
    calls = count_calls(monkeypatch, paths)
    if run_programs(pytestconfig):
        assert [path for path in paths if not calls[path]] == []


def test_a_wrong_value_is_reported_with_its_program(monkeypatch):
    monkeypatch.setattr(spmd.ShardedArray, "__isub__", spmd.ShardedArray.__iadd__)
    with pytest.raises(AssertionError) as raised:
        for seed in range(100):
            Program(seed, ["int64"]).run()
    assert f"--program-seed {seed}" in raised.value.__notes__[-1]
    assert " -= " in raised.value.__notes__[-1]
