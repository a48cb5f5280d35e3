"""The ranks of one communicator, and the header with which they open every collective."""

from __future__ import annotations

import builtins
import hashlib
import json
import struct
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from ..kernels.backend.devices import Array, module_of
from .errors import CollectiveError, RankGoneError, by_rank, users_line
from .transports.base import GOODBYE, HEADER_BYTES, PAYLOAD_BYTES, Messages, Transport, partners

if TYPE_CHECKING:
    from .transports.nccl import NcclTransport

#: Merges two ranks' words, exactly and in any order, into a new array.
Merge = Callable[[np.ndarray, np.ndarray], np.ndarray]

#: For each step of recursive doubling: the peer, whether to send, and whether to receive.
Steps = tuple[tuple[int, bool, bool], ...]

#: For some partners: the array that leaves with the header, and the one that takes what arrives with theirs.
Parcels = dict[int, tuple[np.ndarray | None, np.ndarray | None]]

#: A hash of the call, and its operands' lineage.
_pack_header = struct.Struct("<qq").pack
_NO_WORDS = np.empty(0, np.uint8)
_NO_PARCEL = (None, None)
_DISAGREED = b"\xff" * HEADER_BYTES
_TEXT = b"\xfd" * HEADER_BYTES
_DATA = b"\xfc" * HEADER_BYTES
#: Up to here, copying an array into a note and out of it costs less than a message of its own.
LONGEST_DATA_NOTE = 1 << 13
_SHARED_ERRORS = (
    TypeError,
    ValueError,
    IndexError,
    OverflowError,
    MemoryError,
    FileNotFoundError,
    PermissionError,
    OSError,
    Exception,
)


@dataclass
class Collective:
    call: str
    line: str
    bytes: int = 0


active_log: ContextVar[list[Collective] | None] = ContextVar("active_log", default=None)


@lru_cache(maxsize=4096)
def _signature(call: str) -> int:
    return int.from_bytes(hashlib.blake2b(call.encode(errors="replace"), digest_size=8).digest(), signed=True)


@lru_cache(maxsize=1024)
def _steps(rank: int, ranks: Sequence[int]) -> Steps:
    return tuple((ranks[peer], sends, receives) for peer, sends, receives in partners(ranks.index(rank), len(ranks)))


def parcel_partners(rank: int, size: int) -> set[int]:
    """The ranks with which this one swaps headers. A parcel to one of them holds up to `LONGEST_DATA_NOTE` bytes."""
    return {peer for peer, sends, receives in partners(rank, size) if sends and receives}


def _outcome_of(error: Exception) -> dict[str, Any]:
    kind = next(base for base in type(error).__mro__ if base in _SHARED_ERRORS)
    return {"error": kind.__name__, "message": str(error)}


def _values(outcomes: list[dict[str, Any]], own_error: Exception | None) -> list[Any]:
    """Raises the first error among the ranks' outcomes."""
    if own_error and outcomes.count(_outcome_of(own_error)) == len(outcomes):
        raise own_error
    for rank, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise getattr(builtins, outcome["error"])(f"on rank {rank}: {outcome['message']}") from own_error
    return [outcome["value"] for outcome in outcomes]


def _disagreement(calls: list[dict[str, Any]]) -> CollectiveError:
    if len({each["call"] for each in calls}) > 1:
        return CollectiveError(
            "ranks disagree about a collective. All ranks must make the same calls, in the same order:"
            + by_rank([f"{each['call']} at {each['line']}" for each in calls])
        )
    return CollectiveError(
        f"ranks disagree about the arrays that reach a collective, {calls[0]['call']}. Here or earlier, some have used "
        "another array, number or index than others, such as an unseeded random one, or have not made the same calls "
        "in the same order. `spmd check` finds the first line that differs:"
        + by_rank([f"lineage {each['lineage'] % 2**64:016x} at {each['line']}" for each in calls])
    )


