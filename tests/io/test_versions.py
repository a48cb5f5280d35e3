"""Saving and loading beside other programs, other users and other hosts, and files that lie about their size."""

import hashlib
import json
import mmap
import os
import stat
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from jobs import finished, script
from layouts import on_mesh

import spmd
from spmd import Shard

IS_ROOT, NOBODY = os.geteuid() == 0, 65534


@pytest.fixture(params=["npy", "checkpoint"])
def form(request):
    """A function that saves a number in many places, and one that gives the numbers that it finds."""

    def save(path, number, mesh=None):
        x = spmd.full(3000, number, mesh=mesh)
        spmd.save(path, x) if request.param == "npy" else spmd.save_checkpoint(path, {"x": x, "y": x})

    def load(path, mesh=None):
        arrays = [spmd.load(path, mesh)] if request.param == "npy" else spmd.load_checkpoint(path, mesh).values()
        return {number for x in arrays for number in x.gather().tolist()}

    return save, load


def before_first(monkeypatch, name, action, rank=None):
    """Runs `action` when `os.<name>` is next called, by this in-process rank if one is given."""
    usual, waiting = getattr(os, name), [action]

    def hooked(*arguments, **options):
        if waiting and (rank is None or threading.current_thread().name == f"rank {rank}"):
            waiting.pop()()
        return usual(*arguments, **options)

    monkeypatch.setattr(os, name, hooked)


@pytest.mark.parametrize(("moment", "found"), [("open", 2), ("preadv", 1)])
def test_a_load_gives_one_version_while_the_file_is_replaced(tmp_path, monkeypatch, form, moment, found):
    save, load = form
    save(tmp_path / "a", 1)
    save(tmp_path / "next", 2)

    def replace():
        time.sleep(0.1)  # For rank 0 to get ahead.
        os.replace(tmp_path / "next", tmp_path / "a")

    before_first(monkeypatch, moment, replace, rank=1)
    assert on_mesh(2, lambda mesh: load(tmp_path / "a", mesh)) == [{found}] * 2


def test_a_file_that_is_rewritten_during_a_load_is_refused(tmp_path, monkeypatch, form):
    save, load = form
    save(tmp_path / "next", 2)
    save(tmp_path / "a", 1)
    before_first(monkeypatch, "preadv", lambda: (tmp_path / "a").write_bytes((tmp_path / "next").read_bytes()), rank=1)
    with pytest.raises(ValueError, match="changed while it was read"):
        on_mesh(2, lambda mesh: load(tmp_path / "a", mesh))


def test_each_host_may_have_its_own_copy_if_they_are_equal(tmp_path, monkeypatch):
    def on_own_host(usual):
        def hooked(path, *rest, **options):
            is_own = path == str(tmp_path / "HOST.npy")
            return usual(tmp_path / f"{threading.current_thread().name}.npy" if is_own else path, *rest, **options)

        return hooked

    for rank in range(2):
        np.save(tmp_path / f"rank {rank}.npy", [1, 2])
    monkeypatch.setattr(os, "open", on_own_host(os.open))
    monkeypatch.setattr(os, "stat", on_own_host(os.stat))
    assert on_mesh(2, lambda mesh: spmd.load(tmp_path / "HOST.npy", mesh).gather().tolist()) == [[1, 2]] * 2
    np.save(tmp_path / "rank 1.npy", [3, 4])
    with pytest.raises(ValueError, match="different files"):
        on_mesh(2, lambda mesh: spmd.load(tmp_path / "HOST.npy", mesh))


def test_a_pipe_is_not_waited_for(tmp_path, form):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(ValueError, match="not a regular file"):
        form[1](tmp_path / "a")


def test_of_two_saves_to_one_path_the_last_wins(tmp_path, monkeypatch, form):
    save, load = form
    before_first(monkeypatch, "pwritev", lambda: save(tmp_path / "a", 1))
    save(tmp_path / "a", 2)
    assert (load(tmp_path / "a"), os.listdir(tmp_path)) == ({2}, ["a"])


def test_only_abandoned_partial_files_are_removed(tmp_path):
    with subprocess.Popen(["true"]) as ended:
        pass
    here, there, token = spmd.io.versions._host(), "0" * 16, "f" * 16
    kept = [f".a.{here}-{os.getpid()}-{token}.partial", f".a.{there}-{ended.pid}-{token}.partial", ".a.own.partial"]
    old = [f".a.{there}-1-{token}.partial", f".a.{token}.partial"]
    for name in (*kept, *old, f".a.{here}-{ended.pid}-{token}.partial"):
        (tmp_path / name).touch()
    for name in (*old, ".a.own.partial"):
        os.utime(tmp_path / name, (0, time.time() - 86400))
    spmd.save(tmp_path / "a", spmd.zeros(1))
    assert sorted(os.listdir(tmp_path)) == sorted([*kept, "a"])


def test_a_long_name(tmp_path):
    spmd.save(path := tmp_path / ("🌍" * 63), spmd.ones(1))
    assert np.load(path).tolist() == [1]


@contextmanager
def as_an_ordinary_user():
    user, group = os.geteuid(), os.getegid()
    if IS_ROOT:
        os.setegid(NOBODY)
        os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)
        os.setegid(group)


@pytest.fixture
def public_file():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        spmd.save(path := Path(folder, "a"), spmd.ones(1))
        yield path


def test_a_read_only_file_is_not_replaced(public_file):
    if IS_ROOT:
        os.chown(public_file, NOBODY, NOBODY)
    public_file.chmod(0o444)
    x = spmd.zeros(1)
    with as_an_ordinary_user(), pytest.raises(PermissionError):
        spmd.save(public_file, x)
    assert (np.load(public_file).tolist(), os.listdir(public_file.parent)) == ([1], ["a"])


