"""Lineage: a hash of how an array was made, which each collective compares between the ranks.

It has to be equal in all processes. Python's hashes of numbers and of tuples of them are; those of text, None and NaN
are not, so they never go in as they are.
"""

from __future__ import annotations

import zlib
from functools import lru_cache
from math import copysign, frexp

import numpy as np

from ..kernels.backend.devices import Array
from ..kernels.backend.memo import Memo
from ..kernels.compiler.kernel import describe

#: So many elements of a plain operand count, which costs a fraction of a small operation.
FEW_SAMPLES = 16
#: And so many where a call sends messages anyway.
MANY_SAMPLES = 1 << 13

# Up to here, sampling costs more than it saves.
_ALWAYS_WHOLE = 64
#: A number between these is its own token.
LEAST_PLAIN, LARGEST_PLAIN = 2.0**-30, 2.0**30
_NAN, _EXPONENT_BIAS = 0x7FF8, 1 << 12
#: What a number adds to a hash.
Token = float | tuple["Token", "Token"]


def number_token(number: complex) -> Token:
    """Equal for equal numbers of any type.

    Python's own hash would confuse -1 with -2, -0.0 with 0.0, Inf with 314159, and any x with 2^61 x.
    """
    if number.imag:
        return number_token(number.real), number_token(number.imag)
    real = number.real
    if LEAST_PLAIN < real < LARGEST_PLAIN:
        return real
    if real == 0:
        return 0, copysign(2.0, real)
    if real != real:
        return _NAN, _NAN
    exponent = real.bit_length() if isinstance(real, int) else frexp(real)[1]
    return abs(real), 2 * exponent + (real < 0) + _EXPONENT_BIAS


def array_token(array: Array, samples: int) -> int:
    """Of so many elements, spread over the array. Reading a GPU's would make the host wait."""
    if not isinstance(array, np.ndarray):
        return 0
    if (size := array.size) > samples and size > _ALWAYS_WHOLE:
        places = _sampled_places[size, samples]
        array = array.ravel()[places] if array.flags.c_contiguous else array.flat[places]
    if samples > FEW_SAMPLES:
        array = _as_values(array)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    return zlib.crc32(array.tobytes())


def _as_values(array: np.ndarray) -> np.ndarray:
    """With the same bytes for indices of 32 and 64 bits, and for all NaNs."""
    if array.dtype.kind in "iu" and array.itemsize == 4:
        return array.astype(np.int64, copy=False)
    if array.dtype.kind in "fc" and (is_nan := np.isnan(array)).any():
        array = np.where(is_nan, np.nan, array)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _spread(size: int, samples: int) -> np.ndarray:
    """Multiples of the golden ratio keep to no row or column, as an even step could. Both ends are among them."""
    places = (np.sort(np.arange(samples) * 0.6180339887498949 % 1) * (size - 1)).astype(np.intp)
    places[-1] = size - 1
    return places


_sampled_places = Memo(_spread, most_entries=64)


@lru_cache(maxsize=1024)
def text_token(*parts: object) -> int:
    """Of names, dtypes, layouts, kernels' functions and tuples of them."""
    text = _text(parts)
    assert " at 0x" not in text, f"an address differs between processes: {text}"
    return zlib.crc32(text.encode())


def _text(value: object) -> str:
    return f"({', '.join(map(_text, value))})" if isinstance(value, tuple) else describe(value)
