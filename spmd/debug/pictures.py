"""Pictures of where an array lives, and lists of what ranks send."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..collectives.errors import listed_ranks
from ..collectives.group import Collective, active_log
from ..core.array import ShardedArray
from ..core.operands import form_of


def _table(rows: Sequence[Sequence[object]], headers: Sequence[str], style: str, disable_numparse: bool = False) -> str:
    from tabulate import tabulate  # Its import is slow, and few programs need it.

    return str(tabulate(rows, headers, style, disable_numparse=disable_numparse))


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
    """A picture of which ranks hold which part of an array. It sends nothing.

    Parameters
    ----------
    x
        A sharded array.

    Returns
    -------
    Picture
        A table with a row for each range of axis 0, and a column for the ranges of the other axes. It prints as text,
        and shows as HTML in a notebook.

    Examples
    --------
    >>> spmd.simulate(lambda: spmd.visualize(spmd.zeros((4, 6))), 2)[0]
    float64 (4, 6) as [Shard(0)] on mesh (2,)
    +-----+--------+
    |     | 0:6    |
    +=====+========+
    | 0:2 | rank 0 |
    +-----+--------+
    | 2:4 | rank 1 |
    +-----+--------+
    """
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
    """Lists this rank's collectives within a `with` block.

    Yields
    ------
    CollectiveLog
        A list that prints as a table. Each item has the `.call`, your source `.line`, and the `.bytes` of data that
        this rank has sent. The list's own `.bytes` is their total. A job of one rank has no collectives.

    Examples
    --------
    >>> def bytes_sent():
    ...     x = spmd.zeros(1000)
    ...     with spmd.log_collectives() as log:
    ...         x.gather()
    ...     return log.bytes
    >>> spmd.simulate(bytes_sent, 2)
    [4000, 4000]
    """
    log, outer = CollectiveLog(), active_log.get()
    token = active_log.set(log)
    try:
        yield log
    finally:
        active_log.reset(token)
        if outer is not None:
            outer += log