@pytest.mark.skipif(not IS_ROOT, reason="only root can make a file of another user")
def test_another_users_file_is_not_taken_over(public_file):
    public_file.chmod(0o666)
    x = spmd.zeros(1)
    with as_an_ordinary_user(), pytest.raises(PermissionError, match="keep its owner"):
        spmd.save(public_file, x)
    assert (np.load(public_file).tolist(), os.listdir(public_file.parent)) == ([1], ["a"])


def test_mode_owner_and_group_are_kept_and_data_is_never_more_readable(public_file, monkeypatch):
    owner = (NOBODY, NOBODY) if IS_ROOT else (os.geteuid(), max(os.getgroups(), default=os.getegid()))
    os.chown(public_file, *owner)
    public_file.chmod(0o640)
    modes = []
    before_first(monkeypatch, "pwritev", lambda: modes.extend(p.stat().st_mode for p in public_file.parent.glob(".*")))
    spmd.save(public_file, spmd.zeros(1))
    status = public_file.stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o640)
    assert [stat.S_IMODE(mode) & ~0o640 for mode in modes] == [0]


def test_an_access_list_is_kept(public_file):
    # The owner and one more user may read and write, and the group may not.
    entries = [(0x01, 6, -1), (0x02, 6, NOBODY), (0x04, 0, -1), (0x10, 6, -1), (0x20, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(public_file, "system.posix_acl_access", access)
    except OSError:
        pytest.skip("this file system has no access lists")
    spmd.save(public_file, spmd.zeros(1))
    assert os.getxattr(public_file, "system.posix_acl_access") == access


@pytest.mark.parametrize(
    ("shape", "axis"), [((10,), 0), ((3001, 5), 0), ((3001, 5), 1), ((7, 5003), 1), ((2, 400_003), 1)], ids=str
)
def test_nfs_clients_that_widen_writes_undo_nothing(tmp_path, monkeypatch, shape, axis):
    """Each rank is a host that has cached the empty file, and writes back all of each page that it has touched."""
    page, write = mmap.PAGESIZE, os.pwritev
    caches, starts = defaultdict(lambda: np.zeros(1 << 23, np.uint8)), []

    def widened(descriptor, buffers, start):
        cache, stop = caches[threading.current_thread()], start + len(buffers[0])
        cache[start:stop] = buffers[0]
        first, last = start // page * page, min(-(-stop // page) * page, os.fstat(descriptor).st_size)
        write(descriptor, [cache[first:last]], first)
        starts.append(start)
        return stop - start

    array = np.random.default_rng(0).random(shape)
    monkeypatch.setattr(os, "pwritev", widened)
    on_mesh(3, lambda mesh: spmd.save(tmp_path / "a", spmd.distribute(array, mesh, [Shard(axis)])))
    assert np.array_equal(np.load(tmp_path / "a"), array)
    assert starts[-1] == 0, "the header comes last"


def npy(shape="(1,)", descr="'<f8'", length=None):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", length or len(text)) + text + bytes(8)


def checkpoint(state, sizes=(), length=None):
    text = f'{{"state": {{"dict": [["x", {state}]]}}, "generators": [], "bytes": {list(sizes)}}}'.encode()
    return struct.pack("<8sIQ32s", b"\x93SPMDCKP", 1, length or len(text), hashlib.sha256(text).digest()) + text


def test_files_that_claim_too_much_are_refused_in_little_memory(tmp_path):
    huge = json.dumps({"sharded": {"index": 0, "shape": [2**40], "dtype": "int8", "sharded": [0], "fingerprint": ""}})
    files = {
        "header.npy": npy(length=2**32 - 1),
        "shape.npy": npy(f"({2**40},)"),
        "empty.npy": npy(f"(0, {10**30})"),
        "negative.npy": npy("(-1, -1)"),
        "axes.npy": npy(str((1,) * 100)),
        "brackets.npy": npy("(" * 4000 + ")" * 4000),
        "signs.npy": npy("-" * 9000 + "1"),
        "sums.npy": npy("1+" * 4500 + "1"),
        "unhashable.npy": npy("{[]}"),
        "descr.npy": npy(descr="()"),
        "lists.ckpt": checkpoint("[" * 100_000 + "]" * 100_000),
        "nested.ckpt": checkpoint('{"list": [' * 2000 + "]}" * 2000),
        "tag.ckpt": checkpoint('{"set": []}'),
        "shape.ckpt": checkpoint(huge, [0]),
        "manifest.ckpt": checkpoint("1", length=300 << 20),
    }
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    os.truncate(tmp_path / "manifest.ckpt", 301 << 20)
    body = """
        import resource
        spmd.Mesh()
        with open("/proc/self/statm") as file:
            limit = int(file.read().split()[0]) * resource.getpagesize() + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for path in sys.argv[1:]:
            try:
                (spmd.load if path.endswith(".npy") else spmd.load_checkpoint)(path)
            except Exception as error:
                print(type(error).__name__, path in str(error))
    """
    job = finished([sys.executable, script(tmp_path, body), *(tmp_path / name for name in files)], SPMD_DEVICE="cpu")
    assert dict(zip(files, job.stdout.splitlines())) == dict.fromkeys(files, "ValueError True"), job.stderr


def test_a_state_that_would_not_load_is_not_saved(tmp_path):
    nested = []
    for _ in range(99):
        nested = [nested]
    spmd.save_checkpoint(tmp_path / "s", {"x": nested})
    with pytest.raises(ValueError, match="nested more than 100 deep"):
        spmd.save_checkpoint(tmp_path / "s", {"x": [nested]})
    assert spmd.load_checkpoint(tmp_path / "s") == {"x": nested}
