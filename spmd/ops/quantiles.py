"""Medians and quantiles: distributed selection, then NumPy's own interpolation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.lineage import text_token
from ..core.operands import Opaque, token_of
from ..core.types import ArrayLike, AxisLike
from ..engine.plans import Input, Site, apply
from ..engine.reduces import Contract, Reduction, Together, checked_axes, over_axes
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_operand
from ..kernels.backend.shapes import Axes
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.order_statistics import SortedRows
from ..rules import Rule, infer
from .writing import written_to

# With more results than this, ranks trade the elements so that each result's are on one rank.
_FEW_RESULTS = 64

#: Gives the values for each row, from a look-up by place and a column with each row's number of elements.
Estimator = Callable[[Callable[[np.ndarray], np.ndarray], np.ndarray], np.ndarray]

# The plotting positions of Hyndman and Fan (1996).
_ALPHA_BETA = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_DISCRETE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": lambda n, q: np.rint(n * q) - 1,
}
_METHODS = ("linear", "midpoint", "averaged_inverted_cdf", *_ALPHA_BETA, *_DISCRETE)


def _position(method: str, n: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the quantile lies, and the weight of the element above."""
    if method in _ALPHA_BETA:
        alpha, beta = _ALPHA_BETA[method]
        position = n * q + (alpha + q * (1 - alpha - beta)) - 1
    else:
        position = n * q - 1 if method == "averaged_inverted_cdf" else (n - 1) * q
    weight = position - np.floor(position)
    if method == "midpoint":
        weight = (weight > 0) * weight.dtype.type(0.5)
    elif method == "averaged_inverted_cdf":
        weight = np.where(weight > 0, 1, weight + 0.5)
    return position, weight


def _quantile_estimator(q: np.ndarray, is_weak: bool, method: str) -> Estimator:
    if method not in _METHODS:
        raise ValueError(f"{method!r} is not a valid method. Use one of: {', '.join(_METHODS)}")
    q = q.reshape(-1)

    def estimate(at: Callable[[np.ndarray], np.ndarray], counts: np.ndarray) -> np.ndarray:
        n = counts.astype(q.dtype) if q.dtype.kind == "f" else counts
        if method in _DISCRETE or (method == "linear" and q.dtype.kind != "f"):
            return at(_DISCRETE.get(method, _DISCRETE["lower"])(n, q))
        position, weight = _position(method, n, q)
        below, above = np.split(at(np.concatenate([np.floor(position), np.floor(position) + 1], axis=1)), 2, axis=1)
        # Past an end both are that end. NumPy's weight there, which only an Inf or a zero's sign shows:
        if method not in ("midpoint", "averaged_inverted_cdf"):
            weight = np.where(position < 0, position, np.where(position >= n - 1, position + 1, weight))
        dtype, step = np.result_type(below.dtype, 1.0 if is_weak else weight.dtype), above - below
        from_below = below + step * weight.astype(dtype)
        return np.where(weight >= 0.5, above - step * (1 - weight).astype(dtype), from_below)

    return estimate


