"""What a reduction tells the loops that run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ..compiler.intrinsics import Pointer
from ..floats.digits import Window


@dataclass(frozen=True, eq=False)
class Fold:
    """A reduction over one or two operands. Its state is a tuple of five `state_dtype` scalars.

    Only the first `planes` of them are kept in memory. The loops split the elements among states at will.
    """

    operands: tuple[np.dtype, ...]
    state_dtype: np.dtype
    planes: int
    #: `start()`, `step(state, a, b, position)` and `merge(state, state)` each give a state.
    start: Callable[..., Any]
    step: Callable[..., Any]
    merge: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Finish:
    """`write(state, out, index, divisor, divisors)` stores a result and says whether it is undecided."""

    dtype: np.dtype
    write: Callable[..., bool]


@cache
def state_memory(planes: int) -> tuple[Callable[..., Any], Callable[..., None]]:
    """Functions that load and store a state whose scalars lie `pitch` apart."""

    def load(memory: Pointer, pitch: int) -> Any:
        if planes == 1:
            return memory[0], memory[0], memory[0], memory[0], memory[0]
        if planes == 2:
            return memory[0], memory[pitch], memory[0], memory[0], memory[0]
        if planes == 3:
            return memory[0], memory[pitch], memory[2 * pitch], memory[0], memory[0]
        return memory[0], memory[pitch], memory[2 * pitch], memory[3 * pitch], memory[4 * pitch]

    def store(memory: Pointer, pitch: int, state: Any) -> None:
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
