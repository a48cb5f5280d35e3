"""Runs one program on several layouts, and reports the first place at which the runs differ."""

from __future__ import annotations

import linecache
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from .tracer import Orders
from .traces import Event, Parting, Trace, differences, first_parting, lines_of, read_dump, read_trace

SAME, DIVERGED, FAILED = 0, 1, 2


class Setup(NamedTuple):
    mesh: tuple[int, ...]
    device: str = "cpu"
    threads: int | None = None

    @property
    def ranks(self) -> int:
        return prod(self.mesh)

    @property
    def mesh_text(self) -> str:
        return "x".join(map(str, self.mesh))

    def __str__(self) -> str:
        parts = [f"mesh {self.mesh_text}" if len(self.mesh) > 1 else f"{self.ranks} rank{'s' * (self.ranks > 1)}"]
        return ", ".join(
            parts + [self.device] * (self.device != "cpu") + [f"{self.threads} threads"] * bool(self.threads)
        )


#: Runs the program under these orders, and gives the cause of its failure, if any.
Launch = Callable[[Setup, Orders], str | None]


@dataclass
class Run:
    label: str
    trace: Trace
    failure: str | None = None
    #: How to run it again: one setup, or for a restart two. A baseline has none.
    setups: tuple[Setup, ...] = ()
    verdict: str = "same"


@dataclass
class Report:
    status: int
    runs: list[Run]
    #: What `docs/checking.md` lists, if the runs diverge.
    divergence: dict[str, Any] | None = None
    problem: str | None = None

    def as_json(self) -> dict[str, Any]:
        runs = [{"run": run.label, "operations": len(run.trace.events), "result": run.verdict} for run in self.runs]
        return {"status": self.status, "runs": runs, "divergence": self.divergence, "problem": self.problem}

    def __str__(self) -> str:
        table = tabulate(self.as_json()["runs"], "keys")
        if not (found := self.divergence):
            return f"{table}\n\n{self.problem or f'The same bits in all {len(self.runs)} runs.'}"
        lines = [f"First difference: {found['what']}", *_shown(found["line"])]
        lines.append(f"It differs {found['differs']}: {' against '.join(found['runs'])}.")
        if index := tuple(found.get("index", ())):
            lines.append(f"{found['differing']} of {found['size']} elements differ, the first at index {index}.")
        if "values" in found:
            lines.append(
                f"Values: {' against '.join(found['values'])}"
                + f", {found.get('ulps')} ulps apart" * (found.get("ulps") is not None)
            )
        lines += (
            ["Last line that agreed:", *_shown(found["last_agreed"])]
            if found["last_agreed"]
            else ["No line agreed before it."]
        )
        return "\n".join([table, "", *lines])


def _shown(line: str) -> list[str]:
    path, _, number = line.rpartition(":")
    source = linecache.getline(path, int(number)).strip() if number.isdigit() else ""
    return [f"  {line}", *[f"    {source}"] * bool(source)]


def _put_back_checkpoints(folder: Path) -> None:
    for line in lines_of(folder, 0):
        if line.get("backup"):
            os.replace(shutil.copy2(line["backup"], f"{line['checkpoint']}.restoring"), line["checkpoint"])
        elif "checkpoint" in line:
            Path(line["checkpoint"]).unlink(missing_ok=True)


def _after(events: list[Event], name: str) -> list[Event]:
    return next((events[index + 1 :] for index, event in enumerate(events) if event.name == name), [])


def _common_tails(unbroken: list[Event], resumed: list[Event]) -> tuple[list[Event], list[Event]]:
    """A resumed run starts in its own way, so the two are lined up from their ends."""
    ours, theirs, count = _after(unbroken, "save_checkpoint"), _after(resumed, "load_checkpoint"), 0
    for one, other in zip(ours[::-1], theirs[::-1]):
        if (one.name, one.line) != (other.name, other.line):
            break
        count += 1
    return (ours[-count:], theirs[-count:]) if count else (ours, theirs)


