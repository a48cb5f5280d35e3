"""Joins the ranks' traces into one list of events, and finds where two such lists part."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from .output import Output


class Value(NamedTuple):
    #: The dtype and shape.
    kind: str
    digest: int
    #: The hash of its elements in any order, once rows may have moved.
    unordered: int | None
    text: str | None


class Summary(NamedTuple):
    """One rank's part of a value. JSON holds it as a list."""

    kind: str
    #: The start and stop of a block on each axis, or the rank that holds some rows by their ids.
    place: list[list[int]] | int
    digest: int
    unordered: int | None
    text: str | None

    @property
    def is_whole(self) -> bool:
        if isinstance(self.place, int):
            return False
        return not self.place or self.kind.endswith(str(tuple(stop - start for start, stop in self.place)))


class TraceLine(TypedDict, total=False):
    """A line of one rank's trace: an event, the late values of an event, or one other fact about the run."""

    key: str
    name: str
    line: str
    #: By role. A value that is pending has None, and may follow in a later line.
    values: dict[str, Summary | None]
    #: The strand's path, and how many operations it had made.
    strand: Sequence[tuple[int, str, int]]
    after: int
    on_own_communicator: bool
    finished: int
    saved: str | None
    loaded: str | None
    skipped: str
    is_split: bool


class Split(NamedTuple):
    """A value that differs between two ranks that should have the same."""

    role: str
    ranks: tuple[int, int]
    values: tuple[Value, Value]


@dataclass
class Event:
    key: str
    name: str
    line: str
    #: By role, those that the operation receives first. A result that is never resolved is left out.
    values: dict[str, Value]
    #: Whether the script gave its ranks as an MPI communicator, which on other layouts may be a part of the job.
    on_own_communicator: bool = False
    split: Split | None = None

    @property
    def is_record(self) -> bool:
        return self.name.startswith("record(")


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    #: The rank count that each finished rank saw.
    finished: list[int] = field(default_factory=list)
    output: Output | None = None
    records_only: bool = False
    #: What identifies the contents of each checkpoint that was saved, and of each that was loaded.
    saved: set[str | None] = field(default_factory=set)
    loaded: set[str | None] = field(default_factory=set)
    #: Whether it would show the events of other threads than the main one.
    has_threads: bool = True
    #: The operations that were left out, and whether any of them ran on a part of the job.
    skipped: dict[str, None] = field(default_factory=dict)
    has_split_work: bool = False
    #: The line of each value that stayed pending, or that only some ranks gave their parts of.
    unseen: list[str] = field(default_factory=list)

    def comparable_with(self, other: Trace) -> list[Event]:
        """Without the kinds of event that either trace lacks."""
        events = self.events
        if self.records_only != other.records_only:
            events = [event for event in events if event.is_record]
        if not other.has_threads:
            events = [event for event in events if not event.key.startswith("thread ")]
        if (self.has_split_work or other.has_split_work) and self.has_threads and other.has_threads:
            events = [event for event in events if not event.on_own_communicator]
        return events

    @property
    def records_by_id(self) -> bool:
        return any("(rows" in value.kind for event in self.events for value in event.values.values())


