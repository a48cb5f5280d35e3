"""Looking at values without gathering them."""

from __future__ import annotations

import builtins
import hashlib
import io
from collections.abc import Iterator, Mapping
from typing import TextIO

import numpy as np

from ..collectives.entry import values_in
from ..collectives.group import Group
from ..collectives.world import group_for
from ..core.array import ShardedArray
from ..core.mesh import group_of
from ..core.operands import as_it_is_now, block_of, form_of, from_block, layout_of, lineage_of
from ..core.types import ArrayLike
from ..engine.moves import moved
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array, backend_of, on_gpu
from ..kernels.backend.formats import checked_dtype
from ..kernels.reduce.fingerprint import block_hash, rows_hash
from ..ops.layouts import resolve
from ..random.stream import Stream
from ..rules import Layout, Shard

type AnyArray = ShardedArray | Array


def _check_ids(x: AnyArray, ids: AnyArray) -> None:
    if not x.ndim or ids.shape != x.shape[:1] or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"ids needs an integer for each row of shape {x.shape}: got {ids.dtype} {ids.shape}")
    checked_dtype(x.dtype)


def rows_by_id(x: ArrayLike, ids: ArrayLike) -> tuple[Array, Array]:
    """Whole rows that only this rank counts, and their ids."""
    if type(x) is not ShardedArray:
        rows, ids = as_plain_array(x), as_plain_array(ids)
        _check_ids(rows, ids)
        return rows, backend_of(rows).adopt(ids)
    if type(ids) is not ShardedArray:
        raise TypeError("the ids of a sharded array must be a sharded array too")
    _check_ids(x, ids)
    layout = layout_of(x).with_placements([Shard(0)] * x.mesh.ndim)
    return block_of(moved(x, layout)), block_of(moved(ids, layout.with_axes([0])))


def _as_numbers(value: object) -> AnyArray | None:
    """None for a value that NumPy does not take for one array of numbers."""
    if type(value) is ShardedArray:
        return value
    if on_gpu(value):
        return as_plain_array(value)
    try:
        array = as_plain_array(value)
    except (TypeError, ValueError):
        if isinstance(value, list | tuple):  # Ragged, or made of sharded arrays.
            return None
        raise
    return array if array.dtype.kind in "biufcmM" else None


def parts_of_value(value: object, path: str = "value") -> Iterator[tuple[str, AnyArray | str]]:
    """What a nested value is compared by: arrays, and text for all else. The order of a dict does not count."""
    if isinstance(value, Mapping):
        items = sorted(((repr(key), item) for key, item in value.items()), key=lambda each: each[0])
        yield path, f"a dict of {', '.join(key for key, _ in items)}"
        for key, item in items:
            yield from parts_of_value(item, f"{path}[{key}]")
    elif (array := _as_numbers(value)) is not None:
        yield path, array
    elif isinstance(value, list | tuple):
        yield path, f"a sequence of {len(value)}"
        for index, item in enumerate(value):
            yield from parts_of_value(item, f"{path}[{index}]")
    elif isinstance(value, np.ndarray | np.generic):
        yield from parts_of_value(value.tolist(), path)
    elif value is None or isinstance(value, str | bytes | int | Stream):
        yield path, repr(value)
    else:
        raise TypeError(
            f"{path} is a {type(value).__name__}, which cannot be compared: use arrays, numbers, strings, bytes, "
            "None, and lists, tuples and dicts of them"
        )


