"""The exact allreduce against MPI's."""

import numpy as np
from timing import MESH, SEED, WORLD, compare

import spmd

comm = spmd.Communicator()
for name, size, limit in [("64 MiB", 2**23, 0.5), ("1 MiB", 2**17, 1), ("8 bytes", 1, 3)][: 3 if MESH.size == 2 else 1]:
    block, out = np.random.default_rng([SEED, MESH.rank]).normal(size=size), np.empty(size)
    peer = {"MPI_Allreduce": lambda block=block, out=out: WORLD.Allreduce(block, out)}
    compare(
        f"allreduce of {name}",
        lambda block=block, out=out: comm.allreduce(block, out=out),
        peer,
        limit if MESH.size == 2 else 1,
    )
