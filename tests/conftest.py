import os

import pytest
from hypothesis import HealthCheck, Phase, settings

pytest.register_assert_rewrite("oracles", "layouts", "jobs", "programs", "kernel_bodies")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where the arrays live")
    parser.addoption("--compile-for-gpu", action="store_true", help="also compile every GPU kernel")
    parser.addoption("--examples", type=int, default=20, help="cases for each property-based test")
    parser.addoption("--no-shrinking", action="store_true", help="report a failing case as it was found")
    parser.addoption("--kernels", type=int, default=10, help="random kernel bodies of each kind")
    parser.addoption("--programs", type=int, help="run this many random programs, with all dtypes")
    parser.addoption("--program-seed", type=int, default=0, help="the seed of the first random program or kernel")


def pytest_configure(config):
    os.environ["SPMD_DEVICE"] = config.getoption("--device")
    # Real ranks must all try the same cases, so they do not shrink a failing one.
    phases = [Phase.explicit, Phase.generate]
    if "EXPECTED_RANKS" not in os.environ and not config.getoption("--no-shrinking"):
        phases.append(Phase.shrink)
    settings.register_profile(
        "spmd",
        max_examples=config.getoption("--examples"),
        derandomize=True,
        deadline=None,
        database=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("spmd")


def pytest_runtest_setup(item):
    if item.get_closest_marker("nvrtc") and not item.config.getoption("--compile-for-gpu"):
        pytest.skip("needs --compile-for-gpu")
    if item.get_closest_marker("gpu") and item.config.getoption("--device") != "cuda":
        pytest.skip("needs --device=cuda")