def _digits(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


@operation(guarantee="device", waits=True)
def fingerprint(x: object, ids: ArrayLike | None = None) -> str:
    """16 hex digits that stand for the shape, the dtype, and each value at its position.

    For a sharded array this is a collective; a plain array with the same values gives the same digits.

    Parameters
    ----------
    x
        An array or a number, or nested dicts, lists and tuples of them. These may also hold strings, bytes and None.
    ids
        Row i counts as standing at `ids[i]`. A plain `x` then holds this rank's rows, and all ranks of the job call.

    Examples
    --------
    >>> spmd.fingerprint(spmd.distribute([1.0, 2.0, 3.0]))
    'e2cf3c7c6f1c9350'
    >>> spmd.fingerprint(np.array([1.0, 2.0, 3.0]))
    'e2cf3c7c6f1c9350'
    """
    parts = list(parts_of_value(x))
    if not isinstance(parts[0][1], str):
        return _array_fingerprint(parts[0][1], ids)
    return _digits(
        repr([(path, part if isinstance(part, str) else _array_fingerprint(part, ids)) for path, part in parts])
    )


def _array_fingerprint(x: AnyArray, ids: ArrayLike | None) -> str:
    if type(x) is ShardedArray:
        group, lineage = group_of(x.mesh), lineage_of(x)
    elif ids is None:
        group, lineage = Group(None), 0
    else:
        group, lineage = group_for(), 0
    if ids is not None:
        x, ids = rows_by_id(x, ids)
        own = [rows_hash(x, ids), len(x)]
        call = f"the fingerprint of {x.dtype.name} rows of shape {x.shape[1:]}"
    elif isinstance(x, ShardedArray):
        # Only the first replica is hashed, but all ranks take part in bringing it up to date.
        x = as_it_is_now(x)
        is_first = not any(x.mesh.coords[axis] for axis in layout_of(x).replicated_axes)
        own = [block_hash(block_of(x), x.shape, x.local_slices) if is_first else 0, 0]
        call = f"the fingerprint of {x.dtype.name} in {form_of(x).layout}"
    else:
        call = checked_dtype(x.dtype).name
        own = [block_hash(x, x.shape, tuple(slice(0, length) for length in x.shape)), 0]
    total, rows = group.agree(call, lineage, np.array(own, np.uint64), np.add).tolist()
    shape = x.shape if ids is None else (rows, *x.shape[1:])
    return _digits(f"{x.dtype.name} {shape} {total}")


@operation(guarantee="device", moves="none")
def record(name: str, x: object, ids: ArrayLike | None = None) -> None:
    """Names a value for `spmd check` to compare. It does nothing in other runs, and leaves a result pending.

    Parameters
    ----------
    name
        What a report calls the value.
    x
        The value, which may be nested as for `fingerprint`. Without `ids`, a plain one must be the same on all ranks
        that record it.
    ids
        The position of each row. A plain `x` then holds this rank's own rows.

    Examples
    --------
    >>> x = spmd.distribute([1.0, 2.0, 3.0])
    >>> spmd.record("energy", (x * x).sum())
    """
    if not isinstance(name, str):
        raise TypeError(f"record takes a name first, then the value: got {type(name).__name__}")


class _Shown:
    """The text of an array's values. Only the elements that NumPy would show are sent."""

    def __init__(self, x: ShardedArray) -> None:
        options = np.get_printoptions()
        if x.size <= options["threshold"]:
            self.text = str(x.gather(root=0))
            return
        edge = options["edgeitems"]
        # One more than the edges, for NumPy to leave out.
        shown = [
            np.r_[: edge + 1, length - edge : length] if length > 2 * edge else np.arange(length) for length in x.shape
        ]
        cuts = [np.searchsorted(indices, old).tolist() for indices, old in zip(shown, form_of(x).layout.cuts)]
        layout = Layout([len(indices) for indices in shown], x.mesh.shape, x.placements, cuts)
        own = [indices[new] - old.start for indices, new, old in zip(shown, layout.box(x.mesh.rank), x.local_slices)]
        corners = from_block(x.mesh, layout, block_of(x)[form_of(x).backend.xp.ix_(*own)], lineage_of(x))
        with np.printoptions(threshold=0):
            self.text = str(corners.gather(root=0))

    def __repr__(self) -> str:
        return self.text


def _with_values(value: object) -> object:
    if type(value) is dict:
        return {key: _with_values(item) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(map(_with_values, value))
    return _Shown(value) if isinstance(value, ShardedArray) else value


def print(
    *values: object, sep: str | None = " ", end: str | None = "\n", file: TextIO | None = None, flush: bool = True
) -> None:
    """Python's `print`, once for the job. All ranks call it, and rank 0 writes.

    Parameters
    ----------
    *values
        Sharded arrays show their values, also within lists, tuples and dicts. Of a large one, only the elements that
        NumPy would show are sent.
    sep, end, file
        As for Python's `print`.
    flush
        Has no effect: the text is always flushed.

    Examples
    --------
    >>> x = spmd.distribute([1, 2, 3])
    >>> spmd.print(x, "adds up to", x.sum())
    [1 2 3] adds up to 6
    """
    arrays = [each for each in values_in(values) if type(each) is ShardedArray]
    resolve(*arrays)
    shown = [_with_values(value) for value in values]
    if (arrays[0].mesh.rank if arrays else group_for().rank) == 0:
        # One write, so that no other rank's output lands inside the line.
        text = io.StringIO()
        builtins.print(*shown, sep=sep, end=end, file=text)
        builtins.print(text.getvalue(), end="", file=file, flush=True)
