"""The user's own functions on local blocks."""

from __future__ import annotations

import re
import sys
import weakref
import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh
from ..core.pending import pieces_of
from ..core.read_only import read_only
from ..engine.operands import as_operand, block_in, inferred, mesh_of
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array, device_of, module_of, on_gpu
from ..kernels.backend.formats import checked_dtype
from ..rules import Layout, Rule, catalog, parse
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


def _protected(block: Array) -> Array:
    """For the user's function, whose writes must not reach the operand. CuPy has no read-only arrays."""
    return block.copy(order="K") if on_gpu(block) else read_only(block)


def _is_only_in(blocks: list[Array], index: int) -> bool:
    """Whether a block's memory is writable, and can be reached through this one entry alone."""
    # Each count is the one holder's reference and that of the call's argument. A view refers to its base.
    if sys.getrefcount(blocks[index]) > 2 or weakref.getweakrefcount(blocks[index]):
        return False
    block = blocks[index]
    if block.base is not None:
        return False
    if not on_gpu(block):
        return block.flags.owndata and block.flags.writeable
    # A CuPy array without a base may still wrap another array's pointer, or another library's memory.
    is_pooled = isinstance(block.data.mem, module_of(block).cuda.memory.PooledMemory)
    return is_pooled and sys.getrefcount(block.data) == 2 and sys.getrefcount(block.data.mem) == 2


@operation(guarantee="layout", rule="the user's")
def local_map(
    fn: Callable[..., Any],
    *arrays: Any,
    rule: str | Rule | None = None,
    guarantee: Guarantee = "layout",
    halo: Any = None,
    mode: str = "wrap",
) -> Any:
    """Calls `fn` on each rank's blocks, and joins the block or blocks that it returns.

    No write by `fn` reaches an operand, and a returned block that anything else still holds is copied.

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
        else _protected(block)
        for operand, layout, block in zip(operands, inputs, blocks)
    ]
    returned = fn(*given)
    is_tuple = type(returned) is tuple
    results = [as_plain_array(each) for each in (returned if is_tuple else [returned])]
    # From here on, any other reference to a result is someone else's.
    del given, returned
    for index in range(len(results)):
        if not _is_only_in(results, index):
            results[index] = results[index].copy()
    kinds = [(_fitted(block, output, new_axes, mesh, name), block.dtype) for block in results]
    mesh._group.vouch_for(*_described(name, *kinds))
    joined = [
        pieces_of(mesh, layout, block) if layout.partial_axes else ShardedArray(mesh, layout, block)
        for block, (layout, _) in zip(results, kinds)
    ]
    return tuple(joined) if is_tuple else joined[0]
