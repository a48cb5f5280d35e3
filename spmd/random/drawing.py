"""What all draws share: their registration, the checks of their parameters, and the call of a sampler."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ..core.mesh import group_of
from ..core.operands import as_operand
from ..core.types import ArrayLike, ShapeLike
from ..engine.specs import operation
from ..kernels.backend.shapes import ceil_div
from ..kernels.random.philox import Key
from ..kernels.random.samplers import Sampler
from .stream import Stream
from .targets import Drawn, Numbers, Target, Where

INT64, UINT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.uint64), np.dtype(np.float64)


#: `as_operand`, for code that tells the kinds of operand apart by itself.
as_numbers: Callable[[ArrayLike], Numbers] = as_operand


def draw[**Parameters, Result](method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorator for a draw that sends nothing. Errors and baselines name `Generator`, not a base class."""
    method.__qualname__ = f"Generator.{method.__name__}"
    return operation(guarantee="device", moves="none")(method)


def as_parameter(value: ArrayLike, dtype: np.dtype) -> Numbers:
    if type(value) in (int, float, bool):
        return dtype.type(value)
    return as_numbers(value).astype(dtype, casting="same_kind")


def check(holds: Numbers, message: str, error: type[Exception] = ValueError) -> None:
    if not (holds if isinstance(holds, bool | np.bool_) else holds.all()):
        raise error(message)


def as_probability(p: ArrayLike) -> Numbers:
    chance = as_parameter(p, FLOAT64)
    check((chance >= 0) & (chance <= 1), "p < 0, p > 1 or p is NaN")
    return chance


class Drawing(Stream):
    def _key_for(self, target: Target, per_call: int, grid: int = 0) -> Key:
        if target.layout:
            group_of(target.mesh).vouch_for(
                "a random draw with seed, grid and position", self._seed, self._grid, self._position
            )
        return self._advance(ceil_div(target.size, per_call), grid)

    def _sample(self, sampler: Sampler, size: ShapeLike | None, p: Numbers, q: Numbers, where: Where) -> Drawn:
        target = Target(self._owner, size, (p, q), where)
        parameters = target.blocks()
        key = self._key_for(target, sampler.per_call)
        return target.result(target.by_call(sampler, key, *parameters))
