"""The dtypes that spmd accepts, and the formats of its floats."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
FLOAT16, FLOAT32, FLOAT64 = np.dtype(np.float16), np.dtype(np.float32), np.dtype(np.float64)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class FloatFormat:
    """A binary format with subnormals, Inf and NaN."""

    dtype: np.dtype
    #: The bits of a significand, with the implicit one.
    precision: int
    exponent_bits: int
    #: Kernels read and write its values in this dtype, which holds each of them.
    stored_as: np.dtype
    #: The integer with the width of `stored_as`.
    key_dtype: np.dtype

    @property
    def overflow_exponent(self) -> int:
        """Of the first power of two that is Inf."""
        return 1 << (self.exponent_bits - 1)

    @property
    def normal_exponent(self) -> int:
        """Of the least normal number."""
        return 2 - self.overflow_exponent

    @property
    def least_exponent(self) -> int:
        """Of the least subnormal number."""
        return self.normal_exponent - self.precision + 1

    @property
    def infinity_bits(self) -> int:
        return ((1 << self.exponent_bits) - 1) << (self.precision - 1)

    @property
    def is_native(self) -> bool:
        """Whether kernels can compute in it."""
        return self.stored_as == self.dtype


HALF = FloatFormat(FLOAT16, precision=11, exponent_bits=5, stored_as=FLOAT32, key_dtype=INT32)
SINGLE = FloatFormat(FLOAT32, precision=24, exponent_bits=8, stored_as=FLOAT32, key_dtype=INT32)
DOUBLE = FloatFormat(FLOAT64, precision=53, exponent_bits=11, stored_as=FLOAT64, key_dtype=INT64)
#: By a dtype's character code.
_FORMATS = {"e": HALF, "f": SINGLE, "d": DOUBLE, "F": SINGLE, "D": DOUBLE}
_LOADED_AS = {"?": np.dtype(np.uint8), HALF.dtype.char: HALF.stored_as}

# The bits of a double, in which kernels do all exact arithmetic. Those of Inf are also the exponent's mask.
INFINITY_BITS = DOUBLE.infinity_bits
IMPLICIT_BIT = 1 << (DOUBLE.precision - 1)
FRACTION_MASK = IMPLICIT_BIT - 1
MAGNITUDE_MASK = INFINITY_BITS | FRACTION_MASK
NAN_BITS = INFINITY_BITS | IMPLICIT_BIT >> 1


def format_of(dtype: np.dtype) -> FloatFormat:
    """That of a float, or of a complex number's parts."""
    return _FORMATS[dtype.char]


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype` in native byte order."""
    native = np.dtype(dtype)
    if not native.isnative:
        native = native.newbyteorder("=")
    if native not in DTYPES:
        raise TypeError(
            f"dtype {np.dtype(dtype)} is not supported: use bool, an integer, float16/32/64 or complex64/128"
        )
    return native


def loaded_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels read values of `dtype`."""
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    return _LOADED_AS.get(dtype.char, dtype)
