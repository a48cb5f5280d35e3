"""Errors about ranks that do not act together."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import FrameType


class CollectiveError(RuntimeError):
    """Ranks disagree about a collective, or one of them will never join it.

    The message gives each side's call and source line, or names the rank that has ended or is late.

    Examples
    --------
    >>> def sum_on_rank_0_alone():
    ...     comm = spmd.Communicator()
    ...     if comm.rank == 0:
    ...         comm.allsum(1)
    >>> try:
    ...     spmd.simulate(sum_on_rank_0_alone, 2)
    ... except spmd.CollectiveError as error:
    ...     print(str(error).partition(",")[0])
    rank 1 has ended
    """


class RankGoneError(CollectiveError):
    """Another rank has ended. If it failed, its own error is the one to read."""


def users_line() -> str:
    """The innermost line on the stack that is not `spmd`'s own."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("spmd", "numpy", "contextlib"):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def by_rank(lines: Sequence[str]) -> str:
    """One indented line for each distinct text, with the ranks that gave it."""
    ranks: dict[str, list[int]] = {}
    for rank, line in enumerate(lines):
        ranks.setdefault(line, []).append(rank)
    return "".join(f"\n  {listed_ranks(members)}: {line}" for line, members in ranks.items())


def listed_ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
