"""The results of a run as a file. `docs/checking.md` has the format."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TypedDict

from .output import Output, Printed
from .traces import Event, Trace, Value

FORMAT, VERSION = "spmd baseline", 2


class _Version2(TypedDict):
    """The keys that version 2 adds."""

    on_own_communicator: list[str]
    has_split_work: bool
    records_only: bool
    mesh: list[int]
    #: The first fields of each `Printed`.
    output: list[tuple[str, int, str, bool, bool]]


def save_baseline(path: Path, trace: Trace) -> None:
    stored = {
        "format": FORMAT,
        "version": VERSION,
        "events": [[event.key, event.name, event.line, event.values] for event in trace.events],
        "on_own_communicator": [event.key for event in trace.events if event.on_own_communicator],
        "has_split_work": trace.has_split_work,
        "records_only": trace.records_only,
        "mesh": trace.output and trace.output.mesh,
        "output": [line[:5] for line in trace.output.lines] if trace.output else [],
    }
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.partial")
    unfinished.write_text(json.dumps(stored))
    unfinished.replace(path)


def _checked[Kind](value: object, kind: type[Kind]) -> Kind:
    if not isinstance(value, kind):
        raise TypeError(value)
    return value


def _event(key: str, name: str, line: str, values: dict[str, tuple[str, int, int | None, str | None]]) -> Event:
    described = {
        role: Value(_checked(kind, str), _checked(digest, int), unordered, text and _checked(text, str))
        for role, (kind, digest, unordered, text) in values.items()
    }
    return Event(_checked(key, str), _checked(name, str), _checked(line, str), described)


def _from_version_1(events: list[Event]) -> Trace:
    """It has no output and no threads, and it holds text and Python objects by their place in memory."""
    for event in events:
        event.values = {
            role: value for role, value in event.values.items() if not value.kind.startswith(("object", "str", "bytes"))
        }
    return Trace(events, has_threads=False)


def _from_version_2(events: list[Event], stored: _Version2) -> Trace:
    marked = set(stored["on_own_communicator"])
    for event in events:
        event.on_own_communicator = event.key in marked
    by_rank: dict[int, list[Printed]] = {}
    for text, rank, line, reads_a_clock, in_main_thread in stored["output"]:
        printed = Printed(_checked(text, str), _checked(rank, int), _checked(line, str), reads_a_clock, in_main_thread)
        by_rank.setdefault(rank, []).append(printed)
    mesh = tuple(_checked(length, int) for length in stored["mesh"])
    if min(mesh) < 1:
        raise ValueError(mesh)
    output = Output(mesh, list(by_rank.values()))
    return Trace(events, output=output, records_only=stored["records_only"], has_split_work=stored["has_split_work"])


def load_baseline(path: Path) -> Trace:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(stored["format"])
        version = _checked(stored["version"], int)
        if version in (1, 2):
            events = [_event(*each) for each in stored["events"]]
            return _from_version_1(events) if version == 1 else _from_version_2(events, stored)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError(f"{path} is not a baseline, or is damaged: write one with --save-baseline") from None
    raise ValueError(f"the baseline {path} has version {version}, which needs a newer spmd")
