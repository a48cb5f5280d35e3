"""Exact sums and means of arrays on either device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from ..backend.devices import Array, as_complex, as_real, module_of, on_gpu, to_host
from ..backend.formats import loaded_as
from ..backend.shapes import Axes, ceil_div, kept_shape
from ..backend.threads import in_threads
from ..compiler.intrinsics import WARP
from ..floats.digits import REPORT_BIAS, Window
from ..loops import cpu_loops, gpu_loops
from ..loops.fold import Finish, Fold, Term
from ..loops.operands import (
    by_outputs,
    divisor_arguments,
    loops_for,
    readable_pieces,
    run_fold,
    shares_of,
    tiled_for_cpu,
)
from ..loops.states import FEW_OUTPUTS, Combine, alone, finished, fold_states
from ..loops.tiling import Tiling
from .reducer import Reducer, Tally
from .rounding import Division, cascade_finish, redo_kernel, round_kernel
from .terms import elements

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
# Sums from about 1e-42 to 1e25. Data that needs other digits is read a second time.
_USUAL_WINDOW = Window(-6, 4)

# With this few outputs the work is split along the depth too, which takes wide accumulators.
_FEW_ON_GPU = 8192
_SHALLOW_ON_GPU = 4096
# A term costs about this many times as much in a wide accumulator as in a cascade.
_REDO_COST = 16
# Picking one result's terms out of the rows costs about as much as a pass over this many results' terms.
_GATHER_COST = 48
_EAGER_TERMS = 1 << 16
# With fewer terms for each result, threads would spend more on their own accumulators than they save.
_TERMS_FOR_OWN_WORDS = 256


class ExactSum(Reducer):
    """The exact sum of `term` over `axes`, divided by `divisor` and rounded once to `dtype`.

    An array `divisor` holds an int64 for each result. A complex `dtype` treats the two parts separately.
    """

    merge = np.add

    def __init__(self, term: Term, dtype: np.dtype, axes: Axes, divisor: int | Array | None = None) -> None:
        self.term, self.dtype, self.axes = term, dtype, axes
        self._parts = 2 if dtype.kind == "c" else 1
        self._real = np.finfo(dtype).dtype
        self._stored = loaded_as(self._real)
        self._usual = Window(max(term.window.low, _USUAL_WINDOW.low), min(term.window.high, _USUAL_WINDOW.high))
        self.full_bytes = 8 * self._parts * term.window.words
        self.usual_bytes = 8 * self._parts * self._usual.words
        self._divisor: int | Array
        if divisor is None or isinstance(divisor, int):
            self._division = Division.NONE if divisor is None else Division.SAME
            self._divisor = 1 if divisor is None else divisor
        else:
            self._division = Division.EACH
            self._divisor = module_of(divisor).stack([divisor] * self._parts, axis=-1)
        self._round = round_kernel(self._real, self._division)
        if term.rough and divisor is None and self._parts == 1:
            self.eager_from = _EAGER_TERMS

    def _real_operands(self, operands: Sequence[Array]) -> Sequence[Array]:
        return operands if self._parts == 1 else [as_real(operand) for operand in operands]

    def reduce(self, *operands: Array) -> Array:
        first, xp = operands[0], module_of(operands[0])
        shape = kept_shape(first.shape, self.axes)
        if not first.size:
            nothing = 0.0 if self._division is Division.NONE else np.nan
            return self.shaped(xp.full(prod(shape) * self._parts, nothing, self._stored), shape)
        parts = self._real_operands(operands)
        outputs = prod(shape)
        if xp is np and outputs <= FEW_OUTPUTS and shares_of(first, self.axes):
            if self.eager_from < math.inf:
                return self.reduce_among(alone, *operands)
            wide = True
        elif xp is np:
            wide = outputs <= FEW_OUTPUTS and not loops_for(self.term.fold, parts, self.axes)
        else:
            wide = outputs <= _FEW_ON_GPU and first.size > outputs * _SHALLOW_ON_GPU
        if wide:
            return self.shaped(self.finish(self.absorb(*operands, full=True)), shape)
        out = xp.empty(kept_shape(parts[0].shape, self.axes), self._stored)
        return self.shaped(by_outputs(self.term.fold, parts, self.axes, out, self._fill), shape)

    def _fill(self, out: Array, operands: Sequence[Array], loops: Tiling, box: tuple[slice, ...]) -> None:
        divisor = self._divisor
        if not isinstance(divisor, int):
            divisor = module_of(divisor).ascontiguousarray(divisor[box])
        folds = [self.term.fold] if on_gpu(out) or not self.term.rough else [self.term.rough, self.term.fold]
        if self.term.careful:
            # One level leaves a double's worth of error, which decides only narrower results.
            folds = (
                [self.term.careful]
                if self._real.itemsize == 8
                else folds
                if on_gpu(out)
                else [*folds, self.term.careful]
            )
        for fold in folds:
            if not run_fold(fold, self._cascade_finish(fold), out, operands, loops, divisor):
                return
            if fold is not folds[-1] and np.count_nonzero(np.isnan(out)) * _REDO_COST <= out.size:
                break
        redo_kernel(self.term, self._real, self._division).run(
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
            values = self.finish_among(combine, self.absorb(*operands, full=True))
        return self.shaped(values, kept_shape(operands[0].shape, self.axes))

    def finish_among(self, combine: Combine, tally: Tally) -> Array:
        """The values of the ranks' tallies, which all have the same window."""
        return combine(tally.words.T, lambda words: self.finish(Tally(words.sum(axis=0).T.copy(), tally.window)))

    def absorb(self, *operands: Array, full: bool) -> Tally:
        parts = self._real_operands(operands)
        window = self.term.window if full else self._usual
        if not (boxes := shares_of(parts[0], self.axes)) or parts[0].size < _TERMS_FOR_OWN_WORDS * prod(
            kept_shape(parts[0].shape, self.axes)
        ):
            return self._tally(parts, window)
        return reduce(Tally.plus, in_threads(lambda box: self._tally([each[box] for each in parts], window), boxes))

    def _tally(self, operands: Sequence[Array], window: Window) -> Tally:
        a, b = operands[0], operands[-1]
        xp, rows = module_of(a), prod(kept_shape(a.shape, self.axes))
        loops = loops_for(self.term.fold, operands, self.axes) if a.size else None
        while True:
            words = xp.zeros((rows, window.words), _INT64)
            # Nothing can miss the full window, so a GPU is not waited for.
            missed = words if window == self.term.window else xp.zeros(2, _INT64)
            if loops:
                self._absorb_piece(words, a, b, loops, window, missed)
            else:
                for _, pieces, its_loops in readable_pieces(self.term.fold, operands, self.axes, self.axes):
                    self._absorb_piece(words, pieces[0], pieces[-1], its_loops, window, missed)
            if missed is words or not (report := to_host(missed)).any():
                return Tally(words, window)
            window = window.union(Window(REPORT_BIAS - int(report[0]), int(report[1]) - REPORT_BIAS))

    def _absorb_piece(self, words: Array, a: Array, b: Array, loops: Tiling, window: Window, missed: Array) -> None:
        if type(words) is np.ndarray:
            cpu_loops.absorb_kernel(self.term).cpu(words, a, b, tiled_for_cpu(loops), window, missed)
        else:
            tiling = gpu_loops.tiled(loops, WARP, split_depth=True)
            kernel = gpu_loops.absorb_kernel(self.term, gpu_loops.reading_for(a, b, tiling))
            kernel.gpu(tiling.blocks, words, a, b, tiling, window, missed)

    def cascades(self, *operands: Array) -> Array | None:
        """For many results on the CPU: a few doubles for each that hold its sum exactly, if there are such."""
        parts, careful = self._real_operands(operands), self.term.careful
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
        return ExactSum(elements(_FLOAT64), _FLOAT64, (0,)).absorb(cascades[1:], full=False)

    def finish_cascades(self, combine: Combine, cascades: Array) -> Array:
        fold, has_divisors = self.term.fold, not isinstance(self._divisor, int)

        def finish_slice(stacked: Array) -> Array:
            divisor: Any = stacked[0, -1].astype(_INT64) if has_divisors else self._divisor
            values = finished(fold, self._cascade_finish(fold), stacked, divisor)
            if len(undecided := np.flatnonzero(values != values)):
                tally = self.tally_of(stacked[:, : fold.planes, undecided].reshape(-1, len(undecided)))
                values[undecided] = self._rounded(tally, divisor[undecided] if has_divisors else divisor)
            return values

        return combine(np.vstack([cascades, np.ravel(self._divisor)]) if has_divisors else cascades, finish_slice)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return self._rounded(
            tally, self._divisor if isinstance(self._divisor, int) else self._divisor.reshape(-1)[first_row:]
        )

    def _rounded(self, tally: Tally, divisor: int | Array) -> Array:
        words, window = tally
        count = len(words)
        out = module_of(words).empty(count, self._stored)
        self._round.run(ceil_div(count, WARP), out, words, count, window, *divisor_arguments(divisor, out))
        return out

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        if self._parts == 2:
            return as_complex(values.reshape(*shape, 2))
        if self._stored != self.dtype:
            # Already rounded to float16's precision; only what is past its range changes, to Inf.
            with np.errstate(over="ignore"):
                values = values.astype(self.dtype)
        return values.reshape(shape)
