"""The translations of one function of the user's, and which of them serves a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import NamedTuple

import numpy as np

from ..loops.map_loop import ScalarFunction
from ..random.philox import Key
from .callables import WrappedFunction
from .rehearsal import Variables
from .statements import call_function
from .values import BOOL, FLOAT64, INT64, KEY, Cases, KernelError, Type, Unsupported, Value, checked, common_type, only
from .writer import Context, NeedsScalars, Writer

_PYTHON_TYPES = {bool: Type(BOOL, True, True), int: Type(INT64, True, True), float: Type(FLOAT64, True, True)}
_LEAST, _LARGEST = -(1 << 63), (1 << 63) - 1


class Translation(NamedTuple):
    #: It takes the element's global index, then the user's arguments.
    function: ScalarFunction
    #: Those of the results.
    dtypes: tuple[np.dtype, ...]
    uses_index: bool
    #: Those of the arguments. One that is a constant has been compiled in, and its value is not read.
    types: tuple[Type, ...]


def _type_of(argument: object, fixed: tuple[type, ...]) -> Type:
    """Python numbers of the `fixed` types become constants. What is no number or key has a dtype."""
    kind = type(argument)
    if kind in fixed or (type(argument) is int and not _LEAST <= argument <= _LARGEST):
        return Type.of_constant(argument)
    if kind in _PYTHON_TYPES:
        return _PYTHON_TYPES[kind]
    if kind is Key:
        return Type(KEY)
    if kind is complex:
        return Type(np.dtype(kind))
    return Type(argument.dtype, False, isinstance(argument, np.generic))  # type: ignore[attr-defined]


class _Draft:
    """A function's code for some types of arguments, or its refusal. Their values may still decide its dtypes."""

    def __init__(self, function: FunctionType, types: tuple[Type, ...]) -> None:
        self._types, self._refusal = types, ""
        self._rehearse: Callable[[Sequence[object]], Variables] | None = None
        self._last_rehearsed: tuple[list[object], Translation] | None = None
        self._returning = cache(self._translation_returning)
        try:
            try:
                self._write(function, Context(on_arrays=True))
            except NeedsScalars:
                self._write(function, Context(on_arrays=False))
        except KernelError as error:
            self._refusal = str(error)

    def _write(self, function: FunctionType, context: Context) -> None:
        def refusal(cause: str) -> str:
            code = function.__code__
            return f'cannot compile {code.co_name}: {cause}\n  File "{code.co_filename}", line {code.co_firstlineno}'

        self._context, self._writer = context, Writer(context, refusal)
        try:
            arguments = [only(self._argument(index, own)) for index, own in enumerate(self._types)]
            result = call_function(self._writer, function, arguments)
            self._results = [self._result(part) for part in (result if isinstance(result, list) else [result])]
        except Unsupported as error:
            raise KernelError(refusal(str(error))) from None
        if context.rehearsal.has_checks or any(len(cases.values) > 1 for cases in self._results):
            self._rehearse = context.rehearsal.compiled(function.__code__.co_name)
        else:
            self._plain = self._returning(*(cases.values[0] for cases in self._results))

    def _argument(self, index: int, own: Type) -> Value:
        if own.number is not None:
            return self._writer.scalars.constant(own.number)
        if own.dtype != KEY:
            checked(own.dtype)
        return Value(own, f"given{index}", f"given[{index}]")

    def _result(self, part: Cases | list) -> Cases:
        """Python numbers adapt to its dtype where they can. Among several, the rehearsal says which one holds."""
        if isinstance(part, list):
            raise Unsupported("a result is a number, or a tuple of numbers")
        for own in part.types:
            checked(own.dtype)
        if {own.dtype for own in part.types if not own.is_python} == {common_type(part.types).dtype}:
            part = self._writer.in_common_type(part)
        if not all(own.is_storable for own in part.types):
            raise Unsupported("a result must fit 64 bits: make it a float")
        return part

    def _translation_returning(self, *values: Value) -> Translation:
        lines = [*self._writer.kernel.lines, f"    return {', '.join(value.code for value in values)}"]
        function = self._writer.function([f"given{index}" for index in range(len(self._types))], lines)
        dtypes = tuple(value.type.dtype for value in values)
        return Translation(function, dtypes, self._context.uses_index, self._types)

    @property
    def is_refused(self) -> bool:
        return bool(self._refusal)

    def is_current(self) -> bool:
        try:
            return all(look_up() is value for look_up, value in self._context.reads)
        except (AttributeError, ValueError):
            return False

    def translation_for(self, arguments: Sequence[object]) -> Translation:
        if self._refusal:
            raise KernelError(self._refusal)
        if not self._rehearse:
            return self._plain
        numbers = [argument if own.is_uniform else None for argument, own in zip(arguments, self._types)]
        last = self._last_rehearsed
        if last and last[0] == numbers:
            return last[1]
        variables, values = self._rehearse(numbers), []
        for cases in self._results:
            by_tag: dict[object, Value] = {value.type.tag: value for value in cases.values}
            values.append(by_tag[variables[cases.tag]] if len(by_tag) > 1 else cases.values[0])
        translation = self._returning(*values)
        self._last_rehearsed = numbers, translation
        return translation


class Translator(WrappedFunction):
    """Gives the translation of `function` that suits some arguments."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self._drafts: dict[tuple[Type, ...], _Draft] = {}

    def _translation(self, arguments: Sequence[object], fixed: tuple[type, ...]) -> Translation:
        types = tuple([_type_of(argument, fixed) for argument in arguments])
        draft = self._drafts.get(types)
        if draft is None or not draft.is_current():
            draft = self._drafts[types] = _Draft(self.function, types)
        return draft.translation_for(arguments)

    def translation_for(self, arguments: Sequence[object]) -> Translation:
        """Where 64 bits cannot hold the arithmetic on a Python argument, that is compiled in, and Python does it."""
        try:
            return self._translation(arguments, ())
        except KernelError:
            with suppress(KernelError):
                return self._translation(arguments, (bool, int))
            try:
                return self._translation(arguments, (bool, int, float))
            except KernelError as error:
                # The user may now define what was missing.
                self._drafts = {types: draft for types, draft in self._drafts.items() if not draft.is_refused}
                raise error from None
