"""Exact collectives on plain NumPy and CuPy arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from itertools import accumulate, pairwise
from math import prod
from typing import TYPE_CHECKING, Concatenate

import numpy as np
import numpy.typing as npt
from numpy.lib.array_utils import normalize_axis_tuple

from ..kernels.backend.devices import Array, as_plain_operand, backend_for, backend_of, module_of, on_gpu
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import kept_shape
from ..kernels.reduce.bin_sums import bin_sums
from ..kernels.reduce.dispatch import OPS, reducer_for, sum_dtype
from .algorithms import Merging, allreduce, combiner, piece_reducer, reduce_pieces, split_evenly, travels_with_header
from .entry import collective
from .group import Group
from .world import group_for

if TYPE_CHECKING:
    from mpi4py import MPI


@lru_cache(maxsize=1024)
def _described(name: str, detail: object, dtype: np.dtype, shape: tuple[int | str, ...], gpu: bool) -> str:
    return f"{name}({detail}) of {dtype} {shape}{' on a GPU' if gpu else ''}".replace("'", "")


def _in_turn[**Parameters, Result](
    method: Callable[Concatenate[Communicator, Parameters], Result],
) -> Callable[Concatenate[Communicator, Parameters], Result]:
    @wraps(method)
    def in_turn(self: Communicator, /, *arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        with group_of_communicator(self).turn:
            return method(self, *arguments, **options)

    return in_turn


def group_of_communicator(communicator: Communicator) -> Group:
    return communicator._group  # noqa: SLF001


class Communicator:
    """Collectives on plain NumPy and CuPy arrays, whose sums are exact and rounded once.

    Arrays may have any strides and byte order. Bad input on any rank raises on all of them.

    Parameters
    ----------
    comm
        An mpi4py communicator. By default the whole job.

    Attributes
    ----------
    rank, size
        This rank's number, and how many there are.

    Examples
    --------
    >>> spmd.simulate(spmd.Communicator, 2)
    [Communicator(rank 0 of 2), Communicator(rank 1 of 2)]
    """

    def __init__(self, comm: MPI.Intracomm | None = None) -> None:
        self._group = group_for(comm)
        self.rank, self.size = self._group.rank, self._group.size

    def __repr__(self) -> str:
        return f"Communicator(rank {self.rank} of {self.size})"

    @collective(guarantee="device", rule="reducer merge")
    @_in_turn
    def allsum(self, a: npt.ArrayLike, axis: int | Sequence[int] | None = None) -> Array:
        """The exact sum of all ranks' blocks, rounded once. It does not depend on how the values are spread.

        Parameters
        ----------
        a
            This rank's block. Blocks may differ in length along the summed axes.
        axis
            The axis or axes to sum over, as well as over the ranks. By default all.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.allsum([1e100, 1.0] if comm.rank == 0 else [-1e100]).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [1.0, 1.0]
        """
        try:
            a = as_plain_operand(a)
            axes = tuple(range(a.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, a.ndim)))
            dtype = checked_dtype(a.dtype)
            reducer = reducer_for("sum", dtype, sum_dtype(dtype), axes)
        except (TypeError, ValueError) as error:
            self._group.refuse("allsum", error)
        shape = kept_shape(a.shape, axes)
        full_bytes = prod(shape) * reducer.full_bytes
        tally = reducer.absorb([a], full=travels_with_header(full_bytes))
        call = _described("allsum", None if axis is None else axes, dtype, shape, on_gpu(a))
        return Merging(call, reducer, self._group.ranks, self.size, full_bytes, shape).result(self._group, tally)[()]

    @collective(guarantee="device", rule="reducer merge")
    @_in_turn
    def allreduce(self, a: npt.ArrayLike, op: str = "sum", out: Array | None = None) -> Array:
        """The elementwise reduction of all ranks' arrays, in their dtype; `any` and `all` give bool.

        Parameters
        ----------
        a
            This rank's array. All have one shape and dtype.
        op
            `"sum"`, `"prod"`, `"min"`, `"max"`, `"any"` or `"all"`.
        out
            An array to fill and return. It may be `a` itself.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.allreduce([comm.rank, 10]).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[1, 20], [1, 20]]
        """
        try:
            a = _reducible(a, op)
            _check_out(out, a, op)
            target = out if out is None else as_plain_operand(out)
        except (TypeError, ValueError) as error:
            self._group.refuse("allreduce", error)
        xp = module_of(a)
        usable = target if target is a or (target is not None and not xp.may_share_memory(a, target)) else None
        call = _described("allreduce", op, a.dtype, a.shape, xp is not np)
        result = allreduce(self._group, call, op, a, self._group.ranks, a.size, out=usable)
        if out is None or target is None:
            return result[()]
        if result is not target:
            target[...] = result
        return out

    @collective(guarantee="device", rule="reducer merge")
    @_in_turn
    def reduce_scatter(self, a: npt.ArrayLike, op: str = "sum") -> Array:
        """This rank's part of `np.array_split(allreduce(a, op), size)`.

        Parameters
        ----------
        a, op
            As for `allreduce`. The array needs at least one axis.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.reduce_scatter([1, 2, 3]).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[2, 4], [6]]
        """
        try:
            a = _with_rows(_reducible(a, op))
        except (TypeError, ValueError) as error:
            self._group.refuse("reduce_scatter", error)
        self._group.agree(_described("reduce_scatter", op, a.dtype, a.shape, on_gpu(a)))
        rows, row = split_evenly(len(a), self.size), prod(a.shape[1:])
        parts = {rank: slice(part.start * row, part.stop * row) for rank, part in enumerate(rows)}
        out = reduce_pieces(self._group, piece_reducer(op, a.dtype).reduce, a.reshape(-1), parts, gather=False)
        return out.reshape(a[rows[self.rank]].shape)

    @collective(guarantee="device", rule="reducer merge", waits=True)
    @_in_turn
    def bincount(self, idx: npt.ArrayLike, weights: npt.ArrayLike | None, length: int) -> Array:
        """Row k is the exact sum of all ranks' `weights` whose `idx` is k.

        Parameters
        ----------
        idx
            A vector of bin numbers. Each rank may have any number of them.
        weights
            A value or a row for each of them. With None, the result counts.
        length
            The number of bins.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.bincount([comm.rank, 2], [0.5, 2.0], 3).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[0.5, 0.5, 4.0], [0.5, 0.5, 4.0]]
        """
        try:
            idx, length = as_plain_operand(idx), operator.index(length)
            weights = module_of(idx).ones(idx.shape, bool) if weights is None else as_plain_operand(weights)
            dtype = sum_dtype(checked_dtype(weights.dtype))
            _check_labels(idx, weights, length)
        except (TypeError, ValueError, IndexError) as error:
            self._group.refuse("bincount", error)
        call = _described("bincount", length, dtype, weights.shape[1:], on_gpu(idx))
        return bin_sums(idx, weights, length, dtype, combiner(self._group, call, self._group.ranks, on_gpu(idx)))

    @collective(guarantee="device", rule="exchange")
    @_in_turn
    def allgather(self, a: npt.ArrayLike) -> Array:
        """All ranks' arrays, of any lengths, concatenated in rank order.

        Parameters
        ----------
        a
            This rank's rows. A scalar counts as one row.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.allgather([comm.rank] * (comm.rank + 1)).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[0, 1, 1], [0, 1, 1]]
        """
        a, lengths = self._share_lengths("allgather", a)
        return self._collect([a] * self.size, lengths)

    @collective(guarantee="device", rule="exchange")
    @_in_turn
    def alltoall(self, a: npt.ArrayLike) -> Array:
        """Sends part r of `np.array_split(a, size)` to rank r, and concatenates what arrives.

        Parameters
        ----------
        a
            This rank's rows. Their number may differ between ranks.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.alltoall(np.arange(4) + 10 * comm.rank).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[0, 1, 10, 11], [2, 3, 12, 13]]
        """
        a, lengths = self._share_lengths("alltoall", a)
        arriving = [length // self.size + (self.rank < length % self.size) for length in lengths]
        return self._collect([a[part] for part in split_evenly(len(a), self.size)], arriving)

    def _share_lengths(self, name: str, a: npt.ArrayLike) -> tuple[Array, list[int]]:
        try:
            a = as_plain_operand(a)
            a = a.astype(checked_dtype(a.dtype), copy=False).reshape(a.shape or 1)
        except (TypeError, ValueError) as error:
            self._group.refuse(name, error)
        return a, self._group.share_count(_described(name, "", a.dtype, ("any", *a.shape[1:]), on_gpu(a)), len(a))

    def _collect(self, outgoing: Sequence[Array], lengths: Sequence[int]) -> Array:
        own = outgoing[self.rank]
        out = module_of(own).empty((sum(lengths), *own.shape[1:]), own.dtype)
        parts = [out[start:stop] for start, stop in pairwise(accumulate(lengths, initial=0))]
        self._group.exchange(list(enumerate(outgoing)), list(enumerate(parts)), on_gpu(own))
        return out

    @collective(guarantee="device", rule="exchange")
    @_in_turn
    def broadcast(self, a: npt.ArrayLike | None = None, root: int = 0) -> Array:
        """A copy of `root`'s array.

        Parameters
        ----------
        a
            The array. What the other ranks pass is ignored.
        root
            The rank that has it.

        Examples
        --------
        >>> def on_each_rank():
        ...     comm = spmd.Communicator()
        ...     return comm.broadcast([1, 2] if comm.rank == 0 else None).tolist()
        >>> spmd.simulate(on_each_rank, 2)
        [[1, 2], [1, 2]]
        """

        def describe() -> tuple[tuple[int, ...], str, str] | None:
            if not 0 <= operator.index(root) < self.size:
                raise ValueError(f"root {root} is not one of the {self.size} ranks")
            if self.rank != root:
                return None
            own = as_plain_operand(a)
            return own.shape, checked_dtype(own.dtype).str, backend_of(own).name

        shape, dtype, device = self._group.share_outcome(f"broadcast(root={root})", describe)[root]
        out = as_plain_operand(a) if self.rank == root else backend_for(device).xp.empty(shape, dtype)
        # A binomial tree: the ranks that have the array double in each round.
        distance = (self.rank - root) % self.size
        for step in (1 << level for level in range((self.size - 1).bit_length())):
            sends = [((self.rank + step) % self.size, out)] if distance < min(step, self.size - step) else []
            receives = [((self.rank - step) % self.size, out)] if step <= distance < 2 * step else []
            self._group.exchange(sends, receives, on_gpu(out))
        return out.astype(dtype, order="C") if self.rank == root else out


def _reducible(a: npt.ArrayLike, op: str) -> Array:
    if op not in OPS:
        raise ValueError(f"unknown reduction {op!r}: use one of {', '.join(map(repr, OPS))}")
    a = as_plain_operand(a)
    a = a.astype(checked_dtype(a.dtype), copy=False)
    piece_reducer(op, a.dtype)
    return a


def _check_labels(idx: Array, weights: Array, length: int) -> None:
    if idx.dtype.kind not in "iu" and idx.size:
        raise TypeError(f"idx must hold integers, not {idx.dtype}")
    if idx.ndim != 1 or weights.shape[:1] != idx.shape or on_gpu(idx) != on_gpu(weights):
        raise ValueError(f"idx {idx.shape} must be 1-D, as long as weights {weights.shape}, and on the same device")
    if length < 0:
        raise ValueError(f"length must not be negative: {length}")
    for end in (int(idx.min()), int(idx.max())) if idx.size else ():
        if not 0 <= end < length:
            raise IndexError(f"index {end} is out of bounds for {length} bins")


def _with_rows(a: Array) -> Array:
    if not a.ndim:
        raise ValueError("a scalar cannot be split among ranks: pass an array with at least one axis")
    return a


def _check_out(out: Array | None, a: Array, op: str) -> None:
    if out is None:
        return
    if not isinstance(out, module_of(a).ndarray):
        raise TypeError(f"out must be an array on the same device as the input, not {type(out).__name__}")
    if out.shape != a.shape or checked_dtype(out.dtype) != piece_reducer(op, a.dtype).dtype:
        raise ValueError(f"out must be {piece_reducer(op, a.dtype).dtype} {a.shape}, not {out.dtype} {out.shape}")
    if not on_gpu(out) and not out.flags.writeable:
        raise ValueError("out is read-only")
