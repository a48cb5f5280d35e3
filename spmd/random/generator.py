"""The generator, with a method for each distribution."""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.lineage import MANY_SAMPLES
from ..core.mesh import group_of
from ..core.operands import as_operand, block_of, lineage_of, token_of
from ..core.types import Operand
from ..engine.specs import operation
from ..kernels.backend.devices import backend_for, backend_of
from ..kernels.backend.formats import checked_dtype, loaded_as
from ..kernels.backend.shapes import ceil_div
from ..kernels.loops.casts import cast, contiguous
from ..kernels.loops.mapping import run_map
from ..kernels.random import discrete, samplers
from ..kernels.random.in_kernel import offer_to_cupy
from ..kernels.random.philox import Key
from ..kernels.random.samplers import Sampler
from ..kernels.reduce.running_sums import exact_cumsum
from ..ops.creation import checked_shape
from ..ops.indexing import take
from .stream import THREADS_PER_BLOCK, Stream, own_stream
from .targets import Target

_INT64, _UINT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.float64)
# Up to here a double holds every value that a count can take.
_LARGEST_COUNT = 2**52


def _float_dtype(dtype: Any) -> np.dtype:
    if np.dtype(dtype) not in (np.float32, np.float64):
        raise TypeError(f"Unsupported dtype {np.dtype(dtype)!r} for a random draw: use float32 or float64")
    return np.dtype(dtype)


def _parameter(value: Any, dtype: np.dtype) -> Operand:
    return (
        dtype.type(value) if type(value) in (int, float, bool) else as_operand(value).astype(dtype, casting="same_kind")
    )


def _check(holds: Any, message: str, error: type[Exception] = ValueError) -> None:
    if not (holds if isinstance(holds, bool | np.bool_) else holds.all()):
        raise error(message)


def _probability(p: Any) -> Operand:
    p = _parameter(p, _FLOAT64)
    _check((p >= 0) & (p <= 1), "p < 0, p > 1 or p is NaN")
    return p


def _wrapped(value: Operand) -> Operand:
    return np.uint64(value % (1 << 64)) if type(value) in (int, bool) else value.astype(_UINT64)


