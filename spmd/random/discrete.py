"""The generator's draws of integers and booleans."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..core.array import ShardedArray
from ..core.mesh import Mesh, Placements
from ..core.types import ArrayLike, DTypeLike, ShapeLike
from ..kernels.backend.formats import checked_dtype
from ..kernels.random import discrete, samplers
from ..ops.creation import checked_shape
from .drawing import FLOAT64, INT64, UINT64, Drawing, as_numbers, as_parameter, as_probability, check, draw
from .targets import Drawn, Numbers, Target, Where

# Up to here a double holds every value that a count can take.
_LARGEST_COUNT = 2**52


def _as_bound(given: ArrayLike) -> int | Numbers:
    """A single one is a Python integer, which also holds 2**64."""
    bound = as_numbers(given)
    if not getattr(bound, "ndim", 0) and type(bound) is not ShardedArray:
        return int(bound)
    return bound if bound.dtype.kind in "iu" else bound.astype(INT64)


def _wrapped(bound: int | Numbers) -> Numbers:
    return np.uint64(bound % (1 << 64)) if isinstance(bound, int) else bound.astype(UINT64)


class DiscreteDraws(Drawing):
    @draw
    def integers(
        self,
        low: ArrayLike,
        high: ArrayLike | None = None,
        size: ShapeLike | None = None,
        dtype: DTypeLike = np.int64,
        endpoint: bool = False,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Uniform integers, without bias for any range.

        Parameters
        ----------
        low, high
            The least value, and one past the greatest. Without `high`, the range is from 0 to `low`.
        dtype
            An integer type or bool. The values do not depend on it.
        endpoint
            Whether the range includes its upper end.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.integers(1, 6, size=8, endpoint=True))
        [6 4 6 4 5 3 1 5]
        """
        dtype = checked_dtype(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"Unsupported dtype {dtype!r} for integers")
        if high is None:
            low, high = 0, low
        start, end = _as_bound(low), _as_bound(high)
        least, most = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        check(start >= least, f"low is out of bounds for {dtype}")
        check(end <= most + (not endpoint), f"high is out of bounds for {dtype}")
        if size is None or 0 not in checked_shape(size):
            if endpoint:
                check(start <= end, "low > high")
            else:
                check(start < end, "low >= high")
        with np.errstate(over="ignore"):
            span = _wrapped(end) - _wrapped(start) + np.uint64(endpoint)
        is_narrow = isinstance(span, np.generic) and 0 < int(span) < 1 << 32
        return self._sample(
            samplers.integers(dtype, is_narrow), size, _wrapped(start), span, (mesh, placements, like, at)
        )

    @draw
    def bernoulli(
        self,
        p: ArrayLike = 0.5,
        size: ShapeLike | None = None,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """The booleans `random() < p`.

        Parameters
        ----------
        p
            The probability of True.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.bernoulli(0.8, size=4))
        [False  True False  True]
        """
        return self._sample(samplers.BERNOULLI, size, as_probability(p), np.float64(0), (mesh, placements, like, at))

    def _counts(
        self, element: Callable[..., int], size: ShapeLike | None, parameters: tuple[Numbers, ...], where: Where
    ) -> Drawn:
        target = Target(self._owner, size, parameters, where)
        blocks = target.blocks()
        return target.result(target.by_element(element, INT64, self._key_for(target, 1), *blocks))

    @draw
    def poisson(
        self,
        lam: ArrayLike = 1.0,
        size: ShapeLike | None = None,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Poisson counts, as int64.

        Parameters
        ----------
        lam
            The mean, at most `2**52`.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.poisson(spmd.distribute([1.0, 10.0, 100.0])))
        [  2  16 106]
        """
        mean = as_parameter(lam, FLOAT64)
        check(mean >= 0, "lam < 0 or lam is NaN")
        check(mean <= _LARGEST_COUNT, "lam value too large: the limit is 2**52")
        return self._counts(discrete.poisson, size, (mean,), (mesh, placements, like, at))

    @draw
    def binomial(
        self,
        n: ArrayLike,
        p: ArrayLike,
        size: ShapeLike | None = None,
        *,
        mesh: Mesh | None = None,
        placements: Placements = None,
        like: ShardedArray | None = None,
        at: ArrayLike | None = None,
    ) -> Drawn:
        """Counts of successes among independent trials, as int64.

        Parameters
        ----------
        n
            The number of trials, at most `2**52`.
        p
            The probability that one succeeds.
        size, mesh, placements, like, at
            The shape of the draw and where it goes: see `Generator`.

        Examples
        --------
        >>> rng = spmd.random.Generator(0)
        >>> spmd.print(rng.binomial(10, 0.5, size=4))
        [7 7 6 3]
        """
        trials = as_parameter(n, INT64)
        check(trials >= 0, "n < 0")
        check(trials <= _LARGEST_COUNT, "n value too large: the limit is 2**52")
        return self._counts(discrete.binomial, size, (trials, as_probability(p)), (mesh, placements, like, at))
