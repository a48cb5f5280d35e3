"""Long waits speak up, and end the job only at a timeout that the user has set."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Sequence

from ...kernels.backend import config
from ..errors import CollectiveError, listed_ranks, users_line


class LongWait:
    """Made once a wait has proved not to be short. A rank's last wait has no timeout, since others may work on."""

    def __init__(self, rank: int, peers: Sequence[int], is_last: bool = False) -> None:
        self._rank, self._peers, self._began, self._is_last = rank, sorted(set(peers)), time.monotonic(), is_last
        self._next_report = config.seconds_until_a_report()
        self._timeout = math.inf if is_last else config.seconds_until_a_timeout()

    def go_on(self) -> float:
        """The seconds waited so far. A wait for no rank in particular stays silent."""
        waited = time.monotonic() - self._began
        if waited < min(self._next_report, self._timeout) or not self._peers:
            return waited
        place = "after its own end" if self._is_last else f"at {users_line()}"
        report = f"rank {self._rank} has waited {waited:.0f} s for {listed_ranks(self._peers)} {place}"
        if waited >= self._timeout:
            raise CollectiveError(f"{report}, which is past SPMD_TIMEOUT")
        os.write(2, f"spmd: {report}\n".encode(errors="replace"))
        self._next_report *= 4
        return waited


def report_a_slow_exit(rank: int) -> None:
    """For the wait in `MPI_Finalize`, which comes after Python's end. A small process watches a pipe for ours."""
    seconds = min(config.seconds_until_a_report(), 1e6)
    report = f"spmd: rank {rank} has waited {seconds:.0f} s for other ranks after its own end\n"
    program = f"import os, select; select.select([0], [], [], {seconds})[0] or os.write(2, {report.encode()!r})"
    watched, _ = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, watched, 0)]
    os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", program], os.environ, file_actions=actions)
