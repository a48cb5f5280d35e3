"""Sharded NumPy and CuPy arrays with the same bits on any number of ranks, any layout, CPU or GPU."""

from . import random, rules
from .collectives import CollectiveError, Communicator, simulate
from .collectives.ending import watch_for_the_end
from .core.array import ShardedArray
from .core.guarantees import require
from .core.mesh import Mesh
from .core.streams import policy, synchronize
from .debug.inspection import fingerprint, print, record
from .debug.pictures import log_collectives, visualize
from .io.checkpoints import load_checkpoint, save_checkpoint
from .io.distribution import distribute, from_local
from .io.npy import load, save
from .io.store import store
from .kernels.backend.float_modes import GuaranteeError
from .kernels.frontend.expressions import global_index
from .kernels.frontend.values import KernelError
from .ops.accumulator import Accumulator
from .ops.creation import arange, empty, full, linspace, ones, zeros
from .ops.indexing import take
from .ops.layouts import resolve
from .ops.local_map import local_map
from .ops.shifting import halo
from .ops.statistics import nanaverage, reduction_grad
from .ops.user_kernels import kernel
from .rules import Partial, Replicate, Shard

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
