"""Where compiled kernels are kept between runs. No state of it changes a result: a bad entry is compiled again."""

from __future__ import annotations

import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..backend import config
from .notice import announce_compiling
from .sources import LIBRARY

_CHECKSUM_BYTES = 32
#: Longer than a kernel takes to compile. A process that holds an entry for longer may have been stopped.
_LONGEST_WAIT = 30


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:24]


# A key names functions, not their code.
_SOURCES = digest(b"".join(LIBRARY.values()))


class _Entry:
    """One file: a checksum of the key and the content, then the content. Without a path nothing is kept."""

    def __init__(self, key: str, path: Path | None) -> None:
        self._key, self._path = key, path

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256(f"{_SOURCES} {digest(self._key)}".encode() + content).digest()

    def read(self) -> bytes | None:
        try:
            stored = self._path.read_bytes() if self._path else b""
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == self._checksum(content) else None

    def write(self, content: bytes) -> None:
        if not self._path:
            return
        unfinished = self._path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            unfinished.write_bytes(self._checksum(content) + content)
            unfinished.replace(self._path)
        except OSError:
            with suppress(OSError):
                unfinished.unlink()


def _take_turn(descriptor: int) -> None:
    """Only saves work: a lock ends with its process, and without one two processes both compile."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)


def _usable_folder() -> Path | None:
    folder = config.cache_folder() / _SOURCES
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Cached code is run, so a folder that another user made is not trusted.
        return folder if folder.stat().st_uid == os.getuid() else None
    except OSError:
        return None


@contextmanager
def _turn_at(path: Path | None) -> Iterator[None]:
    """Other processes that want this entry wait meanwhile, so that ranks compile a kernel once between them."""
    with ExitStack() as stack:
        if path:
            with suppress(OSError):
                _take_turn(stack.enter_context(open(path.with_suffix(".lock"), "ab")).fileno())
        yield


def cached(key: str, compile_code: Callable[[], bytes]) -> bytes:
    """The code that is kept under `key`. If there is none, it is compiled and kept."""
    folder = _usable_folder()
    path = folder and folder / digest(key)
    entry = _Entry(key, path)
    if (code := entry.read()) is not None:
        return code
    announce_compiling(config.cache_folder(), is_kept=folder is not None)
    with _turn_at(path):
        if (code := entry.read()) is None:
            code = compile_code()
            entry.write(code)
    return code
