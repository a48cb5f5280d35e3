"""Exact sums and means of arrays on either device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from math import prod
from types import ModuleType

import numpy as np

from ..backend.devices import Array, Backend, as_complex, as_real, backend_of, backend_of_type, module_of, to_host
from ..backend.formats import DOUBLE, FLOAT64, INT64, FloatFormat, format_of
from ..backend.memo import Memo
from ..backend.shapes import Axes, Box, Shape, broadcast_shape, ceil_div, kept_shape
from ..backend.threads import in_threads
from ..compiler.intrinsics import WARP
from ..floats.digits import REPORT_BIAS, Window
from ..loops.entries import entry_of
from ..loops.fold import Finish, Fold, Term
from ..loops.operands import (
    EACH_ITS_OWN,
    ArrayFormat,
    broadcast,
    by_outputs,
    divisor_arguments,
    loops_for,
    loops_on,
    readable_pieces,
    run_fold,
    shares_of,
)
from ..loops.plans import FoldPlan, is_too_deep, plan_absorb, plan_fold
from ..loops.states import FEW_OUTPUTS, Combine, alone, finished, fold_states
from ..loops.tiling import Tiling
from .reducer import Reducer, Tally
from .rounding import Division, cascade_finish, redo_kernel, round_kernel
from .terms import elements

# Sums from about 1e-42 to 1e25. Data that needs other digits is read a second time.
_USUAL_WINDOW = Window(-6, 4)

# A term costs about this many times as much in a wide accumulator as in a cascade.
_REDO_COST = 16
# Picking one result's terms out of the rows costs about as much as a pass over this many results' terms.
_GATHER_COST = 48
_EAGER_TERMS = 1 << 16
# With fewer terms for each result, threads would spend more on their own accumulators than they save.
_TERMS_FOR_OWN_WORDS = 256


@cache
def _folds_to_try(term: Term, result: FloatFormat, backend: Backend) -> tuple[Fold, ...]:
    """From the quickest to the sharpest. A GPU runs only one, since it would have to be waited for after each."""
    if term.careful and result is DOUBLE:
        # One level leaves a double's worth of error, which decides only narrower results.
        return (term.careful,)
    if backend.is_gpu:
        return (term.fold,)
    return tuple(fold for fold in (term.rough, term.fold, term.careful) if fold)


def _plan_first_try(
    term: Term, result: FloatFormat, division: Division, axes: Axes, kind: type, a: ArrayFormat, b: ArrayFormat | None
) -> FoldPlan | None:
    if division is Division.EACH:
        return None
    fold = _folds_to_try(term, result, backend_of_type(kind))[0]
    return plan_fold(fold, cascade_finish(result.dtype, fold.planes == 5, division), axes, kind, a, b or a)


def _plan_rounding(dtype: np.dtype, kind: type, count: int) -> tuple[ModuleType, Callable[..., object]]:
    backend = backend_of_type(kind)
    return backend.xp, entry_of(round_kernel(dtype), backend, ceil_div(count, WARP))


class ExactSum(Reducer):
    """The exact sum of `term` over `axes`, divided by `divisor` and rounded once to `dtype`.

    Two operands need only broadcast together. An array `divisor` holds an int64 for each result. A complex `dtype`
    treats the two parts separately.
    """

    merge = np.add

    def __init__(self, term: Term, dtype: np.dtype, axes: Axes, divisor: int | Array | None = None) -> None:
        self.term, self.dtype, self.axes = term, dtype, axes
        self._parts = 2 if dtype.kind == "c" else 1
        self._format = format_of(dtype)
        self._real, self._stored = self._format.dtype, self._format.stored_as
        self._is_stored_as_it_is = self._stored == dtype
        self._usual = Window(max(term.window.low, _USUAL_WINDOW.low), min(term.window.high, _USUAL_WINDOW.high))
        self.full_bytes = 8 * self._parts * term.window.words
        self.usual_bytes = 8 * self._parts * self._usual.words
        self._divisor: int | Array
        if divisor is None:
            self._division, self._divisor = Division.NONE, 1
        elif isinstance(divisor, int):
            self._division, self._divisor = Division.SAME, max(divisor, 0)
        else:
            self._division, self._divisor = Division.EACH, module_of(divisor).stack([divisor] * self._parts, axis=-1)
        self._rounding = Memo(partial(_plan_rounding, self._real))
        self._reducing = Memo(partial(_plan_first_try, term, self._format, self._division, axes))
        self._absorbing = Memo(lambda kind, a, b: plan_absorb(term, axes, kind, a, b or a))
        self._can_be_eager = term.rough is not None and divisor is None and self._parts == 1
        if self._can_be_eager:
            self.eager_from = _EAGER_TERMS

    def _real_operands(self, operands: Sequence[Array]) -> Sequence[Array]:
        return operands if self._parts == 1 else [as_real(operand) for operand in operands]

    def reduce(self, *operands: Array) -> Array:
        parts = operands if self._parts == 1 else self._real_operands(operands)
        a, b = parts[0], parts[-1]
        plan = self._reducing[type(a), (a.shape, a.strides, a.dtype), None if b is a else (b.shape, b.strides, b.dtype)]
        if plan is None:
            return self._reduce_in_pieces(broadcast(operands))
        out = plan.xp.empty(plan.shape, self._stored)
        if plan.run(out, a, b, plan.tiling, self._divisor, out):
            self._decide_the_rest(out, parts, plan.tiling, self._divisor)
        if self._is_stored_as_it_is:
            return out
        return self.shaped(out, plan.shape[:-1] if self._parts == 2 else plan.shape)

    def _reduce_in_pieces(self, operands: Sequence[Array]) -> Array:
        first, backend = operands[0], backend_of(operands[0])
        shape = kept_shape(first.shape, self.axes)
        outputs = prod(shape)
        if not first.size:
            nothing = backend.xp.zeros(outputs * self._parts, self._stored)
            return self.shaped(nothing if self._division is Division.NONE else nothing + np.nan, shape)
        parts = self._real_operands(operands)
        if backend.is_gpu or outputs > FEW_OUTPUTS:
            cuts_depth = is_too_deep(backend, outputs, first.size)
        elif shares_of(first, self.axes):
            if self._can_be_eager:
                return self.reduce_among(alone, *operands)
            cuts_depth = True
        else:
            cuts_depth = not loops_for(self.term.fold, parts, self.axes)
        if cuts_depth:
            return self.shaped(self.finish(self.absorb(operands, full=True)), shape)
        out = backend.xp.empty(kept_shape(parts[0].shape, self.axes), self._stored)
        return self.shaped(by_outputs(self.term.fold, parts, self.axes, out, self._fill), shape)

    def _fill(self, out: Array, operands: Sequence[Array], loops: Tiling, box: Box) -> None:
        backend, divisor = backend_of(out), self._divisor
        if not isinstance(divisor, int):
            divisor = backend.xp.ascontiguousarray(divisor[box])
        fold = _folds_to_try(self.term, self._format, backend)[0]
        if run_fold(fold, self._cascade_finish(fold), out, operands, loops, divisor):
            self._decide_the_rest(out, operands, loops, divisor)

    def _decide_the_rest(self, out: Array, operands: Sequence[Array], loops: Tiling, divisor: int | Array) -> None:
        """Replaces the NaNs that the first fold has left."""
        for fold in _folds_to_try(self.term, self._format, backend_of(out))[1:]:
            if np.count_nonzero(np.isnan(out)) * _REDO_COST <= out.size:
                break
            if not run_fold(fold, self._cascade_finish(fold), out, operands, loops, divisor):
                return
        redo_kernel(self.term, self._real).run(
            ceil_div(out.size, WARP), out, operands[0], operands[-1], loops, *divisor_arguments(divisor, out)
        )

    def _cascade_finish(self, fold: Fold) -> Finish:
        return cascade_finish(self._real, fold.planes == 5, self._division)

    def reduce_among(self, combine: Combine, *operands: Array, fold: Fold | None = None) -> Array:
        """For real sums with no divisor. It tries a cascade, by default the rough one, before any tally."""
        fold = fold or self.term.rough or self.term.fold
        states = fold_states(fold, operands, self.axes)
        values = combine(states, partial(finished, fold, self._cascade_finish(fold)))
        if module_of(values).isnan(values).any():
            values = self.finish_among(combine, self.absorb(operands, full=True))
        return self.shaped(values, kept_shape(broadcast_shape(operands[0].shape, operands[-1].shape), self.axes))

    def finish_among(self, combine: Combine, tally: Tally) -> Array:
        """The values of the ranks' tallies, which all have the same window."""
        return combine(tally.words.T, lambda words: self.finish(Tally(words.sum(axis=0).T.copy(), tally.window)))

    def absorb(self, operands: Sequence[Array], full: bool) -> Tally:
        parts = operands if self._parts == 1 else self._real_operands(operands)
        if not full:
            return self._absorb_in_pieces(broadcast(parts), self._usual)
        a, b, window = parts[0], parts[-1], self.term.window
        plan = self._absorbing[
            type(a), (a.shape, a.strides, a.dtype), None if b is a else (b.shape, b.strides, b.dtype)
        ]
        if plan is None:
            return self._absorb_in_pieces(broadcast(parts), window)
        words = plan.xp.zeros(plan.shape, INT64)
        plan.run(words, a, b, plan.tiling, window, words)
        return Tally(words, window)

    def _absorb_in_pieces(self, operands: Sequence[Array], window: Window) -> Tally:
        boxes, rows = shares_of(operands[0], self.axes), prod(kept_shape(operands[0].shape, self.axes))
        if not boxes or operands[0].size < _TERMS_FOR_OWN_WORDS * rows:
            return self._tally(operands, rows, window)
        tallies = in_threads(lambda box: self._tally([each[box] for each in operands], rows, window), boxes)
        return reduce(Tally.plus, tallies)

    def _tally(self, operands: Sequence[Array], rows: int, window: Window) -> Tally:
        """In that window, or in a wider one if the data needs it."""
        backend = backend_of(operands[0])
        while True:
            words = backend.xp.zeros((rows, window.words), INT64)
            # Nothing can miss the full window, so a GPU is not waited for.
            missed = words if window == self.term.window else backend.xp.zeros(2, INT64)
            for _, pieces, loops in readable_pieces(self.term.fold, operands, self.axes, self.axes):
                run, tiling, _ = loops_on(backend).absorb_launch(self.term, loops)
                run(words, pieces[0], pieces[-1], tiling, window, missed)
            if missed is words:
                return Tally(words, window)
            below, above = to_host(missed).tolist()
            if not (below or above):
                return Tally(words, window)
            window = window.union(Window(REPORT_BIAS - below, above - REPORT_BIAS))

    def cascades(self, *operands: Array) -> Array | None:
        """For many results on the CPU: a few doubles for each that hold its sum exactly, if there are such."""
        parts, careful = broadcast(self._real_operands(operands)), self.term.careful
        states = fold_states(self.term.fold, parts, self.axes)
        failed = np.flatnonzero(states[0])
        if careful and len(failed) * _GATHER_COST > states.shape[1]:
            states = fold_states(careful, parts, self.axes)
        elif careful and len(failed):
            chosen = np.unravel_index(failed, kept_shape(parts[0].shape, self.axes))
            rows = [np.moveaxis(each, self.axes, range(-len(self.axes), 0))[chosen] for each in parts]
            states[:, failed] = fold_states(careful, rows, tuple(range(1, rows[0].ndim)))
        return None if len(failed) and states[0].any() else states

    def tally_of(self, cascades: Array) -> Tally:
        return ExactSum(elements(FLOAT64), FLOAT64, (0,)).absorb([cascades[1:]], full=False)

    def finish_cascades(self, combine: Combine, cascades: Array) -> Array:
        fold, has_divisors = self.term.fold, self._division is Division.EACH

        def finish_slice(stacked: Array) -> Array:
            divisor = stacked[0, -1].astype(INT64) if has_divisors else self._divisor
            values = finished(fold, self._cascade_finish(fold), stacked, divisor)
            if len(undecided := np.flatnonzero(values != values)):
                tally = self.tally_of(stacked[:, : fold.planes, undecided].reshape(-1, len(undecided)))
                own = divisor if isinstance(divisor, int) else divisor[undecided]
                values[undecided] = ExactSum(self.term, self._real, self.axes, own).finish(tally)
            return values

        return combine(np.vstack([cascades, np.ravel(self._divisor)]) if has_divisors else cascades, finish_slice)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return self._rounded(tally.words, tally.window, (len(tally.words),), first_row)

    def _rounded(self, words: Array, window: Window, shape: Shape, first_row: int = 0) -> Array:
        divisor, count = self._divisor, len(words)
        xp, run = self._rounding[type(words), count]
        out = divisors = xp.empty(shape, self._stored)
        if not isinstance(divisor, int):
            divisors, divisor = divisor.reshape(-1)[first_row:], EACH_ITS_OWN
        run(out, words, count, window, divisor, divisors)
        return out

    def finisher(self) -> Callable[[Array, Window, Shape], Array]:
        return self._rounded if self._is_stored_as_it_is else super().finisher()

    def shaped(self, values: Array, shape: Shape) -> Array:
        if self._parts == 2:
            return as_complex(values.reshape(*shape, 2))
        if not self._is_stored_as_it_is:
            # Already rounded to float16's precision; only what is past its range changes, to Inf.
            with np.errstate(over="ignore"):
                values = values.astype(self.dtype)
        return values.reshape(shape)
