"""Every kind of operation on inputs drawn from the seed, beside the same work by hand, by DTensor and by Heat.

"By hand" is the same NumPy or CuPy call on the local block, plus an `Allreduce` where rows are reduced.
"""

import os
import warnings
from math import prod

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
    from_block,
    optional,
    wanted,
    xp,
)

import spmd
from spmd.core.operands import block_of

DRAWS = int(os.environ.get("BENCHMARK_DRAWS", 2))
LARGEST = float(os.environ.get("BENCHMARK_LARGEST", 1e8 if ON_GPU else 1e7))
FLOATS, REALS, ALL = "fd", "fdil", "fdilebFD"
comm, OURS, THEIRS = spmd.Communicator(), spmd.random.Generator(SEED), xp.random.default_rng(SEED)
warnings.simplefilter("ignore")


def reducing(name, op=MPI.SUM, dtypes=ALL, in_peers=None):
    def by_hand(a, b, axis):
        local = getattr(xp, name)(a, axis=axis)
        local = xp.ascontiguousarray(local.astype(np.promote_types(local.dtype, np.float32), copy=False))
        return allreduce(local, op if local.dtype.kind != "c" else MPI.SUM) if axis in (None, 0) else local

    def by_peer(library, a, b, axis):
        return getattr(library, in_peers)(a, *[axis] * (axis is not None))

    return name, dtypes, lambda x, y, axis: getattr(np, name)(x, axis=axis), by_hand, in_peers and by_peer


def local(name, function, dtypes=ALL, in_peers=False):
    """Work that needs no message by hand."""
    return (
        name,
        dtypes,
        lambda x, y, axis: function(np, x, y),
        lambda a, b, axis: function(xp, a, b),
        in_peers and (lambda library, a, b, axis: function(library, a, b)),
    )


def scan_by_hand(a, b, axis):
    sums = a.cumsum(axis)
    if axis in (None, 0) and MESH.size > 1 and (earlier := WORLD.exscan(sums[-1:].sum(0))) is not None:
        sums += earlier
    return sums


def roll_by_hand(a, b, axis):
    rolled = xp.roll(a, 1, 0)
    if MESH.size > 1:
        WORLD.Sendrecv_replace(np.ascontiguousarray(rolled[:1]).view(np.uint8), (MESH.rank + 1) % MESH.size)
    return rolled


def gather_by_hand(a, b, axis):
    return np.concatenate(WORLD.allgather(a)) if a.size < 1000 or ON_GPU else allgather(a)


def allgather(a):
    out = np.empty((MESH.size, *a.shape), a.dtype)
    WORLD.Allgather(np.ascontiguousarray(a).view(np.uint8), out.view(np.uint8))
    return out


def with_mpi(name, call):
    def by_hand(a, b, axis):
        a = np.ascontiguousarray(a)
        return call(a, np.empty_like(a))

    return f"Communicator.{name}", REALS, lambda x, y, axis: getattr(comm, name)(block_of(x)), by_hand, None


def labels_of(module, a):
    return module.abs(a).ravel().clip(0, 99).astype(np.int64)


