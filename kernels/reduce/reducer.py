"""The shape of a reduction that can span ranks: absorb local data, merge integers, finish."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..backend.devices import Array, module_of
from ..floats.digits import COUNTERS, DIGIT_MASK, Window
from ..loops.states import Combine

#: The window of a tally that is not an exact sum.
NO_DIGITS = Window(0, 0)


@dataclass(slots=True, eq=False)
class Tally:
    """An unfinished reduction: a row of integers for each result, and for exact sums which digits those are."""

    words: Array
    window: Window = NO_DIGITS

    def widened(self, window: Window) -> Tally:
        """The same sums in a window that contains this one."""
        if window == self.window:
            return self
        words = module_of(self.words).zeros((len(self.words), window.words), np.int64)
        start = COUNTERS + self.window.low - window.low
        words[:, :COUNTERS] = self.words[:, :COUNTERS]
        words[:, start : start + self.window.words - COUNTERS] = self.words[:, COUNTERS:]
        return Tally(words, window)

    def carried(self) -> Tally:
        """The same sums with each digit's headroom restored."""
        digits, words = self.words[:, COUNTERS:-1], self.words.copy()
        words[:, COUNTERS:-1] &= DIGIT_MASK
        words[:, COUNTERS + 1 :] += digits >> 32
        return Tally(words, self.window)

    def plus(self, other: Tally) -> Tally:
        window = self.window.union(other.window)
        return Tally(self.widened(window).words + other.widened(window).words, window).carried()


class Reducer(ABC):
    """Reduces `axes` of one or two operands of equal shape. Results have the other axes."""

    axes: tuple[int, ...]
    dtype: np.dtype
    #: The ufunc that merges two tallies' words, exactly and in any order.
    merge: np.ufunc
    #: The size of one result's tally: at most, and for ordinary data.
    full_bytes: int
    usual_bytes: int
    #: Whether it has `absorb` and `finish`, and so can leave a result pending.
    can_absorb = True
    #: From this many terms a result, on the CPU, `reduce_among` is quicker than a tally.
    eager_from = math.inf

    @abstractmethod
    def reduce(self, *operands: Array) -> Array:
        """The result for these operands alone."""

    def reduce_among(self, combine: Combine, *operands: Array) -> Array:
        """The result for the operands of all the ranks that `combine` joins."""
        raise NotImplementedError

    def absorb(self, operands: Sequence[Array], full: bool) -> Tally:
        """A tally of these operands. Unless it is to be `full`, its width depends on the data."""
        raise NotImplementedError

    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        """One value for each row of the tally, which may be a slice of the whole tally."""
        raise NotImplementedError

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The result, from the finished values of all rows."""
        return values.reshape(shape)

    def finisher(self) -> Callable[[Array, Window, tuple[int, ...]], Array]:
        """Gives the result from a whole tally's words and window, and the result's shape."""
        return lambda words, window, shape: self.shaped(self.finish(Tally(words, window)), shape)
