"""Joins the ranks' traces into one list of events, and finds where two such lists part."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class Value(NamedTuple):
    #: The dtype and shape.
    kind: str
    digest: int
    #: The hash of its elements in any order, once rows may have moved.
    unordered: int | None
    text: str | None


@dataclass
class Event:
    key: str
    name: str
    line: str
    #: By role, those that the operation receives first. A result that is never resolved is left out.
    values: dict[str, Value]
    #: The role of a value that differs between ranks that should all have the same, those ranks, and their values.
    split: tuple[str, int, int, Value, Value] | None = None


@dataclass
class Trace:
    events: list[Event] = field(default_factory=list)
    #: The rank count that each finished rank saw.
    finished: list[int] = field(default_factory=list)

    @property
    def records_by_id(self) -> bool:
        return any("(rows" in value.kind for event in self.events for value in event.values.values())


def lines_of(folder: Path, rank: int) -> Iterator[dict[str, Any]]:
    path = folder / f"{rank}.trace"
    if path.exists():
        with open(path, "rb") as file:
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))


def _joined(event: Event, role: str, by_rank: dict[int, list[Any]]) -> Value:
    parts: dict[str, tuple[int, Value]] = {}
    for rank, (kind, place, *rest) in by_rank.items():
        own = Value(kind, *rest)
        first, theirs = parts.setdefault(str(place), (rank, own))
        if own != theirs and not event.split:
            event.split = role, first, rank, theirs, own
    _, digests, unordered, _ = zip(*(value for _, value in parts.values()))
    return own._replace(digest=sum(digests) % 2**64, unordered=None if None in unordered else sum(unordered) % 2**64)


def read_trace(folder: Path, ranks: int) -> Trace:
    trace, found = Trace(), dict[str, tuple[Event, dict[str, dict[int, Any]], set[int]]]()
    places: dict[str, tuple[int, int]] = {}
    for rank in range(ranks):
        operations = 0
        for line in lines_of(folder, rank):
            trace.finished += [line["finished"]] if "finished" in line else []
            if "key" not in line:
                continue
            key = line["key"]
            event, values, callers = found.setdefault(
                key, (Event(key, line.get("name", ""), line.get("line", ""), {}), {}, set())
            )
            operations += key.startswith("#") and "name" in line
            places.setdefault(key, (operations, len(places)))
            callers.add(rank)
            if line.get("name", event.name) != event.name and not event.split:
                event.split = "call", 0, rank, Value(event.name, 0, None, None), Value(line["name"], 0, None, None)
            for role, described in line["values"].items():
                values.setdefault(role, {}).update({rank: described} if described else {})
    for key in sorted(found, key=places.__getitem__):
        event, values, callers = found[key]
        for role, by_rank in values.items():
            # Whole values need not be on every rank, but blocks add up only if none is missing.
            if len(by_rank) == ranks or (
                by_rank and all(each[1] == [] or _is_whole(each) for each in by_rank.values())
            ):
                event.values[role] = _joined(event, role, by_rank)
        trace.events.append(event)
    return trace


def _is_whole(described: list[Any]) -> bool:
    kind, place = described[:2]
    return isinstance(place, list) and kind.endswith(str(tuple(stop - start for start, stop in place)))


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
            is_shuffled = (
                in_any_order and one.key.startswith("#") and a.unordered is not None and a.unordered == b.unordered
            )
            if (a.kind, a.text) != (b.kind, b.text) or (a.digest != b.digest and not is_shuffled and a.text is None):
                return Parting(index, one, other, role)
    if both_whole and len(ours) != len(theirs):
        index = min(len(ours), len(theirs))
        return Parting(index, *(events[index] if index < len(events) else None for events in (ours, theirs)), None)  # type: ignore[call-arg, arg-type]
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


def differences(a: np.ndarray, b: np.ndarray, ids: np.ndarray | None) -> dict[str, Any] | None:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return None
    differs = np.zeros(a.shape, bool)
    for p, q in ((a.real, b.real), (a.imag, b.imag)):
        differs |= ((p != q) | (np.signbit(p) != np.signbit(q))) & ~(np.isnan(p) & np.isnan(q))
    if not differs.any():
        return None
    index = [int(each) for each in np.unravel_index(differs.argmax(), a.shape)]
    first, second = np.asarray(a[tuple(index)]), np.asarray(b[tuple(index)])
    ulps = None
    if a.dtype.kind in "fc" and not np.isnan([first, second]).any():
        ulps = max(abs(_ordinal(p) - _ordinal(q)) for p, q in ((first.real, second.real), (first.imag, second.imag)))
    index[:1] = index[:1] if ids is None else [int(ids[index[0]])]
    return {
        "differing": int(differs.sum()),
        "size": a.size,
        "index": index,
        "values": [str(first), str(second)],
        "ulps": ulps,
    }


BASELINE_FORMAT, BASELINE_VERSION = "spmd baseline", 1


def save_baseline(path: Path, trace: Trace) -> None:
    events = [[event.key, event.name, event.line, event.values] for event in trace.events]
    unfinished = path.with_name(f".{path.name}.partial")
    unfinished.write_text(json.dumps({"format": BASELINE_FORMAT, "version": BASELINE_VERSION, "events": events}))
    unfinished.replace(path)


def load_baseline(path: Path) -> Trace:
    try:
        stored = json.loads(path.read_bytes())
        if (stored["format"], stored["version"]) == (BASELINE_FORMAT, BASELINE_VERSION):
            return Trace(
                [
                    Event(key, name, line, {role: Value(*each) for role, each in values.items()})
                    for key, name, line, values in stored["events"]
                ]
            )  # type: ignore[misc]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a baseline, or is damaged: write one with --save-baseline") from None
    raise ValueError(f"the baseline {path} has version {stored['version']}, which needs a newer spmd")
