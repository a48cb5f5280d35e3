"""Writes a rank's standard output to a file, with a note of the line that printed each part."""

from __future__ import annotations

import datetime
import json
import linecache
import os
import re
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from ...collectives.errors import users_line
from .output import Output, Printed

_CLOCKS = re.compile(r"\btime(?:_ns)?\(|perf_counter|monotonic|process_time|Wtime|elapsed|timer", re.IGNORECASE)


def capture_output(folder: str, rank: int, checkpoint_calls: Collection[str]) -> None:
    """By the file descriptor, so that C code and child processes are heard too. The last argument may grow."""
    sys.stdout.flush()
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    printed, notes = (os.open(Path(folder, f"{rank}.{suffix}"), flags) for suffix in ("out", "notes"))
    os.dup2(printed, 1)
    stream, usual_write = sys.stdout, sys.stdout.write

    def write(text: str) -> int:
        start, written = os.fstat(printed).st_size, usual_write(text)
        if "\n" in text:
            stream.flush()
            in_main_thread = threading.current_thread() is threading.main_thread()
            note = [start, os.fstat(printed).st_size, users_line(), in_main_thread, list(checkpoint_calls)]
            os.write(notes, json.dumps(note).encode() + b"\n")
        return written

    stream.write = write  # type: ignore[assignment, method-assign]


def source_at(line: str) -> str:
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number)).strip() if number.isdecimal() else ""


def _lines_of(folder: Path, rank: int) -> list[Printed]:
    path = folder / f"{rank}.out"
    if not path.exists():
        return []
    whole = path.with_suffix(".notes").read_bytes().split(b"\n")[:-1]
    notes, lines, end = sorted(map(json.loads, whole), reverse=True), [], 0
    today = datetime.date.today()
    # A log's time stamps must match those of a baseline from another day.
    dates = re.compile("|".join(rf"{today - datetime.timedelta(days)}(?=[ T]\d\d:)" for days in (0, 1)))
    after: list[str] = []
    for raw in path.read_bytes().splitlines(keepends=True):
        end += len(raw)
        while notes and notes[-1][1] < end:
            after = notes.pop()[4]
        line, in_main_thread = "", True
        if notes and notes[-1][0] < end:
            line, in_main_thread, after = notes[-1][2:]
        if text := dates.sub("today", raw.decode(errors="backslashreplace").rstrip()):
            lines.append(Printed(text, rank, line, bool(_CLOCKS.search(source_at(line))), in_main_thread, after))
    return lines


def read_output(folder: Path, mesh: tuple[int, ...], ranks: int) -> Output:
    return Output(mesh, [own for rank in range(ranks) if (own := _lines_of(folder, rank))])
