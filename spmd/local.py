"""The user's own functions on local blocks."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from . import shifting
from .array import ShardedArray
from .collectives.entry import Guarantee
from .guarantees import check_guarantee
from .kernels.devices import as_plain_array, checked_dtype, device_of
from .mesh import Mesh
from .pending import pieces_of
from .primitive import as_operand, block_in, inferred, mesh_of
from .read_only import read_only
from .registry import operation
from .rules import Layout, Rule, catalog, parse
from .rules.rule import UNIT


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


@lru_cache(maxsize=1024)
def _described(name: str, *results: tuple[Layout, Any]) -> tuple[str, int]:
    listed = " and ".join(f"{checked_dtype(dtype)} in {layout}" for layout, dtype in results)
    return f"a local_map of {name} that gave {listed}", zlib.crc32(listed.encode())


def _fitted(block: Any, output: Layout, new_axes: tuple[int, ...], mesh: Mesh, name: str) -> Layout:
    rank = mesh.rank
    if device_of(block) != mesh.device:
        raise TypeError(f"{name} must return arrays on the mesh's device, {mesh.device}")
    if new_axes and block.ndim == len(output.shape):
        output = output.with_cuts({axis % block.ndim: (0, block.shape[axis]) for axis in new_axes})
    if block.shape != output.block_shape(rank):
        raise ValueError(
            f"{name} gave a block of shape {block.shape}, but the rule calls for {output.block_shape(rank)}"
        )
    return output


@operation(guarantee="layout", rule="the user's")
def local_map(
    fn: Callable[..., Any],
    *arrays: Any,
    rule: str | Rule | None = None,
    guarantee: Guarantee = "layout",
    halo: Any = None,
    mode: str = "wrap",
) -> Any:
    """Calls `fn` on each rank's blocks, which it must not write to, and joins the block or blocks that it returns.

    `rule`, by default elementwise, says how axes map, as in `"ij->ij whole(j)"`. An output letter that no input
    has is an axis that `fn` makes. Under a reduction such as `"ij->j max(i)"`, the blocks are the pieces of a
    `Partial`. `guarantee` is what `fn` promises. With `halo` widths, each sharded operand comes with its borders.
    """
    name = getattr(fn, "__name__", type(fn).__name__)
    check_guarantee(f"local_map of {name}", guarantee)
    operands = [as_operand(value) for value in arrays]
    mesh = mesh_of(operands)
    parsed, new_axes = _with_new_axes(rule or catalog.elementwise(len(operands)))
    inputs, output = inferred(parsed, mesh, operands)
    blocks = [block_in(mesh, operand, layout) for operand, layout in zip(operands, inputs)]
    given = [
        shifting.halo(ShardedArray(mesh, layout, block), halo, mode)
        if halo is not None and type(operand) is ShardedArray
        else read_only(block)
        for operand, layout, block in zip(operands, inputs, blocks)
    ]
    returned = fn(*given)
    results = [as_plain_array(each) for each in (returned if type(returned) is tuple else [returned])]
    kinds = [(_fitted(block, output, new_axes, mesh, name), block.dtype) for block in results]
    mesh._group.vouch_for(*_described(name, *kinds))
    joined = []
    for block, (layout, _) in zip(results, kinds):
        is_own = block.base is None and id(block) not in map(id, (*blocks, *arrays))
        block = block if is_own else block.copy()
        joined.append(pieces_of(mesh, layout, block) if layout.partial_axes else ShardedArray(mesh, layout, block))
    return tuple(joined) if type(returned) is tuple else joined[0]
