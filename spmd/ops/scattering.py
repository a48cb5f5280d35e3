"""Sums into bins. Each bin is the exact sum rounded once, whatever the order of threads and ranks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from math import prod
from types import EllipsisType

import numpy as np

from ..core.array import ShardedArray
from ..core.lineage import MANY_SAMPLES, array_token
from ..core.mesh import Mesh
from ..core.operands import Opaque, as_operand, as_sharded, from_block, mesh_of, replicated
from ..core.pending import resolve_together
from ..core.types import ArrayLike, Index
from ..engine.maps import Local, Map
from ..engine.plans import Site, apply
from ..engine.reduces import Contract, Reduction, Together, over_axes
from ..engine.routes import Places, Put
from ..engine.specs import operation
from ..engine.teams import Team
from ..kernels.backend.devices import Array, as_plain_operand, as_unsigned, backend_for, module_of, refuse_masked
from ..kernels.backend.shapes import Axes
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.bin_search import bins_of
from ..kernels.reduce.bin_sums import bin_sums
from .indexing import KeyKind, Picked, index_entries

_INTP = np.dtype(np.intp)
# With this many bins for each term, it pays to find the bins that get any.
_SPARSE = 8


def _has_negative_zero(values: Array) -> bool:
    bits = module_of(values).ascontiguousarray(values).reshape(-1).view(f"i{values.real.itemsize}")
    return bool(bits.size and bits.min() == np.iinfo(bits.dtype).min)


def _add_to_rows(team: Team, block: Array, places: Places, values: Array) -> None:
    """All ranks of the team hold this block."""
    combine = team.combine
    xp, dtype, lengths = module_of(block), block.dtype.newbyteorder("="), block.shape[: len(places)]
    labels = places[0] if len(places) == 1 else xp.ravel_multi_index(places, lengths)
    chosen: EllipsisType | Array | tuple[Array, ...] = ...
    if combine is alone and len(labels) * _SPARSE < prod(lengths):
        touched, labels = xp.unique(labels, return_inverse=True)
        chosen = xp.unravel_index(touched, lengths) if len(places) > 1 else touched
    shape = (prod(lengths) if chosen is ... else len(touched), *block.shape[len(places) :])
    before = block[chosen].astype(dtype, copy=False).reshape(shape)
    after = bin_sums(labels, values, len(before), dtype, combine, before if team.leads or dtype.kind in "biu" else None)
    if dtype.kind in "fc" and _has_negative_zero(before):
        # An exact zero is +0, but a -0 to which nothing is added stays.
        counts = bin_sums(labels, None, len(before), _INTP, combine)
        after[counts == 0] = before[counts == 0]
    block[chosen] = after.reshape(block.shape) if chosen is ... else after


_ADD_ROWS = Put("add.at", _add_to_rows, commute=True, guarantee="device")


def _around(mesh: Mesh, plain: Array) -> ShardedArray:
    """A replicated array whose block is the user's own."""
    return from_block(mesh, replicated(plain.shape, mesh.shape), plain, array_token(plain, MANY_SAMPLES))


@operation((np.add, "at"), runs=_ADD_ROWS, waits=True, name="add.at")
def add_at(a: ShardedArray | Array, indices: Index, b: ArrayLike) -> None:
    """`np.add.at`: adds values to elements in place. Each becomes the exact sum of its terms, rounded once.

    Parameters
    ----------
    a
        The target. A plain one, which every rank has, gets the terms of all ranks.
    indices, b
        As in `numpy.ufunc.at`. They may be sharded or plain.

    Examples
    --------
    >>> bins = spmd.distribute(np.zeros(3))
    >>> np.add.at(bins, spmd.distribute([0, 2, 2, 0]), spmd.distribute([1.0, 2.0, 3.0, 0.5]))
    >>> spmd.print(bins)
    [1.5 0.  5. ]
    """
    entries, kind = index_entries(indices)
    mesh = mesh_of([a, b, *(indices if type(indices) is tuple else [indices])])
    if type(a) is not ShardedArray and not isinstance(a, backend_for(mesh.device).xp.ndarray):
        raise TypeError(f"add.at needs a sharded array, or a plain one on the mesh's device, not {type(a).__name__}")
    target = a if type(a) is ShardedArray else _around(mesh, as_plain_operand(a))
    takes_dtype = type(b) in (int, float, complex) and target.dtype.kind in "fc"
    values = as_sharded(mesh, b, np.result_type(target.dtype, b) if takes_dtype else None)
    wraps = values.dtype.kind in "iu" and target.dtype.kind in "iu"
    if not wraps and not np.can_cast(values.dtype, target.dtype, "same_kind"):
        raise TypeError(f"add.at cannot add {values.dtype} values to {target.dtype} bins: cast one of them")
    if kind is not KeyKind.ADVANCED:
        target[indices] = target[indices] + (values.astype(target.dtype) if wraps else values)
        return
    Picked(target, entries).write(_ADD_ROWS, values)


@operation((np.subtract, "at"), runs=_ADD_ROWS, waits=True, name="subtract.at")
def subtract_at(a: ShardedArray | Array, indices: Index, b: ArrayLike) -> None:
    """`np.subtract.at`: subtracts values from elements in place, exactly and with one rounding for each element.

    Parameters
    ----------
    a
        The target. A plain one, which every rank has, gets the terms of all ranks.
    indices, b
        As in `numpy.ufunc.at`. They may be sharded or plain.

    Examples
    --------
    >>> stock = spmd.distribute([5, 5, 5])
    >>> np.subtract.at(stock, spmd.distribute([0, 2, 2, 0, 2]), 1)
    >>> spmd.print(stock)
    [3 5 2]
    """
    values = as_operand(b)
    if not isinstance(values, (int, float, complex)) and values.dtype.kind in "biu":
        # In its own dtype the negative could wrap, where the bins' does not.
        values = values.astype(np.int64 if a.dtype.kind in "biu" else np.promote_types(values.dtype, np.int64))
    add_at(a, indices, -values)  # type: ignore[operator]


