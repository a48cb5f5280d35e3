"""Real jobs: the launcher, failures, the example, and the suite itself under MPI."""

import os
import sys
import time
from functools import partial

import numpy as np
import pytest
from jobs import ROOT, finished, mpiexec, script, spmd_run

DEMO_FINGERPRINT = "959e9e62a35a0781"
RANK_BEFORE_MPI = "int((env := __import__('os').environ).get('PMI_RANK') or env['OMPI_COMM_WORLD_RANK'])"
slow_case = partial(pytest.param, marks=pytest.mark.slow)
launchers = pytest.mark.parametrize(
    "launch",
    [
        pytest.param(lambda ranks, path: spmd_run("-n", ranks, path, timeout=90), id="spmd run"),
        slow_case(lambda ranks, path: mpiexec(ranks, path, timeout=90), id="mpiexec"),
    ],
)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_the_suite_on_real_ranks(ranks):
    options = ["--with-mpi", "-m", "real_ranks or mpi", "-x", "-q", "-p", "no:cacheprovider", "--examples=3"]
    # Every rank computes each oracle, so only two ranks run everything, and three all but the long cases.
    basics = "under_mpi or communicator or test_arrays or sum_and_mean or extremes"
    options += ["-k", {2: "test", 3: "not long and not larger and not many_short"}.get(ranks, basics)]
    device = f"--device={os.environ['SPMD_DEVICE']}"
    job = mpiexec(ranks, "-m", "pytest", ROOT / "tests", device, *options, timeout=800, EXPECTED_RANKS=str(ranks))
    assert job.returncode == 0, job.stdout + job.stderr
    assert job.stdout.count(" passed") == ranks


def test_headers_with_payloads_of_many_lengths(tmp_path):
    """More lengths than the transport keeps requests for, and some that MPI does not send eagerly."""
    body = """
        comm = spmd.Communicator()
        for length in [*range(1, 4096, 41)] * 2:
            assert np.array_equal(comm.allreduce(np.arange(length) + comm.rank, "max"), np.arange(length) + 2)
    """
    job = spmd_run("-n", 3, script(tmp_path, body), timeout=90)
    assert job.returncode == 0, job.stderr


def test_run_passes_on_arguments_mesh_threads_and_status(tmp_path):
    (tmp_path / "launch.py").write_text("ANSWER = 42")
    body = """
        import os, launch
        spmd.print(spmd.Mesh().shape, sys.argv[1:], os.environ["SPMD_THREADS"], launch.ANSWER, __name__)
        spmd.Communicator().allsum(0)
        sys.exit(7)
    """
    arguments = ["-n", ":", "$(echo a b)", ""]
    job = spmd_run("-n", 6, "--mesh", "2x-1", script(tmp_path, body), *arguments)
    threads = os.environ.get("OMP_NUM_THREADS") or max(1, len(os.sched_getaffinity(0)) // 6)
    assert (job.returncode, job.stdout) == (7, f"(2, 3) {arguments} {threads} 42 __main__\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-n", 3, "--mesh", "2x2", __file__], "does not fit 3 ranks"),
        (["--mesh", "two", __file__], "write it like 2x3"),
        (["-n", 0, __file__], "at least one rank"),
        (["-n", 2, "missing.py"], "no script at missing.py"),
    ],
)
def test_run_refuses_bad_arguments(arguments, cause):
    job = spmd_run(*arguments)
    assert job.returncode == 2
    assert cause in job.stderr


@launchers
@pytest.mark.parametrize("start", ["spmd.Mesh().rank", slow_case(RANK_BEFORE_MPI)], ids=["late", "early"])
def test_an_error_on_one_rank_ends_the_job(tmp_path, launch, start):
    body = f"""
        if {start} == 1:
            raise KeyError("the cause")
        float(spmd.arange(9).sum())
    """
    began = time.monotonic()
    job = launch(3, script(tmp_path, body))
    assert job.returncode != 0
    assert time.monotonic() - began < 60
    for text in ["rank 1 of 3 failed", 'job.py", line 6', "KeyError: 'the cause'"]:
        assert text in job.stderr


@launchers
@pytest.mark.parametrize(
    "ending", ["pass", slow_case("sys.exit(0)"), slow_case("from mpi4py import MPI; MPI.Finalize()")]
)
def test_a_collective_on_one_rank_names_the_line(tmp_path, launch, ending):
    body = f"""
        total = spmd.arange(9).sum()
        if total.mesh.rank == 0:
            print(total, total.shape)
            float(total)
        {ending}
    """
    job = launch(3, script(tmp_path, body))
    assert job.returncode != 0
    assert "pending" in job.stdout
    assert "job.py:8. This is a collective: all ranks must call it" in job.stderr


@pytest.mark.slow
@launchers
@pytest.mark.parametrize(
    "rank", ["__import__('mpi4py.MPI').MPI.COMM_WORLD.rank", RANK_BEFORE_MPI], ids=["late", "early"]
)
def test_a_rank_that_exits_before_making_a_mesh(tmp_path, launch, rank):
    body = f"""
        if {rank} == 1:
            sys.exit(0)
        int(spmd.arange(9).sum())
    """
    job = launch(2, script(tmp_path, body))
    assert job.returncode != 0
    assert "rank 1 has ended" in job.stderr


