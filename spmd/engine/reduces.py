"""Reduce: local where the reduced axes are whole, and otherwise a pending result or a collective."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..collectives.algorithms import Merging, travels_with_header
from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import numpys_order
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh
from ..core.operands import Opaque
from ..core.pending import NO_BLOCK, pending_array, with_value
from ..core.types import AxisLike
from ..kernels.backend.devices import Array
from ..kernels.backend.shapes import Axes
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.reducer import Reducer, Tally
from ..kernels.reduce.sums import ExactSum
from ..rules import Layout, Rule, catalog, infer
from .maps import inferred, site_of
from .pending import PendingSums, PendingTally
from .plans import Input, Primitive, Site
from .teams import Team, sharing_ranks
from .transfers import Fetch

# A pending result may take this much memory even where its input takes less.
_SPARE_BYTES = 1 << 25

_ALL_AXES = [tuple(range(ndim)) for ndim in range(65)]

Bind = Callable[[list[Array]], tuple[Reducer, Sequence[Array]]]


def checked_axes(axis: AxisLike, ndim: int) -> Axes:
    if axis is None:
        return _ALL_AXES[ndim]
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    if isinstance(axis, list | bool):
        raise TypeError(f"axis must be an integer or a tuple of them, not {type(axis).__name__}")
    return () if ndim == 0 and axis in (0, -1) else tuple(sorted(normalize_axis_tuple(axis, ndim)))


class Reduction(NamedTuple):
    """A reduce's local function for one site."""

    reducer: Reducer
    #: Gives the reducer and its operands for one call, where that takes more than the blocks as they are.
    bind: Bind | None = None
    #: The lengths of the result's first axes, which no operand has.
    new_lengths: tuple[int, ...] = ()
    #: NumPy's function of stand-ins for the operands, for the result's order in memory. Without it that is C's.
    order_like: Callable[..., np.ndarray] | None = None
    #: Whether the result shows the rule's `Partial` until it is used, even if the ranks have finished it at once.
    is_partial: bool = True


class Together(Reducer):
    """`function(combine, *operands)`, for which the ranks work together at once. `dtype` is None if only it knows."""

    can_absorb = False
    full_bytes = usual_bytes = 0

    def __init__(self, function: Callable[..., Array], dtype: np.dtype | None) -> None:
        self._function, self.dtype = function, dtype  # type: ignore[assignment]

    def reduce(self, *operands: Array) -> Array:
        return self._function(alone, *operands)

    def reduce_among(self, combine: Combine, *operands: Array) -> Array:
        return self._function(combine, *operands)


class Contract(Primitive):
    """A reduce under any rule. `rule(inputs, *options)` gives that, and `local(site, *options)` the `Reduction`."""

    def __init__(
        self,
        name: str,
        local: Callable[..., Reduction],
        *,
        rule: Callable[..., Rule],
        shown_rule: object,
        guarantee: Guarantee,
    ) -> None:
        super().__init__(name, guarantee, shown_rule)
        self._local, self._rule = local, rule

    def _site(self, rule: Rule, inputs: tuple[Input, ...]) -> Site:
        return site_of(inputs, *inferred(rule, inputs))

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        rule = self._rule(inputs, *options)
        site = self._site(rule, inputs)
        output, reduction = site.output, self._local(site, *options)
        if len(sharing_ranks(output, site.rank)) > 1 and reduction.reducer.usual_bytes:
            input_bytes = reduction.reducer.dtype.itemsize * max(layout.largest_size for layout in site.layouts)
            if output.largest_size * reduction.reducer.usual_bytes > max(input_bytes, _SPARE_BYTES):
                # Few terms for each of many results: sending the terms costs less than sending tallies.
                site = self._site(rule._replace(whole=rule.reduced), inputs)
                reduction = self._local(site, *options)
        return _ReducePlan(self, options, site, reduction, output)


def over_axes(op: str) -> Callable[..., Rule]:
    """The rule for operands that broadcast together, and options that start with the axes and `keepdims`."""

    def rule(inputs: Sequence[Input], axes: Axes, keepdims: bool, *others: object) -> Rule:
        ndims = tuple(each.form.ndim for each in inputs if each.type is not Opaque)
        return catalog.reduction(op, ndims, axes, bool(keepdims))

    return rule


def spanned(site: Site) -> Layout:
    """The layout to which the operands broadcast."""
    return infer(catalog.elementwise(len(site.layouts)), *site.layouts).output


