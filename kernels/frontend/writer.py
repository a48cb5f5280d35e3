"""Writes one function of a kernel, and beside it the same steps of the rehearsal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, product
from types import FunctionType
from typing import cast

import numpy as np

from ..compiler.generating import generated
from ..loops.map_loop import ScalarFunction
from ..random.philox import Key
from .rehearsal import Lines, Rehearsal
from .scalars import Scalars
from .values import BOOL, FLOAT64, INT64, KEY, Cases, Item, Unsupported, Value, common_type, joined, numbers_in, only

_VARIABLE = re.compile(r"\bplace\d\w*")
_ASSIGNMENT = re.compile(r" +(place\d\w*) = ")


class NeedsScalars(Exception):
    """The function cannot run on arrays, so it is translated again under the rules for scalars."""


class Context:
    """What the functions of one kernel share."""

    def __init__(self, on_arrays: bool) -> None:
        #: Whether NumPy's rules for arrays hold: `+=` keeps a dtype, and a variable has its own type on each path.
        self.on_arrays = on_arrays
        self.rehearsal, self.uses_index = Rehearsal(), False
        #: How to look up each outer name that was read, and the value that was compiled in.
        self.reads: list[tuple[Callable[[], object], object]] = []
        self.callers: list[FunctionType] = []
        self.dtypes: dict[str, np.dtype] = {}
        self._numbers = count()

    def new_place(self) -> str:
        """A variable is a *place*. It has a tag, and a slot for each of its types."""
        return f"place{next(self._numbers)}"

    def need_scalars(self) -> None:
        if self.on_arrays:
            raise NeedsScalars


def variables_of(item: Item) -> list[str]:
    """The slots and tags that hold an item that has been stored."""
    names = []
    for cases in numbers_in(item):
        names += [name for value in cases.values for name in (value.code, value.unwrapped) if name]
        if len(cases.values) > 1:
            names.append(cases.tag)
    return names


def _without_unread_assignments(lines: list[str]) -> list[str]:
    while True:
        reads = Counter(name for line in lines for name in _VARIABLE.findall(_ASSIGNMENT.sub("", line)))
        kept = [line for line in lines if not (found := _ASSIGNMENT.match(line)) or reads[found[1]]]
        if len(kept) == len(lines):
            return lines
        lines = kept


def _zero(dtype: np.dtype) -> str:
    if dtype == KEY:
        return f"({'np.int64(0), ' * len(Key._fields)})"
    return "False" if dtype == BOOL else f"np.{dtype.name}(0)"


class Writer:
    def __init__(self, context: Context, refusal: Callable[[str], str]) -> None:
        self.context, self.kernel, self.rehearsal = context, Lines(), context.rehearsal
        self.scalars = Scalars(context.rehearsal, refusal)

    def function(self, parameters: Sequence[str], lines: list[str]) -> ScalarFunction:
        lines = _without_unread_assignments(lines)
        # Both compilers want a variable to have a value on every path.
        defined, undefined = set(parameters), dict[str, None]()
        for line in lines:
            targets, _, source = line.rpartition(" = ")
            undefined |= dict.fromkeys(name for name in _VARIABLE.findall(source) if name not in defined)
            if targets.startswith("    place"):
                defined.update(_VARIABLE.findall(targets))
        start = [f"    {name} = {_zero(self.context.dtypes[name])}" for name in undefined]
        header = f"def user_kernel({', '.join(['position', *parameters])}):"
        return generated("\n".join([header, *start, *lines, ""]), **self.scalars.scope)

    def _set(self, name: str, dtype: np.dtype, code: str, python: str | None) -> None:
        self.context.dtypes[name] = dtype
        self.kernel.add(f"{name} = {code}")
        if python:
            self.rehearsal.add(f"v[{name!r}] = {python}")

    def _store_value(self, place: str, value: Value) -> Value:
        own, slot = value.type, f"{place}_{value.type.tag}"
        python = value.python if own.is_uniform else None
        if not own.is_python or own.dtype != INT64:
            self._set(slot, own.dtype, value.code, python)
            return Value(own, slot, f"v[{slot!r}]")
        # Each of the two may read the other's old value.
        held, unwrapped = self.context.new_place(), f"{slot}_unwrapped"
        self._set(held, FLOAT64, self.scalars.cast(value, FLOAT64) if own.is_storable else _zero(FLOAT64), None)
        self._set(slot, INT64, value.code, python)
        self._set(unwrapped, FLOAT64, held, None)
        return Value(own, slot, f"v[{slot!r}]", unwrapped)

    def store(self, place: str, item: Item) -> Item:
        if isinstance(item, list):
            return [self.store(f"{place}_part{index}", part) for index, part in enumerate(item)]
        stored, tag = [self._store_value(place, value) for value in item.values], f"{place}_tag"
        if len(stored) == 1:
            self._set(tag, INT64, str(stored[0].type.tag), str(stored[0].type.tag))
        else:
            self._set(tag, INT64, item.tag, f"v[{item.tag!r}]")
        return Cases(tuple(stored), tag)

    def held(self, item: Item) -> Item:
        return self.store(self.context.new_place(), item)

    @contextmanager
    def branch(self, test: Value, taken_if: bool) -> Iterator[None]:
        """One of the two branches on a bool, the true one first."""
        with self.kernel.under(f"if {test.code}:" if taken_if else "else:"):
            if test.type.is_uniform:
                with self.rehearsal.under(f"if {test.python}:" if taken_if else "else:"):
                    yield
            else:
                self.context.need_scalars()
                with self.rehearsal.possible_branch():
                    yield

    def each(self, operation: Callable[..., Value], *operands: Item) -> Cases:
        """The operation for every combination of types that the operands may have."""
        numbers = [operand for operand in operands if isinstance(operand, Cases)]
        if len(numbers) < len(operands):
            raise Unsupported("this needs a number, not a tuple")
        varying = {cases.tag: cases.types for cases in numbers if len(cases.values) > 1}
        if not varying:
            return only(operation(*(cases.values[0] for cases in numbers)))
        place, results = self.context.new_place(), []
        for types in product(*varying.values()):
            chosen = dict(zip(varying, types))
            values = [cases.values[cases.types.index(chosen.get(cases.tag, cases.types[0]))] for cases in numbers]
            in_kernel = " & ".join(f"({tag} == {own.tag})" for tag, own in chosen.items())
            in_python = " and ".join(f"v[{tag!r}] == {own.tag}" for tag, own in chosen.items())
            with self.kernel.under(f"if {in_kernel}:"), self.rehearsal.under(f"if {in_python}:"):
                results.append(self.store(place, only(operation(*values))))
        return cast(Cases, joined(results))

    def in_common_type(self, item: Cases) -> Cases:
        if len(item.values) == 1:
            return item
        common = common_type(item.types)

        def convert(value: Value) -> Value:
            converted = self.scalars.as_type(value, common.dtype, common.is_python)
            code = self.scalars.cast(converted, common.dtype)
            own = common._replace(is_uniform=value.type.is_uniform, may_wrap=converted.type.may_wrap)
            return Value(own, code, converted.python, converted.unwrapped)

        return self.each(convert, item)

    def where_paths_meet(self, item: Item, is_uniform: bool) -> Item:
        """What a stored item is after a branch or a loop. `is_uniform` says that all elements took the same path."""
        if isinstance(item, list):
            return [self.where_paths_meet(part, is_uniform) for part in item]
        if not is_uniform:
            # The rehearsal cannot know which path was taken. Constants stay, so that they are still checked.
            unknown = (value._replace(type=value.type._replace(is_uniform=False)) for value in item.values)
            item = item._replace(values=tuple(unknown))
        if not self.context.on_arrays:
            item = self.in_common_type(item)
        return item if is_uniform else varying(item, is_uniform=False)


def varying(item: Item, is_uniform: bool = True) -> Item:
    """A stored item that is no longer a constant, and without `is_uniform` not the same for all elements either."""
    if isinstance(item, list):
        return [varying(part, is_uniform) for part in item]
    changed = [
        value._replace(type=value.type._replace(is_uniform=is_uniform and value.type.is_uniform, literal=None))
        for value in item.values
    ]
    # Joining refuses a constant that its slot cannot hold.
    return joined([item, item._replace(values=tuple(changed))])
