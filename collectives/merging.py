"""Finishes reductions across ranks."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..kernels.devices import Array, module_of
from ..kernels.digits import Window
from ..kernels.reducer import Reducer, Tally
from ..kernels.reducers import reducer_for
from .group import Group
from .transport import PAYLOAD_BYTES

# A round of `reduce_pieces` works on about this many bytes, which then stay in the CPU's cache.
_CPU_ROUND_BYTES = 1 << 19
_GPU_ROUND_BYTES = 1 << 28


class Share(NamedTuple):
    """This rank's part in a reduction among `ranks`."""

    reducer: Reducer
    tally: Tally
    ranks: Sequence[int]
    #: The most bytes that any rank's full tally takes. All ranks of the group have the same number.
    full_bytes: int


def travels_with_header(full_bytes: int) -> bool:
    """Such a tally is absorbed in full, so that all ranks have the same digits without asking."""
    return full_bytes <= PAYLOAD_BYTES


def split_evenly(length: int, pieces: int) -> list[slice]:
    size, larger = divmod(length, pieces)
    return [slice(*ends) for ends in pairwise(piece * size + min(piece, larger) for piece in range(pieces + 1))]


def merge(group: Group, call: str, shares: Sequence[Share], serial: int = 0) -> list[Array]:
    """A collective: each share's finished values. Small ones all travel with the header."""
    # Small tallies on a part of the mesh share a second round.
    rounds: dict[Sequence[int] | None, list[int]] = {None: []}
    room = PAYLOAD_BYTES
    for index, (_, tally, ranks, full_bytes) in enumerate(shares):
        if full_bytes <= room and type(tally.words) is np.ndarray:
            room -= full_bytes
            rounds.setdefault(None if len(ranks) == group.size else ranks, []).append(index)
    values: list[Array] = [None] * len(shares)
    for among, members in rounds.items():
        payloads = [(shares[index].tally.words, shares[index].reducer.merge) for index in members]
        for index, words in zip(members, group.agree(call, payloads, serial, among)):
            values[index] = shares[index].reducer.finish(Tally(words, shares[index].tally.window))
    for index, share in enumerate(shares):
        if values[index] is None:
            values[index] = _merge_by_slices(group, call, share)
    return values


def _merge_by_slices(group: Group, call: str, share: Share) -> Array:
    """Each rank merges and rounds one slice, so only rounded values are gathered."""
    reducer, tally, ranks, full_bytes = share
    if tally.window and not travels_with_header(full_bytes):
        (ends,) = group.agree(call, [(np.array([-tally.window.low, tally.window.high]), np.maximum)])
        tally = tally.widened(Window(-int(ends[0]), int(ends[1])))
    words, xp = tally.words, module_of(tally.words)
    gpu = xp is not np
    if gpu and group.nccl and len(ranks) == group.size and group.nccl.can_reduce(words, reducer.merge):
        group.nccl.allreduce(words, reducer.merge)
        return reducer.finish(tally)
    slices = dict(zip(ranks, split_evenly(len(words), len(ranks))))
    own = slices.pop(group.rank)
    total = words[own]
    others = xp.empty((len(slices), *total.shape), words.dtype)
    group.exchange([(peer, words[part]) for peer, part in slices.items()], list(zip(slices, others)), gpu)
    for other in others:
        getattr(xp, reducer.merge.__name__)(total, other, out=total)
    finished = reducer.finish(Tally(total, tally.window), own.start)
    values = xp.empty(len(words), finished.dtype)
    values[own] = finished
    group.exchange([(peer, finished) for peer in slices], [(peer, values[part]) for peer, part in slices.items()], gpu)
    return values


def reduce_pieces(group: Group, op: str, piece: Array, out: Array, parts: dict[int, slice], gather: bool) -> None:
    """Reduces flat pieces elementwise, among ranks that have agreed to. Each does its own of the `parts`.

    With `gather`, `out` gets all results, and may be `piece` itself; otherwise it gets this rank's part.
    The bytes sent are those of a ring allreduce, and no float is added until all its terms have met.
    """
    xp = module_of(piece)
    gpu = xp is not np
    reducer = reducer_for(op, piece.dtype, out.dtype, (0,))
    step = max(1024, (_GPU_ROUND_BYTES if gpu else _CPU_ROUND_BYTES) // (len(parts) * piece.itemsize))
    longest = max(part.stop - part.start for part in parts.values())
    terms = xp.empty((len(parts), min(step, longest)), piece.dtype)
    for offset in range(0, max(longest, 1), step):
        now = {
            peer: slice(part.start + offset, min(part.start + offset + step, part.stop)) for peer, part in parts.items()
        }
        arrived = terms[:, : len(piece[now[group.rank]])]
        group.exchange([(peer, piece[part]) for peer, part in now.items()], list(zip(now, arrived)), gpu)
        reduced = reducer.reduce(arrived)
        if gather:
            group.exchange([(peer, reduced) for peer in now], [(peer, out[part]) for peer, part in now.items()], gpu)
        else:
            out[offset : offset + step] = reduced


def piece_dtype(op: str, dtype: np.dtype) -> np.dtype:
    """The dtype that an elementwise reduction of pieces gives. Raises if there is no such reduction."""
    result = np.dtype(bool) if op in ("any", "all") else dtype
    reducer_for(op, dtype, result, (0,))
    return result


def piece_share(op: str, piece: Array, ranks: Sequence[int], largest: int) -> Share | None:
    """A piece as a tally, if pieces of `largest` elements can travel with the header."""
    reducer = reducer_for(op, piece.dtype, piece_dtype(op, piece.dtype), (0,))
    full_bytes = largest * reducer.full_bytes
    if not reducer.can_absorb or not travels_with_header(full_bytes):
        return None
    return Share(reducer, reducer.absorb(piece.reshape(1, piece.size), full=True), ranks, full_bytes)


def allreduce(
    group: Group,
    call: str,
    op: str,
    piece: Array,
    ranks: Sequence[int],
    largest: int,
    serial: int = 0,
    out: Array = None,
) -> Array:
    """A collective: the elementwise reduction of the pieces of `ranks`. None has over `largest` elements.

    A contiguous `out` of the right dtype may be used for the result.
    """
    if share := piece_share(op, piece, ranks, largest):
        return share.reducer.shaped(merge(group, call, [share], serial)[0], piece.shape)
    xp, dtype = module_of(piece), piece_dtype(op, piece.dtype)
    group.agree(call, (), serial)
    if out is None or out.dtype != dtype or not out.flags.c_contiguous:
        out = xp.empty(piece.shape, dtype)
    parts = dict(zip(ranks, split_evenly(piece.size, len(ranks))))
    reduce_pieces(group, op, piece.reshape(-1), out.reshape(-1), parts, gather=True)
    return out
