"""A CPU's estimate of a matrix product, with nearly twice a double's bits for five operations a term.

An entry's sum starts from an *anchor*: a number so large that adding the terms never changes its exponent. What a
fused multiply-add then adds to it is known exactly, and a second one gives the rest of the product, which goes to a
plain sum. That makes a cascade. It has lost nothing if all rests were zero, as for integers or rows that never meet.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from ..backend.formats import FLOAT64, INFINITY_BITS, MAGNITUDE_MASK, loaded_as
from ..compiler.intrinsics import Pointer, bits_of, float_from, fma, scratch, wide_vectors
from ..compiler.kernel import Kernel
from ..floats.cascade import deciding, merging
from ..loops.fold import state_memory

#: A job is a tile of the result. A panel of the right operand is copied once for all of the tile's rows.
TILE_ROWS, TILE_COLUMNS, _PANEL_DEPTH = 128, 64, 128
#: Panels are padded with zeros to whole vectors, and to the steps that a vector takes in registers.
VECTOR, _STEPS = 8, 4
_PANEL_SIZE = _PANEL_DEPTH * TILE_COLUMNS
# Not a multiple of 4 KiB, where loads would wait for stores to another plane.
_PITCH = TILE_ROWS * TILE_COLUMNS + 8
_STATES_SIZE = 3 * _PITCH

# Products of values between these have rests that do not underflow, and anchors that do not overflow.
_TINY_BITS, _HUGE_BITS = (1023 - 450) << 52, (1023 + 450) << 52
# A term is under 4 times the product of its row's and its column's scale, so all of a panel's are under 1/6 of this.
_ANCHOR = 1.5 * 16 * _PANEL_DEPTH
# A rest is under 2^-53 anchors, and each of the n sums of up to n rests errs by 2^-53 of itself.
_ERROR_IN_ANCHORS = _PANEL_DEPTH * _PANEL_DEPTH * 2.0**-106

_merge = merging(False)
_load, _store = state_memory(3)


class Matrices(NamedTuple):
    """Stacks with the axes (outer, inner) of a (rows, depth) and of b (depth, columns). Strides count elements."""

    inner: int
    rows: int
    depth: int
    columns: int
    a_outer: int
    a_inner: int
    a_row: int
    a_depth: int
    b_outer: int
    b_inner: int
    b_depth: int
    b_column: int
    #: The result's matrices lie end to end.
    out_row: int
    out_column: int


def _is_tiny(size_bits: int) -> int:
    return np.int64((size_bits != 0) & (size_bits < _TINY_BITS))


def _scale(size_bits: int) -> float:
    """A power of two that is over half of this size. Inf, which decides nothing, if the size is huge or NaN."""
    return float_from(max(size_bits & INFINITY_BITS, _TINY_BITS) if size_bits < _HUGE_BITS else INFINITY_BITS)


def _copy_panel(
    panel: Pointer, scales: Pointer, tiny: Pointer, b: Pointer, sizes: Matrices, depth: int, width: int
) -> None:
    """Also finds each column's scale, and whether it has a tiny value."""
    largest = scratch(np.int64, TILE_COLUMNS)
    padded = (width + VECTOR - 1) & -VECTOR
    for column in range(padded):
        largest[column] = 0
        tiny[column] = 0
    for step in range((depth + _STEPS - 1) & -_STEPS):
        own = panel + step * TILE_COLUMNS
        given = width if step < depth else 0
        for column in range(given):
            own[column] = np.float64(b[step * sizes.b_depth + column * sizes.b_column])
        for column in range(padded):
            value = own[column] if column < given else 0.0
            size_bits = bits_of(value) & MAGNITUDE_MASK
            own[column] = value
            largest[column] = max(largest[column], size_bits)
            tiny[column] |= _is_tiny(size_bits)
    for column in range(padded):
        scales[column] = _scale(largest[column])


def _copy_row(line: Pointer, a: Pointer, stride: int, depth: int) -> tuple[float, int]:
    """Its scale, and whether it has a tiny value."""
    largest = 0
    tiny = 0
    for step in range(_STEPS):
        line[((depth - 1) & -_STEPS) + step] = 0.0
    for step in range(depth):
        value = np.float64(a[step * stride])
        size_bits = bits_of(value) & MAGNITUDE_MASK
        line[step] = value
        largest = max(largest, size_bits)
        tiny |= _is_tiny(size_bits)
    return _scale(largest), tiny


