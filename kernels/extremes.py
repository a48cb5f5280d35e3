"""Maxima and minima of floats, as the largest of integer keys that have the floats' order.

NaN has the largest key and -0 comes below +0. For a minimum the order is reversed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from math import prod
from typing import Any

import numpy as np

from . import gpu_loops
from .devices import Array, module_of, on_gpu
from .fold import Finish, Fold
from .intrinsics import BLOCK, Number, Pointer, bits_of, float_from
from .operands import Axes, by_outputs, kept_shape, readable_pieces, run_fold, tiled_for_gpu
from .reducer import Reducer, Tally
from .terms import loaded_as
from .tiling import Tiling

_FEW_OUTPUTS = 64


def key_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}")


@cache
def ordering(dtype: np.dtype, largest: bool) -> tuple[Callable[[Number], Number], Callable[[Number], Number]]:
    """Functions from a float to its key, and back."""
    integer = key_dtype(dtype).type
    top, sign_shift = integer(np.iinfo(integer).max), integer(8 * dtype.itemsize - 1)
    reverse = integer(0 if largest else -1)

    def key_of(value: Number) -> Number:
        bits = bits_of(value)
        return top if value != value else integer(bits ^ ((bits >> sign_shift) & top) ^ reverse)

    def value_of(key: Number) -> Number:
        # The top key gives a NaN in both directions.
        bits = integer(key ^ reverse)
        return float_from(integer(bits ^ ((bits >> sign_shift) & top)))

    return key_of, value_of


def _unchanged(key: Number) -> Number:
    return key


@cache
def _largest_key(dtype: np.dtype, key_of: Callable[[Number], Number]) -> Fold:
    integer = key_dtype(dtype).type
    # The least integer has no literal in C; no number has its key or the next one.
    bottom = integer(np.iinfo(integer).min + 1)

    def start() -> Any:
        return bottom, bottom, bottom, bottom, bottom

    def step(state: Any, a: Number, b: Number, position: int) -> Any:
        return max(state[0], key_of(a)), bottom, bottom, bottom, bottom

    def merge(a: Any, b: Any) -> Any:
        return max(a[0], b[0]), bottom, bottom, bottom, bottom

    return Fold((dtype,), key_dtype(dtype), 1, start, step, merge)


@cache
def _writing(dtype: np.dtype, convert: Callable[[Number], Number]) -> Finish:
    def write(state: Any, out: Pointer, index: int, divisor: int, divisors: Pointer) -> bool:
        out[index] = convert(state[0])
        return False

    return Finish(dtype, write)


class Extreme(Reducer):
    """The `largest` or the smallest float over `axes`."""

    merge = np.maximum

    def __init__(self, dtype: np.dtype, axes: Axes, largest: bool) -> None:
        self.dtype, self.axes = dtype, axes
        loaded = loaded_as(dtype)
        keys = key_dtype(loaded)
        key_of, value_of = ordering(loaded, largest)
        self._from_values, self._from_keys = _largest_key(loaded, key_of), _largest_key(keys, _unchanged)
        self._to_values, self._to_keys = _writing(loaded, value_of), _writing(keys, _unchanged)
        self.full_bytes = self.usual_bytes = keys.itemsize

    def _run(self, finish: Finish, out: Array, operands: Sequence[Array], loops: Tiling) -> None:
        fold = self._from_values
        if on_gpu(out) and (tiling := tiled_for_gpu(loops, BLOCK, True)).chunks > 1:
            keys = module_of(out).empty((tiling.chunks, out.size), self._to_keys.dtype)
            gpu_loops.fold_kernel(fold, self._to_keys).gpu(tiling.blocks, keys, *operands, *operands, tiling, 1, keys)
            fold, operands, loops = self._from_keys, [keys], _down_columns(*keys.shape)
        run_fold(fold, finish, out, operands, loops)

    def _fold(self, array: Array, finish: Finish) -> Array:
        out = module_of(array).empty(kept_shape(array.shape, self.axes), finish.dtype)
        return by_outputs(self._from_values, [array], self.axes, out, lambda *part: self._run(finish, *part[:3]))

    def reduce(self, *operands: Array) -> Array:
        shape = kept_shape(operands[0].shape, self.axes)
        if prod(shape) <= _FEW_OUTPUTS:
            return self.shaped(self.finish(self.absorb(*operands, full=True)), shape)
        return self.shaped(self._fold(operands[0], self._to_values), shape)

    def absorb(self, *operands: Array, full: bool) -> Tally:
        array, xp, keys = operands[0], module_of(operands[0]), self._to_keys.dtype
        outputs = prod(kept_shape(array.shape, self.axes))
        if array.size and outputs > _FEW_OUTPUTS:
            return Tally(self._fold(array, self._to_keys).reshape(-1, 1))
        best = None
        for _, pieces, loops in readable_pieces(self._from_values, operands, self.axes, self.axes):
            found = xp.empty((outputs, 1), keys)
            self._run(self._to_keys, found, pieces, loops)
            best = found if best is None else xp.maximum(best, found)
        return Tally(xp.full((outputs, 1), np.iinfo(keys).min, keys) if best is None else best)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        out = module_of(tally.words).empty(len(tally.words), self._to_values.dtype)
        if out.size:
            run_fold(self._from_keys, self._to_values, out, [tally.words], _down_columns(1, out.size))
        return out

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        return values.astype(self.dtype, copy=False).reshape(shape)


def _down_columns(rows: int, columns: int) -> Tiling:
    return Tiling(1, rows, columns, 0, columns, 1, 0, columns, 1)