OPERATIONS = [
    *(reducing(name, in_peers=name) for name in ("sum", "mean")),
    *(reducing(name, dtypes=FLOATS, in_peers=name) for name in ("var", "std")),
    *(reducing(name, dtypes=FLOATS) for name in ("nansum", "nanmean", "nanvar", "count_nonzero")),
    *(reducing(name, MPI.MAX, REALS) for name in ("max", "min", "nanmax", "ptp", "any", "all")),
    reducing("argmax", MPI.MAX, REALS, "argmax"),
    reducing("prod", MPI.PROD, REALS),
    reducing("median", dtypes=REALS),
    (
        "norm",
        FLOATS,
        lambda x, y, axis: np.linalg.norm(x, axis=axis),
        lambda a, b, axis: xp.linalg.norm(a, axis=axis),
        None,
    ),
    (
        "vdot",
        "fdFD",
        lambda x, y, axis: np.vdot(x, y),
        lambda a, b, axis: allreduce(xp.atleast_1d(xp.vdot(a, b))),
        None,
    ),
    ("vecdot", FLOATS, lambda x, y, axis: np.vecdot(x, y), lambda a, b, axis: xp.einsum("...i,...i", a, b), None),
    (
        "average",
        FLOATS,
        lambda x, y, axis: np.average(x, weights=y * y + 1),
        lambda a, b, axis: xp.average(a, weights=b * b + 1),
        None,
    ),
    (
        "normal",
        FLOATS,
        lambda x, y, axis: OURS.standard_normal(dtype=x.dtype, like=x),
        lambda a, b, axis: THEIRS.standard_normal(a.shape, a.dtype),
        None,
    ),
    ("poisson", "d", lambda x, y, axis: OURS.poisson(30, like=x), lambda a, b, axis: THEIRS.poisson(30, a.shape), None),
    (
        "binomial",
        "d",
        lambda x, y, axis: OURS.binomial(9, 0.3, like=x),
        lambda a, b, axis: THEIRS.binomial(9, 0.3, a.shape),
        None,
    ),
    (
        "permutation",
        "d",
        lambda x, y, axis: OURS.permutation(x.size),
        lambda a, b, axis: xp.random.permutation(a.size),
        None,
    ),
    ("cumsum", REALS, lambda x, y, axis: x.cumsum(axis), scan_by_hand, None),
    ("roll", ALL, lambda x, y, axis: np.roll(x, 1, 0), roll_by_hand, None),
    (
        "gather",
        ALL,
        lambda x, y, axis: x.gather(),
        lambda a, b, axis: a.get() if ON_GPU else gather_by_hand(a, b, axis),
        None,
    ),
    local("add", lambda module, a, b: a + b, in_peers=True),
    local("multiply", lambda module, a, b: a * b, in_peers=True),
    local("scale and shift", lambda module, a, b: 3 * a + 1, in_peers=True),
    local("compare", lambda module, a, b: a > b, REALS, True),
    local("maximum", lambda module, a, b: module.maximum(a, b), REALS, True),
    local("where", lambda module, a, b: module.where(a > b, a, b), REALS, True),
    local("clip", lambda module, a, b: module.clip(a, -1, 1), REALS, True),
    *(
        local(name, lambda module, a, b, name=name: getattr(module, name)(a), FLOATS, True)
        for name in ("exp", "sin", "tanh", "arctan")
    ),
    local("log", lambda module, a, b: module.log(abs(a)), FLOATS, True),
    local("power", lambda module, a, b: abs(a) ** 1.7, FLOATS, True),
    local("astype", lambda module, a, b: a.astype(np.int32 if a.dtype.kind == "f" else np.float32), REALS),
    local("copy", lambda module, a, b: a.copy()),
    local("transposed add", lambda module, a, b: a.T + b.T),
    local("flatten", lambda module, a, b: a.flatten()),
    local("stack", lambda module, a, b: module.stack([a, b], -1)),
    local("diff", lambda module, a, b: module.diff(a, axis=0)),
    local("pad", lambda module, a, b: module.pad(a, 1, "edge")),
    local("mask", lambda module, a, b: a[b > 0], REALS),
    local("isclose", lambda module, a, b: module.isclose(a, b), FLOATS),
    local("histogram", lambda module, a, b: module.histogram(a, 50, (-4, 4))[0], FLOATS),
    local("bincount", lambda module, a, b: module.bincount(labels_of(module, a), b.ravel()), "d"),
    local(
        "take",
        lambda module, a, b: (spmd if module is np and isinstance(a, spmd.ShardedArray) else module).take(
            xp.arange(100.0), labels_of(module, a)
        ),
        REALS,
    ),
]
WITH_AXIS = {name for name, _, _, by_hand, _ in OPERATIONS if by_hand.__name__ == "by_hand"} | {"norm", "cumsum"}
if not ON_GPU:
    OPERATIONS += [
        (
            "Communicator.allsum",
            REALS,
            lambda x, y, axis: comm.allsum(block_of(x)),
            lambda a, b, axis: allreduce(np.atleast_1d(a.sum())),
            None,
        ),
        with_mpi("allreduce", WORLD.Allreduce),
        with_mpi("reduce_scatter", lambda a, out: WORLD.Reduce_scatter_block(a, out[: len(a) // MESH.size])),
        with_mpi("alltoall", WORLD.Alltoall),
        with_mpi("allgather", lambda a, out: allgather(a)),
        with_mpi("broadcast", lambda a, out: WORLD.Bcast(out)),
    ]


def drawn_shape(rng):
    size = 10 ** (rng.uniform(0, 5) if rng.random() < 0.2 else rng.uniform(5, np.log10(LARGEST)))
    short = int(rng.integers(2, 17))
    lengths = [[size], [size / short, short], [short, size / short], [size**0.5] * 2, [size**0.25] * 4][rng.integers(5)]
    rows, *others = (max(int(length), 1) for length in lengths)
    # Equal blocks, and equal parts of blocks, as the plain MPI calls need.
    return -(-rows // MESH.size**2) * MESH.size**2, *others


def drawn_array(shape, dtype, style, is_strided, stream):
    rng = xp.random.default_rng([SEED, stream, MESH.rank])
    shape = (shape[0] // MESH.size, *shape[1:], 2 if is_strided else 1)
    block = rng.standard_normal(shape)
    if style == "sparse":
        block *= rng.random(shape) < 0.02
    elif style == "lognormal":
        block = xp.exp(2 * block)
    elif style == "full-range" and dtype.kind in "fc":
        block *= 2.0 ** (rng.uniform(-0.45, 0.45, shape) * np.finfo(dtype).maxexp)
    return from_block((block * 30 if dtype.kind == "i" else block).astype(dtype)[..., 0])


def time_in_peers(work, ours, function, x, y, axis):
    """A peer that lacks the operation, or this dtype, is left out."""
    for name, library, convert in [("DTensor", optional("torch"), as_dtensor()), ("Heat", optional("heat"), as_heat)]:
        if ON_GPU or not library or x.dtype.char not in FLOATS:
            continue
        # In torch 2.13 on gloo, this one now and then corrupts the heap.
        if name == "DTensor" and work.startswith("argmax"):
            continue
        a, b = convert(x), convert(y)

        def theirs(library=library, a=a, b=b):
            result = function(library, a, b, axis)
            is_pending = any(each.is_partial() for each in getattr(result, "placements", ()))
            return result.full_tensor() if is_pending else result

        try:
            theirs()
        except (NotImplementedError, RuntimeError, TypeError):
            continue
        compare(work, ours, {name: theirs}, 1 / 2, is_typical=work.endswith("ordinary") and x.size >= 1e5)


for number, (name, dtypes, function, by_hand, by_peer) in enumerate(OPERATIONS * DRAWS):
    rng = np.random.default_rng([SEED, number])
    shape, dtype, is_strided = (
        drawn_shape(rng),
        np.dtype(rng.choice(list(dtypes + "fd" * (len(dtypes) > 4)))),
        rng.random() < 0.15,
    )
    style = rng.choice(["ordinary", "sparse", "lognormal", "full-range"], p=[0.7, 0.1, 0.1, 0.1])
    axis = [None, 0, len(shape) - 1][rng.integers(3)] if name in WITH_AXIS else None
    work = f"{name}{f', axis {axis}' * (axis is not None)}: {' x '.join(map(str, shape))} {dtype}"
    work += f"{', strided' * is_strided}, {style}"
    if wanted(work):
        x, y = (drawn_array(shape, dtype, style, is_strided, stream) for stream in (0, 1))

        def ours(function=function, x=x, y=y, axis=axis):
            return spmd.resolve(function(x, y, axis))

        peers = {BY_HAND: lambda by_hand=by_hand, a=x.local, b=y.local, axis=axis: by_hand(a, b, axis)}
        compare(work, ours, peers, 2, is_typical=style == "ordinary" and prod(shape) >= 1e5)
        if by_peer:
            time_in_peers(work, ours, by_peer, x, y, axis)
