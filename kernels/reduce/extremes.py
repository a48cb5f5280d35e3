"""Maxima and minima of floats, as the largest of integer keys that have the floats' order.

NaN has the largest key and -0 comes below +0. For a minimum the order is reversed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from ..backend.devices import Array, backend_of
from ..backend.formats import format_of, loaded_as
from ..backend.memo import Memo
from ..backend.shapes import Axes, kept_shape
from ..compiler.intrinsics import Number, Pointer, bits_of, float_from
from ..loops.fold import Finish, Fold, State
from ..loops.plans import plan_fold
from ..loops.states import finished, fold_states
from .reducer import Reducer, Tally


def _bottom(keys: np.dtype) -> Number:
    # The least integer has no literal in C; no number has its key or the next one.
    return keys.type(np.iinfo(keys).min + 1)


@cache
def ordering(dtype: np.dtype, largest: bool, skips_nan: bool = False) -> tuple[Callable[..., Number], ...]:
    """Functions from a float to its key, and back. A NaN that is to be skipped has the least key."""
    integer = format_of(dtype).key_dtype.type
    top, sign_shift = integer(np.iinfo(integer).max), integer(8 * dtype.itemsize - 1)
    reverse, nan_key = integer(0 if largest else -1), _bottom(format_of(dtype).key_dtype) if skips_nan else top

    def key_of(value: Number) -> Number:
        bits = bits_of(value)
        return nan_key if value != value else integer(bits ^ ((bits >> sign_shift) & top) ^ reverse)

    def value_of(key: Number) -> Number:
        # Both ends give a NaN, in both directions.
        bits = integer(key ^ reverse)
        return float_from(integer(bits ^ ((bits >> sign_shift) & top)))

    return key_of, value_of


@cache
def _largest_key(dtype: np.dtype, key_of: Callable[[Number], Number]) -> Fold:
    bottom = _bottom(format_of(dtype).key_dtype)

    def start() -> State:
        return bottom, bottom, bottom, bottom, bottom

    def step(state: State, a: Number, b: Number, position: int) -> State:
        return max(state[0], key_of(a)), bottom, bottom, bottom, bottom

    def merge(a: State, b: State) -> State:
        return max(a[0], b[0]), bottom, bottom, bottom, bottom

    return Fold((dtype,), format_of(dtype).key_dtype, 1, start, step, merge)


@cache
def _writing(dtype: np.dtype, value_of: Callable[[Number], Number]) -> Finish:
    def write(state: State, out: Pointer, index: int, divisor: int, divisors: Pointer) -> bool:
        out[index] = value_of(state[0])
        return False

    return Finish(dtype, write)


class Extreme(Reducer):
    """The `largest` or the smallest float over `axes`."""

    merge = np.maximum

    def __init__(self, dtype: np.dtype, axes: Axes, largest: bool, skips_nan: bool = False) -> None:
        self.dtype, self.axes = dtype, axes
        loaded = loaded_as(dtype)
        key_of, value_of = ordering(loaded, largest, skips_nan)
        self.fold, self.to_values = _largest_key(loaded, key_of), _writing(loaded, value_of)
        self.full_bytes = self.usual_bytes = loaded.itemsize
        self._plans = Memo(partial(plan_fold, self.fold, self.to_values, axes))

    def reduce(self, *operands: Array) -> Array:
        (array,) = operands
        own = array.shape, array.strides, array.dtype
        if (plan := self._plans[type(array), own, own]) is None:
            return self.shaped(self.finish(self.absorb([array], full=True)), kept_shape(array.shape, self.axes))
        out = plan.xp.empty(plan.shape, self.to_values.dtype)
        plan.run(out, array, array, plan.tiling, 1, out)
        return out.astype(self.dtype, copy=False)

    def absorb(self, operands: Sequence[Array], full: bool) -> Tally:
        return Tally(fold_states(self.fold, operands, self.axes).reshape(-1, 1))

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return finished(self.fold, self.to_values, tally.words.T[None])

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        return values.astype(self.dtype, copy=False).reshape(shape)


@cache
def first_extreme(dtype: np.dtype, largest: bool, wide: bool) -> Fold:
    """The state is the best key and the least position that has it. Both zeros have one key."""
    integer = np.int64 if wide else format_of(dtype).key_dtype.type
    key_of, bottom, zero = ordering(dtype, largest)[0], _bottom(np.dtype(integer)), dtype.type(0)

    def start() -> State:
        return bottom, bottom, bottom, bottom, bottom

    def merge(a: State, b: State) -> State:
        better = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return max(a[0], b[0]), b[1] if better else a[1], bottom, bottom, bottom

    def step(state: State, a: Number, b: Number, position: int) -> State:
        return merge(state, (integer(key_of(a + zero)), integer(position), bottom, bottom, bottom))

    return Fold((dtype,), np.dtype(integer), 2, start, step, merge)


def arg_extreme(array: Array, axis: int, largest: bool) -> Array:
    """NumPy's `argmax` or `argmin` of real values, along an axis that is not empty."""
    backend = backend_of(array)
    # NumPy is at its best along contiguous rows, and copies otherwise. CuPy takes subnormals for zero.
    if array.dtype.kind != "f" or (not backend.is_gpu and axis == array.ndim - 1 and array.flags.c_contiguous):
        return backend.xp.asarray((array.argmax if largest else array.argmin)(axis))
    fold = first_extreme(loaded_as(array.dtype), largest, array.shape[axis] >= 1 << 31)
    positions = fold_states(fold, [array], (axis,), whole_depth=True)[1]
    return positions.astype(np.int64).reshape(kept_shape(array.shape, (axis,)))
