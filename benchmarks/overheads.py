"""Start-up, planning, tracing and growth with size. A time limit stands as its own peer."""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from itertools import count, islice
from pathlib import Path

import numpy as np
from timing import compare, ordinary, report, settled

import spmd
from spmd.launch.check.tracer import Orders, tracing
from spmd.rules import Layout, catalog, infer, plan_move

EXAMPLES = Path(__file__).parent.parent / "examples"


def seconds(code, **environment):
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **environment}, check=True)
    return time.perf_counter() - began


def start_up(folder):
    small = "import spmd; float(spmd.arange(99.0).sum())"
    report("a small script, cold cache", seconds(small, SPMD_CACHE_DIR=folder), "limit", 5, 1)
    report("a small script, warm cache", seconds(small, SPMD_CACHE_DIR=folder), "limit", 1.5, 1)
    report("python -c 'import spmd'", seconds("import spmd"), "limit", 0.5, 1)


def planning():
    """Each call has new lengths, so that nothing is cached."""
    times = []
    for length in islice(count(40_000), 5):
        began = time.perf_counter()
        rows, columns = (Layout((length, length), (4096,), [spmd.Shard(axis)]) for axis in (0, 1))
        infer(catalog.reduction("sum", (2,), (0,)), rows)
        plan_move(rows, columns, 7), spmd.rules.planner.is_local(rows, columns)
        times.append(time.perf_counter() - began)
    report("planning Shard(0) to Shard(1) on 4,096 ranks", np.median(times), "limit", 0.05, 1)


def traced(folder):
    iterations = runpy.run_path(EXAMPLES / "cg.py")["iterations"]
    for side in (64, 1024):
        b = ordinary((side, side))

        def solve(b=b):
            return list(islice(iterations(b), 20))

        def solve_traced():
            with tracing(Orders(folder, folder)):
                solve()

        compare(f"20 CG iterations on {side} x {side}, traced", solve_traced, {"untraced": solve}, 3)


def growth():
    small, large = ordinary((10_000, 1000)), ordinary((100_000, 1000))
    for name, work in [
        ("sum", np.sum),
        ("var over axis 0", lambda x: x.var(0)),
        ("cumsum", np.cumsum),
        ("exp", np.exp),
    ]:
        peer = {"a tenth of it": lambda work=work: settled(work(small))}
        compare(f"{name} of 1e8 float64", lambda work=work: settled(work(large)), peer, 10)


with tempfile.TemporaryDirectory() as own:
    start_up(own)
    planning()
    growth()
    traced(own)
