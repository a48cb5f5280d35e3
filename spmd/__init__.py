"""Sharded NumPy and CuPy arrays with the same bits on any number of ranks, any layout, CPU or GPU."""

# Importing a module registers its operations.
from . import extremes, quantiles, random, rules, scans, scattering  # noqa: F401
from .accumulator import Accumulator
from .array import ShardedArray
from .checkpoints import load_checkpoint, save_checkpoint
from .collectives import CollectiveError, Communicator, simulate
from .collectives.ending import watch_for_the_end
from .creation import arange, empty, full, linspace, ones, zeros
from .distribution import distribute, from_local
from .files import load, save
from .fusing import kernel
from .guarantees import require
from .indexing import take
from .inspection import fingerprint, print, record
from .kernels.backend.float_modes import GuaranteeError
from .kernels.frontend.expressions import global_index
from .kernels.frontend.values import KernelError
from .local import local_map
from .mesh import Mesh
from .pending import resolve
from .pictures import log_collectives, visualize
from .policies import policy, synchronize
from .rules import Partial, Replicate, Shard
from .shifting import halo
from .statistics import nanaverage, reduction_grad
from .storing import store

__all__ = [
    "Accumulator",
    "CollectiveError",
    "Communicator",
    "GuaranteeError",
    "KernelError",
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
    "global_index",
    "halo",
    "kernel",
    "linspace",
    "load",
    "load_checkpoint",
    "local_map",
    "log_collectives",
    "nanaverage",
    "ones",
    "policy",
    "print",
    "random",
    "record",
    "reduction_grad",
    "require",
    "resolve",
    "rules",
    "save",
    "save_checkpoint",
    "simulate",
    "store",
    "synchronize",
    "take",
    "visualize",
    "zeros",
]

watch_for_the_end()
