"""Sharded NumPy and CuPy arrays with the same bits on any number of ranks, any layout, CPU or GPU."""

# Importing a module registers its operations.
from . import extremes, quantiles, random, rules, scans, scattering  # noqa: F401
from .accumulator import Accumulator
from .array import ShardedArray
from .collectives import CollectiveError, Communicator, simulate
from .collectives.world import watch_for_the_end
from .creation import arange, empty, full, linspace, ones, zeros
from .distribution import distribute, from_local
from .indexing import take
from .inspection import fingerprint, print
from .mesh import Mesh
from .pending import resolve
from .rules import Partial, Replicate, Shard
from .shifting import halo
from .statistics import nanaverage, reduction_grad

__all__ = [
    "Accumulator",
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
    "halo",
    "linspace",
    "nanaverage",
    "ones",
    "print",
    "random",
    "reduction_grad",
    "resolve",
    "rules",
    "simulate",
    "take",
    "zeros",
]

watch_for_the_end()
