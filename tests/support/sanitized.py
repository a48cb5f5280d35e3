"""Runs each family of GPU kernels on ragged shapes, for `make sanitize`."""

import cupy
import numpy as np
from oracles import values

import spmd

# The pool would hide an access just past an array's end.
cupy.cuda.set_allocator(None)
mesh, rng = spmd.Mesh(device="cuda"), spmd.random.Generator(0, grid=1)
for kind in ("ordinary", "wide"):
    for shape in [(3, 5), (1031, 67), (2, 9001)]:
        x = spmd.distribute(values(0, shape, np.float64, kind), mesh)
        labels = rng.integers(7, size=x.size, mesh=mesh)
        results = [x.sum(), x.sum(0), x[:, 1:].sum(1), x.max(0), x.argmax(), np.vdot(x, x), x.cumsum(), x.cumsum(0)]
        results += [np.sin(x), np.bincount(labels, x.ravel()), rng.normal(like=x), rng.dropout(x, 0.5), x.prod(1)]
        print(kind, shape, *(spmd.fingerprint(each)[:4] for each in results))
print(spmd.fingerprint(np.exp(spmd.ones(2**20 + 77, mesh=mesh))))
