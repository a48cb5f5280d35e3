"""Finds the `mpiexec` that belongs to mpi4py's MPI library, and builds its command."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache

from ..kernels.backend.config import threads_asked_for
from ..kernels.backend.threads import usable_cores

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
# Debian installs both MPIs side by side, under these suffixes.
_NAMES = ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich", "mpiexec.hydra")
_OPEN_MPI_MARKS = ("Open MPI", "OpenRTE", "open-mpi")


class LauncherError(RuntimeError):
    """There is no MPI library, or no launcher for it."""


def _is_open_mpi(version_text: str) -> bool:
    return any(mark in version_text for mark in _OPEN_MPI_MARKS)


def library_version() -> str:
    import mpi4py

    mpi4py.rc.initialize = False
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise LauncherError(
            "several ranks need an MPI library, and mpi4py finds none: load your cluster's MPI module, "
            "or run `pip install mpich`"
        ) from error
    return MPI.Get_library_version()


@cache
def find_launcher() -> tuple[str, bool]:
    """The launcher's path, and whether it is Open MPI's. Any other is taken to be of MPICH's family."""
    library = library_version()
    # An MPI wheel puts its launcher beside Python, and mpi4py prefers that library.
    for folder in (sysconfig.get_path("scripts"), *os.get_exec_path()):
        for path in filter(None, (shutil.which(name, path=folder) for name in _NAMES)):
            answer = subprocess.run([path, "--version"], capture_output=True, text=True, errors="replace")
            if answer.returncode == 0 and _is_open_mpi(answer.stdout) == _is_open_mpi(library):
                return path, _is_open_mpi(library)
    name = library.splitlines()[0].strip("\0 ")
    raise LauncherError(f"no mpiexec on PATH belongs to mpi4py's library ({name}): add that library's bin folder")


def job_environment(ranks: int, mesh: str | None, device: str | None, threads: int | None = None) -> dict[str, str]:
    """What the ranks get on top of the user's environment. The user's own thread counts stay.

    Other libraries' results change with their thread count, so theirs does not follow the number of ranks.
    """
    usual = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or "1"
    settings = {name: str(threads or os.environ.get(name, usual)) for name in _THREAD_VARIABLES}
    settings["SPMD_THREADS"] = str(threads or threads_asked_for() or max(1, usable_cores() // ranks))
    return settings | {name: value for name, value in (("SPMD_MESH", mesh), ("SPMD_DEVICE", device)) if value}


def mpiexec_command(ranks: int, settings: Mapping[str, str]) -> list[str]:
    path, open_mpi = find_launcher()
    command = [path, "-n", str(ranks)]
    if open_mpi:
        command += ["--oversubscribe", "--bind-to", "none"]
        if os.geteuid() == 0:
            command.append("--allow-run-as-root")
        command += [word for name in settings for word in ("-x", name)]
    return command


def script_arguments(script_and_arguments: Sequence[str]) -> list[str]:
    """Python's arguments for one rank."""
    # A launcher reads a lone ":" as the start of another program, so each word travels with a prefix.
    return ["-P", "-m", f"{__package__}.rank", *(f"+{word}" for word in script_and_arguments)]


def job_command(ranks: int, arguments: Sequence[str], settings: Mapping[str, str]) -> list[str]:
    return [*(mpiexec_command(ranks, settings) if ranks > 1 else []), sys.executable, *arguments]


def run_job(ranks: int, arguments: Sequence[str], settings: Mapping[str, str]) -> str | None:
    """Runs Python quietly on so many ranks. If that fails, gives the end of its output."""
    with tempfile.TemporaryFile() as output:
        command, environment = job_command(ranks, arguments, settings), {**os.environ, **settings}
        with subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output) as job:
            try:
                status = job.wait()
            finally:
                job.terminate()
                job.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - 6000, 0))
        return f"exit status {status}\n{output.read().decode(errors='replace')}" if status else None
