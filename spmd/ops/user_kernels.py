"""The user's scalar functions as fused elementwise operations."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cache, update_wrapper
from types import FunctionType
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.operands import Opaque, as_operand, checked_out
from ..core.types import ArrayLike, AxisLike, Operand
from ..engine.maps import Into, Local, Map
from ..engine.plans import Site, apply
from ..engine.reduces import Contract, Reduction, checked_axes, over_axes, spanned
from ..engine.specs import operation
from ..kernels.backend.devices import CPU, Array, Backend, backend_of
from ..kernels.backend.shapes import Axes, Box
from ..kernels.frontend.sources import remember_sources
from ..kernels.frontend.translation import Translation, Translator
from ..kernels.loops.casts import as_loop_operand
from ..kernels.loops.mapping import Counter
from ..kernels.math.calls import Operand as BlockOperand
from ..kernels.math.calls import common_shape, run_function
from ..kernels.random.philox import Key
from ..kernels.reduce.dispatch import reducer_for, sum_dtype
from ..kernels.reduce.summed_map import SummedMap
from ..rules import catalog

Target = ShardedArray | Array

#: Stands for an operand that the compiled function does not read.
_UNREAD = np.int64(0)


def _inputs(
    translation: Translation, whole: tuple[int, ...], box: Box, blocks: Sequence[Array], outs: Sequence[Array] = ()
) -> list[BlockOperand]:
    """The compiled function's operands, for the `box` of results of shape `whole`."""
    inputs: list[BlockOperand] = [Counter.of_box(whole, box) if translation.uses_index else _UNREAD]
    for block, own in zip(blocks, translation.types):
        if own.literal:
            inputs.append(_UNREAD)
        elif type(block) is Opaque:
            inputs.append(block.value)
        else:
            inputs.append(as_loop_operand(block, own.dtype, outs))
    return inputs


def _computing(translation: Translation, backend: Backend, whole: tuple[int, ...], box: Box) -> Callable[..., object]:
    shape = tuple(part.stop - part.start for part in box)

    def compute(*blocks: Array, out: Sequence[Array] = ()) -> object:
        inputs = _inputs(translation, whole, box, blocks, out)
        return run_function(translation.function, translation.dtypes, backend.xp, inputs, shape, out)

    return compute


def _mapping(site: Site, translation: Translation) -> Local:
    return Local(
        _computing(translation, site.backend, site.output.shape, site.output.box(site.rank)), translation.dtypes
    )


def _summing(site: Site, axes: Axes, keepdims: bool, translation: Translation) -> Reduction:
    (dtype,), layout = translation.dtypes, spanned(site)
    summing = reducer_for("sum", dtype, sum_dtype(dtype), axes)
    reducer = SummedMap(summing, translation.function, dtype, layout.block_shape(site.rank), site.backend.xp)
    # Its terms are never all in memory, so they are never sent in place of its tallies.
    reducer.full_bytes, reducer.usual_bytes = summing.full_bytes, 0
    return Reduction(
        reducer,
        lambda blocks: (reducer, _inputs(translation, layout.shape, layout.box(site.rank), blocks)),  # type: ignore[arg-type, return-value]
    )


_KERNEL = Map("kernel", _mapping, guarantee="device")
_KERNEL_SUM = Contract(
    "kernel.sum", _summing, rule=over_axes("sum"), shown_rule=catalog.reduction("sum", (2, 2), (0,)), guarantee="device"
)


@cache
def _kernel_into(outs: int) -> Into:
    return Into(_KERNEL, outs)


def _on_plain_arrays(translation: Translation, operands: Sequence[Operand | Opaque], outs: Sequence[Array]) -> object:
    backend = next((backend_of(each) for each in [*outs, *operands] if backend_of(each) is not CPU), CPU)
    shape = common_shape([*operands, *outs])  # type: ignore[list-item]
    if any(each.shape != shape or backend_of(each) is not backend for each in outs):
        raise ValueError(f"out must have shape {shape}, and be on the operands' device")
    blocks = [backend.adopt(each) if type(each) is np.ndarray else each for each in operands]
    return _computing(translation, backend, shape, tuple(slice(0, length) for length in shape))(*blocks, out=outs)


