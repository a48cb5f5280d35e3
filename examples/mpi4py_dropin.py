"""An ordinary mpi4py program that integrates 4 / (1 + x^2). One changed line makes it reproducible.

spmd run -n 4 examples/mpi4py_dropin.py
"""

import numpy as np
from mpi4py import MPI

import spmd

INTERVALS = 1_000_003

comm = MPI.COMM_WORLD
x = (np.arange(comm.rank, INTERVALS, comm.size) + 0.5) / INTERVALS
areas = 4 / (1 + x * x) / INTERVALS

# It was: pi = comm.allreduce(areas.sum())
pi = spmd.Communicator(comm).allsum(areas)

if comm.rank == 0:
    print(f"pi: {pi:.17g}")
    print("fingerprint:", spmd.fingerprint(pi))
