"""What the translator knows of a number, and of a variable that may have several types."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

PythonNumber = bool | int | float

BOOL, INT64, UINT64, FLOAT64 = map(np.dtype, (bool, np.int64, np.uint64, np.float64))
#: Stands for a random key, which can only be passed on.
KEY = np.dtype("V40")


class KernelError(TypeError):
    """A kernel holds code that cannot be compiled, or would not give its Python function's result.

    It is raised when the kernel is called, since what can be compiled depends on the operands.

    Parameters
    ----------
    message : str
        The cause, with the file and the line.

    Examples
    --------
    >>> @spmd.kernel
    ... def listed(x):
    ...     return [x, x]
    >>> try:
    ...     listed(spmd.ones(3))
    ... except spmd.KernelError as error:
    ...     print(str(error).splitlines()[0])
    cannot compile listed: `[x, x]` is not arithmetic on scalars
    """


class Unsupported(Exception):
    """The translator adds the user's line."""


class Type(NamedTuple):
    dtype: np.dtype
    #: A Python number, which adapts to the dtypes that it meets.
    is_python: bool = False
    #: The same for all elements.
    is_uniform: bool = False
    #: A Python number that is known when compiling, in hexadecimal, so that -0 and NaN compare as they should.
    literal: str | None = None
    #: A Python integer that elements may have taken past 64 bits.
    may_wrap: bool = False

    @classmethod
    def of_constant(cls, number: PythonNumber) -> Type:
        if isinstance(number, float):
            return cls(FLOAT64, True, True, number.hex())
        if isinstance(number, bool):
            return cls(BOOL, True, True, hex(number))
        return cls(UINT64 if number >= 1 << 63 else INT64, True, True, hex(number))

    @property
    def number(self) -> PythonNumber | None:
        if self.literal is None:
            return None
        if self.dtype == FLOAT64:
            return float.fromhex(self.literal)
        return self.literal == "0x1" if self.dtype == BOOL else int(self.literal, 16)

    @property
    def is_python_int(self) -> bool:
        return self.is_python and self.dtype.kind in "iu"

    @property
    def tag(self) -> int:
        """Tells the types of one variable apart while the kernel runs."""
        return 2 * np.dtype(self.dtype.str).num + self.is_python

    @property
    def for_promotion(self) -> np.dtype | type:
        """What NumPy's promotion sees."""
        if not self.is_python or self.dtype == BOOL:
            return self.dtype
        return float if self.dtype == FLOAT64 else int

    @property
    def is_storable(self) -> bool:
        return not self.is_python_int or self.number is None or fits(self.number, self.dtype)


def fits(number: object, dtype: np.dtype) -> bool:
    return isinstance(number, int) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def checked(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biuf" or dtype == np.float16:
        found = "a random key" if dtype == KEY else dtype
        raise Unsupported(f"this needs a bool, an integer, float32 or float64, not {found}")
    return dtype


def common_type(types: Sequence[Type]) -> Type:
    """As `np.where` joins them, except that Python numbers stay such."""
    is_uniform = all(each.is_uniform for each in types)
    if all(each.is_python for each in types):
        dtypes = [each.dtype for each in types]
        return Type(next(dtype for dtype in (FLOAT64, UINT64, INT64, BOOL) if dtype in dtypes), True, is_uniform)
    seen = [each.dtype.type(0).item() if each.is_python else checked(each.dtype) for each in types]
    return Type(np.result_type(*seen), False, is_uniform)


class Value(NamedTuple):
    type: Type
    #: Its expression in the kernel.
    code: str
    #: Its expression in the rehearsal, which counts only if the type is uniform.
    python: str = "None"
    #: If it may wrap: the same steps in doubles, which stand in for it once it has.
    unwrapped: str = ""


class Cases(NamedTuple):
    """A value for each type that a number may have. With several, the variable `tag` says which holds."""

    values: tuple[Value, ...]
    tag: str = ""

    @property
    def types(self) -> list[Type]:
        return [value.type for value in self.values]


#: What an expression gives: a number or a key, or a list for a tuple.
type Item = Cases | list[Item]


def only(value: Value) -> Cases:
    return Cases((value,))


def numbers_in(item: Item) -> Iterator[Cases]:
    if isinstance(item, Cases):
        yield item
    else:
        for part in item:
            yield from numbers_in(part)


def _merged(one: Value, other: Value) -> Value:
    if one.type == other.type:
        return one
    if not (one.type.is_storable and other.type.is_storable):
        raise Unsupported("a Python integer that varies has only 64 bits: make it a float, as in `1e23`")
    is_uniform, may_wrap = one.type.is_uniform and other.type.is_uniform, one.type.may_wrap or other.type.may_wrap
    return one._replace(type=one.type._replace(is_uniform=is_uniform, literal=None, may_wrap=may_wrap))


def joined(items: Iterable[Item]) -> Item:
    """What one variable holds where the paths meet on which it got these items."""
    items = list(items)
    numbers = [item for item in items if isinstance(item, Cases)]
    tuples = [item for item in items if isinstance(item, list)]
    if tuples and (numbers or len(set(map(len, tuples))) > 1):
        raise Unsupported("a variable or a result must be a number on every path, or a tuple of one length")
    if tuples:
        return [joined(parts) for parts in zip(*tuples)]
    by_tag: dict[int, Value] = {}
    for cases in numbers:
        for value in cases.values:
            by_tag[value.type.tag] = _merged(by_tag.get(value.type.tag, value), value)
    return Cases(tuple(by_tag[tag] for tag in sorted(by_tag)), numbers[0].tag)
