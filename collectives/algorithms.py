"""Finishes reductions across ranks. The caller holds the group's turn."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from ..kernels.backend.devices import Array, backend_of, module_of, to_host
from ..kernels.backend.shapes import Shape
from ..kernels.floats.digits import Window
from ..kernels.loops.states import Combine, alone
from ..kernels.reduce.dispatch import reducer_for
from ..kernels.reduce.reducer import NO_DIGITS, Reducer, Tally
from .group import Group
from .transports.base import PAYLOAD_BYTES

# A round of `reduce_pieces` works on about this many bytes, which then stay in the CPU's cache.
_CPU_ROUND_BYTES = 1 << 20
_GPU_ROUND_BYTES = 1 << 28
# Up to here, one round in which each rank gets all pieces is quicker than two in which they share the work.
_MOST_BYTES_TO_ALL = 1 << 17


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


class Merging:
    """How `ranks` of so many in the group merge their tallies of one reduction, into a result of `shape`."""

    def __init__(
        self, call: str, reducer: Reducer, ranks: Sequence[int], group_size: int, full_bytes: int, shape: Shape
    ) -> None:
        self.call, self.reducer, self.ranks, self.shape, self._full_bytes = call, reducer, ranks, shape, full_bytes
        self._fits_header = travels_with_header(full_bytes) and len(ranks) == group_size
        self._finish = reducer.finisher()

    def share(self, tally: Tally) -> Share:
        return Share(self.reducer, tally, self.ranks, self._full_bytes)

    def result(self, group: Group, tally: Tally, lineage: int = 0) -> Array:
        """A collective."""
        if self._fits_header and type(tally.words) is np.ndarray:
            return self._finish(
                group.agree(self.call, lineage, tally.words, self.reducer.merge), tally.window, self.shape
            )
        return self.reducer.shaped(merge(group, self.call, [self.share(tally)], lineage)[0], self.shape)


class _Bundle:
    """The tallies of several shares, as one array of bytes."""

    def __init__(self, shares: Sequence[Share]) -> None:
        self._merges = [share.reducer.merge for share in shares]
        self._parts = [share.tally.words for share in shares]
        self._offsets = list(accumulate((part.nbytes for part in self._parts), initial=0))
        self.words = np.frombuffer(b"".join([part.tobytes() for part in self._parts]), np.uint8)

    def _views(self, words: np.ndarray) -> list[np.ndarray]:
        return [np.ndarray(part.shape, part.dtype, words, offset) for part, offset in zip(self._parts, self._offsets)]

    def merge(self, own: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        merged = own.copy()
        for merge_words, total, other in zip(self._merges, self._views(merged), self._views(theirs)):
            merge_words(total, other, out=total)
        return merged

    def split(self, words: np.ndarray) -> list[np.ndarray]:
        """Copies, which are aligned as kernels need them."""
        return [view.copy() for view in self._views(words)]


def merge(group: Group, call: str, shares: Sequence[Share], lineage: int = 0) -> list[Array]:
    """A collective: each share's finished values. Small ones all travel with the header."""
    # Small tallies on a part of the mesh share a second round.
    rounds: dict[Sequence[int] | None, list[int]] = {None: []}
    room = PAYLOAD_BYTES
    for index, (_, tally, ranks, full_bytes) in enumerate(shares):
        if full_bytes <= room and type(tally.words) is np.ndarray:
            room -= full_bytes
            rounds.setdefault(None if len(ranks) == group.size else ranks, []).append(index)
    values: dict[int, Array] = {}
    for among, members in rounds.items():
        bundle = _Bundle([shares[index] for index in members])
        if among is None:
            merged = group.agree(call, lineage, bundle.words, bundle.merge)
        else:
            merged = group.merge_among(call, bundle.words, bundle.merge, among)
        for index, words in zip(members, bundle.split(merged)):
            values[index] = shares[index].reducer.finish(Tally(words, shares[index].tally.window))
    return [
        values[index] if index in values else _merge_by_slices(group, call, share) for index, share in enumerate(shares)
    ]


def in_common_window(group: Group, call: str, tally: Tally, lineage: int = 0) -> Tally:
    """A collective."""
    ends = group.agree(call, lineage, np.array([-tally.window.low, tally.window.high]), np.maximum)
    return tally.widened(Window(-int(ends[0]), int(ends[1])))


def _merge_by_slices(group: Group, call: str, share: Share) -> Array:
    """Each rank merges and rounds one slice, so only rounded values are gathered."""
    reducer, tally, ranks, full_bytes = share
    if tally.window != NO_DIGITS and not travels_with_header(full_bytes):
        tally = in_common_window(group, call, tally)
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


