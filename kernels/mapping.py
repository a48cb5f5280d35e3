"""The loop that applies a scalar function to one or two broadcast operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .compiler import Kernel, ceil_div
from .devices import Array, module_of
from .intrinsics import Number, Pointer, lane, lanes, team, teams, wide_vectors
from .tiling import merge_loops

_GPU_STRETCH = 512
_SHORT_ROW = 16


class Walk(NamedTuple):
    """Three loops with each operand's strides. A team takes up to `stretch` elements of the innermost."""

    planes: int
    out_plane: int
    a_plane: int
    b_plane: int
    rows: int
    out_row: int
    a_row: int
    b_row: int
    length: int
    out_step: int
    a_step: int
    b_step: int
    stretch: int
    stretches: int


def _from_memory(operand: Pointer, offset: int) -> Number:
    return operand[offset]


def _by_value(operand: Number, offset: int) -> Number:
    return operand


@cache
def map_kernel(function: Callable[..., Any], out: np.dtype, a: np.dtype | type, b: np.dtype | type) -> Kernel:
    """An operand is an array of the given dtype, or a scalar of the given type."""
    read_a, read_b = (_from_memory if isinstance(operand, np.dtype) else _by_value for operand in (a, b))

    def map_all(out: Pointer, a: Any, b: Any, walk: Walk) -> None:
        wide_vectors()
        for job in range(team(), walk.planes * walk.rows * walk.stretches, teams()):
            row = job if walk.stretches == 1 else (job // walk.stretches if job >= walk.stretches else 0)
            first = (job - row * walk.stretches) * walk.stretch
            plane = row // walk.rows if row >= walk.rows else 0
            row -= plane * walk.rows
            target = out + (plane * walk.out_plane + row * walk.out_row + first * walk.out_step)
            at_a = plane * walk.a_plane + row * walk.a_row + first * walk.a_step
            at_b = plane * walk.b_plane + row * walk.b_row + first * walk.b_step
            for index in range(lane(), min(walk.stretch, walk.length - first), lanes()):
                target[index * walk.out_step] = function(
                    read_a(a, at_a + index * walk.a_step), read_b(b, at_b + index * walk.b_step)
                )

    return Kernel(map_all, out, a, b, Walk)


@lru_cache(maxsize=4096)
def _walk(shape: tuple[int, ...], gpu: bool, *strides: tuple[int, ...]) -> Walk | None:
    loops = merge_loops(sorted(zip(shape, *strides), key=lambda loop: -abs(loop[1])))
    if len(loops) > 3:
        return None
    if len(loops) > 1 and loops[-1][0] < min(_SHORT_ROW, loops[-2][0]):
        loops[-2:] = loops[-1], loops[-2]
    planes, rows, inner = ([(1, 0, 0, 0)] * 3 + loops)[-3:]
    stretch = _GPU_STRETCH if gpu else inner[0]
    return Walk(*planes, *rows, *inner, stretch, ceil_div(inner[0], stretch))  # type: ignore[call-arg]


def _element_strides(operand: Any, ndim: int) -> tuple[int, ...]:
    own = [stride // operand.itemsize if length > 1 else 0 for length, stride in zip(operand.shape, operand.strides)]
    return (0,) * (ndim - len(own)) + tuple(own)


def run_map(function: Callable[..., Any], out: Array, operands: Sequence[Any]) -> None:
    """Operands are NumPy scalars, or aligned arrays in native byte order that broadcast to `out`."""
    if not out.size:
        return
    a, b, xp = operands[0], operands[-1], module_of(out)
    walk = _walk(out.shape, xp is not np, *(_element_strides(each, out.ndim) for each in (out, a, b)))
    if walk is None:
        whole: list[Any] = [
            each if isinstance(each, np.generic) else xp.broadcast_to(each, out.shape) for each in operands
        ]
        for index in range(len(out)):
            run_map(function, out[index], [each[index] if each.ndim else each for each in whole])
        return
    kinds = (type(each) if isinstance(each, np.generic) else each.dtype for each in (a, b))
    map_kernel(function, out.dtype, *kinds).run(walk.planes * walk.rows * walk.stretches, out, a, b, walk)
