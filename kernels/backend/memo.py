"""A cache for calls that take about a microsecond in all."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

Value = TypeVar("Value")

_MOST_ENTRIES = 2048


class Memo(dict[tuple, Value]):
    """`memo[key]` is `function(*key)`. A hit takes half as long as one of `lru_cache`, and a memo is cheap to make."""

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., Value]) -> None:
        self._function = function

    def __missing__(self, key: tuple) -> Value:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        value = self[key] = self._function(*key)
        return value
