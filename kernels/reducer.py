"""The shape of a reduction that can span ranks: absorb local data, merge integers, finish."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from .devices import Array, module_of
from .digits import COUNTERS, Window


class Tally(NamedTuple):
    """An unfinished reduction: a row of integers for each result, and for exact sums which digits those are."""

    words: Array
    window: Window | None = None

    def widened(self, window: Window) -> Tally:
        """The same sums in a window that contains this one."""
        if self.window is None or window == self.window:
            return self
        words = module_of(self.words).zeros((len(self.words), window.words), np.int64)
        start = COUNTERS + self.window.low - window.low
        words[:, :COUNTERS] = self.words[:, :COUNTERS]
        words[:, start : start + self.window.words - COUNTERS] = self.words[:, COUNTERS:]
        return Tally(words, window)


class Reducer(ABC):
    """Reduces `axes` of one or two operands of equal shape. Results have the other axes."""

    axes: tuple[int, ...]
    dtype: np.dtype
    #: The ufunc that merges two tallies' words, exactly and in any order.
    merge: np.ufunc
    #: The size of one result's tally: at most, and for ordinary data.
    full_bytes: int
    usual_bytes: int
    #: A product of floats has no exact tally of bounded size.
    can_absorb = True

    @abstractmethod
    def reduce(self, *operands: Array) -> Array:
        """The result for these operands alone."""

    @abstractmethod
    def absorb(self, *operands: Array, full: bool) -> Tally:
        """A tally of these operands. Unless it is to be `full`, its width depends on the data."""

    @abstractmethod
    def finish(self, tally: Tally, first_row: int = 0) -> Array:
        """One value for each row of the tally, which is used up. It may be a slice of the whole tally."""

    def shaped(self, values: Array, shape: tuple[int, ...]) -> Array:
        """The result, from the finished values of all rows."""
        return values.reshape(shape)
