"""The fixed cost of a call: a 30 x 30 array, against NumPy or CuPy on the block."""

import numpy as np
from timing import BY_HAND, MESH, allreduce, compare, ordinary, xp

import spmd

x = ordinary((30, 30)).copy()
block = x.copy().local
library = xp.__name__


def sum_by_hand():
    return float(allreduce(block.sum(keepdims=True))[0, 0])


if MESH.size == 1:
    compare("np.exp(x)", lambda: np.exp(x), {library: lambda: xp.exp(block)}, 3)
    compare(
        "np.where(x > 0, x, 0)", lambda: np.where(x > 0, x, 0), {library: lambda: xp.where(block > 0, block, 0)}, 2.5
    )
    compare("x.T @ x, resolved", lambda: spmd.resolve(x.T @ x), {library: lambda: block.T @ block}, 6)
else:
    compare("float(x.sum())", lambda: float(x.sum()), {BY_HAND: sum_by_hand}, 2)
    compare("x[1:] - x[:-1]", lambda: x[1:] - x[:-1], {f"{library}, no border": lambda: block[1:] - block[:-1]}, 11.5)
