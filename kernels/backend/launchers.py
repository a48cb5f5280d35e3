"""What the launcher of this process has told it about the job."""

from __future__ import annotations

import os
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple


class _Variables(NamedTuple):
    """A launcher's environment variables. It is known by the first, and may have no variable for the job's size."""

    mark: str
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""
    #: Their values are the same throughout one job, and differ between jobs.
    job: tuple[str, ...] = ()


_TORCH = _Variables("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_HYDRA = _Variables("MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
_SLURM = _Variables(
    "SLURM_STEP_NUM_TASKS",
    "SLURM_PROCID",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_LOCALID",
    "",
    ("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
# A launcher may run under another, whose variables it inherits, so the inner ones come first.
_LAUNCHERS = (
    _TORCH,
    _Variables(
        "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "",
        ("PMIX_NAMESPACE",),
    ),
    _HYDRA._replace(mark="PMI_ID", rank="PMI_ID"),
    _HYDRA,
    _Variables("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    _Variables("PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", ("PALS_APID",)),
    _Variables(
        "FLUX_JOB_SIZE", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", ("FLUX_URI", "FLUX_JOB_ID"),
    ),
    _SLURM,
    _Variables("PMI_SIZE", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK"),
    _Variables("PMIX_RANK", "PMIX_RANK", job=("PMIX_NAMESPACE",)),
    _Variables("ALPS_APP_PE", "ALPS_APP_PE"),
    _TORCH._replace(mark="MASTER_ADDR"),
)  # fmt: skip


class Launch(NamedTuple):
    rank: int
    #: None where only MPI can tell.
    size: int | None
    #: The job has at least so many processes.
    least_size: int
    #: The rank among those on this node.
    local_rank: int | None
    #: Empty if the launcher does not name its jobs.
    job: str
    is_torch: bool = False


ALONE = Launch(0, 1, 1, None, "")


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _is_in_interactive_step() -> bool:
    """`srun -n 4 --pty bash` gives its one shell the variables of four tasks. A later `srun` has no terminal."""
    task = _number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or _number("SLURM_PROCID") or task == os.getpid():
        return False
    try:
        return os.readlink(f"/proc/{task}/fd/0").startswith(("/dev/pts", "/dev/tty"))
    except OSError:
        return True


def _hydras_job() -> str:
    """MPICH's launcher names no job, but the process that it starts on each node is told where to report."""
    process = os.getppid()
    with suppress(OSError):
        while process > 1:
            words = os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")
            if "--control-port" in words:
                return " ".join(value for name, value in pairwise(words) if name in ("--control-port", "--pgid"))
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""


def this_launch() -> Launch:
    for names in _LAUNCHERS:
        rank, size = _number(names.rank), _number(names.size)
        is_torch = names.rank == _TORCH.rank
        if names.mark not in os.environ or (is_torch and (rank is None or size in (None, 1))):
            continue
        if names is _SLURM and _is_in_interactive_step():
            break
        if names is _SLURM and size == 1:
            continue  # Its one task may be a launcher that is listed below.
        job = " ".join(os.environ.get(name, "") for name in names.job).strip()
        if names.local_size == _HYDRA.local_size:
            job = _hydras_job()
        least_size = max(size or 1, (rank or 0) + 1, _number(names.local_size) or 1)
        return Launch(rank or 0, size, least_size, _number(names.local_rank), job, is_torch)
    return ALONE
