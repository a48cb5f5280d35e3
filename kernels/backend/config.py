"""Every setting that users make through the environment. `docs/cluster.md` lists them.

It lies in the lowest package, since all the others have settings.
"""

from __future__ import annotations

import math
import os
from pathlib import Path

#: Read once, since operations look at it on every call.
REQUIRED_GUARANTEE = os.environ.get("SPMD_REQUIRE") or None


def default_device() -> str:
    return os.environ.get("SPMD_DEVICE", "cpu")


def default_mesh() -> str | None:
    """A shape such as `2x3`."""
    return os.environ.get("SPMD_MESH")


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("SPMD_CACHE_DIR") or user_cache_path("spmd"))


def cpu_name() -> str | None:
    """LLVM's name of the processor to compile for, in place of this one."""
    return os.environ.get("SPMD_CPU_NAME")


def launcher_has_a_terminal() -> bool:
    """The ranks of `spmd run` write to pipes, so it tells them where those end."""
    return os.environ.get("SPMD_TERMINAL") == "1"


def mpi_takes_gpu_buffers() -> bool:
    return os.environ.get("SPMD_CUDA_AWARE_MPI") == "1"


def threads_asked_for() -> int | None:
    for name in ("SPMD_THREADS", "OMP_NUM_THREADS"):
        asked = os.environ.get(name, "").partition(",")[0].strip()
        if asked.isdecimal():
            return max(int(asked), 1)
    return None


def seconds_until_a_report() -> float:
    return _seconds("SPMD_WARN_AFTER", 60)


def seconds_until_a_timeout() -> float:
    return _seconds("SPMD_TIMEOUT", math.inf)


def _seconds(name: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(name) or default)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {os.environ[name]!r}")
    return seconds