@pytest.mark.slow
@launchers
def test_a_ranks_child_process_is_no_rank(tmp_path, launch):
    body = """
        import subprocess
        child = subprocess.run([sys.executable, "-c", "import spmd; 1 / 0"], capture_output=True, text=True)
        spmd.print(child.stderr.splitlines()[-1], spmd.Communicator().allsum(child.returncode))
    """
    assert launch(2, script(tmp_path, body)).stdout == "ZeroDivisionError: division by zero 2\n"


def test_a_launcher_of_another_mpi(tmp_path):
    from spmd.launch.launcher import find_launcher

    foreign = "PMI_SIZE" if find_launcher()[1] else "OMPI_COMM_WORLD_SIZE"
    job = finished([sys.executable, script(tmp_path, "spmd.Mesh()")], **{foreign: "4"})
    assert job.returncode != 0
    assert "The launcher belongs to another MPI" in job.stderr


def test_one_rank_needs_no_mpi_library(tmp_path):
    body = """
        assert not {"numba", "cupy", "mpi4py.MPI"} & set(sys.modules)
        spmd.print(spmd.arange(5.0).sum())
    """
    missing = {"MPI4PY_LIBMPI": str(tmp_path / "no-libmpi.so")}
    assert spmd_run(script(tmp_path, body), **missing).stdout == "10.0\n"
    if os.environ["SPMD_DEVICE"] == "cpu":
        assert "pip install mpich" in spmd_run("-n", 2, script(tmp_path, body), **missing).stderr


@pytest.mark.slow
def test_ranks_start_together_on_a_cold_cache_then_reuse_it(tmp_path):
    path, cache = script(tmp_path, "spmd.print(spmd.arange(99.0).sum())"), tmp_path / "cache"
    stamps = []
    for _ in range(2):
        assert spmd_run("-n", 4, path, SPMD_CACHE_DIR=str(cache)).stdout == "4851.0\n"
        stamps.append(
            {file: file.stat().st_mtime_ns for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock"}
        )
    assert stamps[0] == stamps[1] != {}


@pytest.mark.slow
def test_a_cache_that_cannot_be_written(tmp_path):
    path = script(tmp_path, "spmd.print(spmd.random.Generator(0).random() < 1)")
    assert spmd_run(path, SPMD_CACHE_DIR=str(path / "under a file")).stdout == "True\n"


@pytest.mark.slow
def test_the_demo_gives_one_fingerprint():
    job = finished([sys.executable, ROOT / "examples" / "compare_ranks.py"])
    assert job.returncode == 0, job.stderr
    assert job.stdout.count(DEMO_FINGERPRINT) == 4
    assert "1 with NumPy" not in job.stdout
    example = ROOT / "examples" / "field_stats.py"
    assert DEMO_FINGERPRINT in spmd_run("--mesh", "2x2", example).stdout
    assert DEMO_FINGERPRINT in mpiexec(3, example).stdout


@pytest.mark.slow
def test_the_demo_on_a_users_file(tmp_path):
    field, example = np.random.default_rng(0).normal(size=(7, 5)), ROOT / "examples" / "field_stats.py"
    np.save(tmp_path / "plain.npy", field)
    np.save(tmp_path / "odd one.npy", np.asfortranarray(field.astype(">f8")))
    plain, odd = (spmd_run(example, tmp_path / "plain.npy"), spmd_run("-n", 2, example, tmp_path / "odd one.npy"))
    assert plain.stdout.splitlines()[-1] == odd.stdout.splitlines()[-1]
    assert "cannot use" in spmd_run(example, __file__).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "others", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "comm.allsum(1)", "ignal 9"),
        ("sys.exit(3)", "comm.allsum(1)", "rank 1 has ended"),
        ("os._exit(0)", "comm.allsum(1)", "rank 1 has ended"),
        ("sys.exit(3)", "MPI.COMM_WORLD.Barrier()", "it called sys.exit(3)"),
    ],
)
def test_a_rank_that_goes_ends_the_job_with_the_cause(tmp_path, ending, others, cause):
    body = f"""
        import os
        from mpi4py import MPI
        comm = spmd.Communicator()
        {ending} if comm.rank == 1 else {others}
    """
    job = spmd_run("-n", 3, script(tmp_path, body), timeout=60)
    assert job.returncode != 0
    assert cause in job.stdout + job.stderr


@pytest.mark.slow
def test_a_long_wait_speaks_up_and_ends_only_at_the_timeout(tmp_path):
    body = """
        import time
        comm = spmd.Communicator()
        time.sleep(2 * comm.rank)
        spmd.print(comm.allsum(1))
    """
    job = spmd_run("-n", 2, script(tmp_path, body), SPMD_WARN_AFTER="1")
    assert (job.returncode, job.stdout) == (0, "2\n")
    assert f"rank 0 has waited 1 s for rank 1 at {tmp_path}/job.py:8" in job.stderr
    job = spmd_run("-n", 2, script(tmp_path, body), SPMD_TIMEOUT="1")
    assert job.returncode != 0 and "past SPMD_TIMEOUT" in job.stderr
