"""One job across two network namespaces, which MPI takes for two hosts."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from example_runs import FINGERPRINTS
from jobs import ROOT, finished

from spmd.launch.launcher import find_launcher

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True).stdout


@pytest.fixture
def hosts():
    """They are joined only to each other."""
    names = [f"spmd-{os.getpid()}-{index}" for index in (1, 2)]
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                ip("-n", name, "link", "set", device, "up")
        # A link takes up to a second to come up, and MPI passes over one that has not.
        deadline = time.monotonic() + 10
        while not all(b"state UP" in ip("-n", name, "link", "show", "wire") for name in names):
            if time.monotonic() > deadline:
                pytest.skip("the link between the namespaces does not come up")
            time.sleep(0.1)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.mark.slow
def test_two_hosts_give_the_bits_of_one(hosts, tmp_path):
    launcher, is_open_mpi = find_launcher()
    remote = tmp_path / "remote"
    remote.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\nhost="${1##*.}"\nshift\n'
        f'exec ip netns exec "{hosts[0][:-1]}$host" unshare --uts sh -c "hostname host$host; $*"\n'
    )
    remote.chmod(0o700)
    if is_open_mpi:
        options = [
            "--allow-run-as-root",
            "--bind-to",
            "none",
            "--mca",
            "plm_rsh_agent",
            remote,
            "--mca",
            "btl",
            "self,tcp",
            "--host",
            ",".join(f"{each}:2" for each in ADDRESSES),
        ]
    else:
        options = ["-launcher", "ssh", "-launcher-exec", remote, "-iface", "wire", "-hosts", ",".join(ADDRESSES)]
    program = f"""
import os, runpy, spmd
assert len(set(spmd.Communicator().allgather(os.stat("/proc/self/ns/net").st_ino))) == 2
runpy.run_path({str(ROOT / "examples" / "cg.py")!r}, run_name="__main__")
"""
    (tmp_path / "job.py").write_text(program)
    command = ["ip", "netns", "exec", hosts[0], launcher, *options, "-n", "3", sys.executable, tmp_path / "job.py"]
    job = finished(list(map(str, command)), timeout=200, SPMD_DEVICE="cpu", UCX_NET_DEVICES="wire", UCX_TLS="tcp,self")
    assert FINGERPRINTS["cg"] in job.stdout, job.stderr
