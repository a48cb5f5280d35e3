import json
import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
from example_runs import FINGERPRINTS, one_after_another
from jobs import ROOT, finished, mpiexec, script

COMMAND = [sys.executable, "-m", "spmd.launch"]


def check(*arguments):
    return finished([*COMMAND, "check", *map(str, arguments)])


def report_of(*arguments):
    job = check("--json", *arguments)
    report = json.loads(job.stdout)
    assert report["status"] == job.returncode
    return report


@pytest.mark.slow
def test_every_example_passes(tmp_path):
    job = check(one_after_another(tmp_path, ["field_stats", *FINGERPRINTS]), "--ranks", "1", "--meshes", "2x2")
    assert job.returncode == 0, job.stdout
    assert "The same bits in all 3 runs" in job.stdout


START = """
    from mpi4py import MPI
    x = spmd.random.Generator(0).normal(size=1001) ** 3
    total = x.sum()
"""
FAULTS = {
    # Python 3.12 compensates in `sum`, which would hide the fault.
    "raw sum": (
        "y = x - MPI.COMM_WORLD.allreduce(np.cumsum(x.local.tolist()).item(-1))",
        "numpy.subtract receives",
        "only between layouts",
    ),
    "seed by rank": ("y = spmd.random.Generator(x.mesh.rank).random(like=x)", "Generator.random", "between"),
    "block size": ("y = spmd.local_map(lambda a: a / len(a), x)", "local_map gives", "only between layouts"),
    "unseeded": ("y = x + np.random.rand(1001)", "numpy.add receives", "from run to run"),
}


@pytest.mark.parametrize(
    "fault", ["raw sum", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FAULTS)[1:])]
)
def test_planted_faults(tmp_path, fault):
    line, what, differs = FAULTS[fault]
    path = script(tmp_path, f"{START}    {line}\n    spmd.print(total)\n    spmd.print(y.sum())")
    report = report_of(path, "--ranks", "1,2")
    found = report["divergence"]
    assert (report["status"], found["line"], found["last_agreed"]) == (1, f"{path}:8", f"{path}:7")
    assert what in found["what"] and differs in found["differs"]
    assert found["values"][0] != found["values"][1]


@pytest.mark.slow
def test_the_report_counts_elements_and_ulps(tmp_path):
    body = """
        x = spmd.ones((6, 3))
        assert "pending" in repr(x.sum()) and sys.argv[1:] == ["--size", "5", "--json"]
        if x.mesh.rank == 1:
            x.local[1:, 2] += 3 * 2.0**-52
        spmd.record("x", x)
    """
    job = check(script(tmp_path, body), "--size", 5, "--ranks", "1,2", "--", "--json")
    assert job.returncode == 1
    for text in [
        'spmd.record("x", x)',
        "2 of 18 elements differ, the first at index (4, 2)",
        "1.0 against 1.0000000000000007, 3 ulps",
    ]:
        assert text in job.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "status"), [("at=ids", 0), ("at=np.arange(len(ids))", 1)])
def test_particles_in_any_order(tmp_path, noise, status):
    body = f"""
        mesh = spmd.Mesh(device="cpu", shape=-1)
        ids = np.arange(40)[mesh.rank :: mesh.size]
        position = spmd.random.Generator(0).normal(size=(40, 3), {noise})
        spmd.record("plain", position, ids=ids)
        x, sharded_ids = (spmd.from_local(each, mesh, [spmd.Shard(0)]) for each in (position, ids))
        spmd.record("sharded", x * 2 - x.mean(0), ids=sharded_ids)
        whole = spmd.random.Generator(0).normal(size=(40, 3))
        hashes = [spmd.fingerprint(position, ids), spmd.fingerprint(x, sharded_ids), spmd.fingerprint(whole)]
        assert {status} or len(set(hashes)) == 1
        if mesh.rank == 0:
            spmd.record("on one rank", 1.5)
    """
    assert check(script(tmp_path, body), "--ranks", "1,2").returncode == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("print(1)", "Nothing was compared"),
        ("x = spmd.ones(3); assert x.mesh.rank == 0, 'the cause'", "the cause"),
        ("import os; spmd.ones(3); os._exit(0)", "only 0 ranks finished"),
    ],
)
def test_failures_exit_with_two(tmp_path, body, cause):
    report = report_of(script(tmp_path, body), "--ranks", "1,2")
    assert report["status"] == 2 and cause in report["problem"]


