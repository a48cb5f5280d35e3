"""Variances and weighted means, as short formulas over exact sums."""

from __future__ import annotations

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..core.array import ShardedArray
from ..core.operands import all_sharded, as_sharded
from ..core.pending import resolve_together
from ..core.types import ArrayLike, AxisLike, DTypeLike
from ..engine.reduces import checked_axes
from ..engine.specs import operation
from ..kernels.reduce import terms
from .axes import expand_dims, parts_of, squeeze
from .creation import full_like
from .elementwise import where as choose
from .products import contract
from .reductions import NUMBERS, counted, mean_dtype, nanmean, numbers_in, result_dtype, sum_, with_mask
from .reductions import mean as mean_of
from .summing import exact_sum, sum_of
from .ufuncs import ufunc_
from .writing import written_to

_DEVIATIONS = sum_of("var", lambda dtype: terms.of_floats(terms.squared_deviation, dtype, 2, narrow=False))
_DEVIATIONS_OF_NUMBERS = sum_of(
    "nanvar", lambda dtype: terms.of_floats(terms.squared_deviation_unless_nan, dtype, 2, narrow=False)
)
_WEIGHTED_NUMBERS = sum_of("nanaverage", terms.products_unless_nan)
_WEIGHTS_OF_NUMBERS = sum_of("the weights' sum", lambda dtype: terms.of_floats(terms.weight_unless_nan, dtype, 2))


def _variance(
    a: ArrayLike,
    axis: AxisLike,
    dtype: DTypeLike | None,
    out: ShardedArray | None,
    ddof: float,
    keepdims: bool,
    skips_nan: bool,
    where: ArrayLike,
    mean: ArrayLike | None,
    correction: float | None,
) -> ShardedArray:
    """The exact sum of `(a - mean)**2`, each rounded as NumPy rounds it, over `n - ddof`."""
    if correction is not None and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously.")
    ddof = ddof if correction is None else correction
    a, mask = with_mask(a, where)
    axes, asked = checked_axes(axis, a.ndim), result_dtype(mean_dtype(a.dtype), dtype, out)
    if asked.kind not in "fc":
        raise TypeError(f"a variance needs a float dtype, not {asked}")
    has_nan = a.dtype.kind in "fc"
    a = a.astype(np.result_type(mean_dtype(a.dtype), asked), copy=False)
    working = terms.loaded_as(a.dtype)
    fused = skips_nan and mask is True and a.dtype.kind == "f"
    mask = numbers_in(a, mask) if skips_nan else mask
    count = counted(a, mask, axes, keepdims)
    if mean is not None:
        centre = as_sharded(a.mesh, mean).astype(working, copy=False)
    elif fused:
        counts = count if keepdims or isinstance(count, int) else expand_dims(count, axes)
        centre = exact_sum(NUMBERS, a.dtype, working, axes, True, a, divisor=counts)
    else:
        centre = mean_of(a, axes, working, keepdims=True, where=mask)
    if mask is not True and not fused:
        a = choose(mask, a, centre)
    is_whole = float(ddof).is_integer()
    freedom = count - (int(ddof) if is_whole else ddof)
    # With no freedom left NumPy divides by zero, which gives Inf, but its `nanvar` of floats gives NaN.
    may_be_infinite = ddof > 0 and not (skips_nan and has_nan) and (type(count) is ShardedArray or freedom <= 0)
    divisor: int | ShardedArray | None = freedom if is_whole else None  # type: ignore[assignment]
    if is_whole and may_be_infinite:
        divisor = ufunc_(np.maximum, freedom, 1) if type(count) is ShardedArray else 1
    summing = _DEVIATIONS_OF_NUMBERS if fused else _DEVIATIONS
    source, real = np.finfo(working).dtype, np.finfo(asked).dtype
    if a.dtype.kind == "c":
        divisor = expand_dims(divisor, a.ndim) if keepdims and type(divisor) is ShardedArray else divisor
        total = exact_sum(
            summing, source, real, (*axes, a.ndim), keepdims, parts_of(a), parts_of(centre), divisor=divisor
        )
        total = squeeze(total, -1) if keepdims else total
    else:
        total = exact_sum(summing, source, real, axes, keepdims, a, centre, divisor=divisor)
    if is_whole and not may_be_infinite:
        return total
    kept = 1 if is_whole else freedom
    with np.errstate(all="ignore"):
        return (total / np.where(freedom > 0, kept, 0.0 if may_be_infinite else np.nan)).astype(real)


