"""Looking at values without gathering them."""

from __future__ import annotations

import builtins
import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .array import ShardedArray
from .collectives.world import group_for
from .kernels.devices import as_plain_array, checked_dtype
from .kernels.fingerprint import block_hash
from .pending import resolve
from .registry import operation
from .rules import Layout


@operation(waits=True)
def fingerprint(x: Any) -> str:
    """16 hex digits that stand for the shape, the dtype, and each value at its position.

    For a sharded array this is a collective; a plain array with the same values gives the same digits.
    """
    if isinstance(x, ShardedArray):
        block, mesh = x._resolved_block(), x._mesh
        first_replica = not any(mesh.coords[axis] for axis in x._layout.replicated_axes)
        own = np.array([block_hash(block, x.shape, x.local_slices) if first_replica else 0], np.uint64)
        total = int(mesh._group.agree(f"the fingerprint of {x.dtype} in {x._layout}", [(own, np.add)])[0][0])
    else:
        x = as_plain_array(x)
        checked_dtype(x.dtype)
        total = block_hash(x, x.shape, tuple(slice(0, length) for length in x.shape))
    return hashlib.blake2b(f"{x.dtype.name} {x.shape} {total}".encode(), digest_size=8).hexdigest()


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
        cuts = [np.searchsorted(indices, old).tolist() for indices, old in zip(shown, x._layout.cuts)]
        layout = Layout([len(indices) for indices in shown], x._mesh.shape, x.placements, cuts)
        own = [indices[new] - old.start for indices, new, old in zip(shown, layout.box(x._mesh.rank), x.local_slices)]
        corners = ShardedArray(x._mesh, layout, x._block[x._mesh._xp.ix_(*own)])
        with np.printoptions(threshold=0):
            self.text = str(corners.gather(root=0))

    def __repr__(self) -> str:
        return self.text


def sharded_in(value: Any) -> Iterator[ShardedArray]:
    if isinstance(value, ShardedArray):
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from sharded_in(item)


def _with_values(value: Any) -> Any:
    if type(value) is dict:
        return {key: _with_values(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_values, value))
    return _Shown(value) if isinstance(value, ShardedArray) else value


def print(*values: Any, **options: Any) -> None:
    """Python's `print`, once for the job. All ranks call it, and sharded arrays show their values."""
    arrays = resolve(*sharded_in(values))
    shown = _with_values(values)
    if (arrays[0]._mesh.rank if arrays else group_for().rank) == 0:
        builtins.print(*shown, **{"flush": True, **options})
