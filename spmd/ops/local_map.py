"""The user's own functions on local blocks."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ..core.array import ShardedArray
from ..core.guarantees import Guarantee
from ..core.operands import Opaque, as_operand, form_of, from_block, lineage_of, mesh_of
from ..core.read_only import is_only_in, protected
from ..core.types import ArrayLike
from ..core.views import is_remote
from ..engine.maps import Local, Map
from ..engine.plans import Site, apply
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array
from ..rules import Rule, catalog, parse
from ..rules.rule import UNIT
from . import shifting


@lru_cache(maxsize=1024)
def _with_new_axes(rule: str | Rule) -> tuple[Rule, tuple[int, ...]]:
    """The rule with length 1 for the output's own letters, and their axes."""
    match = re.fullmatch(r"(.*->\s*)([\w.]*)(?![\w(])(.*)", rule) if isinstance(rule, str) else None
    if not match:
        return parse(rule), ()
    head, output, tail = match.groups()
    before, _, after = output.partition("...")
    new = [letter for letter in output if letter.isalpha() and letter not in head]
    axes = (before.index(letter) if letter in before else after.index(letter) - len(after) for letter in new)
    return parse(head + "".join(UNIT if letter in new else letter for letter in output) + tail), tuple(axes)


def _calling(site: Site, rule: str | Rule, name: str, guarantee: Guarantee) -> Local:
    def call(function: Opaque[Callable[..., object]], *blocks: Array) -> object:
        return function.value(site, blocks)

    return Local(call, guarantee=(f"local_map of {name}", guarantee), new_axes=_with_new_axes(rule)[1])


_USERS_FUNCTION = Map(
    "local_map",
    _calling,
    rule=lambda rule, *others: _with_new_axes(rule)[0],
    shown_rule="the user's",
    guarantee="layout",
)


@operation(runs=_USERS_FUNCTION)
def local_map(
    fn: Callable[..., object],
    *arrays: ArrayLike,
    rule: str | Rule | None = None,
    guarantee: Guarantee = "layout",
    halo: shifting.PadWidth | None = None,
    mode: str = "wrap",
) -> Any:
    """Calls `fn` on each rank's blocks, and joins the block or blocks that it returns.

    No write by `fn` reaches an operand, and a returned block that anything else still holds is copied.

    Parameters
    ----------
    fn
        Takes a NumPy or CuPy block for each operand, and returns a block or a tuple of them.
    *arrays
        The operands. At least one is sharded.
    rule
        How the axes map, as in `"ij->ij whole(j)"`. By default elementwise. An output letter that no input has is an
        axis that `fn` makes. Under a reduction such as `"ij->j max(i)"`, the blocks are the pieces of a `Partial`.
    guarantee
        What `fn` promises: `"run"`, `"layout"` or `"device"`.
    halo, mode
        With `halo` widths, each sharded operand comes with its borders, as from `spmd.halo`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(spmd.local_map(np.sort, x, rule="ij->ij whole(j)"))
    [[1. 3. 4.]
     [1. 5. 9.]]
    """
    mesh, operands = mesh_of(arrays), [as_operand(each) for each in arrays]

    def as_given(site: Site, index: int, block: Array) -> Array:
        operand = operands[index]
        if halo is None or type(operand) is not ShardedArray:
            return protected(block)
        if (layout := site.layouts[index + 1]) is not form_of(operand).layout or is_remote(operand):
            operand = from_block(mesh, layout, block, lineage_of(operand))
        return shifting.with_halo(operand, halo, mode)

    def call(site: Site, blocks: Sequence[Array]) -> Array | tuple[Array, ...]:
        returned = fn(*[as_given(site, index, block) for index, block in enumerate(blocks)])
        is_tuple = type(returned) is tuple
        results = [as_plain_array(each) for each in (returned if type(returned) is tuple else [returned])]
        # From here on, any other reference to a result is someone else's.
        del returned
        for index in range(len(results)):
            if not is_only_in(results, index):
                results[index] = results[index].copy()
        return tuple(results) if is_tuple else results[0]

    options = rule or catalog.elementwise(len(operands)), getattr(fn, "__name__", type(fn).__name__), guarantee
    return apply(_USERS_FUNCTION, options, Opaque(call), *operands)
