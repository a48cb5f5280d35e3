"""Dot products, norms and matrix products: exact from the products upward, and rounded once."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.pending import sharing_ranks, with_value
from ..engine.moves import layout_of
from ..engine.operands import all_sharded, block_in, inferred
from ..engine.reduces import checked_axes, combine_among, exact_sum
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_complex, as_real, module_of
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..kernels.linalg.matmul import exact_matmul
from ..kernels.loops.casts import contiguous
from ..kernels.math.ufuncs import block_function
from ..kernels.reduce import terms
from ..rules import Layout, catalog
from .axes import expand_dims, from_parts, moveaxis, parts_of, squeeze
from .reductions import mean_dtype, sum_
from .ufuncs import written_to

# Up to here, exact dot products cost less than setting up an estimate on BLAS.
_FEW_PRODUCTS = 1 << 17
_SHORT_SIDE = 2


def contract(
    a: ShardedArray, b: ShardedArray, axes: Axes, keepdims: bool, dtype: np.dtype, conjugate: bool = False
) -> ShardedArray:
    """The sum of `a * b`, or of `conj(a) * b`, over axes of their common shape."""
    if dtype.kind in "biu":
        return sum_(np.multiply(a, b, dtype=dtype), axes, dtype, keepdims=keepdims)
    if dtype.kind == "f":
        return exact_sum("dot", terms.products(dtype), dtype, axes, keepdims, a, b)
    parts = (terms.complex_products(dtype, imaginary, conjugate) for imaginary in (False, True))
    return from_parts(*(exact_sum("dot", term, np.finfo(dtype).dtype, axes, keepdims, a, b) for term in parts))


def _into(out: ShardedArray | None, product: ShardedArray) -> ShardedArray:
    return written_to(out, product, "same_kind")


def _operands(a: Any, b: Any, dtype: Any) -> tuple[ShardedArray, ShardedArray, np.dtype]:
    if type(a) is not type(b) or type(a) is not ShardedArray:
        a, b = all_sharded(a, b)
    if dtype is None:
        return a, b, np.promote_types(a.dtype, b.dtype)
    dtype = checked_dtype(dtype)
    return a.astype(dtype, casting="same_kind", copy=False), b.astype(dtype, casting="same_kind", copy=False), dtype


def _check_depths(name: str, a: ShardedArray, b: ShardedArray, b_axis: int) -> None:
    if not a.ndim or not b.ndim:
        raise ValueError(f"{name} needs operands with at least one axis, not shapes {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[b_axis]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} are not aligned: {a.shape[-1]} != {b.shape[b_axis]}")


def _dot_of_last_axes(a: ShardedArray, b: ShardedArray, dtype: np.dtype, conjugate: bool = False) -> ShardedArray:
    return contract(a, b, (max(a.ndim, b.ndim) - 1,), False, dtype, conjugate)


@operation(np.vecdot, np.linalg.vecdot, rule="ab,ab->a sum(b)")
def vecdot(
    x1: Any, x2: Any, *, axis: int = -1, out: Any = None, dtype: Any = None, keepdims: bool = False
) -> ShardedArray:
    a, b, dtype = _operands(x1, x2, dtype)
    a, b = (moveaxis(each, axis, -1) if axis != -1 else each for each in (a, b))
    _check_depths("vecdot", a, b, -1)
    result = _dot_of_last_axes(a, b, dtype, conjugate=True)
    return _into(out, expand_dims(result, axis) if keepdims else result)


@operation(np.vdot, rule="ab,ab-> sum(ab)")
def vdot(a: Any, b: Any) -> ShardedArray:
    a, b, dtype = _operands(a, b, None)
    if a.shape != b.shape:
        b = b.reshape(a.shape)
    return contract(a, b, tuple(range(a.ndim)), False, dtype, conjugate=True)


def matmul_blocks(a: ShardedArray, b: ShardedArray, dtype: np.dtype) -> tuple[Array, Array, Layout, int]:
    """Real blocks with equal batch axes, `a` and `b.mT`; the result's layout; and the most depth on any rank.

    For a complex product, the real one has each entry's two parts side by side.
    """
    _check_depths("matmul", a, b, -2)
    mesh, xp = a._mesh, a._mesh._xp
    inputs, output = inferred(catalog.MATMUL, mesh, [a, b])
    left, right = block_in(mesh, a, inputs[0]), block_in(mesh, b, inputs[1]).swapaxes(-1, -2)
    depth = inputs[0].largest_block[-1]
    if dtype.kind == "c":
        left, right, depth = contiguous(left, dtype), as_real(contiguous(right, dtype)), 2 * depth
        rows = xp.stack(
            [
                block_function(np.conjugate, (dtype, dtype), mesh.device, True)(as_complex(right)),
                as_complex(xp.ascontiguousarray(right[..., ::-1])),
            ],
            -2,
        )
        left = as_real(left).reshape(*left.shape[:-1], 2 * left.shape[-1])
        right = as_real(rows).reshape(*right.shape[:-3], 2 * right.shape[-3], left.shape[-1])
    elif dtype.kind == "f":
        left, right = (each if each.dtype == dtype else contiguous(each, dtype) for each in (left, right))
    batch = output.block_shape(mesh.rank)[:-2]
    left, right = (xp.broadcast_to(each, batch + each.shape[-2:]) for each in (left, right))
    return left, right, output, depth


def _matrix_product(a: ShardedArray, b: ShardedArray, dtype: np.dtype) -> ShardedArray:
    mesh = a._mesh
    left, right, output, depth = matmul_blocks(a, b, dtype)
    call = f"matmul to {dtype} of {layout_of(a)} and {layout_of(b)}"
    combine, shape = combine_among(mesh, call, sharing_ranks(output, mesh.rank)), output.block_shape(mesh.rank)
    if dtype.kind in "biu":
        own = module_of(left).matmul(left.astype(dtype, copy=False), right.astype(dtype, copy=False).swapaxes(-1, -2))
        return with_value(mesh, output, combine(own.reshape(-1), lambda parts: parts.sum(0, dtype)).reshape(shape))
    block = exact_matmul(left, right, np.finfo(dtype).dtype, depth, combine)
    return with_value(mesh, output, as_complex(block.reshape(*shape, 2)) if dtype.kind == "c" else block)


@operation(np.matmul, np.linalg.matmul, rule=catalog.MATMUL, waits=True)
def matmul(x1: Any, x2: Any, *, out: Any = None, dtype: Any = None) -> ShardedArray:
    a, b, dtype = _operands(x1, x2, dtype)
    _check_depths("matmul", a, b, -min(b.ndim, 2))
    if b.ndim == 1:
        return _into(out, _dot_of_last_axes(a, b, dtype))
    if a.ndim == 1:
        return _into(out, _dot_of_last_axes(a, b.mT, dtype))
    work = prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * prod(a.shape[-2:]) * b.shape[-1]
    if dtype.kind in "fc" and (work <= _FEW_PRODUCTS or min(*a.shape[-2:], b.shape[-1]) <= _SHORT_SIDE):
        return _into(out, _dot_of_last_axes(expand_dims(a, -2), expand_dims(b.mT, -3), dtype))
    return _into(out, _matrix_product(a, b, dtype))


@operation(np.dot, rule=catalog.MATMUL, waits=True)
def dot(a: Any, b: Any, out: Any = None) -> ShardedArray:
    a, b = all_sharded(a, b)
    if not a.ndim or not b.ndim:
        return _into(out, a * b)
    return _into(out, matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2)))


@operation(np.tensordot, waits=True)
def tensordot(a: Any, b: Any, axes: Any = 2) -> ShardedArray:
    a, b = all_sharded(a, b)
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    matrices, kept_lengths, summed_lengths = [], [], []
    for array, given in zip((a, b), summed):
        inner = normalize_axis_tuple(given, array.ndim)
        outer = [axis for axis in range(array.ndim) if axis not in inner]
        kept_lengths += [array.shape[axis] for axis in outer]
        summed_lengths.append([array.shape[axis] for axis in inner])
        rows = prod(array.shape[axis] for axis in outer)
        matrices.append(array.transpose([*outer, *inner]).reshape(rows, prod(summed_lengths[-1])))
    if summed_lengths[0] != summed_lengths[1]:
        raise ValueError(f"shape-mismatch for sum: {summed_lengths[0]} and {summed_lengths[1]}")
    return matmul(matrices[0], matrices[1].T).reshape(kept_lengths)


@operation(np.inner, waits=True)
def inner(a: Any, b: Any) -> ShardedArray:
    a, b = all_sharded(a, b)
    return dot(a, b) if a.ndim == 0 or b.ndim <= 1 else tensordot(a, b, (-1, -1))


@operation(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> ShardedArray:
    a, b = all_sharded(a, b)
    return _into(out, a.ravel()[:, None] * b.ravel())


def _euclidean(x: ShardedArray, axes: Axes, keepdims: bool) -> Any:
    if x.dtype.kind == "c":
        norms = _euclidean(parts_of(x), (*axes, x.ndim), keepdims)
        return squeeze(norms, -1) if keepdims else norms
    dtype = mean_dtype(x.dtype)
    return np.sqrt(exact_sum("norm", terms.squares(dtype), dtype, axes, keepdims, x))


@operation(np.linalg.vector_norm)
def vector_norm(x: ShardedArray, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> ShardedArray:
    axes = checked_axes(axis, x.ndim)
    if ord is None or ord == 2:
        return _euclidean(x, axes, keepdims)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    x = abs(x) if x.dtype.kind == "c" else x.astype(mean_dtype(x.dtype), copy=False)
    if ord == 1:
        return exact_sum("norm", terms.of_floats(terms.magnitude, x.dtype), x.dtype, axes, keepdims, x)
    if ord == np.inf:
        return abs(x).max(axes, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axes, keepdims=keepdims).astype(x.dtype)
    return (abs(x) ** float(ord)).sum(axes, keepdims=keepdims) ** np.reciprocal(ord, dtype=x.dtype)


@operation(np.linalg.norm)
def norm(x: ShardedArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> ShardedArray:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) == 1 or (axis is None and ord is None):
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError("Improper number of dimensions to norm.")
    if ord in (None, "fro", "f"):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in (2, -2, "nuc"):
        raise unsupported(f"the matrix norm {ord!r}, which needs singular values,")
    if ord not in (1, -1, np.inf, -np.inf):
        raise ValueError("Invalid norm order for matrices.")
    sums = vector_norm(x, axis=axes[0 if abs(ord) == 1 else 1], keepdims=True, ord=1)
    return sums.max(axes, keepdims=keepdims, initial=0) if ord > 0 else sums.min(axes, keepdims=keepdims)


@operation(np.linalg.matrix_norm)
def matrix_norm(x: ShardedArray, *, keepdims: bool = False, ord: Any = "fro") -> ShardedArray:
    return norm(x, ord, (-2, -1), keepdims)
