"""Compares what two runs have printed, apart from times and from what names a rank or a mesh."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from ...rules.grid import unravel


class Printed(NamedTuple):
    text: str
    rank: int = 0
    #: The line that printed it, if Python did, and whether that reads a clock.
    line: str = ""
    reads_a_clock: bool = False
    in_main_thread: bool = True
    #: Which of `save_checkpoint` and `load_checkpoint` came before it.
    after: Sequence[str] = ()


@dataclass
class Output:
    mesh: tuple[int, ...]
    #: The lines of each rank that has printed any.
    by_rank: list[list[Printed]] = field(default_factory=list)

    @property
    def lines(self) -> list[Printed]:
        return [line for own in self.by_rank for line in own]

    def without(self, ignored: Sequence[re.Pattern[str]]) -> Output:
        kept = ([each for each in own if not any(one.search(each.text) for one in ignored)] for own in self.by_rank)
        return Output(self.mesh, [own for own in kept if own])


_DECIMAL = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_UNIT = r"(?:[mµμun]?s|m?secs?|(?:milli|micro)?seconds?|min|minutes?|h|hours?|[kmgt]flop/?s)"
# Of things done, not of metres, radians or moles.
_RATE = r"(?:[kmgt]\ ?)?(?:it|i?b|(?!rad|mol|met|kilo|deg)[a-z]{3,})\ ?(?:/|per\ )s(?:ec|econd)?"
_TOKEN = re.compile(
    rf"""(?P<time>(?:\w{{3}}\ \w{{3}}\ +\d+\ )?(?<!\d)\d+:\d\d:\d\d(?:[.,]\d+)?(?:\ \d{{4}}\b)?
                 |\b{_DECIMAL}\ ?(?:{_RATE}|{_UNIT})\b)
      |(?P<shape>\(\d+(?:,\ ?\d+)*,?\)|\b\d+(?:x\d+)+\b)
      |(?P<number>{_DECIMAL})""",
    re.VERBOSE | re.IGNORECASE,
)
_TIME_LABEL = re.compile(
    r"(?<![a-z])(?:(?:wall|run|cpu)?time|elapsed|took|duration|wall|seconds)(?:\W*\w{1,3}[\])]|_[a-z]*s(?:ec)?)?"
    r"""[\s:="']*$""",
    re.IGNORECASE,
)
_LAYOUT_WORDS = re.compile(
    r"(?:(?:Shard|Replicate|Partial)\([^()]*\),? ?)+|\b(?:cpu|cuda)\b|\b(?:rank|process|worker|task)(?:e?s)?\b"
)


class _Token(NamedTuple):
    kind: str
    text: str


@lru_cache(maxsize=4096)
def _parsed(text: str, reads_a_clock: bool) -> tuple[tuple[str, ...], list[_Token]]:
    """The words, and the numbers between them."""
    text = _LAYOUT_WORDS.sub("_", text)
    matches, words, tokens, start = list(_TOKEN.finditer(text)), [], [], 0
    for match in matches:
        before, kind = text[start : match.start()], str(match.lastgroup)
        is_fraction = kind == "number" and not match[0].isdecimal()
        if is_fraction and (_TIME_LABEL.search(before) or (reads_a_clock and len(matches) == 1)):
            kind = "time"
        words.append("".join(before.split()))
        tokens.append(_Token(kind, match[0]))
        start = match.end()
    return (*words, "".join(text[start:].split())), tokens


def _differ_by_rounding(one: str, other: str) -> bool:
    """Two readings of a stopwatch are never that close, so this is a computed time."""
    numbers = [re.match(rf"({_DECIMAL})[^:\d]*$", text, re.IGNORECASE) for text in (one, other)]
    first, second = (float(each[1]) if each else math.nan for each in numbers)
    return first != second and first < 1e9 and math.isclose(first, second, rel_tol=1e-6)


def lines_with_computed_times(one: Output, again: Output) -> set[str]:
    """A stopwatch does not give the same seven digits in two runs."""

    def times(output: Output) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        for printed in output.lines:
            tokens = _parsed(printed.text, printed.reads_a_clock)[1]
            found[printed.line] += [text for kind, text in tokens if kind == "time"]
        return found

    def digits(texts: list[str]) -> int:
        return max((len(re.sub(r"\D", "", text).strip("0")) for text in texts if ":" not in text), default=0)

    repeated = times(again)
    return {line for line, texts in times(one).items() if line and texts == repeated[line] and digits(texts) >= 7}


