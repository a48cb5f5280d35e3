"""What `spmd check` vouches for, and what it leaves as it was."""

import json
import os
import re

import numpy as np
import pytest
from jobs import ROOT, script
from test_checker import BASELINE_SCRIPT, check, report_of

import spmd
from spmd.launch.check.output import Comparison, Output, Printed

ROTATIONS = """
    import os, shutil, subprocess
    from pathlib import Path
    os.chdir(sys.argv[1])
    mesh = spmd.Mesh(device="cpu")
    step = spmd.load_checkpoint("run.ckpt")["step"]
    for turn in range(2):
        if mesh.rank == 0:
            os.replace("run.ckpt", "run.ckpt.bak")
            Path("old.ckpt").unlink(missing_ok=True)
            shutil.copy("run.ckpt.bak", "copy.ckpt")
            subprocess.run("mv shell.ckpt shell.ckpt.1", shell=True, check=True)
            shutil.rmtree("folder.old", ignore_errors=True)
            os.rename("folder", "folder.old")
            os.mkdir("folder")
        for path in ("run.ckpt", "shell.ckpt", "folder/inner.ckpt", "new.ckpt"):
            spmd.save_checkpoint(path, {"step": step + turn + 1, "x": spmd.ones(3, mesh=mesh)})
        if mesh.rank == 0:
            os.remove("latest")
            os.symlink("new.ckpt", "latest")
    spmd.print(step)
"""


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {
        path: os.readlink(path) if path.is_symlink() else (path.read_bytes(), path.stat().st_mode) for path in files
    }


@pytest.mark.slow
def test_rotated_checkpoints_are_put_back(tmp_path):
    data = tmp_path / "data"
    (data / "folder").mkdir(parents=True)
    for step, name in enumerate(["run.ckpt", "old.ckpt", "copy.ckpt", "shell.ckpt", "folder/inner.ckpt"]):
        spmd.save_checkpoint(data / name, {"step": step})
    (data / "latest").symlink_to("run.ckpt")
    (data / "run.ckpt").chmod(0o600)
    before = contents(data)
    job = check(script(tmp_path, ROTATIONS), data, "--ranks", "1,2")
    assert (job.returncode, contents(data)) == (0, before), job.stdout


@pytest.mark.slow
def test_a_checkpoint_of_a_part_of_the_job(tmp_path):
    body = """
        from mpi4py import MPI
        whole = spmd.ones(4).sum()
        last = MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1
        mesh = spmd.Mesh(comm=MPI.COMM_WORLD.Split(last))
        if last:
            spmd.save_checkpoint(sys.argv[1], {"x": spmd.ones(4, mesh=mesh) * 2})
        spmd.print(whole + 1)
    """
    spmd.save_checkpoint(tmp_path / "state", {"mine": 1})
    report = report_of(script(tmp_path, body), tmp_path / "state", "--ranks", "1,2")
    assert (report["status"], spmd.load_checkpoint(tmp_path / "state")) == (0, {"mine": 1})
    assert "a part of the job: numpy.multiply, ones, save_checkpoint" in report["not_compared"][1]


RAW_SUM = """
    from mpi4py import MPI
    x = spmd.distribute(np.array([1.0, 0.0, 2.0**-53, 2.0**-53]))
    print("total", MPI.COMM_WORLD.allreduce(float(x.local.cumsum()[-1])))
"""


@pytest.mark.slow
def test_a_printed_result_that_differs(tmp_path):
    path = script(tmp_path, RAW_SUM)
    job = check(path, "--ranks", "1,2")
    assert job.returncode == 1
    for text in [f"{path}:7", ": total 1.0\n", ": total 1.0000000000000002\n"]:
        assert text in job.stdout
    job = check(path, "--ranks", "2", "--meshes", "1", "--ignore-output", "^total")
    assert job.returncode == 0 and "printed lines that match '^total'" in job.stdout


@pytest.mark.slow
def test_times_ranks_and_meshes_may_be_printed(tmp_path):
    body = """
        import datetime, os, time
        began, x = time.perf_counter(), spmd.ones((4, 4))
        pending = x.sum()
        print(f"rank {x.mesh.rank} of {x.mesh.size} on {x.mesh}")
        spmd.print(x.max(), f"took {time.perf_counter() - began:.6f} s, at {datetime.datetime.now()}")
        print(time.perf_counter() - began)
        print(repr(x), time.ctime(), flush=True)
        os.write(1, b"from C \\xff\\n")
    """
    report = report_of(script(tmp_path, body), "--ranks", "1", "--meshes", "2x1")
    assert report["status"] == 0, report
    assert re.search(r"stayed pending.*job\.py:7.*times, ranks and meshes", " ".join(report["not_compared"]))


