"""The path of a primitive reduction: local where it can be, otherwise a pending result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..collectives.algorithms import Share, combiner, travels_with_header
from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import PendingSums, PendingTally, sharing_ranks, with_value
from ..kernels.backend.devices import Array
from ..kernels.backend.shapes import Axes, kept_shape
from ..kernels.loops.fold import Term
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.reducer import Reducer, Tally
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout, catalog, infer
from .moves import move, moved
from .operands import Operand, block_in, layouts_of, mesh_of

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
    #: The most terms that one rank has for a result.
    terms: int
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
    largest = output.largest_size
    input_bytes = dtype.itemsize * max(layout.largest_size for layout in inputs)
    if len(sharing_ranks(output, rank)) > 1 and largest * usual_bytes > max(input_bytes, _SPARE_BYTES):
        # Few terms for each of many results: sending the terms costs less than sending tallies.
        inputs, computed = infer(rule._replace(whole=rule.reduced), *layouts)
    block_shape = np.broadcast_shapes(*(layout.block_shape(rank) for layout in inputs))
    call = f"{name} to {dtype} over axes {axes} of {', '.join(map(repr, inputs))}"
    ranks = sharing_ranks(computed, rank)
    terms = max(layout.largest_size for layout in inputs) // max(computed.largest_size, 1)
    return Plan(
        inputs, block_shape, computed, output, computed.block_shape(rank), ranks, largest * full_bytes, terms, call
    )


@lru_cache(maxsize=4096)
def _plan_in_one_layout(
    name: str, op: str, reducer: Reducer, keepdims: bool, rank: int, layout: Layout, operands: int
) -> Plan:
    sizes = reducer.full_bytes, reducer.usual_bytes
    return plan_reduction(name, op, reducer.axes, keepdims, sizes, reducer.dtype, rank, *[layout] * operands)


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


def combine_among(mesh: Mesh, call: str, ranks: Sequence[int]) -> Combine:
    """A collective, unless no rank shares its work."""
    return alone if len(ranks) == 1 else combiner(mesh._group, call, ranks, mesh._xp is not np)


def _pending(plan: Plan, reducer: Reducer, mesh: Mesh, blocks: Sequence[Array]) -> PendingTally:
    is_small, serial = travels_with_header(plan.full_bytes), mesh._group.next_serial()
    if is_small or type(reducer) is not ExactSum or mesh._xp is not np:
        share = Share(reducer, reducer.absorb(*blocks, full=is_small), plan.ranks, plan.full_bytes)
        return PendingTally(plan.call, serial, share, plan.result_shape)
    cascades = reducer.cascades(*blocks)
    share = Share(
        reducer, reducer.absorb(*blocks, full=False) if cascades is None else Tally(None), plan.ranks, plan.full_bytes
    )
    return PendingSums(plan.call, serial, share, plan.result_shape, cascades)


def run(plan: Plan, reducer: Reducer, mesh: Mesh, blocks: Sequence[Array]) -> ShardedArray:
    if len(plan.ranks) == 1:
        block = reducer.reduce(*blocks)
    elif not reducer.can_absorb or (plan.terms >= reducer.eager_from and mesh._xp is np):
        block = reducer.reduce_among(combine_among(mesh, plan.call, plan.ranks), *blocks)
    else:
        return ShardedArray(mesh, plan.output, None, _pending(plan, reducer, mesh, blocks))
    block = block.reshape(plan.result_shape)
    if plan.computed is not plan.output:
        block = move(mesh, block, plan.computed.resolved(), plan.output.resolved())
    return with_value(mesh, plan.output, block)


def reduce(name: str, op: str, reducer: Reducer, keepdims: bool, *operands: Operand) -> ShardedArray:
    """Reduces arrays that broadcast together. The result is `Partial(op)` where a reduced axis is sharded."""
    a, b = operands[0], operands[-1]
    if (
        type(a) is type(b) is ShardedArray
        and a._layout is b._layout
        and a._mesh is b._mesh
        and not (a._pending or b._pending)
    ):
        plan = _plan_in_one_layout(name, op, reducer, keepdims, a._mesh.rank, a._layout, len(operands))
        if plan.inputs[0] is a._layout:
            return run(plan, reducer, a._mesh, (a._block, b._block)[: len(operands)])
    mesh = mesh_of(operands)
    plan = plan_for(name, op, reducer, keepdims, mesh, operands)
    return run(plan, reducer, mesh, planned_blocks(plan, mesh, operands))


@lru_cache(maxsize=1024)
def _summing(term: Term, dtype: np.dtype, axes: Axes, divisor: int | None) -> ExactSum:
    return ExactSum(term, dtype, axes, divisor)


def exact_sum(
    name: str, term: Term, dtype: np.dtype, axes: Axes, keepdims: bool, *operands: Operand, divisor: Any = None
) -> ShardedArray:
    """The sum of `term`, divided before it is rounded by an int, or by an int64 array of the result's shape."""
    if type(divisor) is not ShardedArray:
        return reduce(name, "sum", _summing(term, dtype, axes, divisor), keepdims, *operands)
    mesh = mesh_of(operands)
    plan = plan_for(name, "sum", _summing(term, dtype, axes, 1), keepdims, mesh, operands)
    divisors = moved(divisor, plan.computed.resolved())._block.reshape(kept_shape(plan.block_shape, axes))
    return run(plan, ExactSum(term, dtype, axes, divisors), mesh, planned_blocks(plan, mesh, operands))
