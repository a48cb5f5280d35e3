"""The heat and CG examples, moves between layouts, and files."""

import os
import runpy
import tempfile
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI
from timing import (
    BY_HAND,
    MESH,
    ON_GPU,
    SEED,
    WORLD,
    allreduce,
    as_dtensor,
    as_heat,
    compare,
    optional,
    ordinary,
    wanted,
    xp,
)

import spmd

# Not imported, since the peer Heat has the same name as one of them.
cg, heat = (
    SimpleNamespace(**runpy.run_path(Path(__file__).parent.parent / "examples" / f"{name}.py"))
    for name in ("cg", "heat")
)


def exchange_rows(padded, wraps):
    """Fills the borders of a block that is stored with them."""
    if wraps:
        padded[:, 0], padded[:, -1] = padded[:, -2], padded[:, 1]
    if MESH.size == 1:
        if wraps:
            padded[0], padded[-1] = padded[-2], padded[1]
        return
    above, below = (
        (rank % MESH.size if wraps or 0 <= rank < MESH.size else MPI.PROC_NULL)
        for rank in (MESH.rank - 1, MESH.rank + 1)
    )
    WORLD.Sendrecv(padded[1], above, recvbuf=padded[-1], source=below)
    WORLD.Sendrecv(padded[-2], below, recvbuf=padded[0], source=above)


def heat_by_hand(block):
    padded, rng = xp.pad(block, 1), xp.random.default_rng(SEED)
    while True:
        exchange_rows(padded, wraps=True)
        yield xp.add(heat.diffuse(padded), rng.uniform(-0.01, 0.01, block.shape), out=padded[1:-1, 1:-1])


def cg_by_hand(b):
    def dot(one, other):
        return allreduce(xp.atleast_1d(xp.vdot(one, other)))[0]

    x, residual, direction, padded = xp.zeros_like(b), b.copy(), b.copy(), xp.pad(b, 1)
    squared = dot(residual, residual)
    while True:
        padded[1:-1, 1:-1] = direction
        exchange_rows(padded, wraps=False)
        image = cg.laplacian(padded)
        length = squared / dot(direction, image)
        x += length * direction
        residual -= length * image
        previous, squared = squared, dot(residual, residual)
        direction *= squared / previous
        direction += residual
        yield


def heat_steps(u, advance):
    rng = spmd.random.Generator(SEED)
    while True:
        yield (u := advance(u, rng))


@spmd.kernel
def weighted(middle_weight, side_weight, middle, north, south, west, east):
    return middle_weight * middle + side_weight * (north + south + west + east)


@spmd.kernel
def step_along(x, residual, length, direction, image):
    return x + length * direction, residual - length * image


@spmd.kernel
def turned(direction, factor, residual):
    return direction * factor + residual


def stencil(*weights):
    return lambda u: weighted(*weights, u[1:-1, 1:-1], u[:-2, 1:-1], u[2:, 1:-1], u[1:-1, :-2], u[1:-1, 2:])


def fused_heat(u, rng):
    u = spmd.local_map(stencil(0.2, 0.2), u, halo=1)
    u += rng.uniform(-0.01, 0.01, like=u)
    return u


def fused_cg(b):
    x, residual, direction, squared = np.zeros_like(b), b.copy(), b.copy(), np.vdot(b, b)
    while True:
        image = spmd.local_map(stencil(4.0, -1.0), direction, halo=1, mode="constant")
        step_along(x, residual, squared / np.vdot(direction, image), direction, image, out=(x, residual))
        previous, squared = squared, np.vdot(residual, residual)
        yield turned(direction, squared / previous, residual, out=direction)


def restarting(start):
    """CG would converge to zeros."""
    while True:
        yield from islice(start(), 200)


def programs(side, limit):
    u, size = ordinary((side, side)), f"{side} x {side}"
    by_hand = {BY_HAND: heat_by_hand(u.local).__next__}
    compare(f"heat step, {size}", heat_steps(u, heat.advance).__next__, by_hand, limit)
    compare(
        f"heat step with a kernel, {size}", heat_steps(u, fused_heat).__next__, by_hand, 1 / 1.5 if ON_GPU else limit
    )
    by_hand = {BY_HAND: restarting(lambda: cg_by_hand(u.local)).__next__}
    compare(f"CG iteration, {size}", restarting(lambda: cg.iterations(u)).__next__, by_hand, limit)
    compare(
        f"CG iteration with kernels, {size}",
        restarting(lambda: fused_cg(u)).__next__,
        by_hand,
        1 / 1.5 if ON_GPU else limit,
    )


def resharding():
    x, work = ordinary((4096, 4096)), "Shard(0) to Shard(1), 4096 x 4096 float64"
    block, share = x.local, 4096 // MESH.size

    def by_hand():
        out = np.empty((4096, share))
        WORLD.Alltoall(block.reshape(share, MESH.size, share).swapaxes(0, 1).copy(), out)

    def ours():
        return x.redistribute([spmd.Shard(1)])

    compare(work, ours, {BY_HAND: by_hand}, 1)
    if wanted(work) and optional("heat"):
        compare(work, ours, {"Heat": lambda theirs=as_heat(x): optional("heat").resplit(theirs, 1)}, 1 / 2)  # noqa: B008
    if wanted(work) and as_dtensor():
        theirs, columns = as_dtensor()(x), [optional("torch.distributed.tensor").Shard(1)]
        compare(work, ours, {"DTensor": lambda: theirs.redistribute(placements=columns).to_local().data_ptr()}, 1 / 4)


def files(folder):
    x, ours, theirs = ordinary((2**14, 2**13)), Path(folder, "ours.npy"), Path(folder, "theirs.npy")
    whole = x.gather(root=0)

    def by_numpy():
        with open(theirs, "wb") as file:
            np.save(file, whole)
            file.flush()
            os.fsync(file.fileno())

    compare("save 1 GiB", lambda: spmd.save(ours, x), {"np.save": lambda: MESH.rank or by_numpy()}, 1.3)
    compare("load 1 GiB", lambda: spmd.load(ours), {"np.load": lambda: MESH.rank or np.load(theirs)}, 1.3)


for side, limit in [(8192, 1)] if ON_GPU else [(2048, 1.15), (128, 2)]:
    programs(side, limit)
if not ON_GPU:
    resharding()
    if wanted("save 1 GiB"):
        with tempfile.TemporaryDirectory() as own:
            files(WORLD.bcast(own))
