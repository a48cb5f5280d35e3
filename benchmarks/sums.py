"""Exact sums, small operations and uniform draws."""

import numpy as np
from timing import MESH, ON_GPU, SEED, allreduce, compare, from_block, ordinary, settled, xp

import spmd

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
SIZE, SIZE_NAME = (2**28, "2^28") if ON_GPU else (30_000_000, "3e7")
BY_HAND = "CuPy" if ON_GPU else "by hand"


def by_xsum(block):
    import xsum

    accumulator = xsum.xsum_large_accumulator()
    xsum.xsum_add(accumulator, block)
    # One rounded number a rank: less than an exact merge would have to do.
    return allreduce(np.array(xsum.xsum_round(accumulator)))


def whole_sum(dtype, limit):
    x = ordinary(SIZE, dtype)
    block, work = x.local, f"sum of {SIZE_NAME} {dtype}"
    compare(work, lambda: settled(x.sum()), {BY_HAND: lambda: allreduce(block.sum(keepdims=True))}, limit)
    if not ON_GPU:
        comm = spmd.Communicator()
        compare(
            f"allsum of {SIZE_NAME} {dtype}",
            lambda: comm.allsum(block),
            {BY_HAND: lambda: allreduce(block.sum(keepdims=True))},
            limit,
        )
    if dtype == FLOAT64 and not ON_GPU:
        compare(work, lambda: settled(x.sum()), {"xsum": lambda: by_xsum(block)}, 1 / 3)


def wide_sum():
    normal = ordinary(SIZE).local
    block = normal * 10.0 ** xp.random.default_rng(SEED).uniform(-300, 300, len(normal))
    x = from_block(block)
    peer, limit = ({BY_HAND: block.sum}, 4) if ON_GPU else ({"xsum": lambda: by_xsum(block)}, 1)
    compare(f"sum of {SIZE_NAME} float64 over 600 decades", lambda: settled(x.sum()), peer, limit)


def axis_sums(shape, dtype):
    x = ordinary(shape, dtype)
    block, work = x.local, f"sum of {shape[0]} x {shape[1]} {dtype}"
    limit = 1.3 if ON_GPU else 1.5
    compare(f"{work}, axis 0", lambda: settled(x.sum(0)), {BY_HAND: lambda: allreduce(block.sum(0))}, limit)
    compare(f"{work}, axis 1", lambda: settled(x.sum(1)), {BY_HAND: lambda: block.sum(1)}, limit)


def small_operations():
    x, y = ordinary((32, 32)), ordinary((32, 32), stream=1)
    a, b = x.local, y.local
    by_hand = {BY_HAND: lambda: float(allreduce(a.sum(keepdims=True))[0, 0])}
    compare("float(x.sum()) of 32 x 32", lambda: float(x.sum()), by_hand, 2.5)
    compare("x + y of 32 x 32", lambda: x + y, {xp.__name__: lambda: a + b}, 1, extra=4e-6)


def uniform():
    rng = spmd.random.Generator(SEED)
    if ON_GPU:
        import torch

        peer, limit = {"torch.rand": lambda: torch.rand(SIZE, device="cuda")}, 1 / 1.4
    else:
        theirs = np.random.default_rng(SEED)
        peer, limit = {"NumPy's default": lambda: theirs.random(SIZE // MESH.size, FLOAT32)}, 1 / 4
    compare(f"uniform of {SIZE_NAME} float32", lambda: rng.random(SIZE, FLOAT32, mesh=MESH), peer, limit)
    if not ON_GPU:
        peer = {"NumPy's default": lambda: theirs.random(1_000_000 // MESH.size, FLOAT32)}
        compare("uniform of 1e6 float32", lambda: rng.random(1_000_000, FLOAT32, mesh=MESH), peer, limit)


whole_sum(FLOAT64, 1.1 if ON_GPU else 1.15)
whole_sum(FLOAT32, 1.2 if ON_GPU else 1.25)
wide_sum()
if ON_GPU or MESH.size > 1:
    for shape in [(2**14, 2**14), (2**24, 16), (16, 2**24)] if ON_GPU else [(4096, 4096)]:
        axis_sums(shape, FLOAT64)
        axis_sums(shape, FLOAT32)
    small_operations()
if MESH.size == 1:
    uniform()
