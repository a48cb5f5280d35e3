"""The runs of a check, and its verdict."""

from __future__ import annotations

from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple, TypedDict

from tabulate import tabulate

from .capture import source_at
from .traces import Details, Trace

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
        if len(self.mesh) > 1:
            text = f"mesh {self.mesh_text}"
        else:
            text = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        if self.device != "cpu":
            text += f", {self.device}"
        if self.threads:
            text += f", {self.threads} threads"
        return text


class Divergence(Details):
    """The first difference. `docs/checking.md` explains the keys."""

    operation: str
    what: str
    line: str
    last_agreed: str | None
    differs: str
    runs: list[str]


class RunJson(TypedDict):
    run: str
    operations: int
    result: str


class ReportJson(TypedDict):
    status: int
    runs: list[RunJson]
    divergence: Divergence | None
    problem: str | None
    not_compared: list[str]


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
    divergence: Divergence | None = None
    problem: str | None = None
    not_compared: list[str] = field(default_factory=list)

    def as_json(self) -> ReportJson:
        return ReportJson(
            status=self.status,
            runs=[RunJson(run=run.label, operations=len(run.trace.events), result=run.verdict) for run in self.runs],
            divergence=self.divergence,
            problem=self.problem,
            not_compared=self.not_compared,
        )

    def __str__(self) -> str:
        if self.divergence:
            lines = _divergence_text(self.divergence)
        elif self.problem:
            lines = [self.problem]
        else:
            lines = [f"The same bits in all {len(self.runs)} runs. Not compared:"]
            lines += [f"  - {each}" for each in self.not_compared]
        return "\n".join([tabulate(self.as_json()["runs"], "keys"), "", *lines])


def _divergence_text(found: Divergence) -> list[str]:
    lines = [f"First difference: {found['what']}", *_shown(found["line"])]
    lines.append(f"It differs {found['differs']}: {' against '.join(found['runs'])}.")
    if found["operation"] == "print":
        lines += [f"  {run}: {text}" for run, text in zip(found["runs"], found["values"])]
        return [*lines, "If that line may differ, leave it out with --ignore-output PATTERN."]
    if index := tuple(found.get("index", ())):
        lines.append(f"{found['differing']} of {found['size']} elements differ, the first at index {index}.")
    if "values" in found:
        distance = "" if found.get("ulps") is None else f", {found['ulps']} ulps apart"
        lines.append(f"Values: {' against '.join(found['values'])}{distance}")
    if found["last_agreed"]:
        lines += ["Last line that agreed:", *_shown(found["last_agreed"])]
    else:
        lines.append("No line agreed before it.")
    if found["operation"] == "from_local":
        lines.append("If blocks may differ on the way to the same result, `spmd.record` that and use --records-only.")
    return lines


def _shown(line: str) -> list[str]:
    if source := source_at(line):
        return [f"  {line}", f"    {source}"]
    return [f"  {line}"] if line else []
