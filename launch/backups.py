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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from ..files import CHECKPOINT_MAGIC
from ..kernels.cache import digest

_own_work = threading.local()


def _is_checkpoint(path: str) -> bool:
    # Opening a pipe could block.
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(len(CHECKPOINT_MAGIC)) == CHECKPOINT_MAGIC
    return False


def _located(path: Any, folder_descriptor: int | None = None) -> str:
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
        #: The checkpoints that have been read.
        self.loaded: set[str] = set()

    def _entry(self, path: str) -> Path:
        return self._folder / f"{digest(os.fsencode(path))}.json"

    def keep(self, path: str) -> None:
        entry = self._entry(path)
        with open(self._folder / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if entry.exists() or (os.path.isdir(path) and not os.path.islink(path)):
                return
            if version := _version(path):
                shutil.copy2(path, entry.with_suffix(".old"), follow_symlinks=False)
            had_folder = os.path.isdir(os.path.dirname(path))
            entry.with_suffix(".new").write_text(json.dumps([path, version, had_folder]))
            entry.with_suffix(".new").replace(entry)

    def _keep_if_checkpoint(self, path: str) -> None:
        if _is_checkpoint(path):
            self.keep(path)

    def _before_a_rename(self, source: str, target: str) -> None:
        self._keep_if_checkpoint(target)
        moved = [source]
        if not os.path.islink(source):
            moved += [os.path.join(folder, name) for folder, _, names in os.walk(source) for name in names]
        for path in filter(_is_checkpoint, moved):
            self.keep(path)
            self.keep(target + path.removeprefix(source))

    def _before_a_command(self, command: Any, folder: Any) -> None:
        """Another program may do anything with the checkpoints that it is told of."""
        for path in list(self.loaded):
            self.keep(path)
        parts = [os.fsdecode(part) for part in (command if isinstance(command, list | tuple) else [command])]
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
                self._before_a_rename(_located(source, source_folder), _located(target, target_folder))
            case "os.remove", (path, folder):
                self._keep_if_checkpoint(_located(path, folder))
            case "open", (path, _, flags) if not isinstance(path, int) and flags & (os.O_WRONLY | os.O_RDWR):
                self._keep_if_checkpoint(os.path.realpath(os.fsdecode(path)))
            case "os.truncate", (path, _) if not isinstance(path, int):
                self._keep_if_checkpoint(os.path.realpath(os.fsdecode(path)))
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


_WATCHED = frozenset(
    "os.rename os.remove open os.truncate shutil.copyfile os.link os.symlink subprocess.Popen os.system".split()  # noqa: SIM905
)
#: One for each rank of this process that is being traced.
keepers: list[Keeper] = []


def _audit(event: str, arguments: tuple) -> None:
    if keepers and event in _WATCHED and not getattr(_own_work, "is_busy", False):
        with unwatched():
            for keeper in keepers[:1]:
                keeper.before(event, arguments)


@cache
def watch_files() -> None:
    sys.addaudithook(_audit)


def _put_back(entry: Path) -> None:
    path, version, had_folder = json.loads(entry.read_text())
    if _version(path) == version:
        return
    if version is None:
        if os.path.islink(path) or _is_checkpoint(path):
            os.unlink(path)
        if not had_folder:
            with suppress(OSError):
                os.rmdir(os.path.dirname(path))
        return
    os.makedirs(os.path.dirname(path), exist_ok=True)
    unfinished = os.path.join(os.path.dirname(path), f".{entry.stem}.restoring")
    shutil.copy2(entry.with_suffix(".old"), unfinished, follow_symlinks=False)
    with suppress(PermissionError):
        os.chown(unfinished, *version[-2:], follow_symlinks=False)
    os.replace(unfinished, path)


@contextmanager
def checkpoints_restored() -> Iterator[str]:
    """Gives the folder for the keepers. If putting back fails or is interrupted, the copies stay there."""
    folder = tempfile.mkdtemp(prefix="spmd-checkpoints-")
    try:
        yield folder
    finally:
        try:
            for entry in sorted(Path(folder).glob("*.json")):
                _put_back(entry)
        except (OSError, KeyboardInterrupt) as error:
            raise OSError(
                f"the script's checkpoints could not all be put back ({error!r}). The copies are the .old files "
                f"in {folder}, each with its path in a .json file"
            ) from None
        shutil.rmtree(folder)
