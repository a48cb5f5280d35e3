"""Random numbers for the user's own kernels: stateless functions of a key, an index and a draw number."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ..compiler.kernel import Kernel
from .philox import Key, call_words
from .samplers import normals32, normals64, picking, uniforms32, uniforms64


class KernelFunction:
    """Callable from `numba.njit`, `cupyx.jit` and `@spmd.kernel` code, and, slowly, from Python."""

    def __init__(self, name: str, function: Callable[..., Any], result: Any) -> None:
        self.__name__, self.function, self.result = name, function, result
        _ALL.append(self)

    def __repr__(self) -> str:
        return f"spmd.random.{self.__name__}"

    @cached_property
    def _kernel(self) -> Kernel:
        return Kernel(self.function, Key, int, int)

    def __call__(self, key: Key, index: int, draw: int) -> Any:
        return self._kernel.cpu(Key(*map(int, key)), index, draw)

    @property
    def _numba_type_(self) -> Any:
        from ..compiler.numba_calls import for_numba

        return for_numba(self.function)._numba_type_


_ALL: list[KernelFunction] = []


def offer_to_cupy() -> None:
    """Only a program that has imported `cupyx.jit` can have such kernels."""
    if "cupyx.jit" in sys.modules:
        from ..compiler.gpu_target import offer

        for each in _ALL:
            offer(each, each.function)


def _one_of(standard: Callable[..., Any], per_call: int) -> Callable[..., Any]:
    pick, shift = picking(per_call), per_call // 2

    def element(key: Key, index: int, draw: int) -> Any:
        return pick(standard(call_words(key, np.int64(index) >> shift, draw)), np.int64(index))

    return element


def _all_of(standard: Callable[..., Any]) -> Callable[..., Any]:
    def values(key: Key, call: int, draw: int) -> Any:
        return standard(call_words(key, np.int64(call), draw))

    return values


def _raw(words: Any) -> Any:
    return np.uint32(words[0]), np.uint32(words[1]), np.uint32(words[2]), np.uint32(words[3])


_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
uniform_at = KernelFunction("uniform_at", _one_of(uniforms64, 2), _FLOAT64)
normal_at = KernelFunction("normal_at", _one_of(normals64, 2), _FLOAT64)
uniform32_at = KernelFunction("uniform32_at", _one_of(uniforms32, 4), _FLOAT32)
normal32_at = KernelFunction("normal32_at", _one_of(normals32, 4), _FLOAT32)
uniform32x4_at = KernelFunction("uniform32x4_at", _all_of(uniforms32), (_FLOAT32,) * 4)
normal32x4_at = KernelFunction("normal32x4_at", _all_of(normals32), (_FLOAT32,) * 4)
words_at = KernelFunction("words_at", _all_of(_raw), (np.dtype(np.uint32),) * 4)
