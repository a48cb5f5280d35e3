"""Lineage: a hash of how an array was made, which each collective compares between the ranks.

It has to be equal in all processes. Python's hashes of numbers and of tuples of them are; those of text, None and NaN
are not, so they never go in as they are.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from math import copysign

import numpy as np

from ..kernels.backend.devices import Array
from ..kernels.compiler.kernel import describe

#: So many elements of a plain operand count, which costs a fraction of a small operation.
FEW_SAMPLES = 64
#: And so many where a call sends messages anyway.
MANY_SAMPLES = 1 << 13

_NAN = 0x7FF8
#: What a number adds to a hash.
Token = float | tuple["Token", "Token"]


def number_token(number: complex) -> Token:
    """Equal for equal numbers of any type. Python's own hash would confuse -1 with -2, and -0.0 with 0.0."""
    if number.imag:
        return number_token(number.real), number_token(number.imag)
    real = number.real
    if real > 0:
        return real
    if real < 0:
        return -real, 1
    return (0, copysign(2.0, real)) if real == 0 else _NAN


def array_token(array: Array, samples: int) -> int:
    """Of at most `samples` elements, spread over the array. Reading a GPU's would make the host wait."""
    if not isinstance(array, np.ndarray):
        return 0
    if array.size > samples:
        array = array[_sampled_places(array.shape, samples)]
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return zlib.crc32(array.tobytes())


@lru_cache(maxsize=64)
def _sampled_places(shape: tuple[int, ...], samples: int) -> tuple[np.ndarray, ...]:
    """Multiples of the golden ratio keep to no row or column, as an even step could. Both ends are among them."""
    fractions = np.sort(np.arange(samples) * 0.6180339887498949 % 1)
    places = (fractions * (last := np.prod(shape) - 1)).astype(np.intp)
    places[-1] = last
    return np.unravel_index(places, shape)


@lru_cache(maxsize=1024)
def text_token(*parts: object) -> int:
    """Of names, dtypes, layouts, kernels' functions and tuples of them."""
    text = _text(parts)
    assert " at 0x" not in text, f"an address differs between processes: {text}"
    return zlib.crc32(text.encode())


def _text(value: object) -> str:
    return f"({', '.join(map(_text, value))})" if isinstance(value, tuple) else describe(value)
