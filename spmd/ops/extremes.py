"""Maxima and minima, and where they are."""

from __future__ import annotations

from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import as_element, form_of
from ..core.types import ArrayLike, AxisLike, Scalar
from ..engine.maps import Local, Map
from ..engine.plans import Site, apply
from ..engine.reduces import Contract, Reduce, Reduction, Together, checked_axes, over_axes
from ..engine.specs import operation
from ..kernels.backend.devices import Array
from ..kernels.backend.shapes import Axes
from ..kernels.loops.states import Combine
from ..kernels.reduce.dispatch import reducer_for
from ..kernels.reduce.extremes import Extreme, arg_extreme
from ..kernels.reduce.reducer import Reducer
from ..rules import Layout
from .axes import from_parts
from .creation import full_like
from .elementwise import where as choose
from .reductions import with_mask
from .ufuncs import ufunc_
from .writing import written_to


def _finding(op: str) -> Reduce:
    def reducer(dtype: np.dtype, axes: Axes, skips_nan: bool) -> Reducer:
        if skips_nan and dtype.kind == "f":
            return Extreme(dtype, axes, op == "max", skips_nan)
        return reducer_for(op, dtype, dtype, axes)

    return Reduce(op, reducer, op=op, guarantee="device")


_EXTREMES = {"max": _finding("max"), "min": _finding("min")}


def _complex_extreme(op: str, a: ShardedArray, axes: Axes, keepdims: bool) -> ShardedArray:
    """By the real part, then the imaginary one."""
    has_nan = ufunc_(np.isnan, a)
    real = choose(has_nan, np.nan, a.real)
    is_best = (real == _extreme(op, real, axes, None, True)) | has_nan
    imag = choose(is_best, choose(has_nan, np.nan, a.imag), -np.inf if op == "max" else np.inf)
    return from_parts(_extreme(op, real, axes, None, keepdims), _extreme(op, imag, axes, None, keepdims))


def _extreme(
    op: str,
    a: ArrayLike,
    axis: AxisLike,
    out: ShardedArray | None,
    keepdims: bool,
    initial: Scalar | None = None,
    where: ArrayLike = True,
    skips_nan: bool = False,
) -> ShardedArray:
    a, mask = with_mask(a, where)
    axes, is_complex = checked_axes(axis, a.ndim), a.dtype.kind == "c"
    is_empty = 0 in a.shape and not all(a.shape[axis] for axis in axes)
    if initial is None and is_empty:
        raise ValueError(f"zero-size array to reduction operation {op}imum which has no identity")
    if initial is None and mask is not True:
        raise ValueError(f"reduction operation '{op}imum' has no identity: to use a where mask, give initial=")
    if is_complex and (skips_nan or initial is not None):
        raise unsupported(f"a complex {op} with initial= or without its NaNs")
    if is_complex:
        return written_to(out, _complex_extreme(op, a, axes, keepdims))
    if initial is not None:
        initial = as_element(initial, a.dtype)
        if mask is not True:
            a = choose(mask, a, initial)
    result = apply(_EXTREMES[op], (axes, bool(keepdims), skips_nan), a)
    if initial is not None:
        better = getattr(np, f"f{op}" if skips_nan else f"{op}imum")
        result = full_like(result, initial) if is_empty else better(result, initial)
    return result if out is None else written_to(out, result)


@operation(np.max, np.amax, (np.maximum, "reduce"), runs=_EXTREMES["max"], method="max")
def max_(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The largest elements. One NaN gives NaN, and +0 counts as larger than -0.

    Parameters
    ----------
    a, axis, out, keepdims, initial, where
        As in `numpy.max`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.max(), np.max(x, axis=0))
    9.0 [3. 5. 9.]
    """
    return _extreme("max", a, axis, out, keepdims, initial, where)


@operation(np.min, np.amin, (np.minimum, "reduce"), runs=_EXTREMES["min"], method="min")
def min_(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The smallest elements. One NaN gives NaN, and -0 counts as smaller than +0.

    Parameters
    ----------
    a, axis, out, keepdims, initial, where
        As in `numpy.min`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.min(), np.min(x, axis=0))
    1.0 [1. 1. 4.]
    """
    return _extreme("min", a, axis, out, keepdims, initial, where)