def along_axes(reducer: Reducer, keepdims: bool) -> Reduction:
    """For a reducer of operands that broadcast together."""

    def order_like(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return sum(others, first).sum(reducer.axes, keepdims=keepdims)  # type: ignore[call-overload]

    return Reduction(reducer, order_like=order_like)


class Reduce(Contract):
    """Reduces axes of sharded arrays that broadcast together. Where one is sharded, the result is `Partial(op)`.

    Its options are the axes, `keepdims`, and any others for `reducer(dtype, axes, *others)`, which gets the first
    operand's dtype.
    """

    def __init__(self, name: str, reducer: Callable[..., Reducer], *, op: str, guarantee: Guarantee) -> None:
        def local(site: Site, axes: Axes, keepdims: bool, *others: object) -> Reduction:
            return along_axes(reducer(site.dtypes[0], axes, *others), keepdims)

        shown = catalog.reduction(op, (2,), (0,))
        super().__init__(name, local, rule=over_axes(op), shown_rule=shown, guarantee=guarantee)


def _with_new_axes(layout: Layout, lengths: tuple[int, ...]) -> Layout:
    spread = layout.with_axes([*[None] * len(lengths), *range(len(layout.shape))])
    return spread.with_cuts({axis: (0, length) for axis, length in enumerate(lengths)})


class _ReducePlan(Plan):
    def __init__(self, primitive: Contract, options: Options, site: Site, reduction: Reduction, output: Layout) -> None:
        reducer, first = reduction.reducer, site.inputs[0].form
        self._reducer, self._bind = reducer, reduction.bind
        self._declared = None if primitive.guarantee == "device" else (primitive.name, primitive.guarantee)
        fetch = Fetch(site.inputs, site.layouts)
        self._fetch = fetch if fetch.is_needed else None
        computed, output = (_with_new_axes(each, reduction.new_lengths) for each in (site.output, output))
        self._ranks = sharing_ranks(computed, site.rank)
        if not reduction.is_partial:
            computed, output = computed.resolved(), output.resolved()
        self._order = reduction.order_like and numpys_order(reduction.order_like, [each.form for each in site.inputs])
        self.form = first.new(output, reducer.dtype or first.dtype, self._order, is_scalar=True)
        self._shape, self.salt = computed.block_shape(site.rank), primitive.salt(options, self.form)
        self._delivery = None
        if computed is not output:
            result = Input(self.form.new(computed.resolved(), self.form.dtype), ShardedArray)
            self._delivery = Fetch([result], [output.resolved()])
        self._call = f"{primitive.name} to {self.form.dtype} {output.shape} of {', '.join(map(repr, site.layouts))}"
        full_bytes = output.largest_size * reducer.full_bytes
        self._is_small, self._is_gpu = travels_with_header(full_bytes), site.backend.is_gpu
        terms = max(layout.largest_size for layout in site.layouts) // max(site.output.largest_size, 1)
        self._merging_by = partial(
            Merging,
            self._call,
            ranks=self._ranks,
            group_size=prod(output.mesh),
            full_bytes=full_bytes,
            shape=self._shape,
        )
        self._merging = self._merging_by(reducer)
        is_eager = not reducer.can_absorb or (terms >= reducer.eager_from and not self._is_gpu)
        self._stays_pending = len(self._ranks) > 1 and not is_eager
        is_alone = len(self._ranks) == 1 and not (self._declared or self._fetch or self._bind or self._delivery)
        if is_alone and reducer.dtype is not None and not output.partial_axes:
            self.local = self._reduced_alone

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        reducer, form = self._reducer, self.form
        if self._declared:
            check_guarantee(*self._declared)
        if self._fetch:
            self._fetch.run(mesh, blocks, lineage)
        if self._bind:
            reducer, bound = self._bind(blocks)
            blocks = list(bound)
        if self._stays_pending:
            merging = self._merging if reducer is self._reducer else self._merging_by(reducer)
            if self._is_small:
                pending = PendingTally(merging, reducer.absorb(blocks, full=True))
            else:
                pending = self._large_pending(merging, blocks)
            return pending_array(mesh, form, lineage, pending)
        if len(self._ranks) == 1:
            block = reducer.reduce(*blocks)
        else:
            with Team(mesh, self._call, self._ranks, lineage) as team:
                block = reducer.reduce_among(team.combine, *blocks)
        if block.shape != self._shape:
            block = block.reshape(self._shape)
        if self._delivery:
            self._delivery.run(mesh, delivered := [block], lineage)
            (block,) = delivered
        if reducer.dtype is None:
            form = form.new(form.layout, block.dtype, self._order, is_scalar=True)
        return with_value(mesh, form, block, lineage)

    def _reduced_alone(self, *blocks: Array) -> Array:
        block = self._reducer.reduce(*blocks)
        return block if block.shape == self._shape else block.reshape(self._shape)

    def _large_pending(self, merging: Merging, blocks: Sequence[Array]) -> PendingTally:
        reducer = merging.reducer
        if self._is_gpu or not isinstance(reducer, ExactSum):
            return PendingTally(merging, reducer.absorb(blocks, full=False))
        cascades = reducer.cascades(*blocks)
        tally = reducer.absorb(blocks, full=False) if cascades is None else Tally(NO_BLOCK)
        return PendingSums(merging, reducer, tally, cascades)
