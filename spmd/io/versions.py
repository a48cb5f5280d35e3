"""Whole versions of a file: a save replaces it in one step, and a load reads only one."""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import platform
import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..core.array import ShardedArray
from ..core.mesh import Mesh, group_of
from .shared_file import Reader, opened_by_all, write_arrays

FilePath = str | bytes | os.PathLike

_ABANDONED_SECONDS = 6 * 3600
_OPENING_ATTEMPTS = 200
# The step of the clock with which Linux stamps files is at most this.
_TICK_SECONDS = 0.01
_ACCESS_LIST = "system.posix_acl_access"


def agreed_path(mesh: Mesh, call: str, path: FilePath) -> str:
    paths = group_of(mesh).share_outcome(call, lambda: os.fsdecode(path))
    if len(set(paths)) > 1:
        raise ValueError(f"{call} needs one path on all ranks, not {sorted(set(paths))[:2]}")
    return paths[0]


def _host() -> str:
    """Stands for the processes that see this one's ids. Hosts, and containers on one, may have equal names."""
    marks = [platform.node()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.blake2b(repr(marks).encode(), digest_size=8).hexdigest()


def _has_ended(process: int) -> bool:
    try:
        os.kill(process, 0)
    except OSError as error:
        return error.errno == errno.ESRCH
    return False


def _remove_abandoned(own: Path, prefix: str) -> None:
    """What killed jobs have left would fill the disk, but another job may be saving to this path right now."""
    now, host = own.stat().st_mtime, _host()  # By the file server's clock.
    for other in own.parent.glob(f"{glob.escape(prefix)}*.partial"):
        named = re.fullmatch(r"(?:([0-9a-f]{16})-(\d{1,9})-)?[0-9a-f]{16}\.partial", other.name.removeprefix(prefix))
        if not named:
            continue
        with suppress(OSError):
            if (named[1] == host and _has_ended(int(named[2]))) or now - other.stat().st_mtime > _ABANDONED_SECONDS:
                other.unlink()


def _keep_owner(target: Path, partial: Path) -> None:
    old, new = target.stat(), partial.stat()
    if (old.st_uid, old.st_gid) == (new.st_uid, new.st_gid):
        return
    try:
        os.chown(partial, old.st_uid, old.st_gid)
    except OSError as error:
        raise PermissionError(
            f"cannot replace {target} and keep its owner {old.st_uid} and group {old.st_gid}: "
            "remove it first, or save to another path"
        ) from error


def _access_list(path: Path) -> bytes | None:
    try:
        return os.getxattr(path, _ACCESS_LIST)
    except (AttributeError, OSError):  # There is none, or the system has no such lists.
        return None


def _keep_permissions(target: Path, partial: Path) -> None:
    # With an access list the group's bits are only its mask, so the mode alone could open the file to more users.
    if entries := _access_list(target):
        os.setxattr(partial, _ACCESS_LIST, entries)
    elif _access_list(partial):
        os.removexattr(partial, _ACCESS_LIST)
    partial.chmod(stat.S_IMODE(target.stat().st_mode))


def _create(target: Path, partial: Path, size: int) -> None:
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {target.name}, since there is no folder {target.parent}")
    replaces = target.exists()
    if replaces:
        if not target.is_file():
            raise ValueError(f"cannot write to {target}, which is not a regular file")
        # A rename asks only for the folder's permission, not for the file's.
        os.close(os.open(target, os.O_WRONLY))
    partial.touch(0o600 if replaces else 0o666, exist_ok=False)
    os.truncate(partial, size)
    if replaces:
        with suppress(FileNotFoundError):
            _keep_owner(target, partial)


def _publish(target: Path, partial: Path) -> None:
    with suppress(FileNotFoundError):
        _keep_owner(target, partial)
        _keep_permissions(target, partial)
    os.replace(partial, target)
    with suppress(OSError):  # Some folders cannot be read, and some file systems cannot flush one.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_atomically(mesh: Mesh, call: str, path: FilePath, head: bytes, arrays: list[ShardedArray]) -> None:
    """Writes `head` and the arrays to a new file, which takes the place of `path` once it is on the disk."""
    target = Path(os.path.realpath(agreed_path(mesh, call, path)))
    # A name may have only 255 bytes.
    prefix = f".{os.fsencode(target.name)[:160].decode(errors='ignore')}."
    writer = group_of(mesh).share(call, f"{_host()}-{os.getpid()}-{secrets.token_hex(8)}")[0]
    partial, leads = target.parent / f"{prefix}{writer}.partial", mesh.rank == 0

    def create() -> None:
        if leads:
            _create(target, partial, len(head) + sum(array.nbytes for array in arrays))
            _remove_abandoned(partial, prefix)

    try:
        group_of(mesh).share_outcome(call, create)
        write_arrays(mesh, call, str(partial), head, arrays)
        group_of(mesh).share_outcome(call, lambda: _publish(target, partial) if leads else None)
    finally:
        if leads:
            with suppress(OSError):
                partial.unlink()


def different_files(path: str) -> ValueError:
    return ValueError(f"the ranks see different files at {path}: put it on a file system that they share")


class _OpenFile:
    def __init__(self, path: str, descriptor: int) -> None:
        self._path, self._descriptor = path, descriptor
        self._status = os.fstat(descriptor)

    def stream(self) -> BinaryIO:
        os.lseek(self._descriptor, 0, os.SEEK_SET)
        return open(self._descriptor, "rb", closefd=False)

    def identity(self) -> str:
        """Without the device, which each host numbers in its own way."""
        if stat.S_ISDIR(self._status.st_mode):
            raise IsADirectoryError(f"{self._path} is a folder, not a file")
        if not stat.S_ISREG(self._status.st_mode):
            raise ValueError(f"cannot load {self._path}, which is not a regular file")
        return f"{self._status.st_ino} {self._status.st_size} {self._status.st_mtime_ns}"

    def is_current(self) -> bool:
        return os.path.samestat(os.stat(self._path), self._status) and self._is_unchanged()

    def digest(self) -> str:
        with open(self._descriptor, "rb", closefd=False) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def outwait_its_stamp(self) -> None:
        """A write within the same tick as the last would leave the file's time as it is."""
        age = time.time() - self._status.st_mtime
        if 0 <= age < _TICK_SECONDS:
            time.sleep(_TICK_SECONDS - age)

    def _is_unchanged(self) -> bool:
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) == (self._status.st_size, self._status.st_mtime_ns)

    def check_unchanged(self) -> None:
        if not self._is_unchanged():
            raise ValueError(
                f"{self._path} was changed while it was read: load it again, and have its writer replace it in one "
                "step, as `spmd.save` does"
            )


@contextmanager
def one_version(mesh: Mesh, call: str, path: str) -> Iterator[tuple[BinaryIO, Reader]]:
    """The file for reading its start, and its arrays. All ranks hold one version, whatever replaces it meanwhile."""
    share = group_of(mesh).share_outcome
    for _ in range(_OPENING_ATTEMPTS):
        # Opening a pipe would otherwise wait for a writer.
        with opened_by_all(mesh, call, path, os.O_RDONLY | os.O_NONBLOCK) as descriptor:
            file = _OpenFile(path, descriptor)
            if len(set(share(call, file.identity))) > 1:
                if not all(share(call, file.is_current)):
                    continue
                # Each host has its own copy, or its own numbers for files: only the contents can tell.
                if len(set(share(call, file.digest))) > 1:
                    raise different_files(path)
            file.outwait_its_stamp()
            with file.stream() as stream:
                yield stream, Reader(mesh, descriptor, file.check_unchanged)
            return
    raise OSError(f"{path} is replaced faster than all ranks can open it: load a copy")