@operation(np.nanmax, (np.fmax, "reduce"), runs=_EXTREMES["max"])
def nanmax(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The largest elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, axis, out, keepdims, initial, where
        As in `numpy.nanmax`.

    Examples
    --------
    >>> spmd.print(np.nanmax(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [4. 5.]
    """
    return _extreme("max", a, axis, out, keepdims, initial, where, skips_nan=True)


@operation(np.nanmin, (np.fmin, "reduce"), runs=_EXTREMES["min"])
def nanmin(
    a: ArrayLike,
    axis: AxisLike = None,
    out: ShardedArray | None = None,
    keepdims: bool = False,
    initial: Scalar | None = None,
    where: ArrayLike = True,
) -> ShardedArray:
    """The smallest elements that are not NaN. Where there are none it gives NaN, with no warning.

    Parameters
    ----------
    a, axis, out, keepdims, initial, where
        As in `numpy.nanmin`.

    Examples
    --------
    >>> spmd.print(np.nanmin(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [3. 1.]
    """
    return _extreme("min", a, axis, out, keepdims, initial, where, skips_nan=True)


@operation(np.ptp, guarantee="device")
def ptp(
    a: ShardedArray, axis: AxisLike = None, out: ShardedArray | None = None, keepdims: bool = False
) -> ShardedArray:
    """The largest elements minus the smallest.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.ptp`.

    Examples
    --------
    >>> spmd.print(np.ptp(spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]]), axis=1))
    [3. 8.]
    """
    return written_to(out, max_(a, axis, None, keepdims) - min_(a, axis, None, keepdims))


def _own_best(form: Form, block: Array, axes: Axes, largest: bool, with_values: bool) -> tuple[Array, Array | None]:
    """The global index along `axes`, which are one or all, of the block's first extreme; and its value."""
    xp, box, shape = form.backend.xp, form.box, form.shape
    if len(axes) == 1:
        found = arg_extreme(block, axes[0], largest)
        values = xp.take_along_axis(block, xp.expand_dims(found, axes[0]), axes[0]) if with_values else None
        return found + box[axes[0]].start if box[axes[0]].start else found, values
    flat = block.reshape(-1)
    rest = found = arg_extreme(flat, 0, largest)
    if block.shape[1:] == shape[1:]:
        position = found + box[0].start * prod(shape[1:]) if shape and box[0].start else found
    else:
        position = 0
        for axis in reversed(axes):
            rest, index = divmod(rest, block.shape[axis])
            position = position + (index + box[axis].start) * prod(shape[axis + 1 :])
    return position, flat[found[None]] if with_values else None


def _is_contested(layout: Layout, axes: Axes) -> bool:
    return any(len(layout.cuts[axis]) > 2 for axis in axes)


def _nominating(site: Site, axes: Axes, largest: bool) -> Local:
    """Each piece of `axes` that has elements gives an index, and a value for comparing with the other pieces."""
    form, xp = site.inputs[0].form, site.backend.xp
    cuts = {axis: np.cumsum([0, *(np.diff(form.layout.cuts[axis]) > 0)]).tolist() for axis in axes}
    layout = form.layout.with_cuts(cuts)
    shape = layout.block_shape(site.rank)

    def nominate(block: Array) -> tuple[Array, ...]:
        if not block.size:
            return xp.empty(shape, np.intp), xp.empty(shape, form.dtype)
        return tuple(xp.asarray(each).reshape(shape) for each in _own_best(form, block, axes, largest, True))

    return Local(nominate, [_INTP, form.dtype], order="C", layout=layout)


def _locating(site: Site, axes: Axes, keepdims: bool, largest: bool) -> Reduction:
    """Where each rank has the whole of `axes`."""
    form = site.inputs[0].form

    def locate(combine: Combine, block: Array) -> Array:
        if not block.size:
            return site.backend.xp.empty(site.output.block_shape(site.rank), np.intp)
        return site.backend.xp.asarray(_own_best(form, block, axes, largest, False)[0])

    return Reduction(Together(locate, _INTP))


_INTP = np.dtype(np.intp)
_NOMINATE = Map("candidates", _nominating, guarantee="device")
_LOCATE = Contract("argmax", _locating, rule=over_axes("min"), shown_rule="composite", guarantee="device")


def _arg_extreme(op: str, a: ShardedArray, axis: int | None, out: ShardedArray | None, keepdims: bool) -> ShardedArray:
    axes = checked_axes(None if axis is None or not a.ndim else normalize_axis_index(axis, a.ndim), a.ndim)
    if not all(a.shape[axis] for axis in axes):
        raise ValueError(f"attempt to get arg{op} of an empty sequence")
    if a.dtype.kind == "c":
        a, op = (a == _complex_extreme(op, a, axes, True)) | np.isnan(a), "max"
    if not _is_contested(form_of(a).layout, axes):
        return written_to(out, apply(_LOCATE, (axes, bool(keepdims), op == "max"), a))
    indices, values = apply(_NOMINATE, (axes, op == "max"), a)
    is_best = (values == _extreme(op, values, axes, None, True)) | (values != values)
    return _extreme("min", choose(is_best, indices, a.size), axes, out, keepdims)


@operation(np.argmax, guarantee="device", method="argmax")
def argmax(
    a: ShardedArray, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
) -> ShardedArray:
    """The index in the whole array of the first maximum, or of the first NaN.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.argmax`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.argmax(), np.argmax(x, axis=0))
    5 [0 1 1]
    """
    return _arg_extreme("max", a, axis, out, keepdims)


@operation(np.argmin, guarantee="device", method="argmin")
def argmin(
    a: ShardedArray, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
) -> ShardedArray:
    """The index in the whole array of the first minimum, or of the first NaN.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.argmin`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(x.argmin(), np.argmin(x, axis=0))
    1 [1 0 0]
    """
    return _arg_extreme("min", a, axis, out, keepdims)


def _without_nan(a: ShardedArray, axis: int | None, worst: float) -> ShardedArray:
    if a.dtype.kind not in "fc" or not a.size:
        return a
    is_nan = ufunc_(np.isnan, a)
    if is_nan.all(axis).any():
        raise ValueError("All-NaN slice encountered")
    return choose(is_nan, worst, a)


@operation(np.nanargmax, guarantee="device", waits=True)
def nanargmax(
    a: ShardedArray, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
) -> ShardedArray:
    """The index in the whole array of the first maximum, leaving out NaN. A slice of only NaN raises on all ranks.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.nanargmax`.

    Examples
    --------
    >>> spmd.print(np.nanargmax(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=1))
    [2 1]
    """
    return _arg_extreme("max", _without_nan(a, axis, -np.inf), axis, out, keepdims)


@operation(np.nanargmin, guarantee="device", waits=True)
def nanargmin(
    a: ShardedArray, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
) -> ShardedArray:
    """The index in the whole array of the first minimum, leaving out NaN. A slice of only NaN raises on all ranks.

    Parameters
    ----------
    a, axis, out, keepdims
        As in `numpy.nanargmin`.

    Examples
    --------
    >>> spmd.print(np.nanargmin(spmd.distribute([[3.0, np.nan, 4.0], [1.0, 5.0, np.nan]]), axis=0))
    [1 1 0]
    """
    return _arg_extreme("min", _without_nan(a, axis, np.inf), axis, out, keepdims)
