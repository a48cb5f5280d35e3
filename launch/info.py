"""What `spmd info` finds on this machine."""

from __future__ import annotations

import importlib.metadata
import os
import shutil
import sys

from ..kernels.backend.devices import backend_for
from .launcher import LauncherError, find_launcher, library_version


def _mpi() -> tuple[list[tuple[str, str]], list[str]]:
    rows = []
    try:
        rows.append(("MPI library", " ".join(library_version().splitlines()[0].strip("\0").split())))
        rows.append(("launcher", launcher := find_launcher()[0]))
    except LauncherError as error:
        return [*rows, ("launcher" if rows else "MPI library", "none")], [str(error)]
    on_path = shutil.which("mpiexec")
    if on_path and not os.path.samefile(on_path, launcher):
        return rows, [
            f"the mpiexec on PATH is {on_path}, which may belong to another MPI: use `spmd run`, or {launcher}"
        ]
    return rows, []


def _gpu() -> tuple[list[tuple[str, str]], list[str]]:
    try:
        cupy = backend_for("cuda").xp
    except RuntimeError as error:
        return [("CuPy", "none")], [str(error)]
    rows, runtime = [("CuPy", cupy.__version__)], cupy.cuda.runtime
    try:
        names = [runtime.getDeviceProperties(index)["name"].decode() for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        return [*rows, ("GPUs", "none")], [
            f"CuPy finds no GPU ({error}): it needs an NVIDIA driver for its CUDA version"
        ]
    from cupy.cuda import nccl

    rows += [("GPUs", ", ".join(names)), ("NCCL", str(nccl.get_version()) if nccl.available else "none")]
    if not nccl.available:
        return rows, ["without NCCL, MPI carries GPU data through the host: install the `cuda` extra"]
    return rows, []


def findings() -> tuple[list[tuple[str, str]], list[str]]:
    """Rows of a table, and advice."""
    rows = [("Python", sys.version.split()[0])]
    rows += [(name, importlib.metadata.version(name)) for name in ("spmd", "numpy", "numba", "mpi4py")]
    (mpi_rows, mpi_advice), (gpu_rows, gpu_advice) = _mpi(), _gpu()
    return rows + mpi_rows + gpu_rows, mpi_advice + gpu_advice
