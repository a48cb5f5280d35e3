"""The sum of a scalar function's results, which exist one small slab at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np

from ..backend.devices import Array, backend_of_type
from ..backend.shapes import Box, Shape, kept_shape
from ..loops.map_loop import ScalarFunction
from ..loops.mapping import Operand, run_map, sliced
from ..loops.tiling import slabs
from .reducer import NO_DIGITS, Reducer, Tally


class SummedMap(Reducer):
    """Its operands are those of `run_map`, for results of `shape`."""

    def __init__(
        self, summing: Reducer, function: ScalarFunction, dtype: np.dtype, shape: Shape, xp: ModuleType
    ) -> None:
        self._summing, self._function, self._terms, self._shape, self._xp = summing, function, dtype, shape, xp
        self.axes, self.dtype, self.merge = summing.axes, summing.dtype, summing.merge
        self._kept = [axis for axis in range(len(shape)) if axis not in self.axes]
        self._slab = 2 * backend_of_type(xp.ndarray).slab

    def _terms_in(self, box: Box, operands: Sequence[Operand]) -> Array:
        terms = self._xp.empty([len(range(length)[part]) for length, part in zip(self._shape, box)], self._terms)
        run_map(self._function, [terms], [sliced(each, self._shape, box) for each in operands])
        return terms

    def _groups(self) -> Iterator[tuple[Box, list[Box]]]:
        """Boxes of results in C order, each with the boxes of its terms. Rows in memory stay long."""
        last_is_kept = len(self._shape) - 1 in self._kept
        wide = [
            length if axis in self._kept or not last_is_kept else min(length, 64)
            for axis, length in enumerate(self._shape)
        ]
        for box in slabs(wide, self._kept, self._slab):
            lengths = [
                len(range(length)[box[axis]]) if axis in self._kept else length
                for axis, length in enumerate(self._shape)
            ]
            inner = slabs(lengths, self.axes, self._slab)
            yield (
                tuple(box[axis] for axis in self._kept),
                [tuple(box[axis] if axis in self._kept else part for axis, part in enumerate(each)) for each in inner],
            )

    def _tally(self, boxes: list[Box], operands: Sequence[Operand], full: bool) -> Tally:
        total = self._summing.absorb([self._terms_in(boxes[0], operands)], full=full)
        for box in boxes[1:]:
            more = self._summing.absorb([self._terms_in(box, operands)], full=full)
            total = Tally(total.words + more.words) if more.window == NO_DIGITS else total.plus(more)
        return total

    def reduce(self, *operands: Operand) -> Array:
        out = self._xp.empty(kept_shape(self._shape, self.axes), self.dtype)
        for place, boxes in self._groups():
            part = out[*place, ...]
            if len(boxes) == 1:
                part[...] = self._summing.reduce(self._terms_in(boxes[0], operands))
            else:
                part[...] = self.shaped(self.finish(self._tally(boxes, operands, full=part.size == 1)), part.shape)
        return out

    def absorb(self, operands: Sequence[Operand], full: bool) -> Tally:
        tallies = [self._tally(boxes, operands, full) for _, boxes in self._groups()]
        window = tallies[0].window
        for tally in tallies:
            window = window.union(tally.window)
        return Tally(self._xp.concatenate([tally.widened(window).words for tally in tallies]), window)

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        return self._summing.finish(tally, first_row)

    def shaped(self, values: Array, shape: Shape) -> Array:
        return self._summing.shaped(values, shape)
