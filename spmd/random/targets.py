"""Where a draw's values go: a sharded array, a rank's plain array, chosen elements, or one scalar."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.lineage import Token, text_token
from ..core.mesh import Mesh, Placements
from ..core.operands import form_on, layout_of, mesh_of, token_of
from ..core.types import ArrayLike, ShapeLike
from ..engine.alignment import blocks_in
from ..kernels.backend.devices import CPU, Array, as_plain_operand, backend_for, backend_of
from ..kernels.loops.casts import as_loop_operand
from ..kernels.loops.mapping import Counter, run_map
from ..kernels.random import draws
from ..kernels.random.philox import Key
from ..kernels.random.samplers import Sampler
from ..ops.creation import checked_shape, created, new_layout
from ..rules import Layout, catalog, infer

#: A draw's `mesh`, `placements`, `like` and `at`. A named tuple would slow small draws.
type Where = tuple[Mesh | None, Placements, ShardedArray | None, ArrayLike | None]
#: A sharded array, unless the arguments or a per-rank stream ask for a plain array or a scalar.
type Drawn = ShardedArray | Any
#: A scalar, or a plain or sharded array. NumPy's types cannot describe arithmetic on a union of these.
type Numbers = Any

_NUMPY_SCALARS = frozenset(np.sctypeDict.values())


def _checked_ids(at: ArrayLike, count: int) -> Array:
    ids = as_plain_operand(at)
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"at= takes integer positions, not {ids.dtype}")
    for end in (int(ids.min()), int(ids.max())) if ids.size else ():
        if not 0 <= end < count:
            raise IndexError(f"at= has position {end}, which is out of bounds for size {count}")
    return ids.astype(np.int64, copy=False)


def are_scalars(parameters: Sequence[Numbers]) -> bool:
    return _NUMPY_SCALARS.issuperset(map(type, parameters))


class Target:
    """From the arguments that all draws share. `owner` is the mesh of a per-rank stream."""

    def __init__(self, owner: Mesh | None, size: ShapeLike | None, parameters: Sequence[Numbers], where: Where) -> None:
        mesh, placements, like, at = where
        self._parameters, self._lineage = parameters, 0
        self._ids: Array | None = None
        self._has_only_scalars = are_scalars(parameters)
        sharded, shapes = [], []
        if not self._has_only_scalars:
            sharded = [each for each in parameters if type(each) is ShardedArray]
            shapes = [each.shape for each in parameters if getattr(each, "shape", ())]
        is_placed = not (mesh is None and placements is None and like is None and not sharded)
        if is_placed and (owner or at is not None):
            source = "a per-rank stream" if owner else "at="
            raise TypeError(f"{source} gives plain arrays: leave out mesh=, placements=, like= and sharded parameters")
        self._is_scalar = size is None and not shapes and not is_placed and at is None
        if size is None and at is not None:
            raise TypeError("at= needs the size of the whole draw")
        if size is None and like is None:
            size = np.broadcast_shapes(*shapes)
        self.layout: Layout | None = None
        if owner or at is not None or self._is_scalar:
            self.shape = self._block_shape = checked_shape(size)  # type: ignore[arg-type]
            self._box = tuple(slice(0, length) for length in self.shape)
            self.backend = backend_for(owner.device) if owner and not self._is_scalar else CPU
        else:
            self._place(size, mesh, placements, like, sharded)
        if at is not None:
            self._choose(at)
        if shapes and np.broadcast_shapes(self._whole, *shapes) != self._whole:
            raise ValueError(f"parameters of shapes {shapes} do not broadcast to size {self._whole}")

    @property
    def _whole(self) -> tuple[int, ...]:
        return self.shape if self._ids is None else self._block_shape

    def _place(
        self,
        size: ShapeLike | None,
        mesh: Mesh | None,
        placements: Placements,
        like: ShardedArray | None,
        sharded: list[ShardedArray],
    ) -> None:
        if sharded and mesh is None and like is None:
            mesh = mesh_of(sharded)
        self.mesh, self.layout = new_layout(size, mesh, placements, like)
        if sharded and placements is None and like is None:
            theirs = infer(
                catalog.elementwise(len(sharded)),
                *map(layout_of, sharded),
                itemsizes=tuple(each.itemsize for each in sharded),
            ).output
            if theirs.shape and theirs.shape == self.layout.shape:
                self.layout = theirs
        self.shape, self.backend = self.layout.shape, backend_for(self.mesh.device)
        self._box, self._block_shape = self.layout.box(self.mesh.rank), self.layout.block_shape(self.mesh.rank)

    def _choose(self, at: ArrayLike) -> None:
        """The positions are along the first axis."""
        if type(at) is ShardedArray or not self.shape:
            raise TypeError("at= takes a plain array of this rank's own positions, along the first axis of size")
        ids = _checked_ids(at, self.shape[0])
        self.backend, row = backend_of(ids), self.shape[1:]
        self._block_shape = ids.shape + row
        self._ids = (ids[..., None] * prod(row) + self.backend.xp.arange(prod(row))).reshape(self._block_shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    def depend_on(self, *tokens: Token) -> None:
        """Adds to the result's lineage."""
        self._lineage = hash((self._lineage, *tokens))

    def blocks(self) -> list[Numbers]:
        """This rank's part of each parameter."""
        blocks = self._parameters
        if self._has_only_scalars:
            self.depend_on(*map(token_of, blocks))
            return list(blocks)
        if self.layout:
            blocks, lineage = blocks_in(self.mesh, form_on(self.mesh, self.layout.resolved(), np.dtype(bool)), blocks)
            self.depend_on(lineage)
        return [
            each if np.isscalar(each) else as_loop_operand(self.backend.adopt(each), each.dtype.newbyteorder("="), ())
            for each in blocks
        ]

    def by_element(
        self, element: Callable[..., Numbers], dtype: np.dtype, key: Key, *parameters: Array | np.generic
    ) -> Array:
        block = self.backend.xp.empty(self._block_shape, dtype)
        positions = Counter.of_box(self.shape, self._box) if self._ids is None else self._ids
        self.depend_on(text_token(element), hash(key))
        run_map(element, [block], [key, positions, *parameters])
        return block

    def by_call(self, sampler: Sampler | None, key: Key, *parameters: Numbers, x: Array | None = None) -> Array:
        """The same values as `by_element`, quicker where neighbours share a Philox call and their parameters."""
        dtype = sampler.dtype if sampler else np.dtype(np.float32)
        if self._ids is not None or not are_scalars(parameters):
            return self.by_element(sampler.element if sampler else draws.strided_element, dtype, key, *parameters)
        block = self.backend.xp.empty(self._block_shape, dtype)
        self.depend_on(text_token(sampler and sampler.element), hash(key))
        draws.fill(sampler, block, block if x is None else x, self.shape, self._box, key, *parameters)
        return block

    def result(self, block: Array) -> Drawn:
        if self.layout:
            return created(self.mesh, self.layout, block, self._lineage)
        return block.item() if self._is_scalar else block
