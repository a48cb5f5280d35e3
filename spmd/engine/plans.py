"""The one path of every operation: a primitive is planned once for its operands' forms, and the plan is executed."""

from __future__ import annotations

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Apply, Given, Options, Plan, Planned, applying, planned
from ..core.forms import Form
from ..core.lineage import text_token
from ..core.operands import PYTHON_NUMBERS, Opaque, replicated
from ..core.types import ArrayLike
from ..kernels.backend.devices import Backend
from ..kernels.backend.memo import Memo
from ..rules import Layout


class Input(NamedTuple):
    """An operand, as a plan sees it. A plain one counts as a replicated array in C's order."""

    form: Form
    #: `ShardedArray`, `np.ndarray` for a plain array on either device, `Opaque`, or the type of a scalar.
    type: builtins.type

    @property
    def is_scalar(self) -> bool:
        return self.type not in (ShardedArray, np.ndarray)

    @property
    def kind(self) -> np.dtype | builtins.type:
        """What NumPy's promotion sees of it: a Python number adapts to the arrays that it meets."""
        return self.type if self.type in (int, float, complex) else self.form.dtype


class Site(NamedTuple):
    """Where a local function runs, and on what."""

    backend: Backend
    rank: int
    inputs: tuple[Input, ...]
    #: The layouts in which the operands come to it, and that of its result.
    layouts: tuple[Layout, ...]
    output: Layout

    @property
    def dtypes(self) -> list[np.dtype]:
        return [each.form.dtype for each in self.inputs]


class Primitive(ABC):
    """A rule, a local function and a guarantee. Its kinds are map, reduce, scan, move and route."""

    def __init__(self, name: str, guarantee: Guarantee, shown_rule: object) -> None:
        self.name, self.guarantee, self.shown_rule = name, guarantee, str(shown_rule)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    @abstractmethod
    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan: ...

    def salt(self, options: Options, output: Form) -> int:
        """What a call adds to its operands' lineage."""
        return text_token(self.name, options, output.shape, output.dtype)


def _as_input(given: Given, sharded: Form) -> Input:
    if isinstance(given, Form):
        return Input(given, ShardedArray)
    kind: type
    if isinstance(given, tuple):
        (shape, dtype), kind = given, np.ndarray
    else:
        is_number = given in PYTHON_NUMBERS or issubclass(given, np.generic)
        shape, dtype, kind = (), np.dtype(given if is_number else bool), given
    return Input(sharded.new(replicated(shape, sharded.layout.mesh), dtype), kind)


def inputs_of(given: tuple[Given, ...]) -> tuple[Input, ...]:
    sharded = next(each for each in given if isinstance(each, Form))
    return tuple(_as_input(each, sharded) for each in given)


def _plan(primitive: Primitive, options: Options, *given: Given) -> Planned:
    return planned(primitive.plan(inputs_of(given), options))


PLANS = Memo(_plan, 1 << 14)
_applying: Memo[Apply[Primitive]] = Memo(lambda count: applying(PLANS, count))
#: `apply` itself, for callers that know their number of operands and cannot spare a call.
apply_to_one, apply_to_two, apply_to_three = _applying[1,], _applying[2,], _applying[3,]


def apply(primitive: Primitive, options: Options, /, *operands: ArrayLike | Opaque) -> ShardedArray:
    """Executes the primitive's plan for these options and operands."""
    return _applying[len(operands),](primitive, options, *operands)


#: The same, typed for a primitive that gives a tuple.
apply_for_several = cast("Callable[..., tuple[ShardedArray, ...]]", apply)
