"""Times spmd and a peer in turns, on all ranks of a job, and prints one JSON line for each pair."""

import functools
import importlib.util
import json
import os
import re
import statistics
import tempfile
import time

import numpy as np
from mpi4py import MPI

import spmd

WORLD = MPI.COMM_WORLD
MESH = spmd.Mesh()
ON_GPU = MESH.device == "cuda"
SEED = int(os.environ.get("BENCHMARK_SEED", 0))
if ON_GPU:
    import cupy as xp
else:
    xp = np

BY_HAND = "CuPy" if ON_GPU else "by hand"

_SAMPLE_SECONDS = 0.004
_CASE_SECONDS = float(os.environ.get("BENCHMARK_SECONDS", 0.5))


def _seconds(function, calls):
    """The slowest rank's time for one call."""
    wait = xp.cuda.Device().synchronize if ON_GPU else int
    wait()
    WORLD.Barrier()
    began = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return WORLD.allreduce((time.perf_counter() - began) / calls, MPI.MAX)


def wanted(work):
    return re.search(os.environ.get("BENCHMARK_ONLY", ""), work)


def compare(work, ours, peers, limit, extra=0.0, is_typical=False):
    """The target is `limit` times the median time of the fastest of `peers`, plus `extra` seconds."""
    if not wanted(work):
        return
    functions = {"spmd": ours, **peers}
    # The first call compiles.
    once = {name: min(_seconds(function, 1) for _ in range(2)) for name, function in functions.items()}
    calls = {name: max(1, int(_SAMPLE_SECONDS / seconds)) for name, seconds in once.items()}
    turns = int(np.clip(_CASE_SECONDS / sum(once[name] * calls[name] for name in once), 3, 41))
    samples = [{name: _seconds(function, calls[name]) for name, function in functions.items()} for _ in range(turns)]
    medians = {name: statistics.median(sample[name] for sample in samples) for name in functions}
    peer = min(peers, key=medians.get)
    report(work, medians["spmd"], peer, medians[peer], limit, extra, is_typical)


def report(work, ours, peer, theirs, limit, extra=0.0, is_typical=False):
    row = {"work": work, "ranks": MESH.size, "spmd": ours, "peer": peer, "theirs": theirs}
    spmd.print(json.dumps({**row, "limit": limit, "extra": extra, "is_typical": bool(is_typical)}))


def ordinary(shape, dtype=np.float64, stream=0):
    """Normal values, with rows shared among the ranks."""
    shape = np.atleast_1d(shape)
    rows = len(np.array_split(np.empty((shape[0], 0)), MESH.size)[MESH.rank])
    block = xp.random.default_rng([SEED, stream, MESH.rank]).standard_normal((rows, *map(int, shape[1:])), dtype=dtype)
    return from_block(block)


def from_block(block):
    return spmd.from_local(block, MESH, [spmd.Shard(0)])


def allreduce(local, op=MPI.SUM):
    """What a program by hand does with its local result. GPUs are timed on one rank."""
    if ON_GPU:
        return local
    total = np.empty_like(local)
    WORLD.Allreduce(local, total, op)
    return total


def settled(x):
    return spmd.resolve(x)[0].local


def optional(name):
    """A peer's module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name.partition(".")[0]) else None


def on_gpu_too(function, block):
    """torch as a further peer."""
    if not (ON_GPU and function):
        return {}
    tensor = optional("torch").from_dlpack(block)
    return {"torch": lambda: function(tensor)}


@functools.cache
def as_dtensor():
    """A function that makes a DTensor of blocks of rows, or None."""
    if ON_GPU or not (tensor := optional("torch.distributed.tensor")):
        return None
    import torch

    store = WORLD.bcast(tempfile.mkdtemp() if WORLD.rank == 0 else None)
    torch.distributed.init_process_group("gloo", f"file://{store}/store", rank=WORLD.rank, world_size=WORLD.size)
    mesh = tensor.init_device_mesh("cpu", (WORLD.size,))
    return lambda x: tensor.distribute_tensor(torch.from_numpy(x.gather()), mesh, [tensor.Shard(0)])


def as_heat(x):
    return optional("heat").array(x.gather(), split=0)
