"""The user's scalar functions as fused elementwise operations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import update_wrapper
from types import FunctionType
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..engine.operands import as_operand, block_in, blocks_for, checked_out, inferred, mesh_of
from ..engine.reduces import checked_axes, plan_reduction, run
from ..engine.specs import operation
from ..kernels.backend.devices import Array, module_of, on_gpu, to_module
from ..kernels.frontend.expressions import WrappedFunction
from ..kernels.frontend.sources import remember_sources
from ..kernels.frontend.translation import Translation, Translator
from ..kernels.frontend.values import Type
from ..kernels.loops.casts import as_loop_operand
from ..kernels.loops.mapping import Counter
from ..kernels.math.ufuncs import common_shape, run_function
from ..kernels.random.philox import Key
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.summed_map import SummedMap
from ..rules import catalog

#: Stands for an operand that the compiled function does not read.
_UNREAD = np.int64(0)


def _inputs(blocks: Sequence[Any], types: Sequence[Type], outs: Sequence[Array] = ()) -> list[Any]:
    inputs: list[Any] = []
    for block, own in zip(blocks, types):
        if own.literal:
            inputs.append(_UNREAD)
        elif type(block) is Key:
            inputs.append(block)
        else:
            inputs.append(as_loop_operand(block, own.dtype, outs))
    return inputs


class FusedKernel(WrappedFunction):
    """Called like a ufunc, on sharded arrays, plain arrays, scalars and random keys."""

    def __init__(self, function: FunctionType) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"spmd.kernel takes a Python function, not {type(function).__name__}")
        update_wrapper(self, function)
        self.scalar_function, self._translator = function, Translator(function)
        remember_sources(function)

    def _prepared(self, arguments: tuple, named: dict[str, Any]) -> tuple[list[Any], Translation]:
        function = self._translator.function
        if named or len(arguments) != function.__code__.co_argcount:
            bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **named)
            bound.apply_defaults()
            arguments = bound.args
        operands = [each if type(each) is Key else as_operand(each) for each in arguments]
        return operands, self._translator.translation_for(operands)

    @operation(rule=catalog.elementwise(2), name="kernel")
    def __call__(self, *arguments: Any, out: Any = None, **named: Any) -> Any:
        operands, (function, dtypes, uses_index, types) = self._prepared(arguments, named)
        outs = list(out if isinstance(out, tuple) else [out] * (out is not None))
        if outs and (
            len(outs) != len(dtypes) or not all(np.can_cast(a, b.dtype, "same_kind") for a, b in zip(dtypes, outs))
        ):
            raise TypeError(f"out must be able to hold results of {', '.join(map(str, dtypes))}")
        if ShardedArray not in map(type, [*operands, *outs]):
            xp = next((module_of(each) for each in [*outs, *operands] if on_gpu(each)), np)
            shape = whole = common_shape([*operands, *outs])
            if any(each.shape != shape or module_of(each) is not xp for each in outs):
                raise ValueError(f"out must have shape {shape}, and be on the operands' device")
            blocks = [to_module(each, xp) if type(each) is np.ndarray else each for each in operands]
            box, targets, layout = tuple(slice(0, length) for length in shape), outs, None
        else:
            mesh = mesh_of([*operands, *outs])
            if outs:
                blocks = blocks_for(checked_out(outs[0]), operands)
                for other in outs[1:]:
                    blocks_for(checked_out(other), [])
                layout, targets = outs[0]._layout, [each._block for each in outs]
                if any(each._layout is not layout for each in outs):
                    raise ValueError("all of out must have one shape and layout: make them with like=")
            else:
                layouts, layout = inferred(catalog.elementwise(len(operands)), mesh, operands)
                blocks, targets = [block_in(mesh, *each) for each in zip(operands, layouts)], []
            xp, whole, box, shape = mesh._xp, layout.shape, layout.box(mesh.rank), layout.block_shape(mesh.rank)
        inputs = [Counter.of_box(whole, box) if uses_index else _UNREAD, *_inputs(blocks, types, targets)]
        computed = run_function(function, dtypes, xp, inputs, shape, targets)
        if outs or layout is None:
            return out if outs else computed
        return (
            tuple(ShardedArray(mesh, layout, each) for each in computed)
            if len(dtypes) > 1
            else ShardedArray(mesh, layout, computed)
        )

    @operation(rule=catalog.reduction("sum", (2, 2), (0,)), name="kernel.sum")
    def sum(self, *arguments: Any, axis: Any = None, keepdims: bool = False, **named: Any) -> ShardedArray:
        """The exact sum of the results, which are never all in memory."""
        operands, (function, dtypes, uses_index, types) = self._prepared(arguments, named)
        if len(dtypes) > 1:
            raise TypeError("only a kernel with one result can be summed")
        mesh, dtype = mesh_of(operands), dtypes[0]
        layouts, layout = inferred(catalog.elementwise(len(operands)), mesh, operands)
        summing = reducer_for("sum", dtype, sum_dtype(dtype), checked_axes(axis, len(layout.shape)))
        plan = plan_reduction(
            "kernel.sum", "sum", summing.axes, keepdims, (summing.full_bytes, 0), summing.dtype, mesh.rank, layout
        )
        blocks = [block_in(mesh, *each) for each in zip(operands, layouts)]
        inputs = [
            Counter.of_box(layout.shape, layout.box(mesh.rank)) if uses_index else _UNREAD,
            *_inputs(blocks, types),
        ]
        return run(plan, SummedMap(summing, function, dtype, plan.block_shape, mesh._xp), mesh, inputs)


def kernel(fn: Callable[..., Any]) -> FusedKernel:
    """Decorator: a scalar function becomes one pass over its operands, with the same bits on CPU and GPU.

    Arithmetic has NumPy's types and is never fused or reordered. `docs/kernels.md` lists what it may hold.
    """
    return FusedKernel(fn)  # type: ignore[arg-type]