@operation(np.var, guarantee="device", method="var")
def var(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> ShardedArray:
    """The exact sum of `(a - mean)**2`, each rounded as in NumPy, divided by `n - ddof` and rounded once.

    Parameters
    ----------
    a, axis, dtype, out, ddof, keepdims, where, mean, correction
        As in `numpy.var`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.var(axis=0), np.var(x, axis=0, ddof=1))
    [1.   4.   6.25] [ 2.   8.  12.5]
    """
    return written_to(out, _variance(a, axis, dtype, out, ddof, keepdims, False, where, mean, correction))


@operation(np.nanvar, guarantee="device")
def nanvar(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> ShardedArray:
    """The variance of the elements that are not NaN, from an exact sum.

    Parameters
    ----------
    a, axis, dtype, out, ddof, keepdims, where, mean, correction
        As in `numpy.nanvar`.

    Examples
    --------
    >>> spmd.print(np.nanvar(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [0.25 4.  ]
    """
    return written_to(out, _variance(a, axis, dtype, out, ddof, keepdims, True, where, mean, correction))


@operation(np.std, guarantee="device", method="std")
def std(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> ShardedArray:
    """The square root of the variance, which comes from an exact sum.

    Parameters
    ----------
    a, axis, dtype, out, ddof, keepdims, where, mean, correction
        As in `numpy.std`.

    Examples
    --------
    >>> spmd.print(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]).std(axis=0))
    [1.  2.  2.5]
    """
    return written_to(
        out, ufunc_(np.sqrt, _variance(a, axis, dtype, out, ddof, keepdims, False, where, mean, correction))
    )


@operation(np.nanstd, guarantee="device")
def nanstd(
    a: ArrayLike,
    axis: AxisLike = None,
    dtype: DTypeLike | None = None,
    out: ShardedArray | None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
    mean: ArrayLike | None = None,
    correction: float | None = None,
) -> ShardedArray:
    """The standard deviation of the elements that are not NaN, from an exact sum.

    Parameters
    ----------
    a, axis, dtype, out, ddof, keepdims, where, mean, correction
        As in `numpy.nanstd`.

    Examples
    --------
    >>> spmd.print(np.nanstd(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [0.5 2. ]
    """
    return written_to(
        out, ufunc_(np.sqrt, _variance(a, axis, dtype, out, ddof, keepdims, True, where, mean, correction))
    )


def _aligned_weights(a: ShardedArray, weights: ShardedArray, axis: AxisLike) -> ShardedArray:
    """Weights along `axis` alone, with a's number of axes."""
    if axis is None:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    axes = normalize_axis_tuple(axis, a.ndim)
    if weights.shape != tuple(a.shape[each] for each in axes):
        raise ValueError("Shape of weights must be consistent with shape of a along specified axis.")
    return expand_dims(
        weights.transpose(np.argsort(axes).tolist()), [each for each in range(a.ndim) if each not in axes]
    )


def _average_dtype(a: ShardedArray, weights: ShardedArray) -> np.dtype:
    return np.result_type(mean_dtype(a.dtype), weights.dtype)


@operation(np.average, guarantee="device", waits=True)
def average(
    a: ArrayLike,
    axis: AxisLike = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> ShardedArray | tuple[ShardedArray, ShardedArray]:
    """`sum(a * weights) / sum(weights)`: both sums are exact and rounded once, then divided.

    Parameters
    ----------
    a, axis, weights, returned, keepdims
        As in `numpy.average`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.average(x, axis=1, weights=[2, 1, 1]))
    [2.75 4.  ]
    """
    if weights is None:
        result = mean_of(a, axis, keepdims=keepdims)
        if not returned:
            return result
        (a,) = all_sharded(a)
        return result, full_like(result, counted(a, True, checked_axes(axis, a.ndim), keepdims))
    a, weights = all_sharded(a, weights)
    if weights.shape != a.shape:
        weights = _aligned_weights(a, weights, axis)
    axes, dtype = checked_axes(axis, a.ndim), _average_dtype(a, weights)
    weighted, total = contract(a, weights, axes, keepdims, dtype), sum_(weights, axes, dtype, None, keepdims)
    resolve_together([weighted, total])
    if not total.all():
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    result = weighted / total
    return (result, full_like(result, total)) if returned else result


@operation(guarantee="device")
def nanaverage(
    a: ArrayLike, axis: AxisLike = None, weights: ArrayLike | None = None, *, keepdims: bool = False
) -> ShardedArray:
    """A weighted mean of the elements of `a` that are not NaN, from exact sums. Where there are none it gives NaN.

    Parameters
    ----------
    a, axis, keepdims
        As in `numpy.average`.
    weights
        They broadcast against `a`, or have the shape of `axis` alone as in `numpy.average`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]])
    >>> spmd.print(spmd.nanaverage(x, axis=1, weights=[3, 1, 1]))
    [3.25 2.  ]
    """
    if weights is None:
        return nanmean(all_sharded(a)[0], axis, keepdims=keepdims)
    a, weights = all_sharded(a, weights)
    axes, dtype = checked_axes(axis, a.ndim), _average_dtype(a, weights)
    if axis is not None and weights.ndim == len(axes) < a.ndim:
        weights = _aligned_weights(a, weights, axis)
    if np.broadcast_shapes(a.shape, weights.shape) != a.shape:
        raise ValueError(f"weights of shape {weights.shape} do not broadcast to shape {a.shape}")
    if dtype.kind == "c":
        a, weights = (choose(a == a, each, 0) for each in (a, weights))
        weighted = contract(a, weights, axes, keepdims, dtype)
        return weighted / sum_(weights, axes, dtype, None, keepdims)
    weighted = exact_sum(_WEIGHTED_NUMBERS, dtype, dtype, axes, keepdims, a, weights)
    return weighted / exact_sum(_WEIGHTS_OF_NUMBERS, dtype, dtype, axes, keepdims, a, weights)


@operation(guarantee="device")
def reduction_grad(
    op: str, x: ShardedArray, out_grad: ArrayLike, axis: AxisLike = None, keepdims: bool = False
) -> ShardedArray:
    """The gradient of `x.sum`, `x.mean`, `x.max` or `x.min`, in x's layout. Equal extremes share theirs evenly.

    Parameters
    ----------
    op
        `"sum"`, `"mean"`, `"max"` or `"min"`.
    x
        The array that was reduced.
    out_grad
        The gradient with respect to the result: a number, or an array of the result's shape.
    axis, keepdims
        As they were given to the reduction.

    Examples
    --------
    >>> spmd.print(spmd.reduction_grad("min", spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 1.0))
    [0.  0.5 0.  0.5 0. ]
    """
    if op not in ("sum", "mean", "max", "min"):
        raise ValueError(f"op must be 'sum', 'mean', 'max' or 'min', not {op!r}")
    x, gradient = all_sharded(x, out_grad)
    axes = checked_axes(axis, x.ndim)
    shape = tuple(1 if each in axes else n for each, n in enumerate(x.shape) if keepdims or each not in axes)
    if gradient.ndim and gradient.shape != shape:
        raise ValueError(f"out_grad has shape {gradient.shape}, but the result of {op} has shape {shape}")
    dtype = (
        mean_dtype(x.dtype) if type(out_grad) in (int, float) else np.result_type(mean_dtype(x.dtype), gradient.dtype)
    )
    gradient = gradient.astype(dtype, copy=False)
    gradient = expand_dims(gradient, axes) if gradient.ndim and not keepdims else gradient
    if op == "mean":
        gradient = gradient / counted(x, True, axes, True)
    elif op != "sum":
        is_extreme = (x == getattr(x, op)(axes, keepdims=True)) | (x != x)
        gradient = choose(is_extreme, gradient / is_extreme.sum(axes, keepdims=True).astype(dtype), 0)
    return full_like(x, gradient, dtype)
