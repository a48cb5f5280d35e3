import re

import pytest
from example_runs import FINGERPRINTS, example, one_after_another
from jobs import spmd_run


def fingerprints_of(job):
    assert job.returncode == 0, job.stderr
    return re.findall(r"fingerprint: (\w+)", job.stdout)


@pytest.mark.parametrize("mesh", ["1", "2", "3", "2x2", "3x2"])
def test_one_fingerprint_on_any_mesh(tmp_path, mesh):
    job = spmd_run("--mesh", mesh, one_after_another(tmp_path, FINGERPRINTS))
    assert fingerprints_of(job) == list(FINGERPRINTS.values())


def test_the_same_bits_on_a_generic_processor(tmp_path):
    names = ["train", "monte_carlo"]
    job = spmd_run("--device", "cpu", one_after_another(tmp_path, names), SPMD_CPU_NAME="generic")
    assert fingerprints_of(job) == [FINGERPRINTS[name] for name in names]


def test_heat_stopped_on_four_ranks_and_resumed_on_three(tmp_path):
    options = example("heat"), "--checkpoint", tmp_path / "heat.ckpt"
    assert "step 37" in spmd_run("--mesh", "2x2", *options, "--steps", 37).stdout
    assert FINGERPRINTS["heat"] in spmd_run("-n", 3, *options, "--picture", tmp_path / "heat.png").stdout
    assert (tmp_path / "heat.png").read_bytes().startswith(b"\x89PNG")
