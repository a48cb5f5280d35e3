"""The primitive behind means, variances, norms and dot products: an exact sum of terms, perhaps divided."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..core.array import ShardedArray
from ..engine.plans import Input, Site, apply
from ..engine.reduces import Contract, Reduction, along_axes, over_axes
from ..kernels.backend.devices import Array
from ..kernels.backend.shapes import Axes, kept_shape
from ..kernels.loops.fold import Term
from ..kernels.reduce.reducer import Reducer
from ..kernels.reduce.sums import ExactSum
from ..rules import Rule, catalog

#: Stands for the divisor where the last operand has one for each result.
_EACH = "each"


def _rule(inputs: Sequence[Input], axes: Axes, keepdims: bool, divisor: int | str | None, *dtypes: np.dtype) -> Rule:
    if divisor != _EACH:
        return over_axes("sum")(inputs, axes, keepdims)
    rule = over_axes("sum")(inputs[:-1], axes, keepdims)
    return rule._replace(inputs=(*rule.inputs, rule.output))


def sum_of(name: str, term_for: Callable[[np.dtype], Term]) -> Contract:
    """For `exact_sum`, of the terms that `term_for(dtype)` makes of the operands' elements."""

    def local(
        site: Site, axes: Axes, keepdims: bool, divisor: int | str | None, source: np.dtype, dtype: np.dtype
    ) -> Reduction:
        term = term_for(source)
        if not isinstance(divisor, str):
            return along_axes(ExactSum(term, dtype, axes, divisor), keepdims)
        shape = np.broadcast_shapes(*(layout.block_shape(site.rank) for layout in site.layouts[:-1]))

        def bind(blocks: list[Array]) -> tuple[Reducer, Sequence[Array]]:
            divisors = blocks[-1].reshape(kept_shape(shape, axes))
            return ExactSum(term, dtype, axes, divisors), blocks[:-1]

        return Reduction(ExactSum(term, dtype, axes, 1), bind, order_like=lambda *small: np.copy(small[-1]))

    return Contract(name, local, rule=_rule, shown_rule=catalog.reduction("sum", (2,), (0,)), guarantee="device")


def exact_sum(
    summing: Contract,
    source: np.dtype,
    dtype: np.dtype,
    axes: Axes,
    keepdims: bool,
    *operands: ShardedArray,
    divisor: int | ShardedArray | None = None,
) -> ShardedArray:
    """Of terms of the `source` dtype. It is divided, by an int or by an int64 for each result, before it is rounded."""
    if isinstance(divisor, ShardedArray):
        return apply(summing, (axes, bool(keepdims), _EACH, source, dtype), *operands, divisor)
    return apply(summing, (axes, bool(keepdims), divisor, source, dtype), *operands)
