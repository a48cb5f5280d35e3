"""The generator, with its draws from a population. Its base classes have the distributions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ..core.array import ShardedArray
from ..core.lineage import MANY_SAMPLES
from ..core.mesh import Mesh, Placements
from ..core.operands import block_of, lineage_of, token_of
from ..core.types import ArrayLike, ShapeLike
from ..engine.specs import operation
from ..kernels.backend.devices import Array, backend_of
from ..kernels.backend.formats import loaded_as
from ..kernels.backend.shapes import ceil_div
from ..kernels.loops.casts import cast, contiguous
from ..kernels.random import discrete, samplers
from ..kernels.random.in_kernel import offer_to_cupy
from ..kernels.random.philox import Key
from ..kernels.reduce.running_sums import exact_cumsum
from ..ops.creation import checked_shape
from ..ops.indexing import take
from .continuous import ContinuousDraws
from .discrete import DiscreteDraws
from .drawing import FLOAT64, INT64, UINT64, as_numbers, as_probability, check, draw
from .stream import own_stream
from .targets import Drawn, Numbers, Target, Where


def _by_default_on(mesh: Mesh, where: Where) -> Where:
    if all(each is None for each in where):
        return mesh, None, None, None
    return where


class Generator(ContinuousDraws, DiscreteDraws):
    """A stream of random numbers. All ranks make it with the same seed, and make the same draws from it.

    Draws take NumPy's arguments, but give other values than NumPy's. The parameters of a distribution may be plain or
    sharded arrays, which broadcast. These arguments say where the values go, and never change them:

    - `size` is the shape of the whole draw. By default it is that of `like`, or of the parameters.
    - `mesh` and `placements` lay out the result, as for `spmd.zeros`. By default it lies as sharded parameters do.
    - `like` is a sharded array whose layout the result gets.
    - `at` holds this rank's own positions along the first axis of `size`. The result is a plain array of those rows.

    With none of them, and scalar parameters, a draw gives a Python scalar that is the same on all ranks.

    Parameters
    ----------
    seed
        An integer from 0 to `2**64 - 1`.
    grid
        The stream has 256 times as many Philox subsequences. Change it only to match another library's stream.

    Examples
    --------
    >>> spmd.print(spmd.random.Generator(0).integers(100, size=6))
    [88 60 93 51 71 46]
    >>> spmd.print(spmd.random.Generator(0).integers(100, size=6, at=[5, 0]))
    [46 88]
    """

    def _shuffled(self, length: int, size: ShapeLike | None, where: Where) -> Drawn:
        """The first elements of a permutation."""
        target = Target(self._owner, size, (), where)
        target.depend_on(length)
        if target.size > length:
            raise ValueError("Cannot take a larger sample than population when replace is False")
        key = self._key_for(target, max(target.size, 1))
        in_bulk = not target.backend.is_gpu and target.size >= 4096
        block = target.by_element(discrete.scrambled if in_bulk else discrete.permuted, INT64, key, np.int64(length))
        if in_bulk:
            discrete.walk_into_range(key, block, length)
        return target.result(block)

    def _from_population(self, given: ArrayLike, axis: int, pick: Callable[[int, Where], Drawn], where: Where) -> Drawn:
        """`pick(length, where)` draws positions in an array, or in a range of integers."""
        population = as_numbers(given)
        if not np.ndim(population):
            return pick(operator.index(population), where)
        if type(population) is ShardedArray and not self._owner:
            where = _by_default_on(population.mesh, where)
        positions: Numbers = pick(population.shape[normalize_axis_index(axis, population.ndim)], where)
        if type(positions) is ShardedArray:
            return take(population, positions, axis)
        if type(population) is ShardedArray:
            raise TypeError("positions that are one rank's own cannot pick from a sharded array")
        return backend_of(positions).adopt(population).take(positions, axis)

    @operation(guarantee="device", moves="routing")
    def permutation(
        self,
        x: ArrayLike,
        axis: int = 0,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """A shuffled copy of an array, or a shuffled range.

        Parameters
        ----------
        x
            An array, or an integer that stands for `arange(x)`.
        axis
            The axis along which an array is shuffled.
        mesh, placements, like, at
            Where the drawn positions go: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.permutation(6))
        [2 4 5 1 0 3]
        """

        def pick(length: int, where: Where) -> Drawn:
            length = max(length, 0)
            return self._shuffled(length, length, where)

        return self._from_population(x, axis, pick, (mesh, placements, like, at))

    @operation(guarantee="device", moves="routing", waits=True)
    def shuffle(self, x: ShardedArray | Array, axis: int = 0) -> None:
        """Shuffles an array in place, as `permutation` would.

        Parameters
        ----------
        x
            A sharded array, or a plain one for a `per_rank` stream.
        axis
            The axis along which it is shuffled.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> x = spmd.distribute([10, 20, 30, 40])
        >>> rng.shuffle(x)
        >>> spmd.print(x)
        [30 10 40 20]
        """
        if type(x) is not ShardedArray and not self._owner:
            raise TypeError("shuffle needs a sharded array, or a per-rank stream: use `permutation` instead")
        x[...] = self.permutation(x, axis)

    def _weighted(self, length: int, given: ArrayLike, size: ShapeLike | None, where: Where) -> Drawn:
        """The first position at which the exact running sum of the weights, over its total, exceeds `random()`."""
        dtype = getattr(given, "dtype", FLOAT64)
        tolerance = np.sqrt(np.finfo(dtype if dtype.kind == "f" else FLOAT64).eps)
        p = as_numbers(given).astype(FLOAT64)
        if p.shape != (length,):
            raise ValueError(f"a and p must have the same size, and p one axis: got {length} and shape {p.shape}")
        check(p >= 0, "Probabilities contain NaN or are not non-negative")
        sums: Numbers = p.cumsum() if type(p) is ShardedArray else exact_cumsum(p, 0, FLOAT64)
        check(abs(sums[-1] - 1) <= tolerance, "Probabilities do not sum to 1")
        sums = sums / sums[-1]
        if type(p) is ShardedArray:
            unit: Numbers = self._continuous("uniform", size, FLOAT64, (), _by_default_on(p.mesh, where))
            found: Drawn = np.zeros_like(unit, INT64)
            for step in (1 << level for level in reversed(range((length - 1).bit_length()))):
                found += step * (take(sums, found + (step - 1), mode="clip") <= unit)
            return found
        target, sampler = Target(self._owner, size, (), where), samplers.continuous("uniform", FLOAT64, False)
        unit = target.by_call(sampler, self._key_for(target, 2), np.float64(0), np.float64(0))
        xp = target.backend.xp
        target.depend_on(token_of(p, MANY_SAMPLES))
        return target.result(xp.asarray(xp.searchsorted(target.backend.adopt(sums), unit, "right")))

    @operation(guarantee="device", moves="routing", waits=True)
    def choice(
        self,
        a: ArrayLike,
        size: ShapeLike | None = None,
        replace: bool = True,
        p: ArrayLike | None = None,
        axis: int = 0,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """A random sample from an array, or from a range.

        Parameters
        ----------
        a
            An array, or an integer that stands for `arange(a)`.
        replace
            Whether an element may be drawn more than once. Weights need this.
        p
            The probability of each element. By default all are equal.
        axis
            The axis of an array along which to choose.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.choice(spmd.distribute([10, 20, 30]), size=5, p=[0.7, 0.2, 0.1]))
        [20 10 30 10 20]
        """

        def pick(length: int, where: Where) -> Drawn:
            if length <= 0 and (size is None or 0 not in checked_shape(size)):
                raise ValueError("a must be a positive integer or an array with elements, unless no samples are taken")
            if p is not None and not replace:
                raise TypeError(
                    "a weighted choice without replacement is not supported: draw keys with "
                    "`rng.exponential(size=len(p)).gather() / p`, and take `np.argsort(keys, kind='stable')[:size]`"
                )
            if p is not None:
                return self._weighted(length, p, size, where)
            if not replace:
                return self._shuffled(length, size, where)
            mesh, placements, like, at = where
            return self.integers(length, size=size, mesh=mesh, placements=placements, like=like, at=at)

        return self._from_population(a, axis, pick, (mesh, placements, like, at))

    @draw
    def dropout(self, x: ShardedArray | Array, p: float, return_mask: bool = False) -> Drawn:
        """Zero where `random(dtype=np.float32) < p`, and `x * (1 / (1 - p))` elsewhere.

        Parameters
        ----------
        x
            A sharded array of floats, or a plain one for a `per_rank` stream.
        p
            The probability that an element is dropped.
        return_mask
            Whether to return a pair: the result, and a mask that is True for the elements that are kept.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(*rng.dropout(spmd.ones(4), 0.5, return_mask=True))
        [0. 2. 2. 2.] [False  True  True  True]
        """
        values, p = as_numbers(x), float(as_probability(p))
        if (type(values) is ShardedArray) == bool(self._owner) or getattr(values, "dtype", INT64).kind != "f":
            raise TypeError(f"dropout needs a {'plain' if self._owner else 'sharded'} array of floats")
        if self._owner:
            target = Target(self._owner, values.shape, (), (None, None, None, None))
        else:
            target = Target(None, values.shape, (), (None, None, values, None))
        dtype, key = loaded_as(values.dtype), self._key_for(target, 4)
        block = contiguous(target.backend.adopt(values) if self._owner else block_of(values), dtype)
        target.depend_on(0 if self._owner else lineage_of(values), token_of(p))
        sampler, scale = samplers.dropout(dtype), dtype.type(1 / (1 - p) if p < 1 else 0)
        block = target.by_call(sampler, key, dtype.type(p), scale, x=block)
        result = target.result(block if dtype == values.dtype else cast(block, values.dtype))
        if not return_mask:
            return result
        return result, target.result(target.by_call(samplers.DROPOUT_MASK, key, np.float32(p), np.float32(p)))

    @draw
    def key(self, size: ShapeLike) -> Key:
        """Reserves a draw for `uniform_at` and its relatives. The stream moves on as for a float64 draw.

        Parameters
        ----------
        size
            The shape of the draw. Indices must stay below its number of elements, or they run into later draws.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.random.uniform_at(rng.key(3), 2, 0)
        0.9396580854702459
        """
        offer_to_cupy()
        return self._advance(ceil_div(prod(checked_shape(size)), 2))

    @draw
    def spawn(self, n_children: int) -> list[Generator]:
        """Independent generators, whose seeds are this one's next 64-bit words.

        Parameters
        ----------
        n_children
            How many to make.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> [child.integers(100) for child in rng.spawn(3)]
        [86, 82, 44]
        """
        seeds = self.integers(1 << 64, size=n_children, dtype=UINT64, at=np.arange(n_children))
        children = [Generator(int(seed), self._grid) for seed in seeds]
        return [own_stream(child, self._owner) for child in children] if self._owner else children