class Generator(Stream):
    """A Philox stream. All ranks make it with the same `seed`, and make the same draws from it.

    A draw takes NumPy's arguments, plus `mesh=` and `placements=`, or `like=` for another array's layout, or
    `at=` for chosen rows of the whole draw as a plain array. With none of these and no size, it gives a scalar.
    """

    def _key_for(self, target: Target, per_call: int, grid: int = 0) -> Key:
        if target.layout:
            group_of(target.mesh).vouch_for(
                "a random draw with seed, grid and position", self._seed, self._grid, self._position
            )
        return self._advance(ceil_div(target.size, per_call), grid)

    def _sample(self, sampler: Sampler, size: Any, p: Operand, q: Operand, where: dict[str, Any]) -> Any:
        target = Target(self._owner, size, (p, q), **where)
        parameters = target.blocks()
        key = self._key_for(target, sampler.per_call)
        return target.result(target.by_call(sampler, key, *parameters))

    def _continuous(
        self, name: str, size: Any, dtype: np.dtype, scale: Any, where: dict[str, Any], order: str = "C"
    ) -> Any:
        if order == "C" and all(isinstance(each, np.generic) for each in scale):
            sampler = samplers.continuous(name, dtype, bool(scale))
            p, q = scale or [dtype.type(0)] * 2
            return self._sample(sampler, size, p, q, where)
        if order not in ("C", "strided"):
            raise ValueError(f'order must be "C" or "strided", not {order!r}')
        if order == "strided" and dtype != np.float32:
            raise TypeError('order="strided" is a float32 stream: pass dtype=np.float32')
        target = Target(self._owner, size, scale, **where)
        parameters = target.blocks()
        if order == "strided":
            key = self._key_for(target, 4, min(max(ceil_div(target.size, THREADS_PER_BLOCK), 1), self._grid))
            block = target.by_call(None, key)
        else:
            sampler, unused = samplers.continuous(name, dtype, False), dtype.type(0)
            key = self._key_for(target, sampler.per_call)
            block = target.by_call(sampler, key, unused, unused)
        if scale:
            run_map(samplers.scaled, [block], [block, *parameters], in_place=True)
        return target.result(block)

    def _standard(self, name: str, size: Any, dtype: Any, out: Any, where: dict[str, Any], order: str = "C") -> Any:
        dtype = _float_dtype(dtype)
        if out is None:
            return self._continuous(name, size, dtype, (), where, order)
        if (
            not isinstance(out, backend_for(self._owner.device).xp.ndarray if self._owner else ShardedArray)
            or out.dtype != dtype
        ):
            raise TypeError(f"out must be a {'plain' if self._owner else 'sharded'} array of dtype {dtype}")
        if size is not None and checked_shape(size) != out.shape:
            raise ValueError(f"size {size} must match out's shape {out.shape}")
        out[...] = self._continuous(name, out.shape, dtype, (), where if self._owner else {**where, "like": out}, order)
        return out

    @operation(guarantee="device", moves="none")
    def random(
        self, size: Any = None, dtype: Any = np.float64, out: Any = None, *, order: str = "C", **where: Any
    ) -> Any:
        """Uniform in [0, 1). `order="strided"` gives the float32 stream of PyTorch's and Paddle's CUDA kernels."""
        return self._standard("uniform", size, dtype, out, where, order)

    @operation(guarantee="device", moves="none")
    def standard_normal(self, size: Any = None, dtype: Any = np.float64, out: Any = None, **where: Any) -> Any:
        return self._standard("normal", size, dtype, out, where)

    @operation(guarantee="device", moves="none")
    def standard_exponential(self, size: Any = None, dtype: Any = np.float64, *, out: Any = None, **where: Any) -> Any:
        return self._standard("exponential", size, dtype, out, where)

    @operation(guarantee="device", moves="none")
    def uniform(
        self,
        low: Any = 0.0,
        high: Any = 1.0,
        size: Any = None,
        dtype: Any = np.float64,
        *,
        order: str = "C",
        **where: Any,
    ) -> Any:
        """`low + (high - low) * random()`, each step rounded to `dtype`."""
        dtype = _float_dtype(dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            low = _parameter(low, dtype)
            span = _parameter(high, dtype) - low
        _check(abs(span) < np.inf, "high - low range exceeds valid bounds", OverflowError)
        _check(span >= 0, "high - low < 0")
        return self._continuous("uniform", size, dtype, (low, span), where, order)

    def _scaled(self, name: str, loc: Any, scale: Any, size: Any, dtype: Any, where: dict[str, Any]) -> Any:
        dtype = _float_dtype(dtype)
        loc, scale = _parameter(loc, dtype), _parameter(scale, dtype)
        _check(~(scale < 0), "scale < 0")
        return self._continuous(name, size, dtype, (loc, scale), where)

    @operation(guarantee="device", moves="none")
    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64, **where: Any) -> Any:
        """`loc + scale * standard_normal()`, each step rounded to `dtype`."""
        return self._scaled("normal", loc, scale, size, dtype, where)

    @operation(guarantee="device", moves="none")
    def exponential(self, scale: Any = 1.0, size: Any = None, dtype: Any = np.float64, **where: Any) -> Any:
        return self._scaled("exponential", 0, scale, size, dtype, where)

    @operation(guarantee="device", moves="none")
    def integers(
        self, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: bool = False, **where: Any
    ) -> Any:
        """Unbiased for any range. The values do not depend on `dtype`."""
        dtype = checked_dtype(dtype)
        if dtype.kind not in "biu":
            raise TypeError(f"Unsupported dtype {dtype!r} for integers")
        ends = (as_operand(end) for end in ((0, low) if high is None else (low, high)))
        low, high = (
            int(end)
            if not getattr(end, "ndim", 0) and type(end) is not ShardedArray
            else end
            if end.dtype.kind in "iu"
            else end.astype(_INT64)
            for end in ends
        )
        least, most = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
        _check(low >= least, f"low is out of bounds for {dtype}")
        _check(high <= most + (not endpoint), f"high is out of bounds for {dtype}")
        if size is None or 0 not in checked_shape(size):
            _check(low <= high if endpoint else low < high, "low > high" if endpoint else "low >= high")
        with np.errstate(over="ignore"):
            span = _wrapped(high) - _wrapped(low) + np.uint64(endpoint)
        return self._sample(
            samplers.integers(dtype, isinstance(span, np.generic) and 0 < int(span) < 1 << 32),
            size,
            _wrapped(low),
            span,
            where,
        )

    @operation(guarantee="device", moves="none")
    def bernoulli(self, p: Any = 0.5, size: Any = None, **where: Any) -> Any:
        """`random() < p`."""
        return self._sample(samplers.BERNOULLI, size, _probability(p), np.float64(0), where)

    def _counts(self, element: Callable[..., int], size: Any, parameters: tuple, where: dict[str, Any]) -> Any:
        target = Target(self._owner, size, parameters, **where)
        blocks = target.blocks()
        return target.result(target.by_element(element, _INT64, self._key_for(target, 1), *blocks))

    @operation(guarantee="device", moves="none")
    def poisson(self, lam: Any = 1.0, size: Any = None, **where: Any) -> Any:
        lam = _parameter(lam, _FLOAT64)
        _check(lam >= 0, "lam < 0 or lam is NaN")
        _check(lam <= _LARGEST_COUNT, "lam value too large: the limit is 2**52")
        return self._counts(discrete.poisson, size, (lam,), where)

    @operation(guarantee="device", moves="none")
    def binomial(self, n: Any, p: Any, size: Any = None, **where: Any) -> Any:
        n = _parameter(n, _INT64)
        _check(n >= 0, "n < 0")
        _check(n <= _LARGEST_COUNT, "n value too large: the limit is 2**52")
        return self._counts(discrete.binomial, size, (n, _probability(p)), where)

    def _shuffled(self, length: int, size: Any, where: dict[str, Any]) -> Any:
        """The first elements of a permutation."""
        target = Target(self._owner, size, (), **where)
        target.depend_on(length)
        if target.size > length:
            raise ValueError("Cannot take a larger sample than population when replace is False")
        key = self._key_for(target, max(target.size, 1))
        in_bulk = not target.backend.is_gpu and target.size >= 4096
        block = target.by_element(discrete.scrambled if in_bulk else discrete.permuted, _INT64, key, np.int64(length))
        if in_bulk:
            discrete.walk_into_range(key, block, length)
        return target.result(block)

    def _from_population(self, population: Any, axis: int, pick: Callable[[int, dict], Any], where: dict) -> Any:
        """`pick(length, where)` draws positions in an array, or in a range of integers."""
        population = as_operand(population)
        if not np.ndim(population):
            return pick(operator.index(population), where)
        if type(population) is ShardedArray and not where and not self._owner:
            where = {"mesh": population.mesh}
        positions = pick(population.shape[np.lib.array_utils.normalize_axis_index(axis, population.ndim)], where)
        if type(positions) is ShardedArray:
            return take(population, positions, axis)
        if type(population) is ShardedArray:
            raise TypeError("positions that are one rank's own cannot pick from a sharded array")
        return backend_of(positions).adopt(population).take(positions, axis)

    @operation(guarantee="device", moves="routing")
    def permutation(self, x: Any, axis: int = 0, **where: Any) -> Any:
        """A shuffled `arange(x)`, or a copy of an array shuffled along `axis`."""
        return self._from_population(
            x, axis, lambda length, where: self._shuffled(max(length, 0), max(length, 0), where), where
        )

    @operation(guarantee="device", moves="routing", waits=True)
    def shuffle(self, x: Any, axis: int = 0) -> None:
        if type(x) is not ShardedArray and not self._owner:
            raise TypeError("shuffle needs a sharded array, or a per-rank stream: use `permutation` instead")
        x[...] = self.permutation(x, axis)

    def _weighted(self, length: int, p: Any, size: Any, where: dict[str, Any]) -> Any:
        """The first position at which the exact running sum of `p`, over its total, exceeds `random()`."""
        tolerance = np.sqrt(np.finfo(p.dtype if getattr(p, "dtype", _INT64).kind == "f" else _FLOAT64).eps)
        p = as_operand(p).astype(_FLOAT64)
        if p.shape != (length,):
            raise ValueError(f"a and p must have the same size, and p one axis: got {length} and shape {p.shape}")
        _check(p >= 0, "Probabilities contain NaN or are not non-negative")
        sums = p.cumsum() if type(p) is ShardedArray else exact_cumsum(p, 0, _FLOAT64)
        _check(abs(sums[-1] - 1) <= tolerance, "Probabilities do not sum to 1")
        sums = sums / sums[-1]
        if type(p) is ShardedArray:
            unit = self.random(size, **(where or {"mesh": p.mesh}))
            found: Any = np.zeros_like(unit, _INT64)
            for step in (1 << level for level in reversed(range((length - 1).bit_length()))):
                found += step * (take(sums, found + (step - 1), mode="clip") <= unit)
            return found
        target, sampler = Target(self._owner, size, (), **where), samplers.continuous("uniform", _FLOAT64, False)
        unit = target.by_call(sampler, self._key_for(target, 2), *[np.float64(0)] * 2)
        xp = target.backend.xp
        target.depend_on(token_of(p, MANY_SAMPLES))
        return target.result(xp.asarray(xp.searchsorted(target.backend.adopt(sums), unit, "right")))

    @operation(guarantee="device", moves="routing", waits=True)
    def choice(self, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, **where: Any) -> Any:
        def pick(length: int, where: dict[str, Any]) -> Any:
            if length <= 0 and (size is None or 0 not in checked_shape(size)):
                raise ValueError("a must be a positive integer or an array with elements, unless no samples are taken")
            if p is not None and not replace:
                raise TypeError(
                    "a weighted choice without replacement is not supported: draw keys with "
                    "`rng.exponential(size=len(p)).gather() / p`, and take `np.argsort(keys, kind='stable')[:size]`"
                )
            if p is not None:
                return self._weighted(length, p, size, where)
            return self.integers(length, size=size, **where) if replace else self._shuffled(length, size, where)

        return self._from_population(a, axis, pick, where)

    @operation(guarantee="device", moves="none")
    def dropout(self, x: Any, p: float, return_mask: bool = False) -> Any:
        """Zero where `random(dtype=np.float32) < p`, and `x * (1 / (1 - p))` elsewhere. The mask is True there."""
        x, p = as_operand(x), float(_probability(p))
        if (type(x) is ShardedArray) == bool(self._owner) or getattr(x, "dtype", _INT64).kind != "f":
            raise TypeError(f"dropout needs a {'plain' if self._owner else 'sharded'} array of floats")
        target = Target(self._owner, x.shape, (), like=None if self._owner else x)
        dtype, key = loaded_as(x.dtype), self._key_for(target, 4)
        block = contiguous(target.backend.adopt(x) if self._owner else block_of(x), dtype)
        target.depend_on(0 if self._owner else lineage_of(x), token_of(p))
        sampler, scale = samplers.dropout(dtype), dtype.type(1 / (1 - p) if p < 1 else 0)
        block = target.by_call(sampler, key, dtype.type(p), scale, x=block)
        result = target.result(block if dtype == x.dtype else cast(block, x.dtype))
        if not return_mask:
            return result
        sampler = samplers.DROPOUT_MASK
        return result, target.result(target.by_call(sampler, key, *[np.float32(p)] * 2))

    @operation(guarantee="device", moves="none")
    def key(self, size: Any) -> Key:
        """For `uniform_at` and its relatives, with indices below `size`. It moves on as a float64 draw would."""
        offer_to_cupy()
        return self._advance(ceil_div(prod(checked_shape(size)), 2))

    @operation(guarantee="device", moves="none")
    def spawn(self, n_children: int) -> list[Generator]:
        """Independent generators, whose seeds are this one's next 64-bit words."""
        seeds = self.integers(1 << 64, size=n_children, dtype=_UINT64, at=np.arange(n_children))
        children = [Generator(seed, self._grid) for seed in seeds]
        return [own_stream(child, self._owner) for child in children] if self._owner else children