def lines_of(folder: Path, rank: int) -> Iterator[TraceLine]:
    path = folder / f"{rank}.trace"
    if path.exists():
        with open(path, "rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _joined(event: Event, role: str, by_rank: dict[int, Summary]) -> Value:
    parts: dict[str, tuple[int, Value]] = {}
    for rank, summary in by_rank.items():
        own = Value(summary.kind, summary.digest, summary.unordered, summary.text)
        first, theirs = parts.setdefault(str(summary.place), (rank, own))
        if own != theirs and not event.split:
            event.split = Split(role, (first, rank), (theirs, own))
    _, digests, unordered, _ = zip(*(value for _, value in parts.values()))
    return own._replace(digest=sum(digests) % 2**64, unordered=None if None in unordered else sum(unordered) % 2**64)


def _place(line: TraceLine, arrival: int) -> list[tuple]:
    """A thread's events follow the operation after which it was started."""
    return [*((operations, 1, *rest) for operations, *rest in line["strand"]), (line["after"], 0, "", arrival)]


def read_trace(folder: Path, ranks: int) -> Trace:
    trace, events, places = Trace(), dict[str, Event](), dict[str, list[tuple]]()
    #: By key, role and rank.
    found: dict[str, dict[str, dict[int, Summary]]] = defaultdict(dict)
    for rank in range(ranks):
        for line in lines_of(folder, rank):
            if "finished" in line:
                trace.finished.append(line["finished"])
            elif "saved" in line:
                trace.saved.add(line["saved"])
            elif "loaded" in line:
                trace.loaded.add(line["loaded"])
            elif "skipped" in line:
                trace.skipped[line["skipped"]] = None
                trace.has_split_work |= line["is_split"]
            if (key := line.get("key")) is None:
                continue
            if "name" in line and key not in events:
                events[key] = Event(key, line["name"], line["line"], {}, line.get("on_own_communicator", False))
                places[key] = _place(line, len(places))
            if "name" in line and line["name"] != events[key].name and not events[key].split:
                ours, theirs = (Value(name, 0, None, None) for name in (events[key].name, line["name"]))
                events[key].split = Split("call", (0, rank), (ours, theirs))
            for role, summary in line["values"].items():
                by_rank = found[key].setdefault(role, {})
                if summary:
                    by_rank[rank] = Summary(*summary)
    for key in sorted(events, key=places.__getitem__):
        event = events[key]
        for role, by_rank in found[key].items():
            # Whole values need not be on every rank, but blocks add up only if none is missing.
            if len(by_rank) == ranks or (by_rank and all(each.is_whole for each in by_rank.values())):
                event.values[role] = _joined(event, role, by_rank)
            else:
                trace.unseen.append(event.line)
        trace.events.append(event)
    return trace


class Parting(NamedTuple):
    """The first event at which two lists differ. Without a `role`, they call different operations."""

    position: int
    ours: Event | None
    theirs: Event | None
    role: str | None


def first_parting(
    ours: list[Event], theirs: list[Event], in_any_order: bool, both_whole: bool = True
) -> Parting | None:
    """With `in_any_order`, values that hold the same elements agree, except for records."""
    for index, (one, other) in enumerate(zip(ours, theirs)):
        if one.name != other.name:
            return Parting(index, one, other, None)
        for role in filter(other.values.__contains__, one.values):
            a, b = one.values[role], other.values[role]
            is_shuffled = in_any_order and not one.is_record and a.unordered is not None and a.unordered == b.unordered
            if (a.kind, a.text) != (b.kind, b.text) or (a.digest != b.digest and not is_shuffled and a.text is None):
                return Parting(index, one, other, role)
    if both_whole and len(ours) < len(theirs):
        return Parting(len(ours), None, theirs[len(ours)], None)
    if both_whole and len(ours) > len(theirs):
        return Parting(len(theirs), ours[len(theirs)], None, None)
    return None


def read_dump(folder: Path, only_rank: int | None = None) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The value that a run saved, and the sorted ids of its rows if it has them."""
    parts = [dict(np.load(path)) for path in sorted(folder.glob(f"{'*' if only_rank is None else only_rank}.npz"))]
    if not parts:
        return None
    if "ids" in parts[0]:
        ids, rows = (np.concatenate([part[name] for part in parts]) for name in ("ids", "block"))
        return rows[np.argsort(ids, kind="stable")], np.sort(ids)
    ends = [part["starts"].astype(int) + part["block"].shape for part in parts]
    whole = np.zeros(np.max(ends, axis=0).astype(int), parts[0]["block"].dtype)
    for part, end in zip(parts, ends):
        whole[tuple(map(slice, part["starts"].astype(int), end.astype(int)))] = part["block"]
    return whole, None


def _ordinal(number: np.ndarray) -> int:
    """Neighbouring floats have neighbouring ordinals."""
    bits = int(abs(number).view(f"i{number.itemsize}"))
    return -bits if np.signbit(number) else bits


class Details(TypedDict, total=False):
    """What is known of how two values differ."""

    #: So many elements of `size` differ, the first at `index`.
    differing: int
    size: int
    index: list[int]
    values: list[str]
    ulps: int | None


def differences(a: np.ndarray, b: np.ndarray, ids: np.ndarray | None) -> Details:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return {}
    differs = np.zeros(a.shape, bool)
    for p, q in ((a.real, b.real), (a.imag, b.imag)):
        differs |= ((p != q) | (np.signbit(p) != np.signbit(q))) & ~(np.isnan(p) & np.isnan(q))
    if not differs.any():
        return {}
    index = [int(each) for each in np.unravel_index(differs.argmax(), a.shape)]
    first, second = np.asarray(a[tuple(index)]), np.asarray(b[tuple(index)])
    ulps = None
    if a.dtype.kind in "fc" and not np.isnan([first, second]).any():
        ulps = max(abs(_ordinal(p) - _ordinal(q)) for p, q in ((first.real, second.real), (first.imag, second.imag)))
    if ids is not None:
        index[0] = int(ids[index[0]])
    return {
        "differing": int(differs.sum()),
        "size": a.size,
        "index": index,
        "values": [str(first), str(second)],
        "ulps": ulps,
    }