@pytest.mark.slow
def test_a_computed_time_is_compared(tmp_path):
    body = "spmd.print(f'stopping time: {len(spmd.ones(8).local) / 7:.8f} s')"
    assert report_of(script(tmp_path, body), "--ranks", "1,2")["divergence"]["operation"] == "print"


@pytest.mark.slow
@pytest.mark.parametrize(("resumed", "status"), [("state['rng']", 0), ("spmd.random.Generator(0)", 1)])
def test_a_restart_from_a_renamed_checkpoint(tmp_path, resumed, status):
    body = f"""
        import os
        os.chdir(sys.argv[1])
        state = spmd.load_checkpoint("last.ckpt")
        x, rng = state["x"], {resumed}
        for step in range(state["step"], 3):
            x = x + rng.random(like=x)
            spmd.save_checkpoint("new.ckpt", {{"x": x, "rng": rng, "step": step + 1}})
            if x.mesh.rank == 0 and sys.argv[2:] != ["forgets"]:
                os.replace("new.ckpt", "last.ckpt")
    """
    spmd.save_checkpoint(tmp_path / "last.ckpt", {"x": spmd.zeros(4), "rng": spmd.random.Generator(0), "step": 0})
    arguments = script(tmp_path, body), "--ranks", "1", "--restart", tmp_path
    assert report_of(*arguments)["status"] == status
    if status:
        assert "did not load the checkpoint that it had saved" in report_of(*arguments, "forgets")["problem"]


@pytest.mark.slow
def test_what_belongs_to_a_checkpoint_is_put_back(tmp_path):
    body = """
        import os, shutil
        from pathlib import Path
        os.chdir(sys.argv[1])
        step = int(Path("step").read_text()) + 1
        os.mkdir(f"step_{step}")
        spmd.save_checkpoint(f"step_{step}/state", {"x": spmd.ones(3)})
        Path(f"step_{step}/meta.json").write_text("{}")
        shutil.rmtree(f"step_{step - 1}")
        Path("step").write_text(str(step))
        Path("latest.txt").write_text(f"step_{step}")
        Path("result.txt").write_text("42")
    """
    data = tmp_path / "data"
    (data / "step_1").mkdir(parents=True)
    spmd.save_checkpoint(data / "step_1" / "state", {})
    (data / "step_1" / "meta.json").write_text("[]")
    (data / "step").write_text("1")
    before = contents(data)
    assert check(script(tmp_path, body), data, "--ranks", "1").returncode == 0
    (data / "result.txt").unlink()
    assert (contents(data), sorted(os.listdir(data))) == (before, ["step", "step_1"])


def printed(mesh, *ranks):
    return Output(mesh, [[Printed(text, rank) for text in own] for rank, own in enumerate(ranks) if own])


@pytest.mark.parametrize(
    ("one", "three", "agree"),
    [
        (["a", "b"], [["a", "b"]] * 3, True),
        (["a", "b"], [["a"], [], ["b"]], True),
        (["0: 5", "1: 6", "2: 7"], [["0: 5"], ["1: 6"], ["2: 7"]], True),
        (["ok"] * 3, [["ok"]] * 3, True),
        (["using 1 rank"], [["using 3 ranks"]], True),
        (["rank 1/1: 0.5"], [[f"rank {rank}/3: 0.5"] for rank in (1, 2, 3)], True),
        (["loss 0.25 (950 ms, 3.1 it/s)"], [["loss 0.25 (1.2 s, 2.0 it/s)"]], True),
        (["elapsed (s):   0.25"], [["elapsed (s):  10.50"]], True),
        (['{"elapsed_s": 0.25} 3.1 cells/s'], [['{"elapsed_s": 0.5} 2.0 cells/s']], True),
        (["a", "b"], [["b", "a"]], False),
        (["a", "a"], [["a"]] * 3, False),
        (["a"], [["a"], ["a"], ["a", "b"]], False),
        (["0.5"], [["0.5"], ["0.5"], ["0.25"]], False),
        (["1.0"], [["3.0"]], False),
        (["-0.0"], [["0.0"]], False),
        (["7 steps"], [["8 steps"]], False),
        (["2.5 m/s"], [["2.6 m/s"]], False),
        (["loss 0.25 (950 ms)"], [["loss 0.26 (950 ms)"]], False),
        (["time = 0.30000000000000004 s"], [["time = 0.3 s"]], False),
        (["hottest on 2003-08-12"], [["hottest on 2003-08-13"]], False),
        (["fingerprint 0fa0e585fcde3e7b"], [["fingerprint 0fa0e585fcde3e8b"]], False),
    ],
)
def test_which_lines_agree(one, three, agree):
    outputs = printed((1,), one), printed((3,), *three)
    assert (Comparison(*outputs).difference is None, Comparison(*outputs[::-1]).difference is None) == (agree, agree)


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "status"), [("task", 0), ("len(x.local)", 1)])
def test_operations_in_threads(tmp_path, factor, status):
    body = f"""
        import random, threading, time
        from concurrent.futures import ThreadPoolExecutor
        x = spmd.ones(8)
        def work(task):
            time.sleep(random.random() / 50)
            y = x + task
            return y * {factor}
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(work, range(6)))
        threading.Thread(target=work, args=[1]).start()
    """
    report = report_of(path := script(tmp_path, body), "--ranks", "1,2")
    assert (report["status"], report["runs"][0]["operations"]) == (status, 15)
    assert not status or report["divergence"]["line"] == f"{path}:11"


