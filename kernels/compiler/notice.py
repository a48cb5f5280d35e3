"""Tells a user at a terminal why the first run is slow."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..backend.launchers import this_launch


def _user_is_watching() -> bool:
    # The ranks of `spmd run` write to pipes, so it tells them where those end.
    return os.environ.get("SPMD_TERMINAL") == "1" or sys.stderr.isatty()


@cache
def announce_compiling(folder: Path, is_kept: bool) -> None:
    """Prints one line in a job. The first rank speaks, also if it only waits for another one's work."""
    # A program may have closed stderr, or have none.
    with suppress(AttributeError, OSError, ValueError):
        if _user_is_watching() and this_launch().rank == 0:
            later = f"later runs take them from {folder}" if is_kept else f"they cannot be kept in {folder}"
            sys.stderr.write(f"spmd: compiling kernels for this machine; {later}\n")
            sys.stderr.flush()
