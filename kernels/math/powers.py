"""The shortcuts of NumPy's `**`, which can differ from `np.power` in the last bit."""

from __future__ import annotations

import numpy as np

#: Only these Python numbers have one: 2.0 has none, nor has `np.int64(2)`.
SPECIAL_EXPONENTS = (2, -1, 0.5)


def power_shortcut(exponent: object, dtype: np.dtype) -> np.ufunc | None:
    """What `x ** exponent` calls in place of `np.power`, for an array `x` of `dtype`."""
    if type(exponent) is int and exponent == 2:
        return np.square
    if dtype.kind not in "fc":
        return None
    if type(exponent) is int and exponent == -1:
        return np.reciprocal
    if type(exponent) is float and exponent == 0.5:
        return np.sqrt
    return None
