"""Scan: along a sharded axis, each rank goes on from the totals of the ranks before it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import numpys_order
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh
from ..kernels.backend.devices import Array
from ..rules import catalog, infer
from ..rules.grid import ranks_along
from .plans import Input, Primitive
from .teams import Team
from .transfers import Fetch

# With shorter stretches of a line on each rank, the totals would outweigh the elements.
_SHORTEST_STRETCH = 32
_FEW_LINES = 1 << 12


class Scan(Primitive):
    """Its options are an axis and the result's dtype, and `local(team, block, axis, dtype)` gives a new block."""

    def __init__(
        self, name: str, local: Callable[[Team, Array, int, np.dtype], Array], *, guarantee: Guarantee
    ) -> None:
        super().__init__(name, guarantee, "prefix scan")
        self.local = local

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        return _ScanPlan(self, inputs[0], *options)


class _ScanPlan(Plan):
    def __init__(self, primitive: Scan, source: Input, axis: int, dtype: np.dtype) -> None:
        form, layout = source.form, source.form.layout
        self._primitive, self._axis, self._dtype = primitive, axis, dtype
        self._form = form.new(layout, dtype, numpys_order(lambda small: small.cumsum(axis), [form]))
        self.salt = primitive.salt((axis,), self._form)
        is_short = len(layout.cuts[axis]) > 2 and layout.largest_block[axis] < _SHORTEST_STRETCH
        if is_short and form.size > _FEW_LINES * form.shape[axis]:
            layout = infer(catalog.along((axis,), form.ndim), layout).output
        self._there = Fetch([source], [layout])
        self._back = Fetch([Input(form.new(layout, dtype), ShardedArray)], [form.layout])
        self._ranks = ranks_along(layout.mesh, layout.sharded_by[axis], form.rank)
        self._call = f"{primitive.name} to {dtype} along axis {axis} of {layout}"

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        primitive = self._primitive
        check_guarantee(primitive.name, primitive.guarantee)
        self._there.run(mesh, blocks, lineage)
        with Team(mesh, self._call, self._ranks, lineage) as team:
            results = [primitive.local(team, blocks[0], self._axis, self._dtype)]
        self._back.run(mesh, results, lineage)
        return ShardedArray(mesh, self._form, results[0], lineage)