@pytest.mark.slow
@pytest.mark.parametrize(("last", "status"), [("1", 0), ("spmd.Mesh().size", 1)])
def test_nested_records(tmp_path, last, status):
    body = f"""
        nested = {{"w": np.zeros(3), "more": [spmd.ones(5).sum(), ("text", None, 2**70), np.ones(2) * {last}]}}
        spmd.record("w", nested)
        spmd.print(spmd.fingerprint(nested))
    """
    report = report_of(script(tmp_path, body), "--ranks", "1,2", "--records-only")
    assert report["status"] == status
    assert not status or "value['more'][2]" in report["divergence"]["what"]


def test_fingerprints_of_nested_values():
    def state(**changes):
        return {"w": np.zeros(3), "all": [np.ones(2), np.ones(3), "text"], "step": 1} | changes

    reordered = dict(reversed(state(w=spmd.zeros(3)).items()))
    assert spmd.fingerprint(state()) == spmd.fingerprint(reordered)
    changes = [{}, {"w": np.zeros(3, "f")}, {"w": -np.zeros(3)}, {"step": "1"}, {"all": []}, {"extra": None}]
    assert len({spmd.fingerprint(state(**each)) for each in changes}) == len(changes)
    assert spmd.fingerprint([1.0, 2.0]) == spmd.fingerprint(np.array([1.0, 2.0]))
    with pytest.raises(TypeError, match=r"value\['w'\] is a set"):
        spmd.fingerprint(state(w=set()))


@pytest.mark.slow
def test_only_records_count(tmp_path):
    body = """
        mesh, total = spmd.Mesh(device="cpu"), spmd.Accumulator()
        for batch in np.array_split(np.arange(12.0)[mesh.rank :: mesh.size], 6 // mesh.size):
            total.add(spmd.from_local(batch, mesh, [spmd.Shard(0)]))
        spmd.record("total", float(total.result()))
    """
    path, kept = script(tmp_path, body), tmp_path / "kept.json"
    assert "--records-only" in check(path, "--ranks", "1,2").stdout
    job = check(path, "--ranks", "1,2", "--records-only", "--save-baseline", kept)
    assert job.returncode == 0 and "neither recorded nor printed" in job.stdout
    assert check(path, "--ranks", "1", "--baseline", kept).returncode == 0


def test_baselines_hold_the_output(tmp_path):
    body = BASELINE_SCRIPT + "\nimport threading\nthreading.Thread(target=lambda: -x).start()\nprint('{}')"
    path, first, second = (
        script(tmp_path, body.format("kept")),
        *(ROOT / "tests" / "launch" / f"baseline_{n}.json" for n in (1, 2)),
    )
    assert "which is of version 1" in report_of(path, "--ranks", 1, "--baseline", first)["not_compared"][1]
    assert check(path, "--ranks", 1, "--baseline", second).returncode == 0
    found = report_of(script(tmp_path, body.format("changed")), "--ranks", 1, "--baseline", second)["divergence"]
    assert (found["differs"], found["values"]) == ("from the baseline", ["kept", "changed"])


@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, json.dumps({"format": "spmd baseline", "version": 1, "events": [[1, 2, 3, {"a": [4, 5, 6, 7]}]]})],
    ids=["nested", "wrong types"],
)
def test_a_damaged_baseline_is_refused(tmp_path, text):
    (tmp_path / "kept.json").write_text(text)
    job = check(script(tmp_path, BASELINE_SCRIPT), "--ranks", 1, "--baseline", tmp_path / "kept.json")
    assert job.returncode == 2 and "is not a baseline" in job.stderr
