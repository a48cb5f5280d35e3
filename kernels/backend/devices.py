"""One backend for each device, and arrays on either."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from . import threads
from .shapes import Box

#: A NumPy or CuPy array. CuPy ships no types, and copies NumPy's interface.
Array = np.ndarray
Scalar = int | float | complex | np.generic

_NUMBERS = frozenset([bool, int, float, complex])


class Backend:
    """The CPU. A subclass overrides what its array library does in another way."""

    name = "cpu"
    is_gpu = False
    xp: ModuleType = np
    #: Whether the array library's own kernels take float32 subnormals for zero.
    flushes_subnormals = False
    #: Elements in a temporary copy: within the second-level cache.
    slab = 1 << 16
    #: So many teams, or lone threads, with a job each keep the device busy. Work is not cut finer for less.
    busy_teams = 1
    busy_threads = 1

    def __repr__(self) -> str:
        return self.name

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def shares(self, shape: Sequence[int], axes: Sequence[int], cost: int = 1) -> list[Box]:
        """Boxes for two or more of the host's threads to work on, or none."""
        return threads.shares(shape, axes, cost)

    def adopt(self, array: Array) -> Array:
        """The values on this device. An array that is there already is not copied."""
        return to_host(array)

    def fill_value(self, value: np.generic) -> np.generic | Array:
        """What to assign to a part of an array, so that each element gets the bits of `value`."""
        return value

    def write(self, target: Array, values: Array | np.generic, mask: Array | np.generic | bool = True) -> None:
        """`np.copyto`, for `values` that may overlap the target."""
        if mask is True:
            target[...] = values
        else:
            np.copyto(target, values, "unsafe", mask)

    def write_rows(self, target: Array, places: tuple[Array, ...], rows: Array) -> None:
        """`target[places] = rows`. Of several rows for one place, the last stays."""
        target[places] = rows


class _Cuda(Backend):
    name = "cuda"
    is_gpu = True
    flushes_subnormals = True
    # Enough to hide a launch's time.
    slab = 1 << 24
    busy_teams = 1 << 14
    busy_threads = 1 << 17

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError as error:
            raise RuntimeError('device "cuda" needs CuPy: install spmd with its `cuda` extra') from error
        self.xp = cupy

    def address(self, array: Array) -> int:
        return array.data.ptr  # type: ignore[attr-defined]

    def shares(self, shape: Sequence[int], axes: Sequence[int], cost: int = 1) -> list[Box]:
        return []

    def adopt(self, array: Array) -> Array:
        if on_gpu(array):
            return array
        # CuPy turns a lone -0 into +0, as does its `x[...] = -0.0`.
        return self.xp.asarray(array if np.ndim(array) else np.reshape(array, 1)).reshape(np.shape(array))

    def fill_value(self, value: np.generic) -> np.generic | Array:
        # Copying from the host would wait for the GPU, but CuPy's own fill loses the sign of a zero.
        return self.adopt(np.asarray(value)) if value == 0 and any(value.tobytes()) else value

    def write(self, target: Array, values: Array | np.generic, mask: Array | np.generic | bool = True) -> None:
        if not isinstance(values, np.generic) and self.xp.may_share_memory(target, values):
            # CuPy's copy would race. `x[1:] += v` ends by assigning a view to itself.
            if is_same_view(target, values):
                return
            values = values.copy()
        if mask is True:
            self.xp.copyto(target, values, "unsafe")
        else:
            self.xp.copyto(target, values, "unsafe", self.adopt(mask))

    def write_rows(self, target: Array, places: tuple[Array, ...], rows: Array) -> None:
        if len(rows):
            # Threads with one place would race.
            flat = self.xp.ravel_multi_index(places, target.shape[: len(places)])
            last = len(flat) - 1 - self.xp.unique(flat[::-1], return_index=True)[1]
            target[tuple(index[last] for index in places)] = rows[last]


CPU = Backend()
_cuda = cache(_Cuda)


def backend_for(device: str) -> Backend:
    if device not in ("cpu", "cuda"):
        raise ValueError(f'unknown device {device!r}: use "cpu" or "cuda"')
    return CPU if device == "cpu" else _cuda()


@cache
def backend_of_type(kind: type) -> Backend:
    return _cuda() if kind.__module__.startswith("cupy") else CPU


def backend_of(array: object) -> Backend:
    return backend_of_type(array.__class__)


def module_of(array: Array) -> ModuleType:
    return backend_of_type(array.__class__).xp


def on_gpu(array: object) -> bool:
    return backend_of_type(array.__class__).is_gpu


def is_same_view(a: Array, b: Array) -> bool:
    def described(array: Array) -> tuple:
        return array.shape, array.strides, array.dtype, backend_of(array).address(array)

    return described(a) == described(b)


def as_plain_array(source: Any, fill: Scalar | None = None) -> Array:
    """A NumPy or CuPy array with `source`'s values. Masked ones become `fill`, by default NaN."""
    if type(source) is np.ndarray or on_gpu(source):
        return source
    if not hasattr(source, "mask") or not np.ma.is_masked(source):
        return np.asarray(source)
    if fill is None and source.dtype.kind not in "fc":
        raise ValueError(f"a masked {source.dtype} array has no NaN to stand for its masked values: give a fill value")
    return np.asarray(source.filled(np.nan if fill is None else fill))


def refuse_masked(source: object) -> None:
    """NumPy would skip masked cells, so neither NaN nor the data under them can stand in."""
    if isinstance(source, list | tuple):
        if not _NUMBERS.issuperset(map(type, source)):
            for item in source:
                refuse_masked(item)
    elif hasattr(source, "mask") and np.ma.is_masked(source):
        raise ValueError(
            "an operand has masked cells, and spmd keeps no masks: pass `m.filled(0)` or another value for them, "
            "or `m.filled(np.nan)` for `np.nansum`, `np.nanmean` and the like to skip"
        )


def as_plain_operand(source: Any) -> Array:
    """A NumPy or CuPy array that means what `source` means. Raises where a mask, a unit or the like would be lost."""
    if type(source) is np.ndarray or on_gpu(source):
        return source
    refuse_masked(source)
    if isinstance(source, np.ndarray) and _has_own_arithmetic(type(source)):
        raise TypeError(
            f"a {type(source).__name__} has arithmetic of its own, which would be lost: "
            "pass `np.asarray(a)` for its bare values, and write a matrix product with `@`"
        )
    return np.asarray(source)


def _has_own_arithmetic(kind: type[np.ndarray]) -> bool:
    return issubclass(kind, np.matrix) or kind.__array_ufunc__ is not np.ndarray.__array_ufunc__


def to_host(array: Array) -> np.ndarray:
    return array.get() if on_gpu(array) else array  # type: ignore[attr-defined]


def as_unsigned(integers: Array) -> Array:
    """A view in which negative values are the largest, so that one pass checks both ends of a range."""
    return integers.view(integers.dtype.str.replace("i", "u"))


def as_real(array: Array) -> Array:
    """A view of a complex array with a last axis for the real and the imaginary part."""
    return array[..., None].view(array.real.dtype)


def as_complex(parts: Array) -> Array:
    """The inverse of `as_real`."""
    return parts.view(np.promote_types(parts.dtype, np.complex64))[..., 0]