def _binning(site: Site, axes: Axes, keepdims: bool, length: int, dtype: np.dtype) -> Reduction:
    def add_up(combine: Combine, edges: Opaque[np.ndarray | None], labelled: Array, *weights: Array) -> Array:
        labels = labelled if edges.value is None else bins_of(labelled, edges.value)
        return bin_sums(labels, weights[0].reshape(-1) if weights else None, length, dtype, combine)

    return Reduction(Together(add_up, dtype), new_lengths=(length,))


def _viewing_as_unsigned(site: Site) -> Local:
    return Local(as_unsigned, [np.dtype(site.dtypes[0].str.replace("i", "u"))])


_BIN = Contract("a sum into bins", _binning, rule=over_axes("sum"), shown_rule="a,a->b sum(a)", guarantee="device")
_UNSIGNED = Map("unsigned", _viewing_as_unsigned, guarantee="device")


def _binned(
    labelled: ShardedArray, weights: ShardedArray | None, length: int, dtype: np.dtype, edges: np.ndarray | None
) -> ShardedArray:
    """Without edges, the elements are their bins' numbers."""
    operands = [labelled] if weights is None else [labelled, weights]
    bins = Opaque(edges, 0 if edges is None else array_token(edges, MANY_SAMPLES))
    return apply(_BIN, (tuple(range(labelled.ndim)), False, length, dtype), bins, *operands)


@operation(np.bincount, runs=_BIN, waits=True)
def bincount(x: ArrayLike, weights: ArrayLike | None = None, minlength: int = 0) -> ShardedArray:
    """How often each integer occurs, or the exact sum of its weights, rounded once. Every rank gets all bins.

    Parameters
    ----------
    x, weights, minlength
        As in `numpy.bincount`.

    Examples
    --------
    >>> labels = spmd.distribute([0, 2, 2, 0, 3])
    >>> spmd.print(np.bincount(labels), np.bincount(labels, spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])))
    [2 0 2 1] [4. 0. 5. 5.]
    """
    mesh = mesh_of([x, weights])
    x, length = as_sharded(mesh, x), operator.index(minlength)
    weights = None if weights is None else as_sharded(mesh, weights)
    if x.ndim != 1 or (weights is not None and weights.shape != x.shape):
        raise ValueError(f"bincount needs a 1-D array, and weights of the same length: got shape {x.shape}")
    if x.dtype.kind not in "biu" or (weights is not None and weights.dtype.kind == "c"):
        raise TypeError("bincount needs integer indices and real weights")
    high = int(apply(_UNSIGNED, (), x).max()) if x.size else -1
    if length < 0 or (x.dtype.kind == "i" and high > np.iinfo(x.dtype).max):
        raise ValueError("bincount's indices and minlength must not be negative")
    dtype = _INTP if weights is None else np.dtype(np.float64)
    return _binned(x, weights, max(length, high + 1), dtype, None)


@operation(np.histogram_bin_edges, guarantee="device", waits=True)
def histogram_bin_edges(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[float | ShardedArray] | None = None,
    weights: ArrayLike | None = None,
) -> np.ndarray:
    """The edges that `histogram` uses, as a NumPy array on every rank.

    Parameters
    ----------
    a, range, weights
        As in `numpy.histogram_bin_edges`.
    bins
        A number of bins, or their edges. The name of a rule is refused.

    Examples
    --------
    >>> spmd.print(np.histogram_bin_edges(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 4))
    [1. 2. 3. 4. 5.]
    """
    if isinstance(bins, str):
        raise TypeError(f"bins={bins!r} is not supported on sharded arrays: give a number of bins, or their edges")
    refuse_masked([a, bins, range])
    bins = bins.gather() if type(bins) is ShardedArray else bins
    limits = None
    if range is not None:
        limits = tuple(each.gather()[()] if type(each) is ShardedArray else each for each in range)
    a = a if type(a) is ShardedArray else np.asarray(a)
    dtype = np.dtype(np.uint8) if a.dtype == bool else a.dtype
    needs_ends = a.size and range is None and not np.ndim(bins)
    ends = (a.min(), a.max()) if needs_ends else ()
    resolve_together(ends)
    return np.histogram_bin_edges(np.array([each.item() for each in ends], dtype), bins, limits)  # type: ignore[arg-type]


@operation(np.histogram, runs=_BIN, waits=True)
def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: Sequence[float | ShardedArray] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[ShardedArray, np.ndarray]:
    """The counts or exact sums of weights as a sharded array, and the bins' edges as a NumPy array.

    Parameters
    ----------
    a, range, density, weights
        As in `numpy.histogram`.
    bins
        A number of bins, or their edges. The name of a rule is refused.

    Examples
    --------
    >>> counts, edges = np.histogram(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 4)
    >>> spmd.print(counts, edges)
    [2 0 1 2] [1. 2. 3. 4. 5.]
    """
    mesh = mesh_of([a, weights, bins])
    a, weights = as_sharded(mesh, a), None if weights is None else as_sharded(mesh, weights)
    if weights is not None and weights.shape != a.shape:
        raise ValueError("weights should have the same shape as a.")
    if a.dtype.kind == "c":
        raise TypeError("a histogram needs real values")
    edges = histogram_bin_edges(a, bins, range)
    dtype = _INTP if weights is None else weights.dtype
    # One more bin takes the values outside.
    counts = _binned(a, weights, len(edges), dtype, edges)[:-1].copy()
    return counts / np.diff(edges).astype(float) / counts.sum() if density else counts, edges
