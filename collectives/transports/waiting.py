"""Long waits speak up, and end the job only at a timeout that the user has set."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Sequence

from ...kernels.backend import config
from ..errors import CollectiveError, listed_ranks, users_line

_POLLS_BEFORE_YIELDING = 20
_POLLS_IN_A_SHORT_WAIT = 200
_SECONDS_BEFORE_NAPS, _LONGEST_NAP = 0.005, 0.002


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


def wait(
    done: Callable[[], bool], rank: int = 0, peers: Sequence[int] = (), moves_data: bool = False, is_last: bool = False
) -> None:
    """Every wait for MPI is this loop. It gives up the core, which may be needed by the very rank that it waits for."""
    for polls in range(_POLLS_IN_A_SHORT_WAIT):
        if done():
            return
        if polls > _POLLS_BEFORE_YIELDING:
            os.sched_yield()
    long_wait = LongWait(rank, peers, is_last)
    while not done():
        waited = long_wait.go_on()
        # MPI moves data only while it is polled. Otherwise a nap adds at most a fiftieth to the wait.
        if moves_data or waited < _SECONDS_BEFORE_NAPS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 50, _LONGEST_NAP))


def is_done_within(seconds: float, done: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + seconds
    wait(lambda: done() or time.monotonic() > deadline)
    return done()


def report_a_slow_exit(rank: int) -> None:
    """For the wait in `MPI_Finalize`, which comes after Python's end. A small process watches a pipe for ours."""
    seconds = min(config.seconds_until_a_report(), 1e6)
    report = f"spmd: rank {rank} has waited {seconds:.0f} s for other ranks after its own end\n"
    program = f"import os, select; select.select([0], [], [], {seconds})[0] or os.write(2, {report.encode()!r})"
    watched, _ = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, watched, 0)]
    os.posix_spawn(sys.executable, [sys.executable, "-I", "-S", "-c", program], os.environ, file_actions=actions)
