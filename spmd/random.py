"""Random arrays whose values depend only on the seed, the stream position and the global index."""

from __future__ import annotations

import operator
from math import prod
from typing import Any

import numpy as np

from .array import ShardedArray
from .creation import Placements, checked_mesh, checked_shape, created, new_layout
from .kernels import draws
from .kernels.compiler import ceil_div
from .kernels.devices import Array
from .mesh import Mesh
from .primitive import as_operand
from .registry import operation
from .ufuncs import copyto

__all__ = ["Generator"]

_THREADS_PER_BLOCK = 256
# A subsequence's number within the grid has 32 bits.
_LARGEST_GRID = 1 << 24
# Its high half holds a domain, above 8 bits for the retries of a rejection sampler.
_DOMAIN_SHIFT = 40


def _signed(word: int) -> int:
    return (word + (1 << 63)) % (1 << 64) - (1 << 63)


def _float_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"Unsupported dtype {np.dtype(dtype)!r} for a random draw: use float32 or float64")
    return np.dtype(dtype)


class Generator:
    """A Philox stream. All ranks make it with the same `seed`, and make the same draws from it.

    A draw takes NumPy's arguments, plus `mesh=` and `placements=`, or `like=` for another array's layout.
    With none of these and no size, it gives a Python float.
    """

    def __init__(self, seed: int, grid: int = 1024) -> None:
        if not isinstance(seed, int | np.integer):
            raise TypeError(f"the seed must be an integer that all ranks share, not {seed!r}")
        self._seed, self._grid = int(seed), operator.index(grid)
        if not 0 <= self._seed < 1 << 64:
            raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
        if not 1 <= self._grid <= _LARGEST_GRID:
            raise ValueError(f"grid must be from 1 to {_LARGEST_GRID}, not {grid}")
        self._position = 0
        #: The mesh whose rank owns this stream, if it is a per-rank one.
        self._owner: Mesh | None = None
        self._per_rank: dict[tuple[int, str], Generator] = {}

    def __repr__(self) -> str:
        owner = f", rank {self._owner.rank} only" if self._owner else ""
        return f"Generator(seed={self._seed}, grid={self._grid}, position={self._position}{owner})"

    @operation(guarantee="run")
    def per_rank(self, mesh: Mesh | None = None) -> Generator:
        """This rank's own stream, which gives plain arrays. Its values change with the rank count.

        It overlaps no other rank's stream nor this generator's. A second call gives the same object.
        """
        if self._owner:
            raise ValueError("this stream is already a rank's own")
        mesh = checked_mesh(mesh)
        if (mesh.rank, mesh.device) not in self._per_rank:
            own = self._per_rank[mesh.rank, mesh.device] = Generator(self._seed, self._grid)
            own._owner = mesh
        return self._per_rank[mesh.rank, mesh.device]

    def _stream(self, subsequences: int, calls: int) -> draws.Stream:
        """Where a draw of `calls` Philox calls starts. The generator moves past it."""
        domain = self._owner.rank + 1 if self._owner else 0
        stream = draws.Stream(
            _signed(self._seed), _signed(self._position), _signed(domain << _DOMAIN_SHIFT), subsequences
        )
        self._position += ceil_div(calls, subsequences)
        return stream

    def _fill(self, block: Array, shape: tuple[int, ...], box: tuple[slice, ...], order: str, scale: Any) -> None:
        count, dtype = prod(shape), block.dtype
        calls = ceil_div(count * dtype.itemsize, 16)
        if order == "strided":
            grid = min(max(ceil_div(count, _THREADS_PER_BLOCK), 1), self._grid)
            draws.fill(draws.STRIDED_KERNEL, block, shape, box, self._stream(_THREADS_PER_BLOCK * grid, calls))
        else:
            stream = self._stream(_THREADS_PER_BLOCK * self._grid, calls)
            kernel = draws.uniform_kernel(dtype, scale is not None)
            draws.fill(kernel, block, shape, box, stream, *map(dtype.type, scale or (0, 1)))

    def _draw(self, size: Any, dtype: np.dtype, order: str, scale: Any, mesh: Any, placements: Any, like: Any) -> Any:
        if order not in ("C", "strided"):
            raise ValueError(f'order must be "C" or "strided", not {order!r}')
        if order == "strided" and dtype != np.float32:
            raise TypeError('order="strided" is a float32 stream: pass dtype=np.float32')
        placed = not (mesh is None and placements is None and like is None)
        if self._owner and placed:
            raise TypeError("a per-rank stream gives plain arrays: leave out mesh=, placements= and like=")
        if self._owner or (size is None and not placed):
            shape = () if size is None else checked_shape(size)
            block = (self._owner._xp if self._owner and size is not None else np).empty(shape, dtype)
            self._fill(block, shape, tuple(slice(0, length) for length in shape), order, scale)
            return block.item() if size is None else block
        mesh, layout = new_layout(() if size is None and like is None else size, mesh, placements, like)
        array = created(mesh, layout, block := mesh._xp.empty(layout.block_shape(mesh.rank), dtype))
        self._fill(block, layout.shape, layout.box(mesh.rank), order, scale)
        return array

    @operation(rule="none")
    def random(
        self,
        size: Any = None,
        dtype: Any = np.float64,
        out: Any = None,
        *,
        order: str = "C",
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
    ) -> Any:
        """Uniform in [0, 1). `order="strided"` gives the float32 stream of PyTorch's and Paddle's CUDA kernels."""
        dtype = _float_dtype(dtype)
        if out is None:
            return self._draw(size, dtype, order, None, mesh, placements, like)
        if not isinstance(out, self._owner._xp.ndarray if self._owner else ShardedArray) or out.dtype != dtype:
            raise TypeError(f"out must be a {'plain' if self._owner else 'sharded'} array of dtype {dtype}")
        if size is not None and checked_shape(size) != out.shape:
            raise ValueError(f"size {size} must match out's shape {out.shape}")
        if self._owner:
            out[...] = self._draw(out.shape, dtype, order, None, mesh, placements, like)
        else:
            copyto(out, self._draw(out.shape, dtype, order, None, mesh, placements, out))
        return out

    @operation(rule="none")
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        dtype: Any = np.float64,
        *,
        order: str = "C",
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
    ) -> Any:
        """`low + (high - low) * random()`, each step rounded to `dtype`. The ends may be arrays."""
        dtype = _float_dtype(dtype)
        low, high = (
            end.astype(dtype) if hasattr(end, "astype") else dtype.type(end) for end in map(as_operand, (low, high))
        )
        with np.errstate(over="ignore", invalid="ignore"):
            span = high - low
        if not np.all(np.isfinite(span)):
            raise OverflowError("high - low range exceeds valid bounds")
        if np.any(span < 0):
            raise ValueError("high - low < 0")
        if isinstance(span, np.generic) and order == "C":
            return self._draw(size, dtype, order, (low, span), mesh, placements, like)
        if isinstance(span, ShardedArray) and mesh is None and like is None:
            mesh = span._mesh
        if like is None and size is None and span.ndim:
            size = span.shape
        shape = like.shape if isinstance(like, ShardedArray) else checked_shape(() if size is None else size)
        if np.broadcast_shapes(shape, span.shape) != shape:
            raise ValueError(f"low and high of shape {span.shape} do not broadcast to size {shape}")
        values = self._draw(size, dtype, order, None, mesh, placements, like)
        if self._owner and size is not None:
            low, span = self._owner._xp.asarray(low), self._owner._xp.asarray(span)
        values *= span
        values += low
        return values
