"""Values in the type that a file keeps them in. A float may be rounded; any other change is refused."""

from __future__ import annotations

import numpy as np

_WIDER = "use a variable of a type that holds it"


def refuse_any(lost: np.ndarray, values: np.ndarray, cause: str) -> None:
    if lost.any():
        raise ValueError(f"cannot store {values[lost][0]}: {cause}")


def _range_of(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def _outside(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    least, most = _range_of(dtype)
    if values.dtype.kind == "f":
        # Unlike `most`, the next integer is a power of two, which a float holds exactly.
        return ~((values >= np.float64(least)) & (values < np.float64(most + 1)))
    return (values < least) | (values > most)


def holds_every(dtype: np.dtype, given: np.dtype) -> bool:
    if given.kind in "iu" and dtype.kind in "fc":
        # NumPy calls int64 to float64 safe.
        return np.iinfo(given).bits <= np.finfo(dtype).nmant
    return bool(np.can_cast(given, dtype))


def real_part(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        refuse_any(values.imag != 0, values, "the variable is real: use a complex one, or store `x.real`")
    return values.real


def converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if holds_every(dtype, values.dtype):
        return values.astype(dtype, copy=False)
    if dtype.kind != "c":
        values = real_part(values)
    result = values.astype(dtype)
    if dtype.kind in "biu":
        if values.dtype.kind == "f":
            refuse_any(~np.isfinite(values), values, f"{dtype.name} has no such value: replace it, or {_WIDER}")
            refuse_any(values != np.rint(values), values, f"{dtype.name} has no fractions: round it, or {_WIDER}")
        refuse_any(_outside(values, dtype), values, f"it is outside the range of {dtype.name}: {_WIDER}")
    elif values.dtype.kind in "iu":
        lost = _outside(result.real, values.dtype) | (result.real.astype(values.dtype) != values)
        refuse_any(lost, values, f"{dtype.name} would round this integer: convert it with `astype`, or {_WIDER}")
    else:
        for part in (np.real, np.imag) if values.dtype.kind == "c" else (np.real,):
            lost = np.isinf(part(result)) & np.isfinite(part(values))
            refuse_any(lost, values, f"it is outside the range of {dtype.name}: {_WIDER}")
    return result


def converted_packed(packed: np.ndarray, dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """`packed` holds the `values` after an offset and a scale, as floats."""
    if dtype.kind in "iu":
        packed = np.around(packed)
        lost = _outside(packed, dtype)
    else:
        lost = np.isfinite(values) & ~np.isfinite(packed.astype(dtype))
    refuse_any(lost, values, f"once packed it is outside the range of {dtype.name}: choose another scale and offset")
    return packed.astype(dtype)
