"""Medians and quantiles: distributed selection, then NumPy's own interpolation."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.pending import sharing_ranks
from ..engine.moves import layout_of, moved
from ..engine.reduces import checked_axes, combine_among
from ..engine.specs import operation
from ..kernels.backend.devices import as_plain_operand, to_module
from ..kernels.reduce.order_statistics import SortedRows
from ..rules import catalog, infer
from .ufuncs import written_to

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
_DISCRETE: dict[str, Callable[[Any, Any], Any]] = {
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


def _selected(
    a: ShardedArray, axis: Any, out: Any, keepdims: bool, estimate: Estimator, shape: tuple[int, ...], skips_nan: bool
) -> ShardedArray:
    """Each result has `shape`, whose axes come first."""
    if a.dtype.kind == "c":
        raise unsupported("a median or quantile of complex values", "take that of `x.real`, `x.imag` or `abs(x)`")
    mesh, axes = a._mesh, checked_axes(axis, a.ndim)
    kept, length = [each for each in range(a.ndim) if each not in axes], prod(a.shape[each] for each in axes)
    rule = catalog.reduction("sum", (a.ndim,), axes, keepdims)
    few = prod(infer(rule, layout_of(a)).output.largest_block) <= _FEW_RESULTS
    (source,), output = infer(rule if few else rule._replace(whole=rule.reduced), a._layout)
    block, ranks = moved(a, source)._block, sharing_ranks(output, mesh.rank)
    results = prod(output.block_shape(mesh.rank))
    call = f"a selection of {shape} over axes {axes} of {a.dtype} in {source}"
    rows = SortedRows(
        block.transpose(*kept, *axes).reshape(results, prod(block.shape[each] for each in axes)),
        combine_among(mesh, call, ranks) if len(ranks) > 1 else None,
    )
    counts = length - rows.nan_counts()

    def at(places: np.ndarray) -> np.ndarray:
        if not length:
            return np.full(places.shape, np.nan, np.result_type(a.dtype, 1.0))
        return rows.at(np.clip(places.astype(np.int64), 0, np.maximum(counts - 1, 0)))

    with np.errstate(all="ignore"):
        values = estimate(at, counts)
    if a.dtype.kind == "f" and not skips_nan:
        values[counts[:, 0] < length] = np.nan
    layout = output.resolved().with_axes([*[None] * len(shape), *range(len(output.shape))])
    layout = layout.with_cuts({axis: (0, count) for axis, count in enumerate(shape)})
    block = np.ascontiguousarray(values.T).reshape(layout.block_shape(mesh.rank))
    return written_to(out, ShardedArray(mesh, layout, to_module(block, mesh._xp)))


def _quantiles(
    scale: int, skips_nan: bool, a: ShardedArray, q: Any, axis: Any = None, out: Any = None,
    overwrite_input: bool = False, method: str = "linear", keepdims: bool = False, *, weights: Any = None,
) -> ShardedArray:  # fmt: skip
    if weights is not None:
        raise unsupported("a quantile with weights")
    given = q.gather() if type(q) is ShardedArray else np.asarray(as_plain_operand(q))
    fractions = given if scale == 1 else np.asarray(given / scale)
    if not ((fractions >= 0) & (fractions <= 1)).all():
        raise ValueError(f"{'Quantiles' if scale == 1 else 'Percentiles'} must be in the range [0, {scale}]")
    estimate = _quantile_estimator(fractions, type(q) in (int, float), method)
    return _selected(a, axis, out, keepdims, estimate, given.shape, skips_nan)


@operation(np.quantile, rule="selection", waits=True)
def quantile(*arguments: Any, **options: Any) -> ShardedArray:
    return _quantiles(1, False, *arguments, **options)


@operation(np.nanquantile, rule="selection", waits=True)
def nanquantile(*arguments: Any, **options: Any) -> ShardedArray:
    return _quantiles(1, True, *arguments, **options)


@operation(np.percentile, rule="selection", waits=True)
def percentile(*arguments: Any, **options: Any) -> ShardedArray:
    return _quantiles(100, False, *arguments, **options)


@operation(np.nanpercentile, rule="selection", waits=True)
def nanpercentile(*arguments: Any, **options: Any) -> ShardedArray:
    return _quantiles(100, True, *arguments, **options)


@operation(np.median, rule="selection", waits=True)
def median(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return _selected(a, axis, out, keepdims, _median_estimator, (), skips_nan=False)


@operation(np.nanmedian, rule="selection", waits=True)
def nanmedian(a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    return _selected(a, axis, out, keepdims, _median_estimator, (), skips_nan=True)
