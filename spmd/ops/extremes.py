"""Maxima and minima, and where they are."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import as_element, form_of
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
from .reductions import with_mask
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
    has_nan = np.isnan(a)
    real = np.where(has_nan, np.nan, a.real)
    is_best = (real == _extreme(op, real, axes, None, True)) | has_nan
    imag = np.where(is_best, np.where(has_nan, np.nan, a.imag), -np.inf if op == "max" else np.inf)
    return from_parts(_extreme(op, real, axes, None, keepdims), _extreme(op, imag, axes, None, keepdims))


def _extreme(
    op: str,
    a: Any,
    axis: Any,
    out: Any,
    keepdims: bool,
    initial: Any = None,
    where: Any = True,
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
        a = np.where(mask, a, initial)
    result: Any = apply(_EXTREMES[op], (axes, bool(keepdims), skips_nan), a)
    if initial is not None:
        better = getattr(np, f"f{op}" if skips_nan else f"{op}imum")
        result = np.full_like(result, initial) if is_empty else better(result, initial)
    return result if out is None else written_to(out, result)


@operation(np.max, np.amax, (np.maximum, "reduce"), runs=_EXTREMES["max"], method="max")
def max_(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    return _extreme("max", a, axis, out, keepdims, initial, where)


@operation(np.min, np.amin, (np.minimum, "reduce"), runs=_EXTREMES["min"], method="min")
def min_(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    return _extreme("min", a, axis, out, keepdims, initial, where)


@operation(np.nanmax, (np.fmax, "reduce"), runs=_EXTREMES["max"])
def nanmax(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    return _extreme("max", a, axis, out, keepdims, initial, where, skips_nan=True)


@operation(np.nanmin, (np.fmin, "reduce"), runs=_EXTREMES["min"])
def nanmin(
    a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = None, where: Any = True
) -> Any:
    return _extreme("min", a, axis, out, keepdims, initial, where, skips_nan=True)


@operation(np.ptp, guarantee="device")
def ptp(a: ShardedArray, axis: Any = None, out: Any = None, keepdims: bool = False) -> ShardedArray:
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
    return _extreme("min", np.where(is_best, indices, a.size), axes, out, keepdims)


@operation(np.argmax, guarantee="device", method="argmax")
def argmax(a: ShardedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _arg_extreme("max", a, axis, out, keepdims)


@operation(np.argmin, guarantee="device", method="argmin")
def argmin(a: ShardedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _arg_extreme("min", a, axis, out, keepdims)


def _without_nan(a: ShardedArray, axis: Any, worst: float) -> Any:
    if a.dtype.kind not in "fc" or not a.size:
        return a
    is_nan: Any = np.isnan(a)
    if is_nan.all(axis).any():
        raise ValueError("All-NaN slice encountered")
    return np.where(is_nan, worst, a)


@operation(np.nanargmax, guarantee="device", waits=True)
def nanargmax(a: ShardedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _arg_extreme("max", _without_nan(a, axis, -np.inf), axis, out, keepdims)


@operation(np.nanargmin, guarantee="device", waits=True)
def nanargmin(a: ShardedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> ShardedArray:
    return _arg_extreme("min", _without_nan(a, axis, np.inf), axis, out, keepdims)
