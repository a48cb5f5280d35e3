"""Long waits speak up, and end the job only at a timeout that the user has set."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence

from .errors import CollectiveError, listed_ranks, users_line


def _seconds(name: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(name) or default)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {os.environ[name]!r}")
    return seconds


class LongWait:
    """Made once a wait has proved not to be short."""

    def __init__(self, rank: int, peers: Sequence[int]) -> None:
        self._rank, self._peers, self._began = rank, sorted(set(peers)), time.monotonic()
        self._next_report, self._timeout = _seconds("SPMD_WARN_AFTER", 60), _seconds("SPMD_TIMEOUT", math.inf)

    def go_on(self) -> float:
        """The seconds waited so far. A wait for no rank in particular, as at the job's end, stays silent."""
        waited = time.monotonic() - self._began
        if waited < min(self._next_report, self._timeout) or not self._peers:
            return waited
        report = f"rank {self._rank} has waited {waited:.0f} s for {listed_ranks(self._peers)} at {users_line()}"
        if waited >= self._timeout:
            raise CollectiveError(f"{report}, which is past SPMD_TIMEOUT")
        os.write(2, f"spmd: {report}\n".encode(errors="replace"))
        self._next_report *= 4
        return waited
