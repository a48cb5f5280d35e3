"""What a reduction tells the loops that run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from ..compiler.intrinsics import Number, Pointer
from ..floats.digits import Window
from .tiling import Tiling

State = tuple[Number, Number, Number, Number, Number]


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction over one or two operands. Its state is a tuple of five `state_dtype` scalars.

    Only the first `planes` of them are kept in memory. The loops split the elements among states at will.
    """

    operands: tuple[np.dtype, ...]
    state_dtype: np.dtype
    planes: int
    start: Callable[[], State]
    #: `step(state, a, b, position)`.
    step: Callable[[State, Number, Number, int], State]
    merge: Callable[[State, State], State]


@dataclass(frozen=True, eq=False)
class Finish:
    """`write(state, out, index, divisor, divisors)` stores a result and says whether it is undecided."""

    dtype: np.dtype
    write: Callable[[State, Pointer, int, int, Pointer], bool]


@cache
def state_memory(planes: int) -> tuple[Callable[[Pointer, int], State], Callable[[Pointer, int, State], None]]:
    """Functions that load and store a state whose scalars lie `pitch` apart."""

    def load(memory: Pointer, pitch: int) -> State:
        if planes == 1:
            return memory[0], memory[0], memory[0], memory[0], memory[0]
        if planes == 2:
            return memory[0], memory[pitch], memory[0], memory[0], memory[0]
        if planes == 3:
            return memory[0], memory[pitch], memory[2 * pitch], memory[0], memory[0]
        return memory[0], memory[pitch], memory[2 * pitch], memory[3 * pitch], memory[4 * pitch]

    def store(memory: Pointer, pitch: int, state: State) -> None:
        memory[0] = state[0]
        if planes > 1:
            memory[pitch] = state[1]
        if planes > 2:
            memory[2 * pitch] = state[2]
        if planes > 3:
            memory[3 * pitch] = state[3]
            memory[4 * pitch] = state[4]

    return load, store


@dataclass(frozen=True, eq=False)
class Term:
    fold: Fold
    #: Digits enough for any sum of these terms.
    window: Window
    #: `deposit(sink, a, b)` adds one term to a wide accumulator.
    deposit: Callable[..., None]
    #: `value(a, b)` is the term, if it always fits one double.
    value: Callable[..., float] | None = None
    #: For when `fold`, which keeps one level, has lost something: a slower fold that keeps two.
    careful: Fold | None = None
    #: A quicker fold, which bounds its error but does not notice when there is none.
    rough: Fold | None = None


class FoldLaunch(NamedTuple):
    """`run(out, a, b, tiling, *others)` does the work."""

    run: Callable[..., bool | None]
    tiling: Tiling
    #: It writes so many results for each output, each for a stretch of the depth.
    parts: int = 1


class DeviceLoops(Protocol):
    """What `cpu_loops` and `gpu_loops` both have."""

    def fold_launch(self, fold: Fold, finish: Finish, loops: Tiling, /, in_parts: bool = False) -> FoldLaunch:
        """It also takes a divisor and divisors, and says whether some results may be undecided."""

    def absorb_launch(self, term: Term, loops: Tiling, /) -> FoldLaunch:
        """It adds to wide accumulators, and also takes their window and where to report missed digits."""
