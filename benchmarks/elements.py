"""Random draws, math functions and fused kernels."""

import numpy as np
from timing import ON_GPU, SEED, compare, from_block, optional, ordinary, xp

import spmd
from spmd.random import uniform32_at, uniform32x4_at

SIZE, NAME = (2**28, "2^28") if ON_GPU else (10_000_000, "1e7")
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
rng, theirs, torch = spmd.random.Generator(SEED), np.random.default_rng(SEED), optional("torch")


def cpu_draws(dtype, size):
    whole = np.dtype(f"i{dtype.itemsize}")
    cases = [("random", dtype, (), "uniform_"), ("standard_normal", dtype, (), "normal_")]
    cases += [("standard_exponential", dtype, (), "exponential_"), ("integers", whole, (0, 1000), "random_")]
    for name, kind, ends, in_torch in cases:
        peers = {"NumPy": lambda name=name, ends=ends, kind=kind: getattr(theirs, name)(*ends, size, kind)}
        if torch:
            peers["torch"] = lambda in_torch=in_torch, ends=ends, kind=kind: getattr(
                torch.from_numpy(np.empty(size, kind)), in_torch
            )(*ends)
        limit = 1 / 4 if (name, dtype) == ("random", F32) else 1 / 2
        compare(
            f"{name} of {size:.0e} {kind}",
            lambda name=name, ends=ends, kind=kind: getattr(rng, name)(*ends, size, kind),
            peers,
            limit,
        )


def share_of_a_draw():
    """One of eight ranks that each hold 64 columns."""
    from spmd.kernels.random import draws, samplers

    sampler, key = samplers.continuous("uniform", F32, False), rng.key(0)
    block, rows = xp.empty((2**16, 64), F32), slice(0, 2**16)

    def share(width):
        return lambda: draws.fill(
            sampler, block, block, (2**16, width), (rows, slice(width - 64, width)), key, *[np.float32(0)] * 2
        )

    compare("uniform float32 in rows of 64 out of 512", share(512), {"contiguous": share(64)}, 1.3)


def gpu_draws():
    from cupyx import jit

    x = ordinary(SIZE, F32)
    tensor, array_draw = torch.from_dlpack(x.local), {"array draw": lambda: rng.random(SIZE, F32)}
    compare(
        f"random of {NAME} float32",
        array_draw["array draw"],
        {"torch": lambda: torch.rand(SIZE, device="cuda")},
        1 / 1.5,
    )
    compare(
        f"normal of {NAME} float32",
        lambda: rng.standard_normal(SIZE, F32),
        {"torch": lambda: torch.randn(SIZE, device="cuda")},
        1,
    )
    compare(
        f"dropout of {NAME} float32",
        lambda: rng.dropout(x, 0.1),
        {"torch": lambda: torch.dropout(tensor, 0.1, True)},
        1,
    )

    @jit.rawkernel()
    def by_fours(key, out):
        for call in range(jit.grid(1), SIZE // 4, jit.gridsize(1)):
            a, b, c, d = uniform32x4_at(key, call, 0)
            out[call], out[call + SIZE // 4], out[call + SIZE // 2], out[call + SIZE // 4 * 3] = a, b, c, d

    @jit.rawkernel()
    def singly(key, out):
        for index in range(jit.grid(1), SIZE, jit.gridsize(1)):
            out[index] = uniform32_at(key, index, 0)

    key, out = xp.asarray(rng.key(SIZE)), x.local
    compare("uniform32x4_at in a cupyx.jit kernel", lambda: by_fours[8192, 256](key, out), array_draw, 1.2)
    compare("uniform32_at in a cupyx.jit kernel", lambda: singly[8192, 256](key, out), array_draw, 4)


def math_functions(dtype):
    x = ordinary(SIZE, dtype)
    positive = from_block(abs(x.local) + dtype.type(0.01))
    for name in ("exp", "log", "expm1", "log1p", "sin", "cos", "tanh", "power"):
        operands = [positive, x] if name == "power" else [positive if "log" in name else x]
        ours, peer, blocks = getattr(np, name), getattr(xp, name), [each.local for each in operands]
        by_peer = {xp.__name__: lambda peer=peer, blocks=blocks: peer(*blocks)}
        compare(
            f"{name} of {NAME} {dtype}",
            lambda ours=ours, operands=operands: ours(*operands),
            by_peer,
            1.1 if ON_GPU else 1,
        )


def five_operations(a, b):
    return (a * b + 2.0) * (a - b) / 3.0


if ON_GPU:
    gpu_draws()
else:
    for size in (100_000, SIZE):
        cpu_draws(F32, size)
        cpu_draws(F64, size)
    share_of_a_draw()
math_functions(F32)
math_functions(F64)
x, y, fused = ordinary(SIZE), ordinary(SIZE, stream=1), spmd.kernel(five_operations)
a, b = x.local, y.local
compare(
    f"a kernel of five operations on {NAME} float64",
    lambda: fused(x, y),
    {xp.__name__: lambda: five_operations(a, b)},
    1 / 2,
)
