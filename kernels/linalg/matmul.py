"""Correctly rounded matrix products on BLAS.

An estimate in doubles with a rigorous error bound decides nearly every entry. Where it leaves many open, more
slices sharpen it; the rest are exact dot products. Both operands are given as rows: (batch, rows, depth).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, is_same_view, module_of, on_gpu
from ..backend.formats import FLOAT32, FLOAT64, loaded_as
from ..loops.casts import as_loop_array, cast
from ..loops.operands import loops_for, run_fold
from ..loops.states import Combine, finished, storing
from ..loops.tiling import slabs
from ..reduce.reducer import Tally
from ..reduce.rounding import Division, cascade_finish
from ..reduce.sums import ExactSum
from ..reduce.terms import elements, products
from .blas import blas_product
from .ozaki import Sliced
from .panels import panel_states

#: How many slices to try in turn.
_LEVELS = (0, 1, 2, 4)
_MOST_EXACT_SLICES = 6
_LONG_PANEL = 4096
# With so few rows or columns, or so little depth, slicing doubles costs a CPU as much as BLAS saves.
_THIN_SIDE, _SHALLOW = 192, 128
# Values with few bits need no slices, so BLAS is quicker for them down to here.
_VERY_THIN_SIDE = 64


class _Tuning(NamedTuple):
    #: Entries of the result, and elements of both operands, that are worked on at once.
    entries: int
    elements: int
    #: A panel is this long divided by the square root of the depth. A shorter one has a smaller error bound.
    panel: int
    #: What an exact dot product costs, in entries of a product on BLAS.
    redo_cost: int
    #: Tiles are so many times smaller where operands are sliced from the start.
    sliced_shrinkage: int
    #: Whether doubles too are copied before use, which brings them into the cache.
    always_copies: bool


_ON_CPU = _Tuning(1 << 18, 1 << 19, 1 << 15, redo_cost=32, sliced_shrinkage=1, always_copies=True)
_ON_GPU = _Tuning(1 << 24, 1 << 26, 1 << 15, redo_cost=200, sliced_shrinkage=4, always_copies=False)


def _tuning(array: Array) -> _Tuning:
    return _ON_GPU if on_gpu(array) else _ON_CPU


def _products_at(level: int) -> int:
    return (level + 1) * (level + 2) // 2


def _panels(a: Array, b: Array, panel: int, products: int) -> Iterator[tuple[Sliced, Sliced]]:
    """Stretches of the depth as doubles with axes (panels, batch, rows, panel)."""
    tuning, (batch, rows, depth), columns = _tuning(a), a.shape, b.shape[1]
    fitting = (
        tuning.elements // (batch * (rows + columns) * panel),
        4 * tuning.entries // (batch * rows * columns * products),
    )
    step, start, same = max(min(fitting), 1) * panel, 0, is_same_view(a, b)

    def stretch(operand: Array) -> Sliced:
        part = operand[..., start:stop]
        values = part.astype(FLOAT64) if tuning.always_copies else as_loop_array(part, FLOAT64)
        return Sliced(values.reshape(batch, operand.shape[1], -1, min(panel, stop - start)).transpose(2, 0, 1, 3))

    while start < depth:
        stop = min(start + step, depth - (depth - start) % panel) if depth - start >= panel else depth
        left = stretch(a)
        yield left, left if same else stretch(b)
        start = stop


def _stacked_products(pairs: list[tuple[Array, Array]]) -> Array:
    """Axes (terms, entries)."""
    (panels, batch, rows, _), xp = pairs[0][0].shape, module_of(pairs[0][0])
    stack = xp.empty((len(pairs), panels, batch, rows, pairs[0][1].shape[2]))
    for (left, right), out in zip(pairs, stack):
        blas_product(left, right.swapaxes(2, 3), out=out)
    return stack.reshape(len(pairs) * panels, -1)


def _estimate(a: Array, b: Array, level: int, panel: int) -> Array:
    """A cascade for each entry. Only the products with a rest, some `2^(-23 level)` of the whole, have errors."""
    xp, fold = module_of(a), elements(FLOAT64).fold
    entries = len(a) * a.shape[1] * b.shape[1]
    states, left_norms, right_norms = None, [], []
    for left, right in _panels(a, b, panel, _products_at(level)):
        left, right = left.cut(level), right.cut(level)
        pairs, inexact = [], []
        for index, left_slice in enumerate(left.slices):
            taken = min(level - index, len(right.slices))
            pairs += [(left_slice, right_slice) for right_slice in right.slices[:taken]]
            if taken < len(right.slices) or not right.is_exhausted:
                inexact.append((left_slice, left.slice_norm(index), taken))
        if not left.is_exhausted:
            inexact.append((left.rests[-1], left.rest_norms[-1], 0))
        for part, norms, taken in inexact:
            pairs.append((part, right.rests[taken]))
            left_norms.append(norms)
            right_norms.append(right.rest_norms[taken])
        stack = _stacked_products(pairs)
        loops, finish = loops_for(fold, [stack], (0,)), storing(fold, merging=states is not None)
        assert loops
        states = xp.empty((3, entries)) if states is None else states
        run_fold(fold, finish, states, [stack], loops, entries)
    if states is None:
        return xp.zeros((3, entries))
    if left_norms:
        # In any order, a dot product of length n errs by at most about n 2^-53 times the product of the norms.
        scaled = xp.concatenate(left_norms).transpose(1, 2, 0) * (min(panel, a.shape[2]) * 2.0**-54 * 1.01)
        # A cascade stands for twice its `lost`, hence 2^-54.
        states[0] += blas_product(scaled, xp.concatenate(right_norms).swapaxes(0, 1)).reshape(-1)
    return states


def _pattern_product(a: Array, b: Array, pattern: Callable[[Array], Array]) -> Array:
    """The flat float32 product of `pattern` of each operand."""
    total = None
    step = max(_tuning(a).elements // (len(a) * (a.shape[1] + b.shape[1])), 256)
    for start in range(0, max(a.shape[2], 1), step):
        left, right = (pattern(operand[..., start : start + step]).astype(FLOAT32) for operand in (a, b))
        part = blas_product(left, right.swapaxes(1, 2)).reshape(-1)
        total = part if total is None else total + part
    return total


def _is_nonzero(values: Array) -> Array:
    return cast(values, np.dtype(bool))


def _sign_or_special(values: Array) -> Array:
    xp = module_of(values)
    return xp.where(xp.isfinite(values), xp.copysign(_is_nonzero(values), values), values)


def _gathered(operand: Array, batches: Array, rows: Array) -> Array:
    if len(operand) == 1 and abs(operand.strides[2]) > abs(operand.strides[1]):
        # One pass over memory, not one for each row.
        return operand[0].T.take(rows, axis=1).T
    return operand[batches, rows]


def _needs_no_slices(a: Array, b: Array) -> bool:
    """A guess from one row of each. A rank may choose for itself, since all estimates give cascades."""
    if min(*a.shape[1:], b.shape[1]) <= _VERY_THIN_SIDE:
        return False
    rows = (each[0, each.shape[1] // 2, :_THIN_SIDE] for each in (a, b))
    return all((row.astype(FLOAT32) == row).all() for row in rows)


class _Tiles:
    """Works off the tiles of one product, each from the level that the one before it needed."""

    def __init__(self, dtype: np.dtype, depth: int, combine: Combine, tuning: _Tuning, side: int) -> None:
        self._dtype, self._depth, self._combine, self._tuning = dtype, depth, combine, tuning
        self._dots = ExactSum(products(dtype), dtype, (1,))
        self._decide = partial(finished, elements(FLOAT64).fold, cascade_finish(dtype, False, Division.NONE))
        #: Whether the first estimate may come from `panels.py` in place of BLAS.
        self._tries_panels = tuning is _ON_CPU and dtype == FLOAT64 and (side <= _THIN_SIDE or depth <= _SHALLOW)
        if dtype != FLOAT64:
            self.level = 0
        elif tuning is _ON_CPU and depth <= 1 << 13:
            self.level = 1
        else:
            self.level = 2

    def _panel(self) -> int:
        if self.level == (1 if self._dtype == FLOAT64 else 0):
            panel = self._tuning.panel // isqrt(self._depth) // (2 if self.level else 1)
            return 1 << (min(max(panel, 64), self._tuning.panel // (128 if self.level else 32)).bit_length() - 1)
        # Where terms cancel, they must do so within a panel, or the cascade that adds the panels has too few bits.
        return _LONG_PANEL if self.level > 2 or self._dtype != FLOAT64 or self._tuning is _ON_GPU else _LONG_PANEL // 4

    def _are_many(self, undecided: Array, out: Array) -> bool:
        """Whether their exact dot products would cost more than another estimate."""
        redone = len(undecided) * self._tuning.redo_cost
        return redone > len(out) * _products_at(self.level + 1) and redone * self._depth > self._tuning.elements

    def _decided(self, a: Array, b: Array) -> tuple[Array, Array]:
        """The entries, and the indices of those that are still open."""
        xp = module_of(a)
        states = None
        if self._tries_panels and not _needs_no_slices(a, b):
            states = panel_states(a, b.swapaxes(1, 2), FLOAT64)
        if states is None:
            states = _estimate(a, b, self.level, self._panel())
        out = self._combine(states, self._decide)
        undecided = xp.flatnonzero(xp.isnan(out))
        if not self._are_many(undecided, out):
            return out, undecided
        if xp.count_nonzero(states[1] == 0) * self._tuning.redo_cost > len(out):
            # Rows and columns that never meet have a sum of exactly zero, whatever their norms.
            states[0][_pattern_product(a, b, _is_nonzero) == 0] = 0
            states[0][xp.isnan(states[1])] = np.nan
        out = self._combine(states, self._decide)
        is_open = xp.isnan(out)
        if self._combine(~xp.isfinite(states[1]).all(keepdims=True), lambda parts: parts.any(axis=0))[0]:
            # Where a term is Inf or NaN, the finite terms count only by their signs.
            special = self._combine(_pattern_product(a, b, _sign_or_special), lambda parts: parts.sum(axis=0))
            out, is_open = xp.where(xp.isfinite(special), out, special), is_open & xp.isfinite(special)
        return out, xp.flatnonzero(is_open)

    def product(self, a: Array, b: Array) -> Array:
        out, undecided = self._decided(a, b)
        while self._are_many(undecided, out) and self.level < _LEVELS[-1]:
            # Panels are sharper than one slice, but not than two.
            self.level = 2 if self._tries_panels else _LEVELS[_LEVELS.index(self.level) + 1]
            self._tries_panels = False
            out, undecided = self._decided(a, b)
        xp, shape = module_of(a), (len(a), a.shape[1], b.shape[1])
        if len(undecided) > max(shape[1:]) and self._depth * max(shape[1:]) <= 16 * self._tuning.elements:
            a, b = xp.ascontiguousarray(a), xp.ascontiguousarray(b)
        at_once = min(max(self._tuning.elements // (8 * self._depth), min(shape[1:]) // 2, 1), 1 << 13)
        # The rough fold of float32 products is no sharper than the estimate was.
        fold = self._dots.term.rough if self._dtype == FLOAT64 else self._dots.term.fold
        for start in range(0, len(undecided), at_once):
            chosen = undecided[start : start + at_once]
            batches, rows, columns = chosen // (shape[1] * shape[2]), chosen // shape[2] % shape[1], chosen % shape[2]
            pair = _gathered(a, batches, rows), _gathered(b, batches, columns)
            out[chosen] = self._dots.reduce_among(self._combine, *pair, fold=fold)
        return self._dots.shaped(out, shape)


def _tiles(a: Array, b: Array, entries: int) -> Iterator[tuple[tuple[slice, ...], Array, Array]]:
    """Boxes of the result with their operands. Those have the same batch axes, then rows, then the depth."""
    *batch, rows, _ = a.shape
    columns, side = b.shape[-2], isqrt(entries)
    height = max(min(rows, max(side, min(entries // max(columns, 1), 8 * side))), 1)
    width = max(min(columns, entries // height, 8 * side), 1)
    together = max(min(entries // (height * width), side // (height + width) * 4), 1)
    for batch_box in slabs(batch, range(len(batch)), together) if prod(batch) else ():
        for row in range(0, rows, height):
            left = a[*batch_box, row : row + height]
            count = prod(left.shape[:-2])
            for column in range(0, columns, width):
                right = b[*batch_box, column : column + width]
                box = (*batch_box, slice(row, row + height), slice(column, column + width))
                yield box, left.reshape(count, *left.shape[-2:]), right.reshape(count, *right.shape[-2:])


def exact_matmul(a: Array, b: Array, dtype: np.dtype, depth: int, combine: Combine) -> Array:
    """`a @ b.mT` for real floats with equal batch axes. No rank that `combine` joins has over `depth` columns."""
    out = module_of(a).empty((*a.shape[:-1], b.shape[-2]), dtype)
    tuning = _tuning(a)
    tiles = _Tiles(dtype, max(depth, 1), combine, tuning, side=min(out.shape[-2:]))
    with np.errstate(all="ignore"):
        for box, left, right in _tiles(a, b, tuning.entries // (tuning.sliced_shrinkage if tiles.level else 1)):
            out[box] = tiles.product(left, right).reshape(out[box].shape)
    return out


def matmul_tally(a: Array, b: Array, dtype: np.dtype) -> Tally:
    """The unrounded entries of `a @ b.mT`, from slices down to the last bit."""
    xp, shape = module_of(a), (*a.shape[:-1], b.shape[-2])
    dots, summing = ExactSum(products(dtype), dtype, (3,)), ExactSum(elements(FLOAT64), FLOAT64, (0,))
    total = summing.absorb([xp.empty((0, prod(shape)))], full=False)
    entries = xp.arange(prod(shape)).reshape(shape)
    with np.errstate(all="ignore"):
        for box, left_rows, right_rows in _tiles(a, b, _tuning(a).entries // 16):
            tile = summing.absorb([xp.empty((0, entries[box].size))], full=False)
            for left, right in _panels(left_rows, right_rows, 2048, 9):
                if left.cut(_MOST_EXACT_SLICES).is_exhausted and right.cut(_MOST_EXACT_SLICES).is_exhausted:
                    stack = _stacked_products([(one, other) for one in left.slices for other in right.slices])
                    tile = tile.plus(summing.absorb([stack], full=False))
                    continue
                for one, other in zip(left.rests[0], right.rests[0]):
                    pair = (cast(each, loaded_as(dtype)) for each in (one[:, :, None], other[:, None]))
                    tile = tile.plus(dots.absorb(xp.broadcast_arrays(*pair), full=False))
            total = total.widened(total.window.union(tile.window))
            total.words[entries[box].reshape(-1)] = tile.widened(total.window).words
    return total
