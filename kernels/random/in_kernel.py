"""Random numbers for the user's own kernels: stateless functions of a key, an index and a draw number."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import update_wrapper

import numpy as np

from ..compiler.kernel import CallableFromNumba, Kernel
from .philox import Key, call_words
from .samplers import normals32, normals64, picking, uniforms32, uniforms64

_FLOAT32, _FLOAT64, _UINT32 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.uint32)
_one_of_two, _one_of_four = picking(2), picking(4)


class KernelFunction[Result](CallableFromNumba):
    """Callable from `numba.njit`, `cupyx.jit` and `@spmd.kernel` code, and from Python."""

    def __init__(self, function: Callable[[Key, int, int], Result], dtypes: tuple[np.dtype, ...]) -> None:
        update_wrapper(self, function)
        self.__name__ = self.__qualname__ = function.__name__.removeprefix("_")
        self.function = function
        #: Of the result, or of its items if there are several.
        self.dtypes = dtypes
        self._kernel = Kernel(function, Key, int, int)
        _ALL.append(self)

    def __repr__(self) -> str:
        return f"spmd.random.{self.__name__}"

    def __call__(self, key: Key, index: int, draw: int) -> Result:
        return self._kernel.cpu(Key(*map(int, key)), index, draw)


_ALL: list[KernelFunction] = []


def offer_to_cupy() -> None:
    """Only a program that has imported `cupyx.jit` can have such kernels."""
    if "cupyx.jit" in sys.modules:
        from ..compiler.cuda.transpiling import offer

        for each in _ALL:
            offer(each, each.function)


def _uniform_at(key: Key, index: int, draw: int) -> float:
    """One element of a float64 draw of `Generator.random`.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        The element's position in C order, below the key's size.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    float
        Uniform in [0, 1).

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).random(8).gather()
    >>> spmd.random.uniform_at(key, 5, 0) == float(values[5])
    True
    """
    return _one_of_two(uniforms64(call_words(key, np.int64(index) >> 1, draw)), np.int64(index))


def _normal_at(key: Key, index: int, draw: int) -> float:
    """One element of a float64 draw of `Generator.standard_normal`.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        The element's position in C order, below the key's size.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    float
        Standard normal.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).standard_normal(8).gather()
    >>> spmd.random.normal_at(key, 5, 0) == float(values[5])
    True
    """
    return _one_of_two(normals64(call_words(key, np.int64(index) >> 1, draw)), np.int64(index))


def _uniform32_at(key: Key, index: int, draw: int) -> float:
    """One element of a float32 draw of `Generator.random`.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        The element's position in C order, below the key's size.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    float
        Uniform in [0, 1). In compiled code it is a float32.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).random(8, np.float32).gather()
    >>> spmd.random.uniform32_at(key, 5, 0) == float(values[5])
    True
    """
    return _one_of_four(uniforms32(call_words(key, np.int64(index) >> 2, draw)), np.int64(index))


def _normal32_at(key: Key, index: int, draw: int) -> float:
    """One element of a float32 draw of `Generator.standard_normal`.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        The element's position in C order, below the key's size.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    float
        Standard normal. In compiled code it is a float32.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).standard_normal(8, np.float32).gather()
    >>> spmd.random.normal32_at(key, 5, 0) == float(values[5])
    True
    """
    return _one_of_four(normals32(call_words(key, np.int64(index) >> 2, draw)), np.int64(index))


def _uniform32x4_at(key: Key, index: int, draw: int) -> tuple[float, float, float, float]:
    """Four elements of a float32 draw of `Generator.random`, for the price of one.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        Stands for the elements from `4 * index` to `4 * index + 3`.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    tuple of four floats
        Each is uniform in [0, 1). In compiled code they are float32.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).random(8, np.float32).gather()
    >>> list(spmd.random.uniform32x4_at(key, 1, 0)) == values[4:].tolist()
    True
    """
    return uniforms32(call_words(key, np.int64(index), draw))


def _normal32x4_at(key: Key, index: int, draw: int) -> tuple[float, float, float, float]:
    """Four elements of a float32 draw of `Generator.standard_normal`, for the price of one.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        Stands for the elements from `4 * index` to `4 * index + 3`.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    tuple of four floats
        Each is standard normal. In compiled code they are float32.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> values = spmd.random.Generator(0).standard_normal(8, np.float32).gather()
    >>> list(spmd.random.normal32x4_at(key, 1, 0)) == values[4:].tolist()
    True
    """
    return normals32(call_words(key, np.int64(index), draw))


def _words_at(key: Key, index: int, draw: int) -> tuple[int, int, int, int]:
    """The four raw words of one Philox call.

    It works in `spmd.kernel`, `numba.njit` and `cupyx.jit` code, and in Python.

    Parameters
    ----------
    key : Key
        From `Generator.key`.
    index : int
        The call's number. A key has one call for every two elements of its size.
    draw : int
        With 0 the values are those of the array draw. Each other number below 2^32 gives an independent draw.

    Returns
    -------
    tuple of four ints
        Each has 32 random bits. In compiled code they are uint32.

    Examples
    --------
    >>> key = spmd.random.Generator(0).key(8)
    >>> [hex(word) for word in spmd.random.words_at(key, 0, 0)]
    ['0x6627e8d5', '0xe169c58d', '0xbc57ac4c', '0x9b00dbd8']
    """
    words = call_words(key, np.int64(index), draw)
    return np.uint32(words[0]), np.uint32(words[1]), np.uint32(words[2]), np.uint32(words[3])


# Not by a decorator, of which `cupyx.jit` would warn.
uniform_at = KernelFunction(_uniform_at, (_FLOAT64,))
normal_at = KernelFunction(_normal_at, (_FLOAT64,))
uniform32_at = KernelFunction(_uniform32_at, (_FLOAT32,))
normal32_at = KernelFunction(_normal32_at, (_FLOAT32,))
uniform32x4_at = KernelFunction(_uniform32x4_at, (_FLOAT32,) * 4)
normal32x4_at = KernelFunction(_normal32x4_at, (_FLOAT32,) * 4)
words_at = KernelFunction(_words_at, (_UINT32,) * 4)
