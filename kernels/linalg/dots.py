"""Correctly rounded products of small or thin matrices, for which setting up an estimate on BLAS would not pay."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np

from ..backend.devices import Array, Backend, backend_of, module_of
from ..backend.formats import loaded_as
from ..backend.shapes import Shape, broadcast_shape
from ..loops.casts import as_loop_array
from ..loops.operands import broadcast
from ..loops.states import Combine, alone, finished, fold_states
from ..reduce.reducer import Reducer, Tally
from ..reduce.rounding import Division, cascade_finish
from ..reduce.sums import ExactSum
from ..reduce.terms import products
from .panels import SHORT_SIDE, panel_states, plan_for

# The most terms in all for plain dot products. With panels, the most in all, or in each matrix of a stack.
_FEW_FOR_DOTS = 1 << 17
_FEW_FOR_PANELS, _FEW_IN_A_MATRIX = 1 << 21, 1 << 15


def suits_dots(a_shape: Shape, b_shape: Shape, dtype: np.dtype, backend: Backend) -> bool:
    """Whether dot products are quicker than `exact_matmul`, for matrices or stacks of a real or complex `dtype`."""
    sides = (*a_shape[-2:], b_shape[-1])
    terms = prod(broadcast_shape(a_shape[:-2], b_shape[:-2])) * prod(sides)
    if min(sides) <= SHORT_SIDE or terms <= _FEW_FOR_DOTS:
        return True
    if backend.is_gpu or dtype.kind == "c":
        return False
    return terms <= _FEW_FOR_PANELS or prod(sides) <= _FEW_IN_A_MATRIX


def _factors(a: Array, b: Array) -> Sequence[Array]:
    """Views that broadcast to (..., rows, columns, depth)."""
    return a[..., None, :], b.swapaxes(-1, -2)[..., None, :, :]


class MatrixDots(Reducer):
    """`a @ b` in a real `dtype`, for matrices or stacks of them that broadcast. The result has `ndim` axes."""

    merge = np.add
    # A tally costs ten times as much as an estimate.
    eager_from = 0

    def __init__(self, dtype: np.dtype, ndim: int) -> None:
        term = products(dtype)
        self._dots, self._row_dots = ExactSum(term, dtype, (ndim,)), ExactSum(term, dtype, (1,))
        self.dtype, self.axes, self._stored = dtype, self._dots.axes, loaded_as(dtype)
        self.full_bytes, self.usual_bytes = self._dots.full_bytes, self._dots.usual_bytes
        self._rough = term.rough or term.fold
        self._decide = partial(finished, self._rough, cascade_finish(dtype, False, Division.NONE))

    def _loaded(self, operands: Sequence[Array]) -> Sequence[Array]:
        if self.dtype is self._stored:
            return operands
        return [as_loop_array(each, self._stored) for each in operands]

    def reduce(self, *operands: Array) -> Array:
        a, b = self._loaded(operands)
        if (plan := plan_for(a, b, self.dtype)) is None:
            return self._dots.reduce(*_factors(a, b))
        out = np.empty(plan.shape, self._stored)
        if plan.run(out, 0, a, b):
            self._decide_the_rest(alone, out, a, b)
        return out if self.dtype is self._stored else self.shaped(out, plan.shape)

    def reduce_among(self, combine: Combine, *operands: Array) -> Array:
        a, b = self._loaded(operands)
        if (states := panel_states(a, b, self.dtype)) is None:
            states = fold_states(self._rough, _factors(a, b), self.axes)
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        out = combine(states, self._decide).reshape(shape)
        if module_of(out).isnan(out).any():
            self._decide_the_rest(combine, out, a, b)
        return self.shaped(out, shape)

    def _decide_the_rest(self, combine: Combine, out: Array, a: Array, b: Array) -> None:
        """Replaces each NaN, a few at a time. All ranks that `combine` joins have the same ones."""
        backend, (rows, columns) = backend_of(out), broadcast(_factors(a, b))
        undecided = backend.xp.nonzero(backend.xp.isnan(out))
        # Ranks may differ in their depths.
        depth = combine(backend.xp.full(1, a.shape[-1]), lambda depths: depths.max(axis=0))
        at_once = max(backend.slab // max(int(depth[0]), 1), 1)
        for start in range(0, len(undecided[0]), at_once):
            chosen = tuple(index[start : start + at_once] for index in undecided)
            pair = rows[chosen], columns[chosen]
            if combine is alone:
                out[chosen] = self._row_dots.reduce(*pair)
            else:
                out[chosen] = self._row_dots.reduce_among(combine, *pair, fold=self._row_dots.term.fold)

    def absorb(self, operands: Sequence[Array], full: bool) -> Tally:
        return self._dots.absorb(_factors(*operands), full=full)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return self._dots.finish(tally, first_row)

    def shaped(self, values: Array, shape: Shape) -> Array:
        return self._dots.shaped(values, shape)