class Checker:
    def __init__(self, launch: Launch, progress: Callable[[str], None] = lambda text: None) -> None:
        self._launch, self._progress = launch, progress

    def _execute(
        self, setups: Sequence[Setup], dump: tuple[str, str] | None, read: Callable[[Path, str | None], Any]
    ) -> Any:
        """All but the last of the `setups` stop at their first checkpoint."""
        with tempfile.TemporaryDirectory(prefix="spmd-check-") as root:
            folders, failure = list[Path](), None
            try:
                for is_last, setup in ((index == len(setups) - 1, setup) for index, setup in enumerate(setups)):
                    folders.append(Path(tempfile.mkdtemp(dir=root)))
                    failure = failure or self._launch(
                        setup, Orders(str(folders[-1]), dump if is_last else None, not is_last)
                    )
                return read(folders[-1], failure)
            finally:
                for folder in reversed(folders):
                    _put_back_checkpoints(folder)

    def _run(self, label: str, *setups: Setup) -> Run:
        self._progress(label)
        ranks = setups[-1].ranks
        trace, failure = self._execute(setups, None, lambda folder, failure: (read_trace(folder, ranks), failure))
        if not failure and trace.finished != [ranks] * ranks:
            failure = f"only {trace.finished.count(ranks)} ranks finished as part of a job of {ranks}"
        return Run(label, trace, failure, setups)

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
        unbroken = runs[bool(baseline)]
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
            if not runs[-1].failure and not any(event.name == "load_checkpoint" for event in runs[-1].trace.events):
                runs[-1].failure = "the script did not load its checkpoint"
            pairs.append((unbroken, runs[-1]))
        return self._report(runs, pairs)

    def _parting(self, one: Run, other: Run) -> Parting | None:
        ours, theirs = one.trace.events, other.trace.events
        if len(other.setups) > 1:
            ours, theirs = _common_tails(ours, theirs) if not other.failure else ([], [])
        in_any_order = one.trace.records_by_id and one.setups != other.setups
        parting = first_parting(ours, theirs, in_any_order, both_whole=not (one.failure or other.failure))
        return parting and parting._replace(position=parting.position + len(one.trace.events) - len(ours))

    def _report(self, runs: list[Run], pairs: list[tuple[Run, Run]]) -> Report:
        partings = [(parting, one, other) for one, other in pairs if (parting := self._parting(one, other))]
        for run in runs:
            splits = (
                Parting(index, event, event, event.split[0])
                for index, event in enumerate(run.trace.events)
                if event.split
            )
            partings += [(split, run, run)] if (split := next(splits, None)) else []
            run.verdict = "failed" if run.failure else "reference" if run is runs[0] else "same"
        for one, other in pairs:
            other.verdict = f"same as {one.label}" if one is not runs[0] and not other.failure else other.verdict
        for parting, _, other in sorted(partings, key=lambda each: -each[0].position):
            other.verdict = f"differs at operation {parting.position + 1}"
        if partings:
            return Report(DIVERGED, runs, self._described(*min(partings, key=lambda each: each[0].position)))
        if failed := next((run for run in runs if run.failure), None):
            return Report(FAILED, runs, problem=f"The run on {failed.label} failed: {failed.failure}")
        if not any(event.values for event in runs[-1].trace.events):
            return Report(
                FAILED, runs, problem="Nothing was compared: use a sharded array, a Communicator or `spmd.record`."
            )
        return Report(SAME, runs)

    def _described(self, parting: Parting, one: Run, other: Run) -> dict[str, Any]:
        index, ours, theirs, role = parting
        event = theirs or ours
        assert event
        if one is other or one.setups == other.setups or not one.setups:
            differs = "between ranks" if one is other else "from run to run" if one.setups else "from the baseline"
        else:
            differs = "after a restart" if len(other.setups) > 1 else "only between layouts"
        agreed = (each.line for each in reversed(one.trace.events[:index]) if each.line != event.line and each.values)
        found = {"operation": event.name, "line": event.line, "last_agreed": next(agreed, None), "differs": differs}
        found["runs"] = [one.label, other.label]  # type: ignore[assignment]
        if not (role and ours and theirs):
            names = [each.name if each else "nothing more" for each in (ours, theirs)]
            return found | {"what": f"one run calls {names[0]} where the other calls {names[1]}"}
        ranks: Sequence[int | None] = (None, None)
        if one is other and ours.split:
            _, *ranks, a, b = ours.split
            found["runs"] = [f"rank {rank} of {one.label}" for rank in ranks]  # type: ignore[assignment]
        else:
            a, b = ours.values[role], theirs.values[role]
        gives = role.startswith(("result", "target"))
        what = f"{event.name} {'gives' if gives else 'receives'} a differing {role}"
        return found | {"what": what} | self._details(role, (one, ours, ranks[0], a), (other, theirs, ranks[1], b))

    def _details(self, role: str, *sides: tuple[Run, Event, int | None, Any]) -> dict[str, Any]:
        """Scalars are in the traces. For an array, both runs are repeated up to that value."""
        a, b = (side[3] for side in sides)
        if a.kind != b.kind:
            return {"values": [a.kind, b.kind]}
        if a.text and b.text:
            numbers = (
                []
                if a.kind[0] not in "fc"
                else [
                    np.array(complex(each.text) if a.kind[0] == "c" else float(each.text), a.kind.split()[0])
                    for each in (a, b)
                ]
            )
            return (numbers and differences(numbers[0], numbers[1], None)) or {"values": [a.text, b.text]}
        if not all(run.setups for run, *_ in sides):
            return {}
        self._progress("both again, for the values")
        first, second = (
            self._execute(run.setups, (event.key, role), lambda folder, _, rank=rank: read_dump(folder, rank))  # type: ignore[misc]
            for run, event, rank, _ in sides
        )
        return (first and second and differences(first[0], second[0], first[1])) or {}