class Group:
    """A collective calls `agree`, on all ranks, before it moves any data. One rank needs no transport."""

    def __init__(self, transport: Transport | None) -> None:
        self.transport: Any = transport
        self.rank, self.size = (transport.rank, transport.size) if transport else (0, 1)
        self.ranks = range(self.size)
        #: Equal for groups of the same ranks, although each is a channel of its own.
        self.members = (transport.members or object()) if transport else (0,)
        #: Held from a collective's header to its last message, so that threads take turns.
        self.turn = threading.RLock()
        self._steps = _steps(self.rank, self.ranks)
        self._gone: int | None = None
        self._collectives = 0
        self._nccl: NcclTransport | None = None
        self._has_tried_nccl = False
        #: A hash of what all ranks should have had in common since the last collective, and the last such thing.
        self._vouched = 0
        self._last_vouched: tuple[str, tuple[int, ...]] | None = None

    def position(self) -> int:
        """A number that all ranks share, and that each collective and each `vouch_for` changes."""
        return hash((self._collectives, self._vouched))

    def start_afresh(self) -> None:
        """For ranks that have gone different ways, as after an error."""
        self._vouched = 0

    def vouch_for(self, meaning: str, *numbers: int) -> None:
        """The next collective's header also checks, at no cost, that all ranks have had these numbers."""
        self._vouched = hash((self._vouched, *numbers))
        self._last_vouched = (meaning, numbers)

    def agree(
        self,
        call: str,
        lineage: int = 0,
        words: np.ndarray = _NO_WORDS,
        merge: Merge | None = None,
        refusal: Exception | None = None,
        parcels: Parcels | None = None,
    ) -> np.ndarray:
        """Checks that all ranks make the same `call` on arrays of this `lineage`.

        The same messages merge their few `words`, or else deliver `parcels`.
        """
        with self.turn:
            vouched, self._vouched = self._vouched, 0
            header = _pack_header(_signature(call), lineage ^ vouched)
            while (merged := self._merged(call, header, words, merge, self._steps, parcels)) is None:
                self._compare_calls(call, lineage, bool(vouched), refusal)
            self._collectives += 1
            return merged

    def _compare_calls(self, call: str, lineage: int, has_vouched: bool, refusal: Exception | None) -> None:
        """After headers that differ. It raises, unless some rank has only made an `offer` and goes on from there."""
        described = call
        if has_vouched and self._last_vouched:
            described += ", after {} {},".format(*self._last_vouched)
        own = {"value": {"call": described, "lineage": lineage, "line": users_line()}}
        calls = _values(self._gather(call, _outcome_of(refusal) if refusal else own), refusal)
        if None not in calls:
            raise _disagreement(calls)

    def offer(self, call: str, lineage: int) -> bool:
        """Whether all ranks offer this collective now. Any other that they open instead waits for this rank."""
        with self.turn, suppress(RankGoneError):
            if self._merged(call, _pack_header(_signature(call), lineage), _NO_WORDS, None, self._steps) is not None:
                return True
            _values(self._gather(call, {"value": None}), None)
        return False

    def merge_among(self, call: str, words: np.ndarray, merge: Merge, ranks: Sequence[int]) -> np.ndarray:
        """A further round of a collective that all ranks have agreed on, among some of them."""
        header, steps = _pack_header(_signature(call), 0), _steps(self.rank, ranks)
        if (merged := self._merged(call, header, words, merge, steps, is_header=False)) is None:
            raise CollectiveError(f"ranks have parted in the middle of {call} at {users_line()}")
        return merged

    def _merged(
        self,
        call: str,
        header: bytes,
        words: np.ndarray,
        merge: Merge | None,
        steps: Steps,
        parcels: Parcels | None = None,
        is_header: bool = True,
    ) -> np.ndarray | None:
        """Recursive doubling, in which one differing header reaches every rank. Then all give None."""
        if (log := active_log.get()) is not None and steps:
            if is_header or not log:
                log.append(Collective(call, users_line()))
            log[-1].bytes += sum(sends for _, sends, _ in steps) * words.nbytes
            log[-1].bytes += sum(each.nbytes for each, _ in (parcels or {}).values() if each is not None)
        handed_over = False
        leaving: np.ndarray | None
        for peer, sends, receives in steps:
            if merge:
                leaving, landing = words, None
            else:
                leaving, landing = parcels.get(peer, _NO_PARCEL) if parcels else _NO_PARCEL
            note = (header if leaving is None else header + leaving.tobytes()) if sends else None
            answer = self.transport.swap(peer, note, receives) if self._gone is None else GOODBYE
            if not receives:
                # A rank that only sends gets the result back, not a part to merge.
                handed_over = True
                continue
            if not answer.startswith(header) or header is _DISAGREED:
                header = _DISAGREED
                self._check_present(peer, answer, call)
            elif merge:
                theirs = self.transport.words_in(answer, words)
                words = theirs.copy() if handed_over else merge(words, theirs)
            elif landing is not None:
                landing[...] = self.transport.words_in(answer, landing)
        return None if header is _DISAGREED else words

    def refuse(self, name: str, error: Exception) -> NoReturn:
        """Joins the collective that this rank has bad input for, so that the other ranks raise its error too."""
        self.agree(f"{name} with bad input ({error})", refusal=error)
        raise error

    def open(self, call: str, gpu: bool, lineage: int = 0) -> None:
        """Agrees on a collective in which only some ranks may go on to exchange."""
        self.agree(call, lineage)
        if gpu:
            _ = self.nccl  # Starting NCCL takes all ranks.

    def _check_present(self, peer: int, answer: bytes, call: str) -> None:
        if answer.startswith(GOODBYE):
            self._gone = peer if self._gone is None else self._gone
            raise RankGoneError(
                f"rank {self._gone} has ended, but rank {self.rank} waits for it in {call} at {users_line()}. "
                "This is a collective: all ranks must call it"
            )

    def _gather(self, call: str, value: object) -> list[Any]:
        """Every rank's JSON value, in rounds that double what each rank knows."""
        known = {str(self.rank): value}
        for peer, sends, receives in self._steps:
            text = np.frombuffer(json.dumps(known).encode(), np.uint8)
            answer = self.transport.swap(peer, _TEXT + len(text).to_bytes(8) if sends else None, receives)
            if receives:
                self._check_present(peer, answer, call)
            theirs = np.empty(int.from_bytes(answer[HEADER_BYTES : HEADER_BYTES + 8]) if receives else 0, np.uint8)
            self.transport.exchange([(peer, text)] if sends else [], [(peer, theirs)] if receives else [])
            known.update(json.loads(theirs.tobytes()) if receives else {})
        return [known[str(rank)] for rank in self.ranks]

    def share(self, call: str, value: object, lineage: int = 0) -> list[Any]:
        """A collective: every rank's small JSON value."""
        with self.turn:
            self.agree(call, lineage)
            return self._gather(call, value)

    def share_count(self, call: str, count: int, lineage: int = 0) -> list[int]:
        """Like `share`, but within the header where that has room."""
        if 8 * self.size > PAYLOAD_BYTES:
            return self.share(call, count, lineage)
        counts = np.zeros(self.size, np.int64)
        counts[self.rank] = count
        return self.agree(call, lineage, counts, np.add).tolist()

    def share_outcome(self, call: str, attempt: Callable[[], object], lineage: int = 0) -> list[Any]:
        """Like `share`, for a value that some ranks may fail to produce. Then all ranks raise that error."""
        own_error = None
        try:
            outcome = {"value": attempt()}
        except Exception as error:
            own_error, outcome = error, _outcome_of(error)
        return _values(self.share(call, outcome, lineage), own_error)

    @property
    def nccl(self) -> NcclTransport | None:
        """The first use is a collective."""
        if self.size == 1 or not self.transport.has_processes:
            return None
        if not self._has_tried_nccl:
            from .transports.nccl import connect

            self._nccl, self._has_tried_nccl = connect(self), True
        return self._nccl

    def exchange(self, sends: Messages, receives: Messages, gpu: bool) -> None:
        """Moves arrays of any strides between ranks that have agreed to. All ranks call this, holding the turn."""
        if log := active_log.get():
            log[-1].bytes += sum(array.nbytes for peer, array in sends if peer != self.rank)
        longest_note, has_posted = 0 if gpu else LONGEST_DATA_NOTE, False
        kept, packed, in_notes, landings, copies = [], [], [], [], []
        for peer, array in sends:
            if peer == self.rank:
                kept.append(array)
            elif array.nbytes > longest_note:
                packed.append((peer, array if _is_packed(array) else _packed(array)))
            elif array.size:
                self.transport.post(peer, _DATA + (array if array.dtype.isnative else _packed(array)).tobytes())
                has_posted = True
        for peer, array in receives:
            if peer == self.rank:
                array[...] = kept.pop(0).reshape(array.shape)
            elif array.nbytes <= longest_note:
                in_notes.append((peer, array))
            elif _is_packed(array):
                landings.append((peer, array))
            else:
                landings.append((peer, module_of(array).empty(array.shape, array.dtype.newbyteorder("="))))
                copies.append((array, landings[-1][1]))
        transport: Any = (self.nccl or self.transport) if gpu else self.transport
        if packed or landings:
            (transport.exchange_from_gpu if gpu else transport.exchange)(packed, landings)
            for array, landing in copies:
                array[...] = landing
        for peer, array in in_notes:
            if array.size:
                self._receive_note(peer, array)
        if has_posted:
            self.transport.finish_posted()

    def _receive_note(self, peer: int, array: np.ndarray) -> None:
        answer = self.transport.swap(peer, None, True)
        if not answer.startswith(_DATA):
            self._check_present(peer, answer, "an exchange")
            raise CollectiveError(f"ranks have parted in the middle of a collective at {users_line()}")
        array[...] = self.transport.words_in(answer, array if array.dtype.isnative else _packed(array))


def _is_packed(array: Array) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


def _packed(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), order="C")
