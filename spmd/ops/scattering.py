"""Sums into bins. Each bin is the exact sum rounded once, whatever the order of threads and ranks."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.pending import resolve, sharing_ranks, with_value
from ..core.views import about_to_write
from ..engine.moves import moved
from ..engine.operands import apply, as_operand, as_sharded, block_in, inferred, mesh_of
from ..engine.reduces import combine_among
from ..engine.routes import Route, Rows
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_operand, as_unsigned, module_of, refuse_masked
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.bin_search import bins_of
from ..kernels.reduce.bin_sums import bin_sums
from ..rules import Layout, Replicate, Shard, catalog
from ..rules.grid import ranks_along
from .indexing import Picked, index_entries
from .ufuncs import copyto

_INTP = np.dtype(np.intp)
# With this many bins for each term, it pays to find the bins that get any.
_SPARSE = 8


def _has_negative_zero(values: Array) -> bool:
    bits = module_of(values).ascontiguousarray(values).reshape(-1).view(f"i{values.real.itemsize}")
    return bool(bits.size and bits.min() == np.iinfo(bits.dtype).min)


def _add_to_rows(block: Array, places: tuple[Array, ...], values: Array, combine: Combine, leads: bool) -> None:
    """Of the ranks that `combine` joins, which all hold this block, one `leads`."""
    xp, dtype, lengths = module_of(block), block.dtype.newbyteorder("="), block.shape[: len(places)]
    labels = places[0] if len(places) == 1 else xp.ravel_multi_index(places, lengths)
    chosen: Any = ...
    if combine is alone and len(labels) * _SPARSE < prod(lengths):
        touched, labels = xp.unique(labels, return_inverse=True)
        chosen = xp.unravel_index(touched, lengths) if len(places) > 1 else touched
    shape = (prod(lengths) if chosen is ... else len(touched), *block.shape[len(places) :])
    before = block[chosen].astype(dtype, copy=False).reshape(shape)
    after = bin_sums(labels, values, len(before), dtype, combine, before if leads or dtype.kind in "biu" else None)
    if dtype.kind in "fc" and _has_negative_zero(before):
        # An exact zero is +0, but a -0 to which nothing is added stays.
        counts = bin_sums(labels, None, len(before), _INTP, combine)
        after[counts == 0] = before[counts == 0]
    block[chosen] = after.reshape(block.shape) if chosen is ... else after


def _add_rows(rows: Rows, values: ShardedArray) -> None:
    mesh, x = rows.mesh, rows.x
    # Ranks with few bins for their terms add them up at home, and only the bins travel.
    at_home = prod(x.shape[axis] for axis in rows.axes) * mesh.size <= prod(rows.given.shape)
    if at_home and rows.routed:
        whole = moved(x, rows.source.unsharded(rows.axes)).copy()
        _add_rows(Rows(whole, rows.axes, rows.indices), values)
        copyto(x, whole)
        return
    layout = rows.index_layout(spread=at_home)
    own, route = rows.own_rows(layout, values), Route(rows, layout)
    own = route.deliver(own)
    pairs = enumerate(zip(rows.source.placements, layout.placements))
    spread_over = tuple(axis for axis, (of_x, of_index) in pairs if of_x == Replicate() and isinstance(of_index, Shard))
    ranks = ranks_along(mesh.shape, spread_over, mesh.rank)
    combine = combine_among(mesh, f"add.at of {values.dtype} into {x.dtype} in {rows.source}", ranks)
    about_to_write(x)
    _add_to_rows(rows.block, route.places, own, combine, mesh.rank == ranks[0])


@operation((np.add, "at"), rule="routing", waits=True, name="add.at")
def add_at(a: Any, indices: Any, b: Any) -> None:
    """A plain `a`, which every rank has, gets the terms of all ranks."""
    entries, is_basic = index_entries(indices)
    mesh = mesh_of([a, b, *(indices if type(indices) is tuple else [indices])])
    if type(a) is not ShardedArray and not isinstance(a, mesh._xp.ndarray):
        raise TypeError(f"add.at needs a sharded array, or a plain one on the mesh's device, not {type(a).__name__}")
    target = a if type(a) is ShardedArray else ShardedArray(mesh, Layout(a.shape, mesh.shape, []), as_plain_operand(a))
    takes_dtype = type(b) in (int, float, complex) and target.dtype.kind in "fc"
    values = as_sharded(mesh, b, np.result_type(target.dtype, b) if takes_dtype else None)
    wraps = values.dtype.kind in "iu" and target.dtype.kind in "iu"
    if not wraps and not np.can_cast(values.dtype, target.dtype, "same_kind"):
        raise TypeError(f"add.at cannot add {values.dtype} values to {target.dtype} bins: cast one of them")
    if is_basic:
        target[entries] = target[entries] + (values.astype(target.dtype) if wraps else values)
        return
    picked = Picked(target, entries)
    _add_rows(picked.rows, picked.as_rows(values))


@operation((np.subtract, "at"), rule="routing", waits=True, name="subtract.at")
def subtract_at(a: Any, indices: Any, b: Any) -> None:
    b = as_operand(b)
    if hasattr(b, "dtype") and b.dtype.kind in "biu":
        # In its own dtype the negative could wrap, where the bins' does not.
        b = b.astype(np.int64 if a.dtype.kind in "biu" else np.promote_types(b.dtype, np.int64))
    add_at(a, indices, -b)


def _binned(name: str, labelled: ShardedArray, weights: Any, length: int, dtype: np.dtype, labels_of: Any) -> Any:
    mesh, operands = labelled._mesh, [labelled] if weights is None else [labelled, weights]
    rule = catalog.reduction("sum", (labelled.ndim,) * len(operands), tuple(range(labelled.ndim)))
    inputs, total = inferred(rule, mesh, operands)
    labels, *given = (block_in(mesh, operand, layout) for operand, layout in zip(operands, inputs))
    values = given[0].reshape(-1) if given else None
    combine = combine_among(
        mesh, f"{name} into {length} bins of {dtype} from {inputs[0]}", sharing_ranks(total, mesh.rank)
    )
    sums = bin_sums(labels_of(labels), values, length, dtype, combine)
    return with_value(mesh, Layout([length], mesh.shape, total.placements), sums)


@operation(np.bincount, rule="a,a->b sum(a)", waits=True)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> ShardedArray:
    mesh = mesh_of([x, weights])
    x, length = as_sharded(mesh, x), operator.index(minlength)
    weights = None if weights is None else as_sharded(mesh, weights)
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(f"bincount needs a 1-D array, and weights of the same length: got shape {x.shape}")
    if x.dtype.kind not in "biu" or (weights is not None and weights.dtype.kind == "c"):
        raise TypeError("bincount needs integer indices and real weights")
    high = int(apply(catalog.elementwise(1), as_unsigned, x).max()) if x.size else -1
    if length < 0 or (x.dtype.kind == "i" and high > np.iinfo(x.dtype).max):
        raise ValueError("bincount's indices and minlength must not be negative")
    dtype = _INTP if weights is None else np.dtype(np.float64)
    return _binned("bincount", x, weights, max(length, high + 1), dtype, lambda labels: labels)


@operation(np.histogram_bin_edges, waits=True)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> np.ndarray:
    """A NumPy array."""
    if isinstance(bins, str):
        raise TypeError(f"bins={bins!r} is not supported on sharded arrays: give a number of bins, or their edges")
    refuse_masked([a, bins, range])
    bins = bins.gather() if type(bins) is ShardedArray else bins
    range = (
        None if range is None else tuple(each.gather()[()] if type(each) is ShardedArray else each for each in range)
    )
    a = a if type(a) is ShardedArray else np.asarray(a)
    dtype = np.dtype(np.uint8) if a.dtype == bool else a.dtype
    needs_ends = a.size and range is None and not np.ndim(bins)
    ends = resolve(a.min(), a.max()) if needs_ends else ()
    return np.histogram_bin_edges(np.array([each.item() for each in ends], dtype), bins, range)


@operation(np.histogram, rule="a,a->b sum(a)", waits=True)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> tuple[Any, Any]:
    """The counts are a sharded array, and the edges a NumPy array."""
    mesh = mesh_of([a, weights, bins])
    a, weights = as_sharded(mesh, a), None if weights is None else as_sharded(mesh, weights)
    if weights is not None and weights.shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    if a.dtype.kind == "c":
        raise TypeError("a histogram needs real values")
    edges = histogram_bin_edges(a, bins, range)
    dtype = _INTP if weights is None else weights.dtype
    # One more bin takes the values outside.
    counts = _binned("histogram", a, weights, len(edges), dtype, lambda block: bins_of(block, edges))[:-1].copy()
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges
