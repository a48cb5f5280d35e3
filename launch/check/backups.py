"""Keeps a copy of each checkpoint that a checked script is about to change, and puts them all back afterwards.

Python's audit events announce each rename, removal and write, so a script that rotates its checkpoints is covered.
"""

from __future__ import annotations

import fcntl
import glob
import json
import os
import re
import shutil
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Literal

from ...io.npy import CHECKPOINT_MAGIC
from ...kernels.compiler.cache import digest

FilePath = str | bytes | os.PathLike

_own_work = threading.local()
_SMALL_FILE_BYTES = 1 << 20
#: A checkpoint's head ends with the hash of its manifest, which has the hashes of its arrays.
_HEAD_BYTES = 52

#: Why a path is kept. A companion shares a checkpoint's folder as that moves. A file that has been read and rewritten,
#: and any other file or folder, may turn out to belong to a checkpoint.
Role = Literal["checkpoint", "companion", "rewritten", "other"]


def identity_of(path: str) -> str | None:
    """None for what is not a checkpoint."""
    # Opening a pipe could block.
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
            return head.hex() if head.startswith(CHECKPOINT_MAGIC) else None
    return None


def _is_checkpoint(path: str) -> bool:
    return identity_of(path) is not None


def _files_in(path: str) -> list[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]


def _located(path: FilePath, folder_descriptor: int | None = None) -> str:
    """An absolute path whose last part may still be a link."""
    start = "" if folder_descriptor in (None, -1) else f"/proc/self/fd/{folder_descriptor}"
    folder, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(folder), name)


def _version(path: str) -> list[int] | None:
    with suppress(FileNotFoundError, NotADirectoryError):
        found = os.lstat(path)
        return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_uid, found.st_gid]
    return None


@contextmanager
def unwatched() -> Iterator[None]:
    was_busy, _own_work.is_busy = getattr(_own_work, "is_busy", False), True
    try:
        yield
    finally:
        _own_work.is_busy = was_busy


class Keeper:
    """All ranks of a run share the folder, and whichever comes to a path first keeps it."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        #: The checkpoints that have been loaded, and all files that have been read.
        self.loaded: set[str] = set()
        self._read: set[str] = set()

    def keep(self, path: str, role: Role = "checkpoint") -> None:
        entry = self._folder / f"{digest(os.fsencode(path))}.json"
        with open(self._folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                if os.path.isdir(path) and not os.path.islink(path):
                    return
                if version := _version(path):
                    shutil.copy2(path, entry.with_suffix(".old"), follow_symlinks=False)
                entry.with_suffix(".new").write_text(json.dumps([path, version]))
                entry.with_suffix(".new").replace(entry)
            entry.with_suffix(f".{role}").touch()

    def _before_a_change(self, path: str) -> None:
        if _is_checkpoint(path):
            self.keep(path)
        elif not os.path.lexists(path) or (os.path.isfile(path) and os.path.getsize(path) <= _SMALL_FILE_BYTES):
            # The script's own call then fails as it would have.
            with suppress(PermissionError):
                self.keep(path, "rewritten" if path in self._read else "other")

    def _before_a_move(self, source: str, target: str | None) -> None:
        """Of a file or a whole folder. Without a target it is removed."""
        moved = _files_in(source)
        if any(map(_is_checkpoint, moved)):
            for path in moved:
                role: Role = "checkpoint" if _is_checkpoint(path) else "companion"
                self.keep(path, role)
                if target:
                    self.keep(target + path.removeprefix(source), role)
        if target:
            self._before_a_change(target)

    def _before_a_command(self, command: FilePath | Sequence[FilePath], folder: FilePath | None) -> None:
        """Another program may do anything with the checkpoints that it is told of."""
        for path in list(self.loaded):
            self.keep(path)
        if isinstance(command, str | bytes | os.PathLike):
            command = [command]
        parts = [os.fsdecode(part) for part in command]
        words = {*parts, *(word for part in parts for word in re.split(r"""[\s'";&|<>=()]+""", part))}
        paths = [_located(os.path.join(os.fsdecode(folder or ""), word)) for word in words if 0 < len(word) < 200]
        named = [found for path in paths for found in {path, *glob.glob(path)} if _is_checkpoint(found)]
        for checkpoint in named:
            self.keep(checkpoint)
            for path in paths:
                path = os.path.join(path, os.path.basename(checkpoint)) if os.path.isdir(path) else path
                if _is_checkpoint(path) or not os.path.lexists(path):
                    self.keep(path)

    def before(self, event: str, arguments: tuple) -> None:
        match event, arguments:
            case "os.rename", (source, target, source_folder, target_folder):
                self._before_a_move(_located(source, source_folder), _located(target, target_folder))
            case "shutil.rmtree", (path, folder):
                self._before_a_move(_located(path, folder), None)
            case ("os.remove", (path, folder)) | ("os.mkdir", (path, _, folder)):
                self._before_a_change(_located(path, folder))
            case "open", (path, _, flags) if not isinstance(path, int) and flags & (os.O_WRONLY | os.O_RDWR):
                self._before_a_change(os.path.realpath(os.fsdecode(path)))
            case "open", (path, _, _) if not isinstance(path, int):
                self._read.add(os.path.realpath(os.fsdecode(path)))
            case "os.truncate", (path, _) if not isinstance(path, int):
                self._before_a_change(os.path.realpath(os.fsdecode(path)))
            case "shutil.copyfile", (source, target) if _is_checkpoint(source):
                self.keep(os.path.realpath(os.fsdecode(target)))
            case "os.link", (source, target, source_folder, folder) if _is_checkpoint(_located(source, source_folder)):
                self.keep(_located(target, folder))
            case "os.symlink", (source, target, folder):
                link = _located(target, folder)
                if _is_checkpoint(os.path.join(os.path.dirname(link), os.fsdecode(source))):
                    self.keep(link)
            case "subprocess.Popen", (_, command, folder, _):
                self._before_a_command(command, folder)
            case "os.system", (command,):
                self._before_a_command(command, None)


_WATCHED = frozenset(["open", "subprocess.Popen", "shutil.copyfile", "shutil.rmtree"])
_WATCHED |= {f"os.{name}" for name in ("rename", "remove", "mkdir", "truncate", "link", "symlink", "system")}
#: One for each rank of this process that is being traced.
keepers: list[Keeper] = []


def _audit(event: str, arguments: tuple) -> None:
    if keepers and event in _WATCHED and not getattr(_own_work, "is_busy", False):
        with unwatched():
            for keeper in list(keepers):
                keeper.before(event, arguments)


@cache
def watch_files() -> None:
    sys.addaudithook(_audit)


class _Kept:
    def __init__(self, entry: Path) -> None:
        self._entry = entry
        self.path, self._version = json.loads(entry.read_text())
        self.is_new, self.has_changed = self._version is None, _version(self.path) != self._version

    def is_a(self, role: Role) -> bool:
        return self._entry.with_suffix(f".{role}").exists()

    def names_any(self, names: set[str]) -> bool:
        if not os.path.isfile(self.path) or os.path.getsize(self.path) > _SMALL_FILE_BYTES:
            return False
        words = re.findall(r"[\w.+-]+", os.fsdecode(Path(self.path).read_bytes()))
        return not names.isdisjoint(words)

    def put_back(self) -> None:
        if os.path.isdir(self.path) and not os.path.islink(self.path):
            with suppress(OSError):  # Another program has put files there.
                os.rmdir(self.path)
        elif self.is_new:
            Path(self.path).unlink(missing_ok=True)
        if self.is_new:
            return
        os.makedirs(os.path.dirname(self.path), exist_ok=True)
        unfinished = os.path.join(os.path.dirname(self.path), f".{self._entry.stem}.restoring")
        shutil.copy2(self._entry.with_suffix(".old"), unfinished, follow_symlinks=False)
        with suppress(PermissionError):
            os.chown(unfinished, *self._version[-2:], follow_symlinks=False)
        os.replace(unfinished, self.path)


def _to_put_back(folder: Path) -> list[_Kept]:
    changed = [kept for kept in map(_Kept, folder.glob("*.json")) if kept.has_changed]
    # A word of a command may name a new file that is no checkpoint.
    checkpoints = [
        kept
        for kept in changed
        if kept.is_a("checkpoint") and (not kept.is_new or os.path.islink(kept.path) or _is_checkpoint(kept.path))
    ]
    if not checkpoints:
        return []
    removed = {kept.path for kept in checkpoints if kept.is_new}
    own_folders = {kept.path for kept in changed if kept.is_new} & {os.path.dirname(path) for path in removed}
    names = {os.path.basename(path) for path in removed | own_folders}
    above = {parent for kept in checkpoints for parent in Path(kept.path).parents}

    def belongs(kept: _Kept) -> bool:
        path = Path(kept.path)
        if kept.is_a("companion") or any(path.is_relative_to(each) for each in own_folders):
            return True
        return path.parent in above and (kept.is_a("rewritten") or kept.names_any(names))

    # A folder comes after its files.
    return sorted({*checkpoints, *filter(belongs, changed)}, key=lambda kept: kept.path, reverse=True)


@contextmanager
def checkpoints_restored() -> Iterator[str]:
    """Gives the folder for the keepers. If putting back fails or is interrupted, the copies stay there."""
    folder = tempfile.mkdtemp(prefix="spmd-checkpoints-")
    try:
        yield folder
    finally:
        try:
            for kept in _to_put_back(Path(folder)):
                kept.put_back()
        except (OSError, KeyboardInterrupt) as error:
            raise OSError(
                f"the script's checkpoints could not all be put back ({error!r}). The copies are the .old files "
                f"in {folder}, each with its path in a .json file"
            ) from None
        shutil.rmtree(folder)
