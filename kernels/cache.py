"""Where compiled kernels are kept between runs."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path


def digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:24]


@cache
def _sources() -> str:
    # Numba looks only at a kernel's own file, so it would return stale code after a helper changed.
    return digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


@contextmanager
def locked_entry(key: str) -> Iterator[Path | None]:
    """The cache's path for `key`, which no other process uses meanwhile; None if it cannot be written."""
    folder = Path(os.environ.get("SPMD_CACHE_DIR") or user_cache_path("spmd")) / _sources()
    entry = folder / digest(key)
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
            # Cached code is run, so a folder that another user made is not trusted.
            usable = folder.stat().st_uid == os.getuid()
        except (OSError, NotImplementedError):
            usable = False
        yield entry if usable else None
