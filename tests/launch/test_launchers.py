"""How a job starts and ends under each launcher, and the threads and the GPU that a rank takes."""

import os
import pty
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from jobs import finished, mpiexec, script, spmd_run

import spmd
from spmd.collectives.entry import Call
from spmd.kernels.backend.launchers import this_launch
from spmd.launch.launcher import find_launcher, mpiexec_command

THREAD_VARIABLES = ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS", "SPMD_THREADS"]
BLAS_THREADS = """
    from threadpoolctl import threadpool_info
    def blas_threads():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}
    inside, usual = set(), np.matmul
    x = spmd.ones((300, 300), np.float32, mesh=spmd.Mesh(device="cpu"))
    before = blas_threads()
    np.matmul = lambda *operands, **options: inside.update(blas_threads()) or usual(*operands, **options)
    (x @ x.T).gather()
    spmd.print(before == blas_threads(), *before, *inside)
"""


@pytest.fixture
def default_threads(monkeypatch):
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hydra():
    if find_launcher()[1]:
        pytest.skip("needs MPICH's launcher")


@pytest.mark.slow
def test_only_spmds_own_threads_follow_the_rank_count(tmp_path, default_threads):
    path, cores = script(tmp_path, BLAS_THREADS), min(len(os.sched_getaffinity(0)), 64)
    for ranks in (1, 2):
        assert spmd_run("-n", ranks, path).stdout.split() == ["True", "1", str(max(cores // ranks, 1))]
    restored, _, inside = mpiexec(2, path).stdout.split()
    assert (restored, inside) == ("True", "1")


SIZE = "spmd.print(spmd.Mesh().size, spmd.Communicator().allsum(1))"


@pytest.mark.slow
def test_the_pmi_port_of_mpich(tmp_path, hydra):
    launcher, *options = mpiexec_command(2, {})
    assert finished([launcher, "-pmi-port", *options, sys.executable, script(tmp_path, SIZE)]).stdout == "2 2\n"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ("TORCHELASTIC_RUN_ID=none RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", "torchrun"),
        ("MASTER_ADDR=localhost RANK=0 WORLD_SIZE=2 LOCAL_RANK=1", "torchrun"),
        ("PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2", "belongs to another MPI"),
        ("FLUX_JOB_SIZE=2 FLUX_TASK_RANK=1 FLUX_TASK_LOCAL_ID=1", "belongs to another MPI"),
    ],
)
def test_processes_that_mpi_cannot_join_are_refused(tmp_path, monkeypatch, variables, cause):
    for name, value in (each.split("=") for each in variables.split()):
        monkeypatch.setenv(name, value)
    job = finished([sys.executable, script(tmp_path, SIZE)], timeout=60)
    assert job.returncode != 0 and cause in job.stderr
    assert this_launch().local_rank == 1


@pytest.mark.slow
def test_the_shell_of_an_interactive_slurm_step(tmp_path, monkeypatch):
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "45418"}
    terminal = pty.openpty()
    for stdin, size in ((terminal[1], 1), (subprocess.DEVNULL, 4)):
        with subprocess.Popen(["sleep", "100"], stdin=stdin) as task, monkeypatch.context() as patch:
            for name, value in (step | {"SLURM_TASK_PID": str(task.pid)}).items():
                patch.setenv(name, value)
            try:
                assert this_launch().size == size
                if size == 1:
                    path = script(tmp_path, SIZE)
                    assert finished([sys.executable, path]).stdout == spmd_run("-n", 1, path).stdout == "1 1\n"
            finally:
                task.kill()
    for descriptor in terminal:
        os.close(descriptor)


IN_OWN_BARRIER = """
    import time
    from mpi4py import MPI
    {start}
    if MPI.COMM_WORLD.rank == 1:
        {ending}
    {others}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "ending", "status"), [("spmd.Mesh()", "sys.exit('bad config')", 1), ("pass", "raise SystemExit(3)", 3)]
)
def test_a_failing_exit_ends_the_job(tmp_path, start, ending, status):
    body = IN_OWN_BARRIER.format(start=start, ending=ending, others="MPI.COMM_WORLD.Barrier()")
    job = mpiexec(2, script(tmp_path, body), timeout=60)
    assert job.returncode == status and "and other ranks went on" in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("start", ["spmd.Mesh()", "pass"])
def test_a_long_wait_after_a_good_exit_is_reported(tmp_path, start):
    caught = "with __import__('contextlib').suppress(SystemExit): sys.exit(5)"
    body = IN_OWN_BARRIER.format(start=start, ending=caught, others="time.sleep(4.5 * (MPI.COMM_WORLD.rank == 0))")
    job = mpiexec(2, script(tmp_path, body), timeout=60, SPMD_WARN_AFTER="1", SPMD_TIMEOUT="30")
    assert job.returncode == 0 and "rank 1 has waited 1 s" in job.stderr


@pytest.mark.slow
def test_a_rank_that_finalizes_before_any_mesh(tmp_path):
    body = IN_OWN_BARRIER.format(start="pass", ending="MPI.Finalize(); sys.exit()", others="spmd.Mesh()")
    assert "rank 1 has ended" in mpiexec(2, script(tmp_path, body), timeout=60).stderr


LATE_RANK = f"""
    import time
    from mpi4py import MPI
    time.sleep(2.5 * MPI.COMM_WORLD.rank)
    {SIZE}
