"""A script whose result changes with the rank count, for `spmd check` to find.

spmd check examples/planted_fault.py
"""

import numpy as np
from mpi4py import MPI

import spmd

x = np.exp(spmd.random.Generator(0).normal(0, 2, 100_000))
total = MPI.COMM_WORLD.allreduce(float(x.local.sum()))  # Each rank rounds its own sum. `x.sum()` would not.
shares = x / total
spmd.print("fingerprint:", spmd.fingerprint(shares))
