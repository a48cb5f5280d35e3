"""A cache for calls that take about a microsecond in all."""

from __future__ import annotations

from collections.abc import Callable


class Memo[Value](dict[tuple, Value]):
    """`memo[key]` is `function(*key)`. A hit takes half as long as one of `lru_cache`, and a memo is cheap to make."""

    __slots__ = ("_function", "_most_entries")

    def __init__(self, function: Callable[..., Value], most_entries: int = 2048) -> None:
        self._function, self._most_entries = function, most_entries

    #: As that of `lru_cache`.
    cache_clear = dict.clear

    def __missing__(self, key: tuple) -> Value:
        if len(self) >= self._most_entries:
            self.clear()
        value = self[key] = self._function(*key)
        return value
