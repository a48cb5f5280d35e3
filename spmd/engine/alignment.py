"""The first half of a map, for callers that keep something other than an array, such as a draw or an accumulator."""

from __future__ import annotations

from functools import lru_cache

from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.mesh import Mesh
from ..core.operands import Given, unpack
from ..kernels.backend.devices import Array
from ..rules import Layout, Rule
from .maps import broadcasting_to, inferred, site_of
from .plans import Operands, Site, inputs_of
from .transfers import Fetch


@lru_cache(maxsize=1024)
def _alignment(goal: Rule | Layout | None, given: tuple[Given, ...]) -> tuple[Site, Fetch]:
    inputs = inputs_of(given)
    if isinstance(goal, Layout):
        site = site_of(inputs, broadcasting_to(goal, inputs), goal)
    else:
        site = site_of(inputs, *inferred(goal, inputs))
    return site, Fetch(inputs, site.layouts)


def aligned(goal: Rule | Layout | None, operands: Operands) -> tuple[Site, list[Array], int]:
    """The operands' blocks as a rule needs them, or as they broadcast to a layout, and their joint lineage."""
    mesh, given, blocks, lineage = unpack(operands)
    site, fetch = _alignment(goal, given)
    fetch.run(mesh, blocks, lineage)
    return site, blocks, lineage


def blocks_in(mesh: Mesh, target: Form, operands: Operands) -> tuple[list[Array], int]:
    """As `aligned` to the layout of `target`, for operands of which none need be sharded."""
    _, blocks, lineage = aligned(target.layout, [ShardedArray(mesh, target, target.backend.xp.empty(0), 0), *operands])
    return blocks[1:], lineage
