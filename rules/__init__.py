"""Placements, layouts, sharding rules and the reshard planner. Needs no arrays and no MPI."""

from . import catalog
from .inference import Inference, infer, infer_grad, infer_reverse
from .layout import Layout
from .placements import Partial, Placement, Replicate, Shard
from .planner import Plan, plan_move
from .rule import Rule, parse

__all__ = [
    "Inference",
    "Layout",
    "Partial",
    "Placement",
    "Plan",
    "Replicate",
    "Rule",
    "Shard",
    "catalog",
    "infer",
    "infer_grad",
    "infer_reverse",
    "parse",
    "plan_move",
]
