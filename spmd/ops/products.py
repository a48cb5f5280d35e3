"""Dot products, norms and matrix products: exact from the products upward, and rounded once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import all_sharded, form_of, in_order
from ..core.types import ArrayLike, AxisLike, DTypeLike
from ..engine.plans import Site, apply_to_two
from ..engine.reduces import Contract, Reduction, Together, checked_axes
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_complex, as_real
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..kernels.linalg.dots import MatrixDots, suits_dots
from ..kernels.linalg.matmul import exact_matmul
from ..kernels.loops.casts import contiguous
from ..kernels.loops.states import Combine
from ..kernels.math.ufuncs import block_function
from ..kernels.reduce import terms
from ..kernels.reduce.sums import ExactSum
from ..rules import Rule, catalog, parse
from .axes import expand_dims, from_parts, moveaxis, parts_of, squeeze
from .reductions import mean_dtype, sum_
from .shaping import flattened, reshaped
from .summing import exact_sum, sum_of
from .ufuncs import ufunc_
from .writing import written_to

_PRODUCTS, _SQUARES = sum_of("dot", terms.products), sum_of("norm", terms.squares)
_MAGNITUDES = sum_of("the 1-norm", lambda dtype: terms.of_floats(terms.magnitude, dtype))
#: By whether the first operand is conjugated: the real and the imaginary part.
_COMPLEX_PRODUCTS = {
    conjugate: [
        sum_of(
            f"the {part} part of {name}", partial(terms.complex_products, imaginary=part != "real", conjugate=conjugate)
        )
        for part in ("real", "imaginary")
    ]
    for name, conjugate in (("dot", False), ("vdot", True))
}


def contract(
    a: ShardedArray, b: ShardedArray, axes: Axes, keepdims: bool, dtype: np.dtype, conjugate: bool = False
) -> ShardedArray:
    """The sum of `a * b`, or of `conj(a) * b`, over axes of their common shape."""
    if dtype.kind in "biu":
        return sum_(ufunc_(np.multiply, a, b, dtype=dtype), axes, dtype, keepdims=keepdims)
    if dtype.kind == "f":
        return exact_sum(_PRODUCTS, dtype, dtype, axes, keepdims, a, b)
    real = np.finfo(dtype).dtype
    return from_parts(*(exact_sum(part, dtype, real, axes, keepdims, a, b) for part in _COMPLEX_PRODUCTS[conjugate]))


def _into(out: ShardedArray | None, product: ShardedArray) -> ShardedArray:
    return written_to(out, product, "same_kind")


def _operands(a: ArrayLike, b: ArrayLike, dtype: DTypeLike | None) -> tuple[ShardedArray, ShardedArray, np.dtype]:
    if type(a) is not ShardedArray or type(b) is not ShardedArray:
        a, b = all_sharded(a, b)
    if dtype is None:
        first, second = a.dtype, b.dtype
        return a, b, first if first is second else np.promote_types(first, second)
    dtype = checked_dtype(dtype)
    return a.astype(dtype, casting="same_kind", copy=False), b.astype(dtype, casting="same_kind", copy=False), dtype


def _check_depths(name: str, a: ShardedArray | Form, b: ShardedArray | Form, b_axis: int) -> None:
    if not a.ndim or not b.ndim:
        raise ValueError(f"{name} needs operands with at least one axis, not shapes {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[b_axis]:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} are not aligned: {a.shape[-1]} != {b.shape[b_axis]}")


def _dot_of_last_axes(a: ShardedArray, b: ShardedArray, dtype: np.dtype, conjugate: bool = False) -> ShardedArray:
    return contract(a, b, (max(a.ndim, b.ndim) - 1,), False, dtype, conjugate)


@operation(np.vecdot, np.linalg.vecdot, runs=_PRODUCTS)
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    axis: int = -1,
    out: ShardedArray | None = None,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
) -> ShardedArray:
    """Dot products along an axis, with `x1` conjugated. Each is exact and rounded once.

    Parameters
    ----------
    x1, x2, axis, out, dtype, keepdims
        As in `numpy.vecdot`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.linalg.vecdot(x, x))
    [ 26. 107.]
    """
    a, b, dtype = _operands(x1, x2, dtype)
    a, b = (moveaxis(each, axis, -1) if axis != -1 else each for each in (a, b))
    _check_depths("vecdot", a, b, -1)
    result = _dot_of_last_axes(a, b, dtype, conjugate=True)
    return _into(out, expand_dims(result, axis) if keepdims else result)


@operation(np.vdot, runs=_PRODUCTS)
def vdot(a: ArrayLike, b: ArrayLike) -> ShardedArray:
    """The dot product of all elements, with `a` conjugated. It is exact and rounded once.

    Parameters
    ----------
    a, b
        As in `numpy.vdot`.

    Examples
    --------
    >>> x, z = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), spmd.distribute([1 + 2j, 3 - 4j, 5j])
    >>> spmd.print(np.vdot(x, x), np.vdot(z, x[0]))
    133.0 (6-22j)
    """
    a, b, dtype = _operands(a, b, None)
    if a.size != b.size:
        raise ValueError(f"vdot needs operands of one size, not of shapes {a.shape} and {b.shape}")
    b = reshaped(b, a.shape)
    return contract(a, b, tuple(range(a.ndim)), False, dtype, conjugate=True)


def real_rows(site: Site, left: Array, right: Array, dtype: np.dtype) -> tuple[Array, Array]:
    """The blocks of matrices `a` and `b` as real ones with equal batch axes, `a` and `b.mT`.

    For a complex product, the real one has each entry's two parts side by side.
    """
    xp, right = site.backend.xp, right.swapaxes(-1, -2)
    if dtype.kind == "c":
        left, right = contiguous(left, dtype), as_real(contiguous(right, dtype))
        conjugated = block_function(np.conjugate, (dtype, dtype), site.backend.name, True)(as_complex(right))
        rows = xp.stack([conjugated, as_complex(xp.ascontiguousarray(right[..., ::-1]))], -2)
        left = as_real(left).reshape(*left.shape[:-1], 2 * left.shape[-1])
        right = as_real(rows).reshape(*right.shape[:-3], 2 * right.shape[-3], left.shape[-1])
    elif dtype.kind == "f":
        left, right = (each if each.dtype == dtype else contiguous(each, dtype) for each in (left, right))
    batch = site.output.block_shape(site.rank)[:-2]
    return xp.broadcast_to(left, batch + left.shape[-2:]), xp.broadcast_to(right, batch + right.shape[-2:])


def _on_blas(site: Site, dtype: np.dtype, combine: Combine, left: Array, right: Array) -> Array:
    left, right = real_rows(site, left, right, dtype)
    if dtype.kind in "biu":
        own = site.backend.xp.matmul(left.astype(dtype, copy=False), right.astype(dtype, copy=False).swapaxes(-1, -2))
        return combine(own.reshape(-1), lambda parts: parts.sum(0, dtype))
    depth = site.layouts[0].largest_block[-1] * (2 if dtype.kind == "c" else 1)
    block = exact_matmul(left, right, np.finfo(dtype).dtype, depth, combine)
    return as_complex(block.reshape(*site.output.block_shape(site.rank), 2)) if dtype.kind == "c" else block


def _with_a_vector(site: Site, dtype: np.dtype) -> Reduction:
    a, b = (each.form for each in site.inputs)
    if b.ndim == 1:
        return Reduction(ExactSum(terms.products(dtype), dtype, (a.ndim - 1,)))
    dots = ExactSum(terms.products(dtype), dtype, (b.ndim - 2,))
    return Reduction(dots, lambda blocks: (dots, [blocks[1], blocks[0][:, None]]))


def _multiplying(site: Site, dtype: np.dtype) -> Reduction:
    a, b = (each.form for each in site.inputs)
    if a.ndim == 1 or b.ndim == 1:
        return _with_a_vector(site, dtype)
    if dtype.kind != "f" or not suits_dots(a.shape, b.shape, dtype, site.backend):
        return Reduction(Together(partial(_on_blas, site, dtype), dtype))
    dots = MatrixDots(dtype, len(site.output.shape))
    if a.dtype == b.dtype == dtype:
        return Reduction(dots)
    return Reduction(dots, lambda blocks: (dots, [contiguous(each, dtype) for each in blocks]))


def matmul_rule(a: ShardedArray | Form, b: ShardedArray | Form) -> Rule:
    _check_depths("matmul", a, b, -min(b.ndim, 2))
    if b.ndim == 1:
        return parse("...k,k->... sum(k)")
    return parse("k,...kj->...j sum(k)") if a.ndim == 1 else catalog.MATMUL


_MATMUL = Contract(
    "matmul",
    _multiplying,
    rule=lambda inputs, dtype: matmul_rule(inputs[0].form, inputs[1].form),
    shown_rule=catalog.MATMUL,
    guarantee="device",
)


@operation(np.matmul, np.linalg.matmul, runs=_MATMUL, waits=True)
def matmul(
    x1: ArrayLike, x2: ArrayLike, *, out: ShardedArray | None = None, dtype: DTypeLike | None = None
) -> ShardedArray:
    """The matrix product, `x1 @ x2`. Each entry is the exact sum of exact products, rounded once.

    Parameters
    ----------
    x1, x2, out, dtype
        As in `numpy.matmul`.

    Examples
    --------
    >>> a = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(a @ a.T)
    [[ 26.  44.]
     [ 44. 107.]]
    >>> spmd.print(np.linalg.matmul(a, spmd.distribute([1.0, 0.0, 2.0])))
    [11. 19.]
    """
    a, b, dtype = _operands(x1, x2, dtype)
    if dtype.kind != "f":
        matmul_rule(a, b)
        if b.ndim == 1:
            return _into(out, _dot_of_last_axes(a, b, dtype))
        if a.ndim == 1:
            return _into(out, _dot_of_last_axes(a, b.mT, dtype))
        if dtype.kind == "c" and suits_dots(a.shape, b.shape, dtype, form_of(a).backend):
            return _into(out, in_order(_dot_of_last_axes(expand_dims(a, -2), expand_dims(b.mT, -3), dtype), None))
    product = apply_to_two(_MATMUL, (dtype,), a, b)
    return product if out is None else _into(out, product)


@operation(np.dot, runs=_MATMUL, method="dot", waits=True)
def dot(a: ArrayLike, b: ArrayLike, out: ShardedArray | None = None) -> ShardedArray:
    """NumPy's `dot`, in which each entry is the exact sum of exact products, rounded once.

    Parameters
    ----------
    a, b, out
        As in `numpy.dot`.

    Examples
    --------
    >>> a = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(a.dot(spmd.distribute([1.0, 0.0, 2.0])))
    [11. 19.]
    """
    a, b = all_sharded(a, b)
    if not a.ndim or not b.ndim:
        return _into(out, a * b)
    return _into(out, matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2)))


@operation(np.tensordot, runs=_MATMUL, waits=True)
def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[int | Sequence[int]] = 2) -> ShardedArray:
    """Sums of products over pairs of axes, as one exact matrix product.

    Parameters
    ----------
    a, b, axes
        As in `numpy.tensordot`.

    Examples
    --------
    >>> a = spmd.distribute(np.arange(12.0).reshape(2, 3, 2))
    >>> spmd.print(np.tensordot(a, spmd.distribute(np.ones((3, 2)))))
    [15. 51.]
    """
    a, b = all_sharded(a, b)
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    matrices, kept_lengths, summed_lengths = [], [], []
    for array, given in zip((a, b), summed):
        inner = normalize_axis_tuple(given, array.ndim)
        outer = [axis for axis in range(array.ndim) if axis not in inner]
        kept_lengths += [array.shape[axis] for axis in outer]
        summed_lengths.append([array.shape[axis] for axis in inner])
        rows = prod(array.shape[axis] for axis in outer)
        matrices.append(reshaped(array.transpose([*outer, *inner]), (rows, prod(summed_lengths[-1]))))
    if summed_lengths[0] != summed_lengths[1]:
        raise ValueError(f"shape-mismatch for sum: {summed_lengths[0]} and {summed_lengths[1]}")
    return in_order(reshaped(matmul(matrices[0], matrices[1].T), tuple(kept_lengths)), None)


@operation(np.inner, runs=_MATMUL, waits=True)
def inner(a: ArrayLike, b: ArrayLike) -> ShardedArray:
    """Sums of products over the last axes of both operands, each exact and rounded once.

    Parameters
    ----------
    a, b
        As in `numpy.inner`.

    Examples
    --------
    >>> a = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.inner(a, a))
    [[ 26.  44.]
     [ 44. 107.]]
    """
    a, b = all_sharded(a, b)
    return dot(a, b) if a.ndim == 0 or b.ndim <= 1 else tensordot(a, b, (-1, -1))


@operation(np.outer, guarantee="device")
def outer(a: ArrayLike, b: ArrayLike, out: ShardedArray | None = None) -> ShardedArray:
    """The product of each element of `a` with each element of `b`.

    Parameters
    ----------
    a, b, out
        As in `numpy.outer`.

    Examples
    --------
    >>> spmd.print(np.outer(spmd.distribute([1.0, 2.0]), spmd.distribute([3.0, 4.0, 5.0])))
    [[ 3.  4.  5.]
     [ 6.  8. 10.]]
    """
    a, b = all_sharded(a, b)
    return _into(out, flattened(a)[:, None] * flattened(b))


def _euclidean(x: ShardedArray, axes: Axes, keepdims: bool) -> ShardedArray:
    if x.dtype.kind == "c":
        norms = _euclidean(parts_of(x), (*axes, x.ndim), keepdims)
        return squeeze(norms, -1) if keepdims else norms
    dtype = mean_dtype(x.dtype)
    return ufunc_(np.sqrt, exact_sum(_SQUARES, dtype, dtype, axes, keepdims, x))


@operation(np.linalg.vector_norm, guarantee="device")
def vector_norm(
    x: ShardedArray, *, axis: AxisLike = None, keepdims: bool = False, ord: float | str | None = 2
) -> ShardedArray:
    """A norm over any axes. That of order 2 is the root of the exact sum of squares, which is rounded once.

    Parameters
    ----------
    x, axis, keepdims, ord
        As in `numpy.linalg.vector_norm`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 4.0], [5.0, -12.0]])
    >>> spmd.print(np.linalg.vector_norm(x, axis=1))
    [ 5. 13.]
    """
    axes = checked_axes(axis, x.ndim)
    if ord is None or ord == 2:
        return _euclidean(x, axes, keepdims)
    if isinstance(ord, str):
        raise ValueError(f"Invalid norm order '{ord}' for vectors")
    x = abs(x) if x.dtype.kind == "c" else x.astype(mean_dtype(x.dtype), copy=False)
    if ord == 1:
        return exact_sum(_MAGNITUDES, x.dtype, x.dtype, axes, keepdims, x)
    if ord == np.inf:
        return abs(x).max(axes, keepdims=keepdims, initial=0)
    if ord == -np.inf:
        return abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axes, keepdims=keepdims).astype(x.dtype)
    return (abs(x) ** float(ord)).sum(axes, keepdims=keepdims) ** np.reciprocal(ord, dtype=x.dtype)


@operation(np.linalg.norm, guarantee="device")
def norm(
    x: ShardedArray, ord: float | str | None = None, axis: AxisLike = None, keepdims: bool = False
) -> ShardedArray:
    """A vector or matrix norm, from exact sums.

    Parameters
    ----------
    x, axis, keepdims
        As in `numpy.linalg.norm`.
    ord
        As in `numpy.linalg.norm`, but for matrices not 2, -2 or `"nuc"`, which need singular values.

    Examples
    --------
    >>> x = spmd.distribute([[1.0, -2.0], [2.0, 4.0]])
    >>> spmd.print(np.linalg.norm(x), np.linalg.norm(x, 1, axis=0))
    5.0 [3. 6.]
    """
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


@operation(np.linalg.matrix_norm, guarantee="device")
def matrix_norm(x: ShardedArray, *, keepdims: bool = False, ord: float | str = "fro") -> ShardedArray:
    """The norm of each matrix in the last two axes, from exact sums.

    Parameters
    ----------
    x, keepdims
        As in `numpy.linalg.matrix_norm`.
    ord
        `"fro"`, 1, -1, `inf` or `-inf`. The others need singular values.

    Examples
    --------
    >>> x = spmd.distribute([[1.0, -2.0], [2.0, 4.0]])
    >>> spmd.print(np.linalg.matrix_norm(x), np.linalg.matrix_norm(x, ord=np.inf))
    5.0 6.0
    """
    return norm(x, ord, (-2, -1), keepdims)
