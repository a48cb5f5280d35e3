"""Tells a user at a terminal why the first run is slow."""

from __future__ import annotations

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..backend import config
from ..backend.launchers import this_launch


@cache
def announce_compiling(folder: Path, is_kept: bool) -> None:
    """Prints one line in a job. The first rank speaks, also if it only waits for another one's work."""
    # A program may have closed stderr, or have none.
    with suppress(AttributeError, OSError, ValueError):
        is_watched = config.launcher_has_a_terminal() or sys.stderr.isatty()
        if is_watched and this_launch().rank == 0:
            later = f"later runs take them from {folder}" if is_kept else f"they cannot be kept in {folder}"
            sys.stderr.write(f"spmd: compiling kernels for this machine; {later}\n")
            sys.stderr.flush()
