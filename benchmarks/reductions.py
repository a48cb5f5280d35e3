"""Statistics, dot products, scatter-add, scans and matrix products."""

import numpy as np
from mpi4py import MPI
from timing import (
    BY_HAND,
    MESH,
    ON_GPU,
    SEED,
    allreduce,
    compare,
    from_block,
    on_gpu_too,
    ordinary,
    settled,
    wanted,
    xp,
)

import spmd

SIZE, NAME = (2**28, "2^28") if ON_GPU else (20_000_000, "2e7")
DTYPES = np.dtype(np.float64), np.dtype(np.float32)
rng = xp.random.default_rng([SEED, MESH.rank])


def total(value, op=MPI.SUM):
    return allreduce(xp.atleast_1d(value), op)


def variance(block):
    if MESH.size == 1:
        return block.var()
    deviations = block - total(block.sum()) / SIZE
    return total(np.square(deviations, out=deviations).sum()) / SIZE


def running_sum(block):
    sums = block.cumsum()
    if MESH.size > 1 and (earlier := MPI.COMM_WORLD.exscan(sums[-1])):
        sums += earlier
    return sums


def statistics(dtype):
    x, w = ordinary(SIZE, dtype), abs(ordinary(SIZE, dtype, 1))
    block, weights, never = x.local, w.local, x > 99
    always = ~never
    none, every = never.local, always.local
    lean, tight, blas = (1.2, 1.2, 1.15) if ON_GPU else (1, 1.1, 1.5)
    cases = [
        ("mean", x.mean, lambda: total(block.sum()), 1.2, lambda t: t.mean(), block),
        ("var", x.var, lambda: variance(block), lean, lambda t: t.var(), block),
        ("nansum", lambda: np.nansum(x), lambda: total(xp.nansum(block)), 1, None, None),
        (
            "weighted average",
            lambda: np.average(x, weights=w),
            lambda: total((block * weights).sum()) / total(weights.sum()),
            1,
            None,
            None,
        ),
        ("cumsum", x.cumsum, lambda: running_sum(block), lean, lambda t: t.cumsum(0), block),
        ("max", x.max, lambda: total(block.max(), MPI.MAX), tight, lambda t: t.max(), block),
        ("argmax", x.argmax, lambda: total(block.argmax()), tight, lambda t: t.argmax(), block),
        ("dot", lambda: x @ w, lambda: total(block @ weights), blas, None, None),
        ("norm", lambda: np.linalg.norm(x), lambda: total(block @ block), blas, lambda t: t.norm(), block),
    ]
    if dtype == np.float64:
        cases += [("any", never.any, lambda: total(none.any(), MPI.LOR), tight, lambda t: t.any(), none)]
        cases += [("all", always.all, lambda: total(every.all(), MPI.LAND), tight, lambda t: t.all(), every)]
    for name, ours, by_hand, limit, by_torch, operand in cases:
        work = f"{name} of {NAME} {bool.__name__ if name in ('any', 'all') else dtype}"
        compare(work, lambda ours=ours: settled(ours()), {BY_HAND: by_hand} | on_gpu_too(by_torch, operand), limit)


def scatter_add(bins):
    count = SIZE // 4 if ON_GPU else SIZE // 2
    w = ordinary(count)
    labels = from_block(rng.integers(0, bins, len(w.local)))
    own_labels, own_weights = labels.local, w.local
    if ON_GPU:
        import torch

        torch.use_deterministic_algorithms(True)
        index, source = map(torch.from_dlpack, (own_labels, own_weights))
        peer, limit = {"torch, deterministic": lambda: source.new_zeros(bins).index_add_(0, index, source)}, 1 / 5
    else:
        peer, limit = {BY_HAND: lambda: allreduce(np.bincount(own_labels, own_weights, bins))}, 1.5
    compare(
        f"bincount of {count:.2g} float64 into {bins} bins", lambda: settled(np.bincount(labels, w, bins)), peer, limit
    )
    if ON_GPU:
        torch.use_deterministic_algorithms(False)


def square(side, dtype, style):
    a, b = (xp.random.default_rng([SEED, stream]).standard_normal((side, side)) for stream in (0, 1))
    if style == "integer":
        a, b = xp.rint(8 * a), xp.rint(8 * b)
    elif style == "sparse":
        a, b = a * (abs(b) > 2.5), b * (abs(a.T) > 2.5)
    elif style == "orthogonal":
        a = xp.linalg.qr(a)[0]
        b = a.T
    return spmd.distribute(a.astype(dtype), MESH, [spmd.Shard(0)]), spmd.distribute(b.astype(dtype), MESH, [])


def matrix_products(dtype):
    limit = 8 if dtype == np.float64 else 1.5 if ON_GPU else 3
    side = 4096 if ON_GPU else 1024
    styles = [(side, "integer", 2), (side, "sparse", 2), (side, "orthogonal", 4)]
    for length, style, allowance in [(1024, "ordinary", 1), (4096, "ordinary", 1), *styles]:
        if wanted(work := f"matmul of {length} x {length} {dtype}, {style}"):
            x, y = square(length, dtype, style)
            compare(work, lambda x=x, y=y: x @ y, {"BLAS": lambda a=x.local, b=y.local: a @ b}, limit * allowance)
    tall = ordinary((1_000_000, 64), dtype)
    block = tall.local
    compare(
        f"x.T @ x of 1e6 x 64 {dtype}",
        lambda: settled(tall.T @ tall),
        {"BLAS": lambda: allreduce(block.T @ block)},
        limit,
    )


for dtype in DTYPES:
    statistics(dtype)
for bins in (16, 2**20):
    scatter_add(bins)
for dtype in DTYPES:
    matrix_products(dtype)