def _names(output: Output, rank: int, kind: str) -> list[tuple[int, ...]]:
    """The numbers by which a rank may speak of its place in the job."""
    mesh, coords = output.mesh, unravel(rank, output.mesh)
    if kind == "shape":
        return [mesh, tuple(coords)]
    return [(number,) for number in (rank, rank + 1, math.prod(mesh), mesh[0], mesh[-1], coords[0], coords[-1])]


class Comparison:
    """`difference` has a line of each run, or None where one run has no such line."""

    def __init__(self, ours: Output, theirs: Output, computed: Collection[str] = ()) -> None:
        #: The source lines whose times are computed, not measured.
        self._computed = computed
        #: The lines that agree only in part.
        self.excused: dict[str, None] = {}
        self.difference = self._first_difference(ours, theirs)

    def _agree(self, one: Printed, its_run: Output, other: Printed, others_run: Output) -> bool:
        if one.text == other.text:
            return True
        (words, tokens), (other_words, others) = (_parsed(each.text, each.reads_a_clock) for each in (one, other))
        if words != other_words:
            return False
        for first, second in zip(tokens, others):
            if first.text == second.text:
                continue
            if first.kind == second.kind == "time":
                if one.line in self._computed or _differ_by_rounding(first.text, second.text):
                    return False
                continue
            if not all(re.fullmatch(r"[\d(), x]+", token.text) for token in (first, second)):
                return False
            ours, theirs = (tuple(map(int, re.findall(r"\d{1,99}", token.text))) for token in (first, second))
            kind = "shape" if "shape" in (first.kind, second.kind) else "number"
            if (ours, theirs) not in zip(_names(its_run, one.rank, kind), _names(others_run, other.rank, kind)):
                return False
        self.excused[one.text] = None
        return True

    def _leading(self, output: Output) -> list[Printed] | None:
        """The lines of the rank that prints most, if the others print nothing else."""
        longest = max(output.by_rank, key=len, default=[])
        for own in output.by_rank:
            rest = iter(longest)
            if not all(any(self._agree(line, output, each, output) for each in rest) for line in own):
                return None
        return longest

    def _unmatched(self, ours: Output, theirs: Output) -> Printed | None:
        ranks = max(math.prod(ours.mesh), math.prod(theirs.mesh))

        def form(line: Printed) -> tuple:
            words, tokens = _parsed(line.text, line.reads_a_clock)
            fixed = (text for kind, text in tokens if kind == "number" and (len(text) > 9 or float(text) > ranks))
            return *words, *fixed

        by_form: dict[tuple, dict[tuple[str, int], Printed]] = defaultdict(dict)
        for line in theirs.lines:
            by_form[form(line)][line.text, line.rank] = line
        texts = {line.text for line in theirs.lines}
        for line in ours.lines:
            if line.text in texts:
                continue
            if not any(self._agree(line, ours, each, theirs) for each in by_form[form(line)].values()):
                return line
        return None

    def _first_difference(self, ours: Output, theirs: Output) -> tuple[Printed | None, Printed | None] | None:
        one, other = self._leading(ours), self._leading(theirs)
        are_in_order = all(line.in_main_thread for line in (*ours.lines, *theirs.lines))
        if one is not None and other is not None and are_in_order:
            pairs = zip_longest(one, other)
            found = next(((a, b) for a, b in pairs if not (a and b and self._agree(a, ours, b, theirs))), None)
            # Ranks that share a list of tasks may all print the same line for each.
            counts = [Counter(line.text for line in each.lines) for each in (ours, theirs)]
            are_shared_out = len(ours.by_rank) != len(theirs.by_rank) and counts[0] == counts[1]
            return None if are_shared_out else found
        # Lines from several ranks or threads have no order.
        first, second = self._unmatched(ours, theirs), self._unmatched(theirs, ours)
        return (first, second) if first or second else None