def _add_products(
    states: Pointer, a: Pointer, b: Pointer, sizes: Matrices, height: int, depth: int, width: int, is_first: bool
) -> None:
    """Adds a stretch of the depth to a tile's cascades."""
    panel, line = scratch(np.float64, _PANEL_SIZE), scratch(np.float64, _PANEL_DEPTH)
    scales, tiny = scratch(np.float64, TILE_COLUMNS), scratch(np.int64, TILE_COLUMNS)
    highs, lows = scratch(np.float64, TILE_COLUMNS), scratch(np.float64, TILE_COLUMNS)
    # The bits of all rests together. That of a tiny value may underflow, so it counts as not zero.
    rests = scratch(np.int64, TILE_COLUMNS)
    padded = (width + VECTOR - 1) & -VECTOR
    _copy_panel(panel, scales, tiny, b, sizes, depth, width)
    for row in range(height):
        row_scale, row_is_tiny = _copy_row(line, a + row * sizes.a_row, sizes.a_depth, depth)
        row_anchor = row_scale * _ANCHOR
        for column in range(padded):
            highs[column] = row_anchor * scales[column]
            lows[column] = 0.0
            rests[column] = row_is_tiny | tiny[column]
        for step in range(0, depth, _STEPS):
            factors = panel + step * TILE_COLUMNS
            for column in range(padded):
                high, low, rest_bits = highs[column], lows[column], rests[column]
                for turn in range(_STEPS):
                    p, q = line[step + turn], factors[turn * TILE_COLUMNS + column]
                    after = fma(p, q, high)
                    rest = fma(p, q, high - after)
                    high, low, rest_bits = after, low + rest, rest_bits | bits_of(rest)
                highs[column], lows[column], rests[column] = high, low, rest_bits
        own = states + row * TILE_COLUMNS
        for column in range(padded):
            anchor = row_anchor * scales[column]
            lost = anchor * _ERROR_IN_ANCHORS if (rests[column] & MAGNITUDE_MASK) != 0 else 0.0
            state = lost, highs[column] - anchor, lows[column], 0.0, 0.0
            if not is_first:
                state = _merge(_load(own + column, _PITCH), state)
            _store(own + column, _PITCH, state)


@cache
def panel_kernel(dtype: np.dtype) -> Kernel:
    """Does some of the jobs. With a `pitch` it fills `cascades`. Otherwise it fills `out`, and counts what is open."""
    decide, stored = deciding(dtype, False, False), loaded_as(dtype)

    def multiply(
        out: Pointer, cascades: Pointer, pitch: int, a: Pointer, b: Pointer, sizes: Matrices, first: int, stop: int
    ) -> int:
        wide_vectors()
        states = scratch(np.float64, _STATES_SIZE)
        down, across = (sizes.rows + TILE_ROWS - 1) // TILE_ROWS, (sizes.columns + TILE_COLUMNS - 1) // TILE_COLUMNS
        undecided = 0
        for job in range(first, stop):
            matrix, band = job // across // down, job // across
            top, left = (band - matrix * down) * TILE_ROWS, (job - band * across) * TILE_COLUMNS
            height, width = min(TILE_ROWS, sizes.rows - top), min(TILE_COLUMNS, sizes.columns - left)
            outer, inner = matrix // sizes.inner, matrix % sizes.inner
            a_rows = a + (outer * sizes.a_outer + inner * sizes.a_inner + top * sizes.a_row)
            b_columns = b + (outer * sizes.b_outer + inner * sizes.b_inner + left * sizes.b_column)
            for start in range(0, sizes.depth, _PANEL_DEPTH):
                a_part, b_part = a_rows + start * sizes.a_depth, b_columns + start * sizes.b_depth
                depth = min(_PANEL_DEPTH, sizes.depth - start)
                _add_products(states, a_part, b_part, sizes, height, depth, width, start == 0)
            for row in range(height):
                own = states + row * TILE_COLUMNS
                entry = matrix * sizes.rows * sizes.columns + (top + row) * sizes.out_row + left * sizes.out_column
                if pitch:
                    for column in range(width):
                        _store(cascades + (entry + column * sizes.out_column), pitch, _load(own + column, _PITCH))
                    continue
                for column in range((width + VECTOR - 1) & -VECTOR):
                    own[column] = decide(_load(own + column, _PITCH), 1.0)
                for column in range(width):
                    out[entry + column * sizes.out_column] = own[column]
                    undecided += np.int64(own[column] != own[column])
        return undecided

    return Kernel(multiply, stored, FLOAT64, int, stored, stored, Matrices, int, int)
