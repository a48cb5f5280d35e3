"""Arithmetic on a mesh's shape. Ranks are numbered in C order."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import product
from math import prod


def unravel(index: int, shape: Sequence[int]) -> tuple[int, ...]:
    coords = []
    for size in reversed(shape):
        index, coord = divmod(index, size)
        coords.append(coord)
    return tuple(reversed(coords))


def ravel(coords: Sequence[int], shape: Sequence[int]) -> int:
    index = 0
    for coord, size in zip(coords, shape):
        index = index * size + coord
    return index


@lru_cache(maxsize=1024)
def ranks_along(mesh: tuple[int, ...], mesh_axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The ranks whose coordinates differ from `rank`'s only on `mesh_axes`, in order."""
    choices = [range(mesh[axis]) if axis in mesh_axes else (coord,) for axis, coord in enumerate(unravel(rank, mesh))]
    return tuple(ravel(coords, mesh) for coords in product(*choices))


def even_cuts(length: int, pieces: int) -> tuple[int, ...]:
    """The boundaries of `np.array_split`'s pieces."""
    size, larger = divmod(length, pieces)
    return tuple(piece * size + min(piece, larger) for piece in range(pieces + 1))


def parse_shape(text: str) -> tuple[int, ...]:
    """A mesh shape written like `2x3`."""
    try:
        return tuple(map(int, text.lower().split("x")))
    except ValueError:
        raise ValueError(f"cannot read the mesh shape {text!r}: write it like 2x3") from None


def fitted_shape(shape: int | Sequence[int], size: int) -> tuple[int, ...]:
    """A mesh shape for `size` ranks, with any -1 filled in."""
    given = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    if not given or given.count(-1) > 1 or any(length < 1 and length != -1 for length in given):
        raise ValueError(f"mesh shape {given} needs one or more positive lengths, of which one may be -1")
    fitted = tuple(size // -prod(given) if length == -1 else length for length in given)
    if prod(fitted) != size:
        raise ValueError(f"mesh shape {given} does not fit {size} ranks: change the shape or the rank count")
    return fitted
