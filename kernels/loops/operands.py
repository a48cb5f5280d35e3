"""Gets arrays of any layout into a fold's loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from ..backend.devices import Array, Backend, backend_of, module_of
from ..backend.shapes import Axes, Box, Shape, broadcast_shape, element_strides
from ..backend.threads import ELEMENTS_FOR_A_THREAD, in_threads
from . import cpu_loops, gpu_loops
from .casts import contiguous
from .fold import DeviceLoops, Finish, Fold
from .tiling import Tiling, nest, slabs

#: An array's shape, strides and dtype.
ArrayFormat = tuple[Shape, tuple[int, ...], np.dtype]
#: In place of a divisor: there is one for each output.
EACH_ITS_OWN = -1


def loops_on(backend: Backend) -> DeviceLoops:
    if backend.is_gpu:
        return gpu_loops
    return cpu_loops


@lru_cache(maxsize=4096)
def loops_in_place(fold: Fold, axes: Axes, a: ArrayFormat, b: ArrayFormat) -> Tiling | None:
    """The loops that read operands of these formats where they are. None if they cannot, or would read nothing."""
    shape, strides = broadcast_shape(a[0], b[0]), []
    for wanted, (own_shape, own_strides, dtype) in zip(fold.operands, (a, b)):
        is_readable = dtype == wanted or (dtype.kind, wanted.char) == ("b", "B")
        in_elements = element_strides(own_shape, own_strides, dtype.itemsize, len(shape))
        if not is_readable or in_elements is None:
            return None
        strides.append(in_elements)
    return nest(shape, strides, axes) if prod(shape) else None


def loops_for(fold: Fold, operands: Sequence[Array], axes: Axes) -> Tiling | None:
    a, b = operands[0], operands[-1]
    return loops_in_place(fold, axes, (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype))


def is_for_one_thread(loops: Tiling) -> bool:
    return loops.outer * loops.depth * loops.inner < 2 * ELEMENTS_FOR_A_THREAD


def shares_of(array: Array, axes: Sequence[int]) -> list[Box]:
    return backend_of(array).shares(array.shape, axes) if array.size >= 2 * ELEMENTS_FOR_A_THREAD else []


def broadcast(operands: Sequence[Array]) -> Sequence[Array]:
    a, b = operands[0], operands[-1]
    if a.shape == b.shape:
        return operands
    shape = broadcast_shape(a.shape, b.shape)
    return [each if each.shape == shape else module_of(each).broadcast_to(each, shape) for each in operands]


def readable_pieces(
    fold: Fold, operands: Sequence[Array], axes: Axes, cut_axes: Sequence[int]
) -> Iterator[tuple[Box, Sequence[Array], Tiling]]:
    """The operands themselves if the loops can read them; otherwise small copies, cut along `cut_axes`."""
    shape = operands[0].shape
    if not prod(shape):
        return
    if loops := loops_for(fold, operands, axes):
        yield (slice(None),) * len(shape), operands, loops
        return
    strides = [abs(stride) if length > 1 else np.inf for length, stride in zip(shape, operands[0].strides)]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    order = [*kept, *axes] if not kept or np.argmin(strides) in axes else [*axes, *kept]
    moved_axes = tuple(order.index(axis) for axis in axes)
    slowest_first = sorted(cut_axes, key=lambda axis: -strides[axis])
    for box in slabs(shape, slowest_first, backend_of(operands[0]).slab):
        copies = [
            contiguous(operand[*box, ...].transpose(order), dtype) for operand, dtype in zip(operands, fold.operands)
        ]
        copied_loops = loops_for(fold, copies, moved_axes)
        assert copied_loops, "a C-ordered copy has one loop for its kept axes and one for the others"
        yield box, copies, copied_loops


def run_fold(
    fold: Fold, finish: Finish, out: Array, operands: Sequence[Array], loops: Tiling, divisor: int | Array = 1
) -> bool:
    """Fills the contiguous `out`, and says whether some results may be undecided."""
    run, tiling, _ = loops_on(backend_of(out)).fold_launch(fold, finish, loops)
    return run(out, operands[0], operands[-1], tiling, *divisor_arguments(divisor, out))


def divisor_arguments(divisor: int | Array, unread: Array) -> tuple[int, Array]:
    """A kernel's two arguments for one divisor, or for an int64 array with one for each output."""
    return (divisor, unread) if isinstance(divisor, int) else (EACH_ITS_OWN, divisor)


def by_outputs(
    fold: Fold,
    operands: Sequence[Array],
    axes: Axes,
    out: Array,
    fill: Callable[[Array, Sequence[Array], Tiling, Box], None],
) -> Array:
    """Calls `fill(part, operands, loops, box)` for contiguous parts of `out`, which has the kept axes first."""
    shape = operands[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]

    def fill_share(share: Box) -> None:
        for box, pieces, loops in readable_pieces(fold, [each[*share, ...] for each in operands], axes, kept):
            within = (range(shape[axis])[share[axis]][box[axis]] for axis in kept)
            out_box = tuple(slice(each.start, each.stop) for each in within)
            part = out[*out_box, ...]
            dense = part if part.flags.c_contiguous else module_of(out).empty(part.shape, out.dtype)
            fill(dense, pieces, loops, out_box)
            if dense is not part:
                part[...] = dense

    if boxes := shares_of(operands[0], kept):
        in_threads(fill_share, boxes)
    elif loops := loops_for(fold, operands, axes):
        fill(out, operands, loops, (slice(None),) * len(kept))
    else:
        fill_share((slice(None),) * len(shape))
    return out
