"""Sharded NumPy and CuPy arrays with the same bits on any number of ranks, any layout, CPU or GPU."""

from . import random, reductions, rules, ufuncs, views  # noqa: F401 (importing registers their operations)
from .array import ShardedArray
from .collectives import CollectiveError, Communicator, simulate
from .collectives.world import watch_for_the_end
from .creation import arange, empty, full, linspace, ones, zeros
from .distribution import distribute, from_local
from .inspection import fingerprint, print
from .mesh import Mesh
from .pending import resolve
from .rules import Partial, Replicate, Shard

__all__ = [
    "CollectiveError",
    "Communicator",
    "Mesh",
    "Partial",
    "Replicate",
    "Shard",
    "ShardedArray",
    "arange",
    "distribute",
    "empty",
    "fingerprint",
    "from_local",
    "full",
    "linspace",
    "ones",
    "print",
    "random",
    "resolve",
    "rules",
    "simulate",
    "zeros",
]

watch_for_the_end()
