"""The first half of a map, for callers that keep something other than an array, such as a draw or an accumulator."""

from __future__ import annotations

from typing import NamedTuple, cast

from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import Form
from ..core.mesh import Mesh
from ..kernels.backend.devices import Array
from ..rules import Layout, Rule
from .maps import broadcasting_to, inferred, site_of
from .plans import Input, Primitive, Site, apply
from .transfers import Fetch


class Aligned(NamedTuple):
    site: Site
    blocks: list[Array]
    lineage: int


class _Align(Primitive):
    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        (goal,) = options
        if isinstance(goal, Layout):
            return _AlignPlan(site_of(inputs, broadcasting_to(goal, inputs), goal))
        return _AlignPlan(site_of(inputs, *inferred(cast(Rule, goal), inputs)))


class _AlignPlan(Plan):
    salt = 0

    def __init__(self, site: Site) -> None:
        self._site, self._fetch = site, Fetch(site.inputs, site.layouts)

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> Aligned:  # type: ignore[override]
        self._fetch.run(mesh, blocks, lineage)
        return Aligned(self._site, blocks, lineage)


_ALIGN = _Align("alignment", "device", "planned move")


def aligned(goal: Rule | Layout, operands: Operands) -> Aligned:
    """The operands' blocks as a rule needs them, or as they broadcast to a layout."""
    return cast(Aligned, apply(_ALIGN, (goal,), *operands))


def blocks_in(mesh: Mesh, target: Form, operands: Operands) -> tuple[list[Array], int]:
    """As `aligned` to the layout of `target`, for operands of which none need be sharded."""
    _, blocks, lineage = aligned(target.layout, [ShardedArray(mesh, target, target.backend.xp.empty(0), 0), *operands])
    return blocks[1:], lineage
