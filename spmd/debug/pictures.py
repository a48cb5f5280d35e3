"""Pictures of where an array lives, and lists of what ranks send."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..collectives.errors import listed_ranks
from ..collectives.group import Collective, active_log
from ..core.array import ShardedArray
from ..core.operands import form_of


def _table(rows: Any, headers: Any, style: str, **options: Any) -> str:
    from tabulate import tabulate  # Its import is slow, and few programs need it.

    return str(tabulate(rows, headers, style, **options))


class Picture:
    """Prints as text, and shows as a table in a notebook."""

    def __init__(self, x: ShardedArray) -> None:
        layout = form_of(x).layout
        holders: dict[tuple[str, str], list[int]] = {}
        for rank in range(x.mesh.size):
            first, *others = [f"{part.start}:{part.stop}" for part in layout.box(rank)] or [""]
            holders.setdefault((first, ", ".join(others)), []).append(rank)
        rows, columns = (list(dict.fromkeys(labels)) for labels in zip(*holders))
        names = f" with axes {x.mesh.names}" if x.mesh.names else ""
        self._title = f"{x.dtype} {x.shape} as {list(x.placements)} on mesh {layout.mesh}{names}"
        self._headers = ["", *columns]
        self._rows = [[row, *(listed_ranks(holders[row, column]) for column in columns)] for row in rows]

    def __repr__(self) -> str:
        return f"{self._title}\n{_table(self._rows, self._headers, 'grid', disable_numparse=True)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._title}</p>{_table(self._rows, self._headers, 'html', disable_numparse=True)}"


def visualize(x: ShardedArray) -> Picture:
    """Which ranks hold what: a row for each range of axis 0, and a column for the others'. It sends nothing."""
    if type(x) is not ShardedArray:
        raise TypeError(f"visualize takes a sharded array, not {type(x).__name__}")
    return Picture(x)


class CollectiveLog(list[Collective]):
    @property
    def bytes(self) -> int:
        return sum(each.bytes for each in self)

    def __repr__(self) -> str:
        rows = [(each.line, each.bytes, each.call) for each in self]
        return _table(rows, ["line", "bytes sent", "collective"], "simple")


@contextmanager
def log_collectives() -> Iterator[CollectiveLog]:
    """Lists this rank's collectives within a `with` block: each one's `.call`, `.line` and data `.bytes` sent."""
    log, outer = CollectiveLog(), active_log.get()
    token = active_log.set(log)
    try:
        yield log
    finally:
        active_log.reset(token)
        if outer is not None:
            outer += log