def reduce_pieces(
    group: Group,
    function: Callable[[Array], Array],
    piece: Array,
    parts: dict[int, slice],
    gather: bool,
    out: Array | None = None,
) -> Array:
    """`function` of the ranks' stacked pieces, among ranks that have agreed to.

    Each rank does its own of the `parts` of the last axis. With `gather` it gets all results, and `out` may be
    `piece` itself. The bytes sent are those of a ring allreduce, and no float is added until all terms have met.
    """
    xp, own = module_of(piece), parts[group.rank]
    gpu = xp is not np
    item_bytes = piece.itemsize * prod(piece.shape[:-1])
    step = max(256, (_GPU_ROUND_BYTES if gpu else _CPU_ROUND_BYTES) // (len(parts) * item_bytes))
    longest = max(part.stop - part.start for part in parts.values())
    terms = xp.empty((len(parts), *piece.shape[:-1], min(step, longest)), piece.dtype)
    for offset in range(0, max(longest, 1), step):
        now = {
            peer: slice(part.start + offset, min(part.start + offset + step, part.stop)) for peer, part in parts.items()
        }
        arrived = terms[..., : piece[..., now[group.rank]].shape[-1]]
        group.exchange([(peer, piece[..., part]) for peer, part in now.items()], list(zip(now, arrived)), gpu)
        reduced = function(arrived)
        if out is None:
            out = xp.empty(piece.shape[-1] if gather else own.stop - own.start, reduced.dtype)
        if gather:
            group.exchange([(peer, reduced) for peer in now], [(peer, out[part]) for peer, part in now.items()], gpu)
        else:
            out[offset : offset + step] = reduced
    assert out is not None
    return out


def combiner(group: Group, call: str, ranks: Sequence[int], gpu: bool, lineage: int = 0) -> Combine:
    """A collective. Each set of `ranks` may then call the result as often as it needs."""
    group.open(call, gpu, lineage)
    return combine_agreed(group, call, ranks)


def combine_agreed(group: Group, call: str, ranks: Sequence[int]) -> Combine:
    if len(ranks) == 1:
        return alone

    def combine(piece: Array, function: Callable[[Array], Array]) -> Array:
        if piece.nbytes * len(ranks) > _MOST_BYTES_TO_ALL:
            parts = dict(zip(ranks, split_evenly(piece.shape[-1], len(ranks))))
            return reduce_pieces(group, function, piece, parts, gather=True)
        if not travels_with_header(piece.nbytes * len(ranks)):
            pieces = module_of(piece).empty((len(ranks), *piece.shape), piece.dtype)
            group.exchange([(peer, piece) for peer in ranks], list(zip(ranks, pieces)), backend_of(piece).is_gpu)
            return function(pieces)
        stack = np.zeros((len(ranks), *piece.shape), piece.dtype)
        stack[ranks.index(group.rank)] = to_host(piece)
        filled = group.merge_among(call, stack.view(np.uint8), np.bitwise_or, ranks)
        return function(backend_of(piece).adopt(filled.view(piece.dtype)))

    return combine


def sum_of_earlier(group: Group, words: Array, ranks: Sequence[int]) -> Array:
    """The sum of the integers of the ranks that precede this one in `ranks`, which have agreed to this."""
    xp, index = module_of(words), ranks.index(group.rank)
    earlier, arrived = xp.zeros_like(words), xp.zeros_like(words)
    # The stretch of ranks that each has summed doubles in each round.
    for distance in (1 << level for level in range((len(ranks) - 1).bit_length())):
        sends = [(ranks[index + distance], earlier + words)] if index + distance < len(ranks) else []
        receives = [(ranks[index - distance], arrived)] if index >= distance else []
        group.exchange(sends, receives, xp is not np)
        earlier = earlier + arrived if receives else earlier
    return earlier


@lru_cache(maxsize=256)
def piece_reducer(op: str, dtype: np.dtype) -> Reducer:
    """Reduces stacked pieces elementwise. Raises if there is no such reduction."""
    return reducer_for(op, dtype, np.dtype(bool) if op in ("any", "all") else dtype, (0,))


def piece_share(op: str, piece: Array, ranks: Sequence[int], largest: int) -> Share | None:
    """A piece as a tally, if pieces of `largest` elements can travel with the header."""
    reducer = piece_reducer(op, piece.dtype)
    full_bytes = largest * reducer.full_bytes
    if not reducer.can_absorb or not travels_with_header(full_bytes):
        return None
    return Share(reducer, reducer.absorb([piece.reshape(1, piece.size)], full=True), ranks, full_bytes)


def allreduce(
    group: Group,
    call: str,
    op: str,
    piece: Array,
    ranks: Sequence[int],
    largest: int,
    lineage: int = 0,
    out: Array | None = None,
) -> Array:
    """A collective: the elementwise reduction of the pieces of `ranks`. None has over `largest` elements.

    A contiguous `out` of the right dtype may be used for the result.
    """
    if share := piece_share(op, piece, ranks, largest):
        return Merging(call, share.reducer, ranks, group.size, share.full_bytes, piece.shape).result(
            group, share.tally, lineage
        )
    reducer = piece_reducer(op, piece.dtype)
    group.agree(call, lineage)
    if out is None or out.dtype != reducer.dtype or not out.flags.c_contiguous:
        out = module_of(piece).empty(piece.shape, reducer.dtype)
    parts = dict(zip(ranks, split_evenly(piece.size, len(ranks))))
    reduce_pieces(group, reducer.reduce, piece.reshape(-1), parts, gather=True, out=out.reshape(-1))
    return out
