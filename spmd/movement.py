"""Moves blocks from one layout to another."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np

from .array import ShardedArray
from .kernels.devices import Array, to_host
from .mesh import Mesh
from .pending import with_value
from .registry import operation
from .rules import Layout, Placement, plan_move
from .rules.planner import elements_moved


@lru_cache(maxsize=1024)
def _described(source: Layout, target: Layout, dtype: np.dtype) -> str:
    return f"a move of {dtype.name} from {source} to {target}"


def move(mesh: Mesh, block: Array, source: Layout, target: Layout, copy: bool = False) -> Array:
    """This rank's block in `target`. Where no rank needs another's data, it is a view unless `copy` is set."""
    plan, dtype = plan_move(source, target, mesh.rank), block.dtype.newbyteorder("=")
    if not elements_moved(source, target):
        kept = next((box for peer, box in plan.sends if peer == mesh.rank), None)
        view = mesh._xp.empty(target.block_shape(mesh.rank), dtype) if kept is None else block[*kept, ...]
        return view.astype(dtype, order="C") if copy else view
    mesh._group.agree(_described(source, target, dtype))
    moved = mesh._xp.empty(target.block_shape(mesh.rank), dtype)
    sends = [(peer, block[box]) for peer, box in plan.sends]
    mesh._group.exchange(sends, [(peer, moved[box]) for peer, box in plan.receives], mesh._xp is not np)
    return moved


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


@operation("redistribute", guarantee="device")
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


@operation("gather", guarantee="device")
def gather(x: ShardedArray, root: int | None) -> np.ndarray | None:
    mesh = x._mesh
    if root is not None:
        root = checked_root(root, mesh)
    block = x._resolved_block()
    everywhere = root is None or not x.ndim
    target = Layout(x.shape, mesh.shape, []) if everywhere else Layout.on_one_rank(x.shape, mesh.shape, root or 0)
    whole = move(mesh, block, x._layout, target, copy=True)
    return to_host(whole) if root in (None, mesh.rank) else None