class FusedKernel(Translator):
    """What `spmd.kernel` makes of a function. It is called like a ufunc, and its results can be summed as they come."""

    def __init__(self, function: FunctionType) -> None:
        if not isinstance(function, FunctionType):
            raise TypeError(f"spmd.kernel takes a Python function, not {type(function).__name__}")
        update_wrapper(self, function)
        super().__init__(function)
        remember_sources(function)

    def _prepared(
        self, arguments: tuple[ArrayLike | Key, ...], named: dict[str, ArrayLike | Key]
    ) -> tuple[list[Operand | Opaque], Translation]:
        function = self.function
        if named or len(arguments) != function.__code__.co_argcount:
            bound = inspect.signature(function, follow_wrapped=False).bind(*arguments, **named)
            bound.apply_defaults()
            arguments = bound.args
        operands = [each if type(each) is Key else as_operand(each) for each in arguments]
        translation = self.translation_for(operands)
        return [Opaque(each, hash(each)) if isinstance(each, Key) else each for each in operands], translation

    @operation(runs=_KERNEL, name="kernel")
    def __call__(
        self, *arguments: ArrayLike | Key, out: Target | tuple[Target, ...] | None = None, **named: ArrayLike | Key
    ) -> Any:
        """Applies the function to each element of the broadcast arguments, in one pass with no temporary arrays.

        Parameters
        ----------
        *arguments, **named
            The function's arguments: sharded arrays, plain arrays, scalars and random keys. With no sharded array among
            them and `out`, the result is plain.
        out
            An array that takes the results, or a tuple of them if the function returns several.

        Examples
        --------
        >>> @spmd.kernel
        ... def leaky(x, slope):
        ...     return x if x > 0 else slope * x
        >>> spmd.print(leaky(spmd.distribute([-2.0, 1.0, 3.0]), slope=0.25))
        [-0.5  1.   3. ]
        """
        operands, translation = self._prepared(arguments, named)
        outs, dtypes = [] if out is None else list(out if isinstance(out, tuple) else [out]), translation.dtypes
        if outs and (
            len(outs) != len(dtypes) or not all(np.can_cast(a, b.dtype, "same_kind") for a, b in zip(dtypes, outs))
        ):
            raise TypeError(f"out must be able to hold results of {', '.join(map(str, dtypes))}")
        if ShardedArray not in map(type, [*operands, *outs]):
            computed = _on_plain_arrays(translation, operands, outs)  # type: ignore[arg-type]
        elif outs:
            computed = apply(_kernel_into(len(outs)), (translation,), *operands, *map(checked_out, outs))
        else:
            computed = apply(_KERNEL, (translation,), *operands)
        return out if outs else computed

    @operation(runs=_KERNEL_SUM, name="kernel.sum")
    def sum(
        self, *arguments: ArrayLike | Key, axis: AxisLike = None, keepdims: bool = False, **named: ArrayLike | Key
    ) -> ShardedArray:
        """The exact sum of the results, which are never all in memory.

        Parameters
        ----------
        *arguments, **named
            The function's arguments, as in a call. At least one is sharded.
        axis, keepdims
            As in `numpy.sum`.

        Examples
        --------
        >>> @spmd.kernel
        ... def squared_error(x, y):
        ...     return (x - y) * (x - y)
        >>> spmd.print(squared_error.sum(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), 1.0, axis=1))
        [13. 80.]
        """
        operands, translation = self._prepared(arguments, named)
        if len(translation.dtypes) > 1:
            raise TypeError("only a kernel with one result can be summed")
        axes = checked_axes(axis, max(getattr(each, "ndim", 0) for each in operands))
        return apply(_KERNEL_SUM, (axes, bool(keepdims), translation), *operands)


def kernel(fn: Callable[..., object]) -> FusedKernel:
    """Decorator: a scalar function becomes one pass over its operands, with the same bits on CPU and GPU.

    Arithmetic has NumPy's types and is never fused or reordered. `docs/kernels.md` lists what it may hold.

    Parameters
    ----------
    fn
        A Python function of numbers that returns a number or a tuple of them. Its source must be at hand.

    Examples
    --------
    >>> @spmd.kernel
    ... def leaky(x, slope):
    ...     return x if x > 0 else slope * x
    >>> spmd.print(leaky(spmd.distribute([-2.0, 1.0, 3.0]), 0.25))
    [-0.5  1.   3. ]
    """
    return FusedKernel(fn)  # type: ignore[arg-type]
