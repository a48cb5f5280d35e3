"""An array's form: all that a plan needs to know of it, and none of its values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from math import prod

import numpy as np

from ..kernels.backend.devices import Backend
from ..kernels.backend.shapes import Axes
from ..rules import Layout


class Ghost(np.ndarray):
    """A view of memory that does not exist, on which NumPy works out its own rules. It must never be read."""

    def __repr__(self) -> str:
        return f"Ghost({self.shape})"

    __str__ = __repr__


class Form:
    """Make one with `form_for`, so that equal forms are mostly one object, which is quick to look up.

    `strides` are those that the whole array would have in NumPy. They decide which results are views. A block's own
    strides, which differ from rank to rank, never do.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: np.dtype,
        rank: int,
        backend: Backend,
        strides: tuple[int, ...],
        is_scalar: bool,
        is_read_only: bool,
    ) -> None:
        self.layout, self.dtype, self.rank, self.backend, self.strides = layout, dtype, rank, backend, strides
        #: Whether NumPy would have given a scalar, which no view shares and `+=` leaves alone.
        self.is_scalar = is_scalar
        self.is_read_only = is_read_only
        self.shape, self.ndim, self.size = layout.shape, len(layout.shape), prod(layout.shape)
        self.box, self.block_shape = layout.box(rank), layout.block_shape(rank)

    def new(self, layout: Layout, dtype: np.dtype, order: Axes | None = None, is_scalar: bool = False) -> Form:
        """The form of a new array on the same rank and device."""
        return form_for(layout, dtype, self.rank, self.backend, order, is_scalar)

    def view(self, layout: Layout, ghost: np.ndarray, is_scalar: bool = False) -> Form:
        strides = tuple(stride if length > 1 else 0 for length, stride in zip(ghost.shape, ghost.strides))
        return _form(layout, ghost.dtype, self.rank, self.backend, strides, is_scalar, not ghost.flags.writeable)

    @cached_property
    def resolved(self) -> Form:
        return self.view(self.layout.resolved(), self.ghost, self.is_scalar)

    @cached_property
    def ghost(self) -> np.ndarray:
        memory = np.zeros(1, self.dtype).view(Ghost)
        return np.lib.stride_tricks.as_strided(memory, self.shape, self.strides, True, not self.is_read_only)

    @cached_property
    def order(self) -> Axes:
        return order_of(self.ghost)

    @cached_property
    def is_in_c_order(self) -> bool:
        """Gaps and negative steps do not count."""
        steps = [abs(stride) for length, stride in zip(self.shape, self.strides) if length > 1]
        return not self.size or (0 not in steps and steps == sorted(steps, reverse=True))

    def miniature(self) -> np.ndarray:
        """A real array whose axes have at most two elements, and lie in the same order in memory."""
        shape = [min(length, 2) for length in self.shape]
        distinct = [shape[axis] if self.strides[axis] else min(shape[axis], 1) for axis in self.order]
        return np.broadcast_to(np.zeros(distinct, np.int8).transpose(np.argsort(self.order)), shape)


_form = lru_cache(maxsize=1 << 14)(Form)


@lru_cache(maxsize=1 << 12)
def form_for(
    layout: Layout, dtype: np.dtype, rank: int, backend: Backend, order: Axes | None = None, is_scalar: bool = False
) -> Form:
    """Of a new array whose axes lie in this `order` in NumPy's memory, slowest first; by default C's."""
    shape = layout.shape
    strides, step = [0] * len(shape), dtype.itemsize
    for axis in reversed(order or range(len(shape))):
        if shape[axis] > 1:
            strides[axis], step = step, step * shape[axis]
    # NumPy's own object for the native dtype, which every look-up finds by identity.
    return _form(layout, np.dtype(dtype.char), rank, backend, tuple(strides), is_scalar and not shape, False)


def order_of(array: np.ndarray) -> Axes:
    return tuple(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))


def numpys_order(function: Callable[..., np.ndarray], forms: Sequence[Form]) -> Axes | None:
    """The order in memory of the result of a NumPy function that keeps C's order."""
    if all(form.is_in_c_order for form in forms):
        return None
    return order_of(np.asarray(function(*(form.miniature() for form in forms))))


def order_of_a_copy(form: Form, order: str | None) -> Axes | None:
    """For NumPy's `order=`."""
    letter = "K" if order is None else str(order).upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "K":
        return numpys_order(np.empty_like, [form])
    if letter == "F" or (letter == "A" and form.ghost.flags.fnc):
        return tuple(reversed(range(form.ndim)))
    return None
