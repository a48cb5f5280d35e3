"""Runs `panel_loop` on stacks of matrices of any strides."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from ..backend.devices import CPU, Array
from ..backend.formats import loaded_as
from ..backend.shapes import Shape, broadcast_shape, ceil_div, element_strides
from ..backend.threads import in_threads
from ..loops.operands import ArrayFormat
from ..loops.tiling import merge_loops
from .panel_loop import TILE_COLUMNS, TILE_ROWS, VECTOR, Matrices, panel_kernel

#: With so few rows, columns or entries, copying panels costs more than it saves.
SHORT_SIDE = 2
_FEW_ENTRIES = 16
# So many terms take as long as one element of a sum.
_TERMS_IN_AN_ELEMENT = 2
# Waking an idle core can take as long as a quarter of this many terms.
_MANY_TERMS = 1 << 22


@dataclass(frozen=True, slots=True)
class PanelPlan:
    #: The result's shape.
    shape: Shape
    kernel: Callable[..., int]
    sizes: Matrices
    jobs: int
    terms: int
    #: Whether it computes `b.T @ a.T`, whose rows fill more of a vector.
    is_transposed: bool

    def run(self, out: Array, pitch: int, a: Array, b: Array) -> int:
        """Fills `out` with cascades whose planes lie `pitch` apart. With none it rounds, and counts the NaNs."""
        if self.is_transposed:
            a, b = b, a
        if self.terms >= _MANY_TERMS:
            return self._run_shared(out, pitch, a, b)
        return self.kernel(out, out, pitch, a, b, self.sizes, 0, self.jobs)

    def _run_shared(self, out: Array, pitch: int, a: Array, b: Array) -> int:
        def run_share(box: tuple[slice, ...]) -> int:
            return self.kernel(out, out, pitch, a, b, self.sizes, box[0].start, box[0].stop)

        boxes = CPU.shares((self.jobs,), (0,), cost=self.terms // (self.jobs * _TERMS_IN_AN_ELEMENT))
        return sum(in_threads(run_share, boxes or [(slice(0, self.jobs),)]))


@lru_cache(maxsize=4096)
def panel_plan(dtype: np.dtype, a: ArrayFormat, b: ArrayFormat) -> PanelPlan | None:
    """For `a @ b` in `dtype` on a CPU. None if the loop cannot read the operands where they are, or does not suit."""
    stored, batch = loaded_as(dtype), broadcast_shape(a[0][:-2], b[0][:-2])
    (rows, depth), columns = a[0][-2:], b[0][-1]
    shape = (*batch, rows, columns)
    a_strides, b_strides = (element_strides(*each[:2], stored.itemsize, len(shape)) for each in (a, b))
    if a[2] != stored or b[2] != stored or a_strides is None or b_strides is None or not prod(shape) * depth:
        return None
    (a_row, a_depth), (b_depth, b_column) = a_strides[-2:], b_strides[-2:]
    stack = merge_loops(list(zip(batch, a_strides, b_strides)))
    if stack and stack[-1][2] == 0 and (rows == 1 or stack[-1][1] == rows * a_row):
        # Matrices that meet the same `b` and lie end to end are one tall matrix.
        count, a_matrix, _ = stack.pop()
        rows, a_row = count * rows, a_matrix // rows
    if len(stack) > 2 or min(rows, columns) <= SHORT_SIDE or rows * columns <= _FEW_ENTRIES:
        return None
    (outer, a_outer, b_outer), (inner, a_inner, b_inner) = [(1, 0, 0), (1, 0, 0), *stack][-2:]
    left, right = (a_outer, a_inner, a_row, a_depth), (b_outer, b_inner, b_depth, b_column)
    sizes = Matrices(inner, rows, depth, columns, *left, *right, columns, 1)
    is_transposed = _row_cost(rows) * columns < _row_cost(columns) * rows // 2
    if is_transposed:
        left, right = (b_outer, b_inner, b_column, b_depth), (a_outer, a_inner, a_depth, a_row)
        sizes = Matrices(inner, columns, depth, rows, *left, *right, 1, columns)
    jobs = outer * inner * ceil_div(sizes.rows, TILE_ROWS) * ceil_div(sizes.columns, TILE_COLUMNS)
    return PanelPlan(shape, panel_kernel(dtype).cpu, sizes, jobs, prod(shape) * depth, is_transposed)


def _row_cost(columns: int) -> int:
    """In vectors. Starting on a row of a tile costs about one."""
    return ceil_div(columns, VECTOR) + ceil_div(columns, TILE_COLUMNS)


def plan_for(a: Array, b: Array, dtype: np.dtype) -> PanelPlan | None:
    if type(a) is not np.ndarray:
        return None
    return panel_plan(dtype, (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype))


def panel_states(a: Array, b: Array, dtype: np.dtype) -> Array | None:
    """A cascade for each entry of `a @ b`, with axes (planes, entries). None if there is no plan for that."""
    if (plan := plan_for(a, b, dtype)) is None:
        return None
    states = np.empty((3, prod(plan.shape)))
    plan.run(states, states.shape[1], a, b)
    return states
