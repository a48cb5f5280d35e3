"""Turns the shape, strides and axes of a reduction into three nested loops, and cuts those into tiles."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from ..backend.shapes import ceil_div
from ..compiler.intrinsics import BLOCK

#: The most states that the CPU loops keep at once. Rows up to this long are read from end to end.
CPU_LANES = 4096

_CPU_ROW_LANES = 128
_CPU_SHORTEST_ROW, _CPU_LONG_ROW = 32, 512
_CPU_ROWS_AT_ONCE = 32
_GPU_LEAST_STEPS = 16


class Tiling(NamedTuple):
    """Output `o * inner + i` reduces `depth` elements. Strides count elements.

    A tile is `width` consecutive outputs. Each has `ways` states, which take its elements in turn, and its
    depth is worked off in stretches of `chunk`.
    """

    outer: int
    depth: int
    inner: int
    a_outer: int
    a_depth: int
    a_inner: int
    b_outer: int
    b_depth: int
    b_inner: int
    width: int = 1
    ways: int = 1
    chunk: int = 1
    #: Whether neighbouring threads or lanes take neighbouring elements of one output, not neighbouring outputs.
    along_depth: int = 0

    @property
    def outputs(self) -> int:
        return self.outer * self.inner

    @property
    def chunks(self) -> int:
        return max(1, ceil_div(self.depth, self.chunk))

    @property
    def blocks(self) -> int:
        return ceil_div(self.outputs, self.width) * self.chunks


#: A length, then each operand's stride.
Loop = tuple[int, ...]


def merge_loops(loops: Sequence[Loop]) -> list[Loop]:
    """The same walk in as few loops as possible."""
    merged: list[Loop] = []
    for length, *strides in loops:
        if merged and all(outer == length * inner for outer, inner in zip(merged[-1][1:], strides)):
            merged[-1] = (merged[-1][0] * length, *strides)
        elif length != 1:
            merged.append((length, *strides))
    return merged


def nest(shape: Sequence[int], strides: Sequence[Sequence[int]], axes: Sequence[int]) -> Tiling | None:
    """The three loops, or None if these strides need more. One reduced axis is always walked in order."""
    loops = list(zip(shape, strides[0], strides[-1]))
    kept = merge_loops([loop for axis, loop in enumerate(loops) if axis not in axes])
    reduced = merge_loops(sorted((loops[axis] for axis in axes), key=lambda loop: -abs(loop[1])))
    if len(kept) > 2 or len(reduced) > 1:
        return None
    unit = (1, 0, 0)
    outer, inner = [unit, unit, *kept][-2:]
    lengths, a_strides, b_strides = zip(outer, reduced[0] if reduced else unit, inner)
    return Tiling(*lengths, *a_strides, *b_strides)


def _power_of_two_up_to(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _depth_is_fastest(loops: Tiling) -> bool:
    if loops.inner == 1:
        return True
    if loops.a_inner == 0:
        return 0 < abs(loops.b_depth) < abs(loops.b_inner)
    return 0 < abs(loops.a_depth) < abs(loops.a_inner)


def for_cpu(loops: Tiling) -> Tiling:
    along_depth = _depth_is_fastest(loops) and loops.depth >= _CPU_SHORTEST_ROW
    if along_depth:
        abreast = 1
    elif _depth_is_fastest(loops):
        # Short rows cannot fill a vector, so several go side by side.
        abreast = min(loops.inner, _CPU_ROW_LANES)
    else:
        abreast = ceil_div(loops.inner, ceil_div(loops.inner, CPU_LANES))
    # Merging a state costs about as much as a pass of eight steps.
    least_steps = 8 if loops.depth * abreast < 2048 else 32
    ways = _power_of_two_up_to(min(2 * _CPU_ROW_LANES // (abreast + 1), loops.depth // least_steps))
    width = abreast
    if along_depth and loops.depth < _CPU_LONG_ROW:
        width = min(loops.inner, _CPU_ROWS_AT_ONCE)
    return loops._replace(width=width, ways=ways, chunk=max(256 * ways, 2048), along_depth=int(along_depth))


def for_gpu(loops: Tiling, widest: int, resident: int) -> Tiling:
    """Tiles of at most `widest` outputs. Blocks share an output if that helps to fill `resident` of them."""
    along_depth = _depth_is_fastest(loops)
    most_ways = _power_of_two_up_to(min(BLOCK, loops.depth // _GPU_LEAST_STEPS))
    if not along_depth:
        most_ways = min(most_ways, _power_of_two_up_to(BLOCK // min(loops.inner, 32)))
    width = min(BLOCK // most_ways, widest, loops.outputs)
    ways = _power_of_two_up_to(BLOCK // width)
    chunk = max(loops.depth, 1)
    if resident:
        turn, tiles = ways * 2 * _GPU_LEAST_STEPS, ceil_div(loops.outputs, width)
        # One full wave of blocks, or so many that the last one matters little.
        chunks = resident // tiles if tiles <= resident // 16 else ceil_div(8 * resident, tiles)
        chunk = turn * min(ceil_div(chunk, chunks * turn), 1 << 14)
    return loops._replace(width=width, ways=ways, chunk=chunk, along_depth=along_depth)


def slabs(shape: Sequence[int], axes: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Boxes that tile `shape`. They are cut only along `axes`, earlier ones first, down to `limit` elements."""
    steps = list(shape)
    for axis in axes:
        others = prod(steps) // max(steps[axis], 1)
        steps[axis] = min(steps[axis], limit // max(others, 1))
        steps[axis] = max(steps[axis], 1)
    ranges = [
        [slice(start, start + step) for start in range(0, length, step)] if length else [slice(0, 0)]
        for length, step in zip(shape, steps)
    ]
    return product(*ranges)
