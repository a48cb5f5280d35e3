"""Cuts matrices into slices whose products BLAS computes with no rounding (the scheme of Ozaki and others).

A row of a slice is a multiple of a power of two, `unit`, and its norm is hardly over `2^26 * unit`. By
Cauchy-Schwarz every partial sum of a dot product of two such rows is an integer under 2^53 in those units, so
it is exact in any order, with or without fused multiply-adds.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..backend.devices import Array, module_of
from ..backend.formats import FLOAT64, INFINITY_BITS
from ..backend.shapes import Box
from ..compiler.intrinsics import Pointer, bits_of, fabs, float_from, fma, sqrt
from ..floats.digits import is_finite
from ..loops.fold import Finish, Fold, State
from ..loops.mapping import run_map
from ..loops.operands import by_outputs, run_fold
from ..loops.tiling import Tiling

# Between these, products of slices neither underflow nor overflow, and a bound covers any underflow of the rest.
_LEAST_NORM, _LARGEST_NORM = 2.0**-400, 2.0**400
# Far more than the rounding errors of a norm.
_UPWARD = 1 + 2.0**-20


def _start() -> State:
    return 0.0, 0.0, 0.0, 0.0, 0.0


def _add_square(state: State, a: float, b: float, position: int) -> State:
    return fma(a, a, state[0]), state[1] + fabs(a), 0.0, 0.0, 0.0


def _merge(a: State, b: State) -> State:
    return a[0] + b[0], a[1] + b[1], 0.0, 0.0, 0.0


def _write_norm(state: State, out: Pointer, index: int, divisor: int, divisors: Pointer) -> bool:
    norm = max(sqrt(state[0]) * _UPWARD, _LEAST_NORM) if state[1] != 0.0 else 0.0
    out[index] = norm if state[0] < _LARGEST_NORM * _LARGEST_NORM else float_from(INFINITY_BITS)
    return False


NORM_FOLD, NORM_FINISH = Fold((FLOAT64,), FLOAT64, 2, _start, _add_square, _merge), Finish(FLOAT64, _write_norm)


def row_norms(rows: Array) -> Array:
    """Upper bounds, along the last axis: 0 only for a row of zeros, and Inf for one that is out of range."""

    def fill(out: Array, operands: Sequence[Array], loops: Tiling, box: Box) -> None:
        run_fold(NORM_FOLD, NORM_FINISH, out, operands, loops)

    return by_outputs(NORM_FOLD, [rows], (rows.ndim - 1,), module_of(rows).empty(rows.shape[:-1]), fill)


def leading_part(value: float, norm: float) -> float:
    """`value` rounded to a multiple of 2^-26 of the next power of two above `norm`; 0 if that is Inf."""
    shifter = float_from((bits_of(norm) & INFINITY_BITS) + (27 << 52)) * 1.5
    return (value + shifter) - shifter if is_finite(norm) else 0.0


class Sliced:
    """Rows of doubles as `slices[0] + ... + slices[i - 1] + rests[i]`, for each i."""

    def __init__(self, rows: Array) -> None:
        self.slices: list[Array] = []
        self.rests, self.rest_norms = [rows], [row_norms(rows)]

    def cut(self, count: int) -> Sliced:
        """Up to `count` slices; fewer if nothing is left."""
        while len(self.slices) < count and not self.is_exhausted:
            rest = self.rests[-1]
            self.slices.append(module_of(rest).empty_like(rest))
            run_map(leading_part, self.slices[-1:], [rest, self.rest_norms[-1][..., None]])
            self.rests.append(rest - self.slices[-1])
            self.rest_norms.append(row_norms(self.rests[-1]))
        return self

    @property
    def is_exhausted(self) -> bool:
        # CuPy ships its `max` compiled, but takes seconds to compile `any`.
        return len(self.slices) > 0 and self.rest_norms[-1].max() == 0

    def slice_norm(self, index: int) -> Array:
        return self.rest_norms[index] + self.rest_norms[index + 1]
