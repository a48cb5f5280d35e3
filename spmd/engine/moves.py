"""Moves blocks from one layout to another."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import with_value
from ..kernels.backend.devices import Array, to_host
from ..rules import Layout, Placement, plan_move
from ..rules.planner import Maps, is_local
from .specs import operation


def _described(source: Layout, target: Layout, dtype: np.dtype, maps: Maps | None) -> str:
    return f"a move of {dtype.name} from {source} to {target}" + (f" by {maps}" if maps else "")


def move(mesh: Mesh, block: Array, source: Layout, target: Layout, copy: bool = False) -> Array:
    """This rank's block in `target`. Where no rank needs another's data, it is a view unless `copy` is set."""
    if source is target and not copy:
        return block
    if not is_local(source, target):
        return move_mapped(mesh, block, source, target, None)
    dtype = block.dtype.newbyteorder("=")
    kept = next((box for peer, box in plan_move(source, target, mesh.rank).sends if peer == mesh.rank), None)
    view = mesh._xp.empty(target.block_shape(mesh.rank), dtype) if kept is None else block[*kept, ...]
    return view.astype(dtype, order="C") if copy else view


@lru_cache(maxsize=1024)
def _schedule(source: Layout, target: Layout, rank: int, maps: Maps | None, dtype: np.dtype) -> tuple:
    """The boxes to copy, to send and to receive, and the collective if any rank sends."""
    sends, receives = plan_move(source, target, rank, maps)
    own = ([box or ... for peer, box in each if peer == rank] for each in (sends, receives))
    remote = ([each for each in listed if each.peer != rank] for listed in (sends, receives))
    return list(zip(*own)), *remote, None if is_local(source, target, maps) else _described(source, target, dtype, maps)


def move_mapped(mesh: Mesh, block: Array, source: Layout, target: Layout, maps: Maps | None) -> Array:
    """A new block in `target`, with the elements that `maps` names."""
    dtype = block.dtype if block.dtype.isnative else block.dtype.newbyteorder("=")
    copies, sends, receives, call = _schedule(source, target, mesh.rank, maps, dtype)
    moved = mesh._xp.empty(target.block_shape(mesh.rank), dtype)
    if call:
        mesh._group.agree(call)
        outgoing, incoming = [(peer, block[box]) for peer, box in sends], [(peer, moved[box]) for peer, box in receives]
        mesh._group.exchange(outgoing, incoming, mesh._xp is not np)
    for origin, place in copies:
        moved[place] = block[origin]
    return moved


def moved_parts(x: ShardedArray, target: Layout) -> list[tuple[tuple, Array]]:
    """This rank's block in `target`, as boxes with their values. What it had already is a view."""
    mesh, source, block = x._mesh, x._layout, x._block
    if is_local(source, target):
        return [(tuple(map(slice, [0] * x.ndim, target.block_shape(mesh.rank))), move(mesh, block, source, target))]
    copies, sends, receives, call = _schedule(source, target, mesh.rank, None, x.dtype)
    arrived = [(peer, mesh._xp.empty([each.stop - each.start for each in box], x.dtype)) for peer, box in receives]
    mesh._group.agree(call)
    mesh._group.exchange([(peer, block[box]) for peer, box in sends], arrived, mesh._xp is not np)
    return [(place, block[origin]) for origin, place in copies] + [
        (box, part) for (_, box), (_, part) in zip(receives, arrived)
    ]


def moved(x: ShardedArray, target: Layout) -> ShardedArray:
    """To be read only, since it may share x's memory."""
    return ShardedArray(x._mesh, target, move(x._mesh, x._resolved_block(), x._layout, target))


def layout_of(x: ShardedArray) -> Layout:
    """Resolves `x` if it is pending."""
    if x._pending:
        x._pending.settle(x)
    return x._layout


def common_mesh(first: Mesh, other: Mesh) -> Mesh:
    if first is not other and first != other:
        raise ValueError(
            f"arrays are on different meshes, {first} and {other}: make them on one mesh, of the same ranks"
        )
    return first


def layout_like(like: Any, shape: tuple[int, ...] | None) -> Layout:
    if not isinstance(like, ShardedArray):
        raise TypeError(f"like= takes a sharded array, not {type(like).__name__}")
    if shape is not None and shape != like.shape:
        raise ValueError(f"like= has shape {like.shape}, not {shape}: give placements instead")
    return like._layout.resolved()


@operation("redistribute", rule="planned move")
def redistribute(x: ShardedArray, placements: Iterable[Placement] | None, like: ShardedArray | None) -> ShardedArray:
    if like is None:
        target = Layout(x.shape, x._mesh.shape, placements)
    elif placements is not None:
        raise TypeError("give placements or like=, not both")
    else:
        target = layout_like(like, x.shape)
        common_mesh(x._mesh, like._mesh)
    check_partial(target, x.dtype)
    block = x._resolved_block()
    return with_value(x._mesh, target, move(x._mesh, block, x._layout, target.resolved(), copy=True))


def check_partial(layout: Layout, dtype: np.dtype) -> None:
    if layout.partial_op in ("any", "all") and dtype.kind != "b":
        raise TypeError(f'Partial("{layout.partial_op}") holds bool values, not {dtype}')


def checked_root(root: Any, mesh: Mesh) -> int:
    if not 0 <= operator.index(root) < mesh.size:
        raise ValueError(f"root {root} is not one of the mesh's {mesh.size} ranks")
    return operator.index(root)


@operation("gather", rule="planned move", waits=True)
def gather(x: ShardedArray, root: int | None) -> np.ndarray | None:
    mesh = x._mesh
    if root is not None:
        root = checked_root(root, mesh)
    block = x._resolved_block()
    everywhere = root is None or not x.ndim
    target = Layout(x.shape, mesh.shape, []) if everywhere else Layout.on_one_rank(x.shape, mesh.shape, root or 0)
    whole = move(mesh, block, x._layout, target, copy=True)
    return to_host(whole) if root in (None, mesh.rank) else None
