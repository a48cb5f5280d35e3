"""The path of a primitive reduction: local where it can be, otherwise a pending result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from .array import ShardedArray
from .collectives.merging import Share, travels_with_header
from .kernels.devices import Array
from .kernels.operands import Axes
from .kernels.reducer import Reducer
from .mesh import Mesh
from .movement import move
from .pending import PendingTally, sharing_ranks, with_value
from .primitive import Operand, block_in, layouts_of, mesh_of
from .rules import Layout, catalog, infer

# A pending result may take this much memory even where its input takes less.
_SPARE_BYTES = 1 << 25


class Plan(NamedTuple):
    inputs: tuple[Layout, ...]
    #: The shape to which this rank's input blocks broadcast.
    block_shape: tuple[int, ...]
    #: The layout in which the result is computed, and the one that it is given in.
    computed: Layout
    output: Layout
    result_shape: tuple[int, ...]
    ranks: Sequence[int]
    full_bytes: int
    call: str


def checked_axes(axis: Any, ndim: int) -> Axes:
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if isinstance(axis, list | bool):
        raise TypeError(f"axis must be an integer or a tuple of them, not {type(axis).__name__}")
    return () if ndim == 0 and axis in (0, -1) else tuple(sorted(normalize_axis_tuple(axis, ndim)))


@lru_cache(maxsize=4096)
def plan_reduction(
    name: str, op: str, axes: Axes, keepdims: bool, sizes: tuple[int, int], dtype: Any, rank: int, *layouts: Layout
) -> Plan:
    full_bytes, usual_bytes = sizes
    rule = catalog.reduction(op, tuple(len(layout.shape) for layout in layouts), axes, keepdims)
    inputs, output = infer(rule, *layouts)
    computed = output
    largest = prod(output.largest_block)
    input_bytes = dtype.itemsize * max(prod(layout.largest_block) for layout in inputs)
    if len(sharing_ranks(output, rank)) > 1 and largest * usual_bytes > max(input_bytes, _SPARE_BYTES):
        # Few terms for each of many results: sending the terms costs less than sending tallies.
        inputs, computed = infer(rule._replace(whole=rule.reduced), *layouts)
    block_shape = np.broadcast_shapes(*(layout.block_shape(rank) for layout in inputs))
    call = f"{name} to {dtype} over axes {axes} of {', '.join(map(repr, inputs))}"
    ranks = sharing_ranks(computed, rank)
    return Plan(inputs, block_shape, computed, output, computed.block_shape(rank), ranks, largest * full_bytes, call)


def plan_for(name: str, op: str, reducer: Reducer, keepdims: bool, mesh: Mesh, operands: Sequence[Operand]) -> Plan:
    sizes = reducer.full_bytes, reducer.usual_bytes
    return plan_reduction(
        name, op, reducer.axes, keepdims, sizes, reducer.dtype, mesh.rank, *layouts_of(mesh, operands)
    )


def planned_blocks(plan: Plan, mesh: Mesh, operands: Sequence[Operand]) -> list[Array]:
    blocks = []
    for operand, layout in zip(operands, plan.inputs):
        block = block_in(mesh, operand, layout)
        blocks.append(block if block.shape == plan.block_shape else mesh._xp.broadcast_to(block, plan.block_shape))
    return blocks


def run(plan: Plan, reducer: Reducer, mesh: Mesh, blocks: Sequence[Array]) -> ShardedArray:
    if len(plan.ranks) > 1:
        tally = reducer.absorb(*blocks, full=travels_with_header(plan.full_bytes))
        share = Share(reducer, tally, plan.ranks, plan.full_bytes)
        return ShardedArray(
            mesh, plan.output, None, PendingTally(plan.call, mesh._group.next_serial(), share, plan.result_shape)
        )
    block = reducer.reduce(*blocks).reshape(plan.result_shape)
    if plan.computed is not plan.output:
        block = move(mesh, block, plan.computed.resolved(), plan.output.resolved())
    return with_value(mesh, plan.output, block)


def reduce(name: str, op: str, reducer: Reducer, keepdims: bool, *operands: Operand) -> ShardedArray:
    """Reduces arrays that broadcast together. The result is `Partial(op)` where a reduced axis is sharded."""
    mesh = mesh_of(operands)
    plan = plan_for(name, op, reducer, keepdims, mesh, operands)
    return run(plan, reducer, mesh, planned_blocks(plan, mesh, operands))
