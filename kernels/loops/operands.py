"""Gets arrays of any layout into a fold's loops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from ..backend.devices import Array, module_of, on_gpu
from ..backend.shapes import Axes
from ..backend.threads import ELEMENTS_FOR_A_THREAD, in_threads, shares
from ..compiler.intrinsics import BLOCK
from . import cpu_loops, gpu_loops
from .casts import contiguous
from .fold import Finish, Fold
from .tiling import Tiling, for_cpu, nest, slabs

# Elements in a temporary copy: within the second-level cache, or enough to hide a GPU's launch time.
_CPU_SLAB = 1 << 16
_GPU_SLAB = 1 << 24


@lru_cache(maxsize=4096)
def _loops(fold: Fold, axes: Axes, shape: tuple[int, ...], *formats: tuple) -> Tiling | None:
    for wanted, (dtype, strides) in zip(fold.operands, formats):
        if (dtype != wanted and (dtype.kind, wanted.char) != ("b", "B")) or any(s % dtype.itemsize for s in strides):
            return None
    return nest(shape, [[stride // dtype.itemsize for stride in strides] for dtype, strides in formats], axes)


def loops_for(fold: Fold, operands: Sequence[Array], axes: Axes) -> Tiling | None:
    """The loops that read these operands, all of one shape, where they are; None if that is not possible."""
    a, b = operands[0], operands[-1]
    return _loops(fold, axes, a.shape, (a.dtype, a.strides), (b.dtype, b.strides))


def readable_pieces(
    fold: Fold, operands: Sequence[Array], axes: Axes, cut_axes: Sequence[int]
) -> Iterator[tuple[tuple[slice, ...], Sequence[Array], Tiling]]:
    """The operands themselves if the loops can read them; otherwise small copies, cut along `cut_axes`."""
    shape, xp = operands[0].shape, module_of(operands[0])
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
    for box in slabs(shape, slowest_first, _CPU_SLAB if xp is np else _GPU_SLAB):
        copies = [
            contiguous(operand[*box, ...].transpose(order), dtype) for operand, dtype in zip(operands, fold.operands)
        ]
        copied_loops = loops_for(fold, copies, moved_axes)
        assert copied_loops, "a C-ordered copy has one loop for its kept axes and one for the others"
        yield box, copies, copied_loops


tiled_for_cpu = lru_cache(maxsize=4096)(for_cpu)


def run_fold(
    fold: Fold, finish: Finish, out: Array, operands: Sequence[Array], loops: Tiling, divisor: int | Array = 1
) -> bool:
    """Fills the contiguous `out`, and says whether some results may be undecided."""
    if not on_gpu(out):
        arguments = divisor_arguments(divisor, out)
        return cpu_loops.kernel_for(fold, finish, loops).cpu(
            out, operands[0], operands[-1], tiled_for_cpu(loops), *arguments
        )
    tiling = gpu_loops.tiled(loops, BLOCK, split_depth=False)
    gpu_loops.launch_fold(fold, finish, out, operands[0], operands[-1], tiling, *divisor_arguments(divisor, out))
    return True


def divisor_arguments(divisor: int | Array, unread: Array) -> tuple[int, Array]:
    """A kernel's two arguments for one divisor, or for an int64 array with one for each output."""
    return (divisor, unread) if isinstance(divisor, int) else (0, divisor)


def by_outputs(
    fold: Fold,
    operands: Sequence[Array],
    axes: Axes,
    out: Array,
    fill: Callable[[Array, Sequence[Array], Tiling, tuple[slice, ...]], None],
) -> Array:
    """Calls `fill(part, operands, loops, box)` for contiguous parts of `out`, which has the kept axes first."""
    shape = operands[0].shape
    kept = [axis for axis in range(len(shape)) if axis not in axes]

    def fill_share(share: tuple[slice, ...]) -> None:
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
    elif operands[0].size and (loops := loops_for(fold, operands, axes)):
        fill(out, operands, loops, (slice(None),) * len(kept))
    else:
        fill_share((slice(None),) * len(shape))
    return out


def shares_of(array: Array, axes: Sequence[int]) -> list[tuple[slice, ...]]:
    return shares(array.shape, axes) if array.size >= 2 * ELEMENTS_FOR_A_THREAD and not on_gpu(array) else []