def _median_estimator(at: Callable[[np.ndarray], np.ndarray], counts: np.ndarray) -> np.ndarray:
    middle = at(np.concatenate([(counts - 1) // 2, counts // 2], axis=1))
    return np.where(counts % 2, middle[:, :1].mean(axis=1, keepdims=True), middle.mean(axis=1, keepdims=True))


def _rule(inputs: Sequence[Input], axes: Axes, keepdims: bool, *others: object) -> Rule:
    rule = over_axes("sum")(inputs, axes, keepdims)
    is_few = infer(rule, inputs[0].form.layout).output.largest_size <= _FEW_RESULTS
    return rule if is_few else rule._replace(whole=rule.reduced)


def _selecting(site: Site, axes: Axes, keepdims: bool, shape: tuple[int, ...], skips_nan: bool) -> Reduction:
    """Each result has `shape`, whose axes come first."""
    form, results = site.inputs[0].form, prod(site.output.block_shape(site.rank))
    kept, length = [each for each in range(form.ndim) if each not in axes], prod(form.shape[each] for each in axes)

    def select(combine: Combine, block: Array, estimate: Opaque[Estimator]) -> Array:
        lines = block.transpose(*kept, *axes).reshape(results, prod(block.shape[each] for each in axes))
        rows = SortedRows(lines, None if combine is alone else combine)
        counts = length - rows.nan_counts()

        def at(places: np.ndarray) -> np.ndarray:
            if not length:
                return np.full(places.shape, np.nan, np.result_type(form.dtype, 1.0))
            return rows.at(np.clip(places.astype(np.int64), 0, np.maximum(counts - 1, 0)))

        with np.errstate(all="ignore"):
            values = estimate.value(at, counts)
        if form.dtype.kind == "f" and not skips_nan:
            values[counts[:, 0] < length] = np.nan
        return site.backend.adopt(np.ascontiguousarray(values.T))

    return Reduction(Together(select, None), new_lengths=shape, is_partial=False)


_SELECT = Contract("a selection", _selecting, rule=_rule, shown_rule="selection", guarantee="device")


def _selected(
    a: ShardedArray,
    axis: AxisLike,
    out: ShardedArray | None,
    keepdims: bool,
    estimate: Opaque[Estimator],
    shape: tuple[int, ...],
    skips_nan: bool,
) -> ShardedArray:
    if a.dtype.kind == "c":
        raise unsupported("a median or quantile of complex values", "take that of `x.real`, `x.imag` or `abs(x)`")
    return written_to(out, apply(_SELECT, (checked_axes(axis, a.ndim), bool(keepdims), shape, skips_nan), a, estimate))


def _quantiles(
    scale: int,
    skips_nan: bool,
    a: ShardedArray,
    q: ArrayLike,
    axis: AxisLike,
    out: ShardedArray | None,
    method: str,
    keepdims: bool,
    weights: None,
) -> ShardedArray:
    if weights is not None:
        raise unsupported("a quantile with weights")
    given = q.gather() if type(q) is ShardedArray else np.asarray(as_plain_operand(q))
    fractions = given if scale == 1 else np.asarray(given / scale)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"{'Quantiles' if scale == 1 else 'Percentiles'} must be in the range [0, {scale}]")
    estimator = _quantile_estimator(fractions, type(q) in (int, float), method)
    estimate = Opaque(estimator, (text_token(method), token_of(fractions)))
    return _selected(a, axis, out, keepdims, estimate, given.shape, skips_nan)


@operation(np.quantile, runs=_SELECT, waits=True)
def quantile(
    a: ShardedArray,
    q: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> ShardedArray:
    """NumPy's interpolation between exact order statistics, which the ranks select without gathering the array.

    Parameters
    ----------
    a, q, axis, out, method, keepdims
        As in `numpy.quantile`.
    overwrite_input
        Has no effect: `a` is never changed.
    weights
        Not supported.

    Examples
    --------
    >>> spmd.print(np.quantile(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), [0.25, 0.875]))
    [1.  4.5]
    """
    return _quantiles(1, False, a, q, axis, out, method, keepdims, weights)


@operation(np.nanquantile, runs=_SELECT, waits=True)
def nanquantile(
    a: ShardedArray,
    q: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> ShardedArray:
    """The quantiles of the elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, q, axis, out, method, keepdims
        As in `numpy.nanquantile`.
    overwrite_input
        Has no effect: `a` is never changed.
    weights
        Not supported.

    Examples
    --------
    >>> spmd.print(np.nanquantile(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), 0.25, axis=1))
    [3.25 2.  ]
    """
    return _quantiles(1, True, a, q, axis, out, method, keepdims, weights)


@operation(np.percentile, runs=_SELECT, waits=True)
def percentile(
    a: ShardedArray,
    q: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> ShardedArray:
    """The quantiles at `q / 100`, which the ranks select without gathering the array.

    Parameters
    ----------
    a, q, axis, out, method, keepdims
        As in `numpy.percentile`.
    overwrite_input
        Has no effect: `a` is never changed.
    weights
        Not supported.

    Examples
    --------
    >>> spmd.print(np.percentile(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 90, method="lower"))
    4.0
    """
    return _quantiles(100, False, a, q, axis, out, method, keepdims, weights)


@operation(np.nanpercentile, runs=_SELECT, waits=True)
def nanpercentile(
    a: ShardedArray,
    q: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> ShardedArray:
    """The percentiles of the elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, q, axis, out, method, keepdims
        As in `numpy.nanpercentile`.
    overwrite_input
        Has no effect: `a` is never changed.
    weights
        Not supported.

    Examples
    --------
    >>> spmd.print(np.nanpercentile(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), [25, 75]))
    [2.5  4.25]
    """
    return _quantiles(100, True, a, q, axis, out, method, keepdims, weights)


@operation(np.median, runs=_SELECT, waits=True)
def median(
    a: ShardedArray,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> ShardedArray:
    """The middle element, or the mean of the middle two, which the ranks select without gathering the array.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.median`.
    overwrite_input
        Has no effect: `a` is never changed.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.median(x), np.median(x, axis=1))
    3.5 [3. 5.]
    """
    return _selected(a, axis, out, keepdims, Opaque(_median_estimator), (), skips_nan=False)


@operation(np.nanmedian, runs=_SELECT, waits=True)
def nanmedian(
    a: ShardedArray,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> ShardedArray:
    """The median of the elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.nanmedian`.
    overwrite_input
        Has no effect: `a` is never changed.

    Examples
    --------
    >>> spmd.print(np.nanmedian(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [3.5 3. ]
    """
    return _selected(a, axis, out, keepdims, Opaque(_median_estimator), (), skips_nan=True)
