"""Elementwise work that the array library does itself, kept from what would make its bits depend on the layout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..backend.devices import Array, Backend
from ..backend.threads import ELEMENTS_FOR_A_THREAD, in_threads, shares
from ..loops.casts import cast
from ..loops.mapping import sliced
from .calls import BlockFunction, Results, as_block_function
from .formulas import clipped

# NumPy's vector loops for these give wrong values with some strides of `out`, and strides depend on the layout.
_NEED_CONTIGUOUS_OUT = frozenset([np.isnan, np.isinf, np.isfinite, np.signbit, np.negative])


def for_any_out(function: BlockFunction, size: int) -> BlockFunction:
    """`function`, for results of up to `size` elements. spmd's own kernels see to all this by themselves."""
    is_numpys = type(function) is np.ufunc
    if getattr(function, "func", function) in _NEED_CONTIGUOUS_OUT:
        function = partial(_through_contiguous, function)
    return partial(_in_threads, function) if is_numpys and size >= 2 * ELEMENTS_FOR_A_THREAD else function


def _through_contiguous(function: BlockFunction, operand: Array, out: Sequence[Array] | None = None) -> object:
    if out is None:
        return function(operand)
    if out[0].flags.c_contiguous:
        return function(operand, out=out)
    np.copyto(out[0], function(operand), "unsafe")
    return out[0]


def _in_threads(function: BlockFunction, *operands: Array, out: Sequence[Array] | None = None) -> object:
    if out is None:
        return function(*operands)
    (target,) = out
    boxes = shares(target.shape, sorted(range(target.ndim), key=lambda axis: -abs(target.strides[axis])))
    if not boxes or any(each is not target and np.may_share_memory(each, target) for each in operands):
        return function(*operands, out=out)
    return in_threads(
        lambda box: function(*[sliced(each, target.shape, box) for each in operands], out=(target[box],)), boxes
    )


def _unchanged(block: Array) -> Array:
    return block


def converting(source: np.dtype, is_scalar: bool, dtype: np.dtype, backend: Backend) -> Callable[[Array], Array]:
    """Prepares an operand of the library's `where` or `copyto`, which then gives spmd's cast to `dtype`."""
    if is_scalar:
        return lambda number: np.asarray(number, dtype)[()]
    if source == dtype or not (backend.is_gpu or dtype.kind in "iu"):
        return _unchanged
    return partial(cast, dtype=dtype)


#: An operand's dtype or Python type for promotion, its dtype, and whether it is a scalar.
Choice = tuple[np.dtype | type, np.dtype, bool]


def _as_choice(choice: Choice, dtype: np.dtype, backend: Backend) -> Callable[[Array], Array]:
    kind, source, is_scalar = choice
    if kind is int and dtype.kind in "iu":
        # Whether an integer that does not fit wraps or raises depends on NumPy's version.
        return lambda number: np.where(True, number, dtype.type())[()]
    if is_scalar and dtype == np.float64 and not backend.is_gpu:
        return _unchanged
    return converting(source, is_scalar, dtype, backend)


def choosing(
    mask: np.dtype, is_one_truth: bool, choices: Sequence[Choice], dtype: np.dtype, backend: Backend
) -> BlockFunction:
    """The library's `where`, for a result of `dtype`."""
    where, (as_first, as_second) = backend.xp.where, (_as_choice(each, dtype, backend) for each in choices)
    as_truth = (
        partial(backend.xp.asarray, dtype=bool) if is_one_truth else converting(mask, False, np.dtype(bool), backend)
    )
    if as_truth is as_first is as_second is _unchanged:
        return where
    return lambda truth, first, second: where(as_truth(truth), as_first(first), as_second(second))


def writing(convert: Callable[[Array], Array], backend: Backend, has_vectors: bool) -> BlockFunction:
    """Copies values into `out`, or with a mask some of them. NumPy misses some overlaps where both are vectors."""

    def write(values: Array, mask: Array | bool = True, *, out: Sequence[Array]) -> None:
        target = out[0]
        if convert is not _unchanged:
            values = convert(values)
        if has_vectors and values.strides != target.strides and backend.xp.may_share_memory(values, target):
            values = values.copy()
        backend.write(target, values, mask)

    return write


def clipping(dtype: np.dtype, backend: Backend) -> BlockFunction:
    """For float32 and float64, or for integers between Python's numbers."""
    own = as_block_function(clipped, (dtype,) * 4, backend.xp)

    def clip(block: Array, low: Array | float, high: Array | float) -> Results:
        # The library's own is right where it meets no pair of zeros, and flushes no subnormal.
        has_numbers = {type(low), type(high)} <= {int, float} and not backend.is_gpu
        if dtype.kind in "iu" or (has_numbers and dtype.type(low) != 0 != dtype.type(high)):
            return block.clip(low, high)
        return own(block, low, high)

    return clip
