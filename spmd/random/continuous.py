"""The generator's draws of floats."""

from __future__ import annotations

from typing import Literal

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh, Placements
from ..core.types import ArrayLike, DTypeLike, ShapeLike
from ..kernels.backend.devices import Array, backend_for
from ..kernels.backend.formats import FLOAT32, FLOAT64
from ..kernels.backend.shapes import ceil_div
from ..kernels.loops.mapping import run_map
from ..kernels.random import samplers
from ..ops.creation import checked_shape
from .drawing import Drawing, as_parameter, check, draw
from .stream import THREADS_PER_BLOCK
from .targets import Drawn, Numbers, Target, Where, are_scalars

Order = Literal["C", "strided"]
_FLOATS = frozenset([FLOAT32, FLOAT64])


def _float_dtype(dtype: DTypeLike) -> np.dtype:
    if (checked := np.dtype(dtype)) not in _FLOATS:
        raise TypeError(f"Unsupported dtype {checked!r} for a random draw: use float32 or float64")
    return checked


class ContinuousDraws(Drawing):
    def _continuous(
        self,
        name: str,
        size: ShapeLike | None,
        dtype: np.dtype,
        scaling: tuple[Numbers, ...],
        where: Where,
        order: Order = "C",
    ) -> Drawn:
        """`scaling` is an offset and a scale, or empty."""
        if order == "C" and are_scalars(scaling):
            sampler = samplers.continuous(name, dtype, bool(scaling))
            p, q = scaling or [dtype.type(0)] * 2
            return self._sample(sampler, size, p, q, where)
        if order not in ("C", "strided"):
            raise ValueError(f'order must be "C" or "strided", not {order!r}')
        if order == "strided" and dtype != np.float32:
            raise TypeError('order="strided" is a float32 stream: pass dtype=np.float32')
        target = Target(self._owner, size, scaling, where)
        parameters = target.blocks()
        if order == "strided":
            key = self._key_for(target, 4, min(max(ceil_div(target.size, THREADS_PER_BLOCK), 1), self._grid))
            block = target.by_call(None, key)
        else:
            sampler, unused = samplers.continuous(name, dtype, False), dtype.type(0)
            key = self._key_for(target, sampler.per_call)
            block = target.by_call(sampler, key, unused, unused)
        if scaling:
            run_map(samplers.scaled, [block], [block, *parameters], in_place=True)
        return target.result(block)

    def _standard(
        self,
        name: str,
        size: ShapeLike | None,
        dtype: DTypeLike,
        out: ShardedArray | Array | None,
        where: Where,
        order: Order = "C",
    ) -> Drawn:
        dtype = _float_dtype(dtype)
        if out is None:
            return self._continuous(name, size, dtype, (), where, order)
        kind = backend_for(self._owner.device).xp.ndarray if self._owner else ShardedArray
        if not isinstance(out, kind) or out.dtype != dtype:
            raise TypeError(f"out must be a {'plain' if self._owner else 'sharded'} array of dtype {dtype}")
        if size is not None and checked_shape(size) != out.shape:
            raise ValueError(f"size {size} must match out's shape {out.shape}")
        if isinstance(out, ShardedArray):
            mesh, placements, _, at = where
            where = mesh, placements, out, at
        out[...] = self._continuous(name, out.shape, dtype, (), where, order)
        return out

    def _scaled(
        self, name: str, loc: ArrayLike, scale: ArrayLike, size: ShapeLike | None, dtype: DTypeLike, where: Where
    ) -> Drawn:
        dtype = _float_dtype(dtype)
        offset, factor = as_parameter(loc, dtype), as_parameter(scale, dtype)
        check(~(factor < 0), "scale < 0")
        return self._continuous(name, size, dtype, (offset, factor), where)

    @draw
    def random(
        self,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        out: ShardedArray | Array | None = None,
        *,
        order: Order = "C",
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Uniform floats in [0, 1).

        Parameters
        ----------
        dtype
            float32 or float64.
        out
            An array of that dtype to fill and return. It sets the shape and the layout.
        order
            `"strided"` gives the float32 stream of PyTorch's and Paddle's CUDA kernels.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.random(3))
        [0.8805202  0.60548185 0.93965809]
        """
        return self._standard("uniform", size, dtype, out, (mesh, placements, like, at), order)

    @draw
    def standard_normal(
        self,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        out: ShardedArray | Array | None = None,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Normal floats with mean 0 and standard deviation 1.

        Parameters
        ----------
        dtype
            float32 or float64.
        out
            An array of that dtype to fill and return. It sets the shape and the layout.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.standard_normal(3))
        [-1.62496344 -1.2683492  -2.35845202]
        """
        return self._standard("normal", size, dtype, out, (mesh, placements, like, at))

    @draw
    def standard_exponential(
        self,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        *,
        out: ShardedArray | Array | None = None,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Exponential floats with mean 1.

        Parameters
        ----------
        dtype
            float32 or float64.
        out
            An array of that dtype to fill and return. It sets the shape and the layout.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.standard_exponential(3))
        [2.12460794 0.93009014 2.80772832]
        """
        return self._standard("exponential", size, dtype, out, (mesh, placements, like, at))

    @draw
    def uniform(
        self,
        low: ArrayLike = 0.0,
        high: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        *,
        order: Order = "C",
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """`low + (high - low) * random()`, with each step rounded to `dtype`.

        Parameters
        ----------
        low, high
            The ends of the range.
        dtype
            float32 or float64.
        order
            As for `random`.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.uniform(-1, 1, size=3))
        [0.7610404  0.21096371 0.87931617]
        """
        dtype = _float_dtype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            start = as_parameter(low, dtype)
            span = as_parameter(high, dtype) - start
        check(abs(span) < np.inf, "high - low range exceeds valid bounds", OverflowError)
        check(span >= 0, "high - low < 0")
        return self._continuous("uniform", size, dtype, (start, span), (mesh, placements, like, at), order)

    @draw
    def normal(
        self,
        loc: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """`loc + scale * standard_normal()`, with each step rounded to `dtype`.

        Parameters
        ----------
        loc, scale
            The mean and the standard deviation.
        dtype
            float32 or float64.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.normal(spmd.distribute([0.0, 10.0, 20.0]), 0.5))
        [-0.81248172  9.3658254  18.82077399]
        """
        return self._scaled("normal", loc, scale, size, dtype, (mesh, placements, like, at))

    @draw
    def exponential(
        self,
        scale: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.float64,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """`scale * standard_exponential()`, rounded to `dtype`.

        Parameters
        ----------
        scale
            The mean.
        dtype
            float32 or float64.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.exponential(2.0, size=3))
        [4.24921588 1.86018028 5.61545663]
        """
        return self._scaled("exponential", 0, scale, size, dtype, (mesh, placements, like, at))
