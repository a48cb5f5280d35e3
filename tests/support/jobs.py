"""Starts real jobs."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

from spmd.launch.launcher import mpiexec_command

ROOT = Path(__file__).parents[2]


def finished(command, timeout=400, **environment):
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env={**os.environ, **environment}
    ) as job:
        try:
            out, err = job.communicate(timeout=timeout)
        finally:
            job.terminate()
    # Some builds of Open MPI add colour codes.
    return subprocess.CompletedProcess(command, job.returncode, re.sub(r"\x1b\[\d*m", "", out), err)


def spmd_run(*arguments, **options):
    return finished([sys.executable, "-m", "spmd.launch", "run", *map(str, arguments)], **options)


def mpiexec(ranks, *arguments, **options):
    """Plain `mpiexec python ...`. On a GPU each rank claims a host of its own, so that NCCL lets them share it."""
    own_host = 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK$PMI_RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 exec "$@"'
    command = [*mpiexec_command(ranks, {}), "sh", "-c", own_host, "sh", sys.executable, *map(str, arguments)]
    return finished(command, **options)


def script(folder, body):
    path = folder / "job.py"
    path.write_text("import sys\nimport numpy as np\nimport spmd\n" + textwrap.dedent(body))
    return path
