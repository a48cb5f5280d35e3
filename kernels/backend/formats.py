"""The dtypes that spmd accepts, and the formats of its floats."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype` in native byte order."""
    native = np.dtype(dtype)
    if not native.isnative:
        native = native.newbyteorder("=")
    if native not in _DTYPES:
        raise TypeError(
            f"dtype {np.dtype(dtype)} is not supported: use bool, an integer, float16/32/64 or complex64/128"
        )
    return native


def loaded_as(dtype: np.dtype) -> np.dtype:
    """The dtype in which kernels read values of `dtype`."""
    return {"e": np.dtype(np.float32), "?": np.dtype(np.uint8)}.get(dtype.char, dtype)
