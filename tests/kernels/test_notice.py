"""A user at a terminal is told once that kernels are being compiled."""

import os
import pty
import subprocess
import sys

import pytest
from jobs import finished, mpiexec, script

TWO_KERNELS = "np.log(np.exp(spmd.full(4, 2.0))).gather()"
START = "spmd: compiling kernels for this machine; "


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("SPMD_TERMINAL", raising=False)
    return script(tmp_path, TWO_KERNELS)


def lines_on_a_terminal(*arguments):
    screen, terminal = pty.openpty()
    try:
        subprocess.run([sys.executable, *arguments], stderr=terminal, check=True, timeout=120)
        # Reading an empty terminal would wait.
        os.write(terminal, b"end\n")
        shown = b""
        while not shown.endswith(b"end\r\n"):
            shown += os.read(screen, 4096)
        return shown.decode().splitlines()[:-1]
    finally:
        os.close(screen)
        os.close(terminal)


def test_one_line_on_a_cold_cache_and_none_on_a_warm_one(job, tmp_path):
    assert lines_on_a_terminal(job) == [f"{START}later runs take them from {tmp_path / 'cache'}"]
    assert lines_on_a_terminal(job) == []


def test_a_cache_that_cannot_be_used_is_named(job, tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    assert lines_on_a_terminal(job) == [f"{START}they cannot be kept in {tmp_path / 'cache'}"]


def test_nothing_without_a_terminal(job):
    done = finished([sys.executable, job])
    assert (done.returncode, done.stderr) == (0, "")


def test_a_program_without_stderr(job, tmp_path):
    assert lines_on_a_terminal(script(tmp_path, f"sys.stderr = None; {TWO_KERNELS}")) == []


def test_one_line_from_all_ranks(job, tmp_path):
    # With one cache, a rank that comes late has nothing to wait for.
    own_cache = "import os; from mpi4py import MPI; os.environ['SPMD_CACHE_DIR'] += str(MPI.COMM_WORLD.rank)"
    done = mpiexec(2, script(tmp_path, f"{own_cache}; {TWO_KERNELS}"), SPMD_TERMINAL="1")
    assert (done.returncode, done.stderr.count(START)) == (0, 1)


def test_spmd_run_tells_its_ranks_of_the_terminal(job, tmp_path):
    rank_0_first = f"import time; time.sleep(spmd.Mesh().rank); {TWO_KERNELS}"
    (line,) = lines_on_a_terminal(
        "-m", "spmd.launch", "run", "--device", "cpu", "-n", "2", script(tmp_path, rank_0_first)
    )
    assert line.startswith(START)