"""


@pytest.mark.slow
def test_fatal_mpi_errors_leave_a_healthy_job_alone(tmp_path):
    job = mpiexec(2, script(tmp_path, LATE_RANK), timeout=60, MPI4PY_RC_ERRORS="fatal")
    assert (job.returncode, job.stdout) == (0, "2 2\n"), job.stderr


@pytest.mark.slow
def test_jobs_that_share_a_name_server(tmp_path, hydra):
    launcher, *options = mpiexec_command(2, {})
    if not (program := shutil.which("hydra_nameserver", path=Path(launcher).parent)):
        pytest.skip("needs hydra_nameserver")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with subprocess.Popen([program, "-port", str(port)]) as server:
        try:
            time.sleep(0.5)
            for body in (SIZE, LATE_RANK):
                command = [launcher, "-nameserver", f"127.0.0.1:{port}", *options, sys.executable]
                job = finished([*command, script(tmp_path, body)], timeout=60)
                assert (job.returncode, job.stdout) == (0, "2 2\n"), job.stderr
        finally:
            server.kill()


@pytest.mark.slow
def test_process_pools_beside_a_mesh(tmp_path):
    body = f"""
        import multiprocessing
        {"" if find_launcher()[1] else "from mpi4py import MPI"}
        mesh = spmd.Mesh(device="cpu")

        def alone(length):
            return float(spmd.ones(length, mesh=spmd.Mesh(device="cpu")).sum())

        def with_the_job(length):
            try:
                return float(spmd.ones(length, mesh=mesh).sum())
            except spmd.CollectiveError as error:
                return "a child of a rank" in str(error)

        if __name__ == "__main__":
            for method in ("spawn", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    spmd.print(pool.apply(alone, [3]), pool.apply(with_the_job, [4]), with_the_job(5))
    """
    job = spmd_run("--mesh", "2x1", script(tmp_path, body), timeout=120)
    assert (job.returncode, job.stdout) == (0, "3.0 4.0 5.0\n3.0 True 5.0\n"), job.stderr


class FourGpus:
    """CUDA's choice of a device, for a machine that the tests do not have."""

    def __init__(self):
        self.thread = thread = threading.local()
        self.driver = SimpleNamespace(ctxGetCurrent=lambda: hasattr(thread, "gpu"))
        self.runtime = SimpleNamespace(getDeviceCount=lambda: 4, getDevice=lambda: getattr(thread, "gpu", 0))

        class Device:
            def __init__(self, number):
                self.number = number

            def use(self):
                thread.gpu = self.number

            def __enter__(self):
                self.before, thread.gpu = getattr(thread, "gpu", 0), self.number

            def __exit__(self, *error):
                thread.gpu = self.before

        self.Device = Device


@pytest.mark.parametrize(("chosen", "expected"), [(None, 2), (0, 0), (3, 3)])
def test_a_mesh_keeps_its_gpu(monkeypatch, chosen, expected):
    cuda = FourGpus()
    monkeypatch.setattr(spmd.core.gpus, "backend_for", lambda device: SimpleNamespace(xp=SimpleNamespace(cuda=cuda)))
    monkeypatch.setattr(spmd.core.gpus, "this_launch", lambda: SimpleNamespace(local_rank=6))
    if chosen is not None:
        cuda.Device(chosen).use()
    gpus, seen = spmd.core.gpus._Gpus(), []
    array = spmd.Accumulator()
    array._mesh = SimpleNamespace(_gpu=gpus.for_a_new_mesh())

    def operate(*arguments):
        seen.append(gpus(Call(SimpleNamespace(name="sum"), arguments, {}), cuda.runtime.getDevice))

    for arguments in ([array], []):
        (worker := threading.Thread(target=operate, args=arguments)).start()
        worker.join()
    with cuda.Device(1):
        operate([array])
        assert (cuda.runtime.getDevice(), gpus.for_a_new_mesh()) == (1, 1)
    assert seen == [expected] * 3
