"""Runs one program on several layouts, and reports the first place at which the runs differ."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .backups import checkpoints_restored
from .capture import read_output
from .output import Comparison, Output, Printed, lines_with_computed_times
from .report import DIVERGED, FAILED, SAME, Divergence, Report, Run, Setup
from .tracer import Orders
from .traces import Details, Event, Parting, Trace, Value, differences, first_parting, read_dump, read_trace

#: Runs the program under these orders, and gives the cause of its failure, if any.
Launch = Callable[[Setup, Orders], str | None]


class _Side(NamedTuple):
    """One of two values that differ. It has a `rank` if they come from the same run."""

    run: Run
    event: Event
    value: Value
    rank: int | None = None


def _after(events: list[Event], name: str) -> list[Event]:
    return next((events[index + 1 :] for index, event in enumerate(events) if event.name == name), [])


def _common_tails[Step: (Event, Printed)](ours: list[Step], theirs: list[Step]) -> tuple[list[Step], list[Step]]:
    """A resumed run starts in its own way, so it is lined up with the unbroken one from their ends."""
    count = 0
    for one, other in zip(ours[::-1], theirs[::-1]):
        if (getattr(one, "name", ""), one.line) != (getattr(other, "name", ""), other.line):
            break
        count += 1
    return ours[len(ours) - count :], theirs[len(theirs) - count :]


def _printed_after(output: Output, name: str) -> list[Printed]:
    return [line for line in max(output.by_rank, key=len, default=[]) if name in line.after]


def _how_they_differ(one: Run, other: Run) -> str:
    if one is other:
        return "between ranks"
    if not one.setups:
        return "from the baseline"
    if one.setups == other.setups:
        return "from run to run"
    return "after a restart" if len(other.setups) > 1 else "only between layouts"


def _described_lines(lines: tuple[Printed | None, Printed | None], one: Run, other: Run) -> Divergence:
    return {
        "operation": "print",
        "what": "the script prints a differing line",
        "line": next((each.line for each in lines[::-1] if each and each.line), ""),
        "last_agreed": None,
        "differs": _how_they_differ(one, other),
        "runs": [one.label, other.label],
        "values": [each.text if each else "(no such line)" for each in lines],
    }


def _not_compared(runs: list[Run], excused: list[str], ignored: Sequence[re.Pattern[str]]) -> Iterator[str]:
    traces, last = [run.trace for run in runs], runs[-1].trace
    yield "standard error, and files that the script writes by itself" if last.output else "what is printed or written"
    if any(trace.records_only for trace in traces):
        with_what = "" if last.records_only else ", with the baseline"
        yield f"values that are neither recorded nor printed{with_what}"
    if not traces[0].has_threads:
        yield "printed lines, threads and recorded text with the baseline, which is of version 1: save it again"
    if skipped := sorted({name for trace in traces for name in trace.skipped}):
        yield f"work on plain arrays or on a part of the job: {', '.join(skipped)}"
    if unseen := max((trace.unseen for trace in traces), key=len):
        yield f"results that stayed pending or that only some ranks gave ({len(unseen)}), the first at {unseen[0]}"
    if last.records_by_id and not last.records_only:
        yield "the order of elements outside records, since the script records rows by their ids"
    if len(runs[-1].setups) > 1:
        yield "what the resumed run computes and prints before it falls into step with the unbroken one"
    if excused:
        yield f"times, ranks and meshes in printed lines ({len(excused)}), such as {excused[0]!r}"
    for pattern in ignored:
        yield f"printed lines that match {pattern.pattern!r}"


def _first_split(trace: Trace) -> Parting | None:
    for index, event in enumerate(trace.events):
        if event.split:
            return Parting(index, event, event, event.split.role)
    return None


def _scalar_details(kind: str, texts: list[str]) -> Details:
    if kind[0] in "fc":
        parse = complex if kind[0] == "c" else float
        a, b = (np.array(parse(text), kind.split()[0]) for text in texts)
        if details := differences(a, b, None):
            return details
    return {"values": texts}


class Checker:
    def __init__(
        self,
        launch: Launch,
        progress: Callable[[str], None] = lambda text: None,
        records_only: bool = False,
        ignored: Sequence[re.Pattern[str]] = (),
        has_output: bool = False,
    ) -> None:
        self._launch, self._progress = launch, progress
        self._records_only, self._ignored, self._has_output = records_only, ignored, has_output

    def _execute[Found](
        self, setups: Sequence[Setup], dump: tuple[str, str] | None, read: Callable[[Path, str | None], Found]
    ) -> Found:
        """All but the last of the `setups` stop after their first checkpoint."""
        with tempfile.TemporaryDirectory(prefix="spmd-check-") as root, checkpoints_restored() as backups:
            saved: set[str | None] = set()
            for index, setup in enumerate(setups):
                folder, is_last = tempfile.mkdtemp(dir=root), index == len(setups) - 1
                orders = Orders(folder, backups, self._records_only, dump if is_last else None, not is_last)
                if failure := self._launch(setup, orders):
                    break
                if not is_last:
                    saved = read_trace(Path(folder), setup.ranks).saved - {None}
                elif index and not saved & read_trace(Path(folder), setup.ranks).loaded:
                    failure = "the script did not load the checkpoint that it had saved"
            return read(Path(folder), failure)

    def _run(self, label: str, *setups: Setup) -> Run:
        self._progress(label)
        mesh, ranks = setups[-1].mesh, setups[-1].ranks

        def read(folder: Path, failure: str | None) -> Run:
            trace = read_trace(folder, ranks)
            trace.records_only = self._records_only
            trace.output = read_output(folder, mesh, ranks) if self._has_output else None
            if not failure and trace.finished != [ranks] * ranks:
                failure = f"only {trace.finished.count(ranks)} ranks finished as part of a job of {ranks}"
            if failure and trace.output and trace.output.by_rank:
                last_lines = dict.fromkeys(line.text for own in trace.output.by_rank[:8] for line in own[-5:])
                failure = "\n  ".join([f"{failure.rstrip()}\nIt last printed:", *last_lines])
            return Run(label, trace, failure, setups)

        return self._execute(setups, None, read)

    def check(self, setups: Sequence[Setup], restart: bool = False, baseline: Trace | None = None) -> Report:
        runs = [Run("the baseline", baseline)] if baseline else []
        for setup in setups:
            runs.append(self._run(str(setup), setup))
            if runs[-1].failure:
                break
        pairs = [(runs[0], run) for run in runs[1:]]
        last = runs[-1]
        if (
            not last.failure
            or any(event.split for event in last.trace.events)
            or any(self._parting(*pair) for pair in pairs)
        ):
            runs.append(self._run(f"{last.label}, again", *last.setups))
            pairs.insert(0, (last, runs[-1]))
        unbroken = runs[1] if baseline else runs[0]
        if restart and not last.failure:
            if not _after(unbroken.trace.events, "save_checkpoint"):
                return Report(
                    FAILED, runs, problem="--restart needs a script that saves a checkpoint and then goes on."
                )
            other = next(
                (each for each in setups if each.ranks != setups[-1].ranks),
                setups[-1]._replace(mesh=(setups[-1].ranks + 1,)),
            )
            runs.append(self._run(f"stopped on {setups[-1]}, resumed on {other}", setups[-1], other))
            pairs.append((unbroken, runs[-1]))
        return self._report(runs, pairs)

    def _parting(self, one: Run, other: Run) -> Parting | None:
        ours, theirs = one.trace.comparable_with(other.trace), other.trace.comparable_with(one.trace)
        if len(other.setups) > 1:
            if other.failure:
                return None
            ours, theirs = _after(ours, "save_checkpoint"), _after(theirs, "load_checkpoint")
            if (tails := _common_tails(ours, theirs))[0]:
                ours, theirs = tails
        in_any_order = one.trace.records_by_id and one.setups != other.setups
        parting = first_parting(ours, theirs, in_any_order, both_whole=not (one.failure or other.failure))
        if parting is None:
            return None
        events = one.trace.events
        return parting._replace(
            position=next((at for at, each in enumerate(events) if each is parting.ours), len(events))
        )

    def _compared_output(self, one: Run, other: Run, computed: set[str]) -> Comparison | None:
        if not (one.trace.output and other.trace.output) or one.failure or other.failure:
            return None
        ours, theirs = one.trace.output.without(self._ignored), other.trace.output.without(self._ignored)
        if len(other.setups) > 1:
            tails = _common_tails(_printed_after(ours, "save_checkpoint"), _printed_after(theirs, "load_checkpoint"))
            ours, theirs = Output(ours.mesh, [tails[0]]), Output(theirs.mesh, [tails[1]])
        return Comparison(ours, theirs, computed)

    def _report(self, runs: list[Run], pairs: list[tuple[Run, Run]]) -> Report:
        partings = [(parting, one, other) for one, other in pairs if (parting := self._parting(one, other))]
        for run in runs:
            if split := _first_split(run.trace):
                partings.append((split, run, run))
            if run.failure:
                run.verdict = "failed"
            elif run is runs[0]:
                run.verdict = "reference"
        misprints, excused, computed = [], dict[str, None](), set[str]()
        for one, other in pairs:
            if one.setups == other.setups and one.trace.output and other.trace.output:
                computed = lines_with_computed_times(one.trace.output, other.trace.output)
        for one, other in pairs:
            if one is not runs[0] and not other.failure:
                other.verdict = f"same as {one.label}"
            if (comparison := self._compared_output(one, other, computed)) is None:
                continue
            if comparison.difference:
                other.verdict = "prints a differing line"
                misprints.append(_described_lines(comparison.difference, one, other))
            excused |= comparison.excused
        for parting, _, other in sorted(partings, key=lambda each: -each[0].position):
            other.verdict = f"differs at operation {parting.position + 1}"
        if partings:
            return Report(DIVERGED, runs, self._described(*min(partings, key=lambda each: each[0].position)))
        if misprints:
            return Report(DIVERGED, runs, misprints[0])
        if failed := next((run for run in runs if run.failure), None):
            return Report(FAILED, runs, problem=f"The run on {failed.label} failed: {failed.failure}")
        if not all(self._has_compared(one.trace, other.trace) for one, other in pairs):
            wanted = (
                "`spmd.record` or print a result"
                if self._records_only
                else "use a sharded array, a Communicator or `spmd.record`"
            )
            return Report(FAILED, runs, problem=f"Nothing was compared: {wanted}.")
        return Report(SAME, runs, not_compared=list(_not_compared(runs, list(excused), self._ignored)))

    def _has_compared(self, one: Trace, other: Trace) -> bool:
        ours, theirs = one.comparable_with(other), other.comparable_with(one)
        if any(event.values for event in ours) and any(event.values for event in theirs):
            return True
        # Output alone counts only for a script that has used spmd.
        has_used_spmd = bool(other.events or other.skipped or other.records_only)
        return has_used_spmd and bool(one.output and other.output and other.output.without(self._ignored).by_rank)

    def _described(self, parting: Parting, one: Run, other: Run) -> Divergence:
        index, ours, theirs, role = parting
        event = theirs or ours
        assert event
        labels, details = [one.label, other.label], Details()
        if role and ours and theirs:
            verb = "gives" if role.startswith(("result", "target")) else "receives"
            what = f"{event.name} {verb} a differing {role}"
            if one is other and ours.split:
                labels = [f"rank {rank} of {one.label}" for rank in ours.split.ranks]
                sides = [_Side(one, ours, value, rank) for value, rank in zip(ours.split.values, ours.split.ranks)]
            else:
                sides = [_Side(one, ours, ours.values[role]), _Side(other, theirs, theirs.values[role])]
            details = self._details(role, *sides)
        else:
            names = [each.name if each else "nothing more" for each in (ours, theirs)]
            what = f"one run calls {names[0]} where the other calls {names[1]}"
        agreed = (each.line for each in reversed(one.trace.events[:index]) if each.line != event.line and each.values)
        return {
            "operation": event.name,
            "what": what,
            "line": event.line,
            "last_agreed": next(agreed, None),
            "differs": _how_they_differ(one, other),
            "runs": labels,
            **details,
        }

    def _details(self, role: str, one: _Side, other: _Side) -> Details:
        """Scalars are in the traces. For an array, both runs are repeated up to that value."""
        a, b = one.value, other.value
        if a.kind != b.kind:
            return {"values": [a.kind, b.kind]}
        if a.text and b.text:
            return _scalar_details(a.kind, [a.text, b.text])
        if not (one.run.setups and other.run.setups):
            return {}
        self._progress("both again, for the values")
        first, second = self._dumped(role, one), self._dumped(role, other)
        return differences(first[0], second[0], first[1]) if first and second else {}

    def _dumped(self, role: str, side: _Side) -> tuple[np.ndarray, np.ndarray | None] | None:
        return self._execute(side.run.setups, (side.event.key, role), lambda folder, _: read_dump(folder, side.rank))