@pytest.mark.slow
def test_restart_leaves_checkpoints_as_they_were(tmp_path):
    heat, state = ROOT / "examples" / "heat.py", tmp_path / "state"
    options = "--restart", "--ranks", "2", "--size", 16, "--every", 3, "--checkpoint", state
    assert (check(heat, *options, "--steps", 9).returncode, state.exists()) == (0, False)
    forgetful = tmp_path / "forgetful.py"
    forgetful.write_text(heat.read_text().replace('state["rng"]', "spmd.random.Generator(1)"))
    assert report_of(forgetful, *options, "--steps", 9)["divergence"]["differs"] == "after a restart"
    finished([sys.executable, heat, "--checkpoint", state, "--size", "16", "--steps", "2"])
    before = state.read_bytes()
    assert (check(heat, *options[1:], "--steps", 9).returncode, state.read_bytes()) == (0, before)


BASELINE_SCRIPT = "x = spmd.random.Generator(1).normal(size=(5, 4))\nspmd.record('total', float(np.exp(x).sum()))"


@pytest.mark.slow
def test_baselines(tmp_path):
    path, kept = script(tmp_path, BASELINE_SCRIPT), tmp_path / "kept.json"
    assert (
        check(
            path, "--ranks", 1, "--save-baseline", kept, "--baseline", ROOT / "tests" / "launch" / "baseline_1.json"
        ).returncode
        == 0
    )
    kept.write_text(kept.read_text(), encoding="utf-16")
    script(tmp_path, BASELINE_SCRIPT.replace("(x)", "(x).astype('f4')"))
    assert report_of(path, "--ranks", 1, "--baseline", kept)["divergence"]["differs"] == "from the baseline"
    assert "is not a baseline" in check(path, "--baseline", path).stderr


USERS_TESTS = """
    import numpy as np
    import pytest
    import spmd

    @pytest.mark.parametrize("scale", [2])
    @pytest.mark.spmd(ranks=[], meshes=[(2, 1)], mpi={mpi})
    def test_invariant(mesh, scale):
        assert float((scale * spmd.ones(7, mesh=mesh)).sum()) == 14

    @pytest.mark.spmd(ranks=[1, 2], mpi={mpi})
    def test_diverging(mesh):
        spmd.local_map(lambda a: a * len(a), spmd.ones(8, mesh=mesh))

    @pytest.mark.spmd(ranks=[2], mpi={mpi})
    def test_failing_on_one_rank(mesh):
        assert mesh.rank != 1, "the cause"
        float(spmd.ones(8, mesh=mesh).sum())
"""


@pytest.mark.parametrize("mpi", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_pytest_marker(tmp_path, mpi):
    (tmp_path / "test_users.py").write_text(textwrap.dedent(USERS_TESTS.format(mpi=mpi)))
    # Real ranks each start pytest, which is quicker without the other plugins.
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "spmd.launch.pytest_plugin"} if mpi else {}
    out = finished([sys.executable, "-m", "pytest", tmp_path], **plugins).stdout
    for text in ["2 failed, 1 passed", "local_map gives a differing result", "8 of 8 elements differ", "the cause"]:
        assert text in out


@pytest.mark.slow
def test_an_assertion_on_one_rank_under_pytest_mpi(tmp_path):
    tests = """
        import pytest, spmd

        @pytest.mark.mpi
        @pytest.mark.parametrize("bad", [1, 2, None])
        def test_it(mesh, bad):
            assert mesh.rank != bad
            assert bad == 2 or float(spmd.ones(8, mesh=mesh).sum()) == 8
    """
    (tmp_path / "test_users.py").write_text(textwrap.dedent(tests))
    job = mpiexec(3, "-m", "pytest", "--with-mpi", "--color=no", "-p", "no:cacheprovider", tmp_path, timeout=90)
    assert job.stdout.count("2 failed, 1 passed") == 3


@pytest.mark.slow
@pytest.mark.parametrize("command", [["run", "-n", "2"], ["check", "--ranks", "2"]])
def test_ctrl_c_leaves_no_process(tmp_path, command):
    body = f"""
        import os, time
        mesh = spmd.Mesh(device="cpu")
        open(f"{tmp_path}/{{os.getpid()}}.pid", "w").close()
        time.sleep(100) if mesh.rank else spmd.Communicator().allsum(1)
    """
    with subprocess.Popen([*COMMAND, *command, script(tmp_path, body)], start_new_session=True) as job:
        while len(marks := list(tmp_path.glob("*.pid"))) < 2:
            assert job.poll() is None
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGINT)
        job.wait(30)
    deadline = time.monotonic() + 20
    while any(is_running(mark.stem) for mark in marks):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        with open(f"/proc/{process}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_info():
    out = finished([*COMMAND, "info"]).stdout
    assert "MPI library" in out and "mpiexec" in out
    assert "pip install mpich" in finished([*COMMAND, "info"], MPI4PY_LIBMPI="missing").stdout
