"""The one path of a primitive operation: rule, infer, move, local function, wrap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh
from ..core.pending import resolve
from ..core.views import about_to_write
from ..kernels.backend.devices import Array, as_plain_operand, on_gpu, refuse_masked, to_module
from ..kernels.backend.formats import checked_dtype
from ..rules import Layout, Rule, catalog, infer, infer_reverse
from .moves import common_mesh, layout_of, move

#: A sharded array, a plain array that every rank has, or a scalar.
Operand = Any

_SCALARS = (bool, int, float, complex)
_READY = frozenset([ShardedArray, *_SCALARS, *(np.dtype(code).type for code in "?bBhHiIlLefdFD")])


def as_operand(value: Any) -> Operand:
    """Python scalars stay as they are, since they take the dtype of the arrays that they meet."""
    if type(value) in _READY:
        return value
    array = as_plain_operand(value)
    array = array.astype(checked_dtype(array.dtype), copy=False)
    return array if array.ndim or on_gpu(array) else array[()]


def as_element(value: Any, dtype: np.dtype) -> np.generic:
    """What `a[i] = value` stores. Unlike a cast, it raises for most values that `dtype` cannot hold."""
    if type(value) not in _READY:
        refuse_masked(value)
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def as_assigned(value: Any, dtype: np.dtype) -> Operand:
    """A value for `a[key] = value`. Python's numbers, in lists too, become `dtype`; arrays are left to a cast."""
    if type(value) is ShardedArray or on_gpu(value):
        return value
    refuse_masked(value)
    return as_operand(np.asarray(value, None if hasattr(value, "__array__") else dtype))


@lru_cache(maxsize=1024)
def _replicated(shape: tuple[int, ...], mesh_shape: tuple[int, ...]) -> Layout:
    return Layout(shape, mesh_shape, [])


def as_sharded(mesh: Mesh, value: Any, dtype: np.dtype | None = None) -> ShardedArray:
    """A plain value as a replicated array, which may share its memory. A Python scalar gets `dtype`."""
    operand = as_operand(value)
    if type(operand) is ShardedArray:
        common_mesh(mesh, operand._mesh)
        return operand
    if type(operand) in _SCALARS:
        operand = np.asarray(operand, dtype)
        checked_dtype(operand.dtype)
    block = to_module(as_plain_operand(operand), mesh._xp)
    return ShardedArray(mesh, _replicated(block.shape, mesh.shape), block)


def all_sharded(*values: Any) -> list[ShardedArray]:
    mesh = mesh_of(values)
    return [as_sharded(mesh, value) for value in values]


def mesh_of(operands: Sequence[Operand]) -> Mesh:
    mesh = None
    for operand in operands:
        if type(operand) is ShardedArray and operand._mesh is not mesh:
            mesh = common_mesh(mesh or operand._mesh, operand._mesh)
    if mesh is None:
        raise TypeError("this needs a sharded array: make one with `spmd.distribute`")
    return mesh


def layouts_of(mesh: Mesh, operands: Sequence[Operand]) -> list[Layout]:
    """Resolves the operands that are pending."""
    layouts = []
    for operand in operands:
        if type(operand) is not ShardedArray:
            layouts.append(_replicated(getattr(operand, "shape", ()), mesh.shape))
            continue
        if operand._pending:
            resolve(*operands)
        layouts.append(operand._layout)
    return layouts


def block_in(mesh: Mesh, operand: Operand, layout: Layout) -> Any:
    """This rank's part of a resolved operand in `layout`, to be read only."""
    if type(operand) is ShardedArray:
        return operand._block if operand._layout is layout else move(mesh, operand._block, operand._layout, layout)
    if type(operand) in _SCALARS or isinstance(operand, np.generic | tuple):
        return operand
    return to_module(operand[*layout.box(mesh.rank), ...], mesh._xp)


def inferred(rule: Rule | str, mesh: Mesh, operands: Sequence[Operand]) -> tuple[tuple[Layout, ...], Layout]:
    layouts = layouts_of(mesh, operands)
    if layouts.count(layouts[0]) == len(layouts) or (len(layouts) == 2 and not (layouts[0].shape and layouts[1].shape)):
        return infer(rule, *layouts)
    return infer(rule, *layouts, itemsizes=tuple([getattr(operand, "itemsize", 8) for operand in operands]))


def apply(rule: Rule | str, function: Callable[..., Any], *operands: Operand) -> Any:
    """Runs `function` on the operands' blocks. It gives a block, or a tuple of them, under a rule without reduction."""
    mesh = mesh_of(operands)
    inputs, output = inferred(rule, mesh, operands)
    return joined(
        mesh, output, function(*[block_in(mesh, operand, layout) for operand, layout in zip(operands, inputs)])
    )


def joined(mesh: Mesh, output: Layout, result: Any) -> Any:
    if type(result) is tuple:
        return tuple(ShardedArray(mesh, output, mesh._xp.asarray(block)) for block in result)
    return ShardedArray(mesh, output, result if output.shape else mesh._xp.asarray(result))


@lru_cache(maxsize=4096)
def _broadcasting_to(target: Layout, *shapes: tuple[int, ...]) -> tuple[Layout, ...]:
    if (whole := np.broadcast_shapes(target.shape, *shapes)) != target.shape:
        raise ValueError(f"output operand with shape {target.shape} doesn't match the broadcast shape {whole}")
    return infer_reverse(catalog.elementwise(len(shapes) + 1), target, target.shape, *shapes).inputs[1:]


def blocks_in(mesh: Mesh, target: Layout, operands: Sequence[Operand]) -> list[Array]:
    """The parts of the operands that broadcast to this rank's block in `target`."""
    inputs = _broadcasting_to(target, *[layout.shape for layout in layouts_of(mesh, operands)])
    return [block_in(mesh, operand, layout) for operand, layout in zip(operands, inputs)]


def blocks_for(out: ShardedArray, operands: Sequence[Operand]) -> list[Array]:
    """As `blocks_in`, for an array that is about to be written."""
    blocks = blocks_in(mesh_of([out, *operands]), layout_of(out), operands)
    about_to_write(out)
    return blocks


def checked_out(out: Any) -> ShardedArray:
    if type(out) is not ShardedArray:
        raise TypeError(
            f"a sharded result cannot be written into {type(out).__name__}: "
            "`spmd.distribute` the target first, or `.gather()` the operands on all ranks"
        )
    return out
