"""Runs a scalar function over arrays of any strides. What follows from their formats is worked out once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from ..backend.devices import Array, Backend, Scalar, backend_of, module_of
from ..backend.shapes import Box, Shape, ceil_div, element_strides
from ..backend.threads import in_threads
from ..compiler.kernel import Parameter
from .entries import entry_of
from .map_loop import STRETCH, Counter, ScalarFunction, Shortcut, Strides, Walk, map_kernel
from .tiling import merge_loops

_VALUES = (tuple, int, float, complex, np.generic)
_SHORT_ROW = 16
_MANY, _MANY_ON_GPU = 1 << 15, 1 << 20

#: A tuple is a `Counter`, or another NamedTuple of ints that the function gets whole.
Operand = Array | Scalar | tuple
#: An array's shape, strides and dtype; a `Counter`'s strides; or the type of a value.
Format = tuple[Shape, tuple[int, ...], np.dtype] | tuple[tuple[int, ...]] | type


class Launch(NamedTuple):
    """`run(*outs, *operands, *last)` does the work."""

    run: Callable[..., object]
    last: tuple[Strides | Walk | int, ...]


def is_small(shape: Shape) -> bool:
    """Whether one launch does all the work, on any number of threads."""
    return 0 < prod(shape) < _MANY


def _walk(shape: Shape, strides: Sequence[tuple[int, ...]]) -> tuple[Walk, list[Strides]] | None:
    loops = merge_loops(sorted(zip(shape, *strides), key=lambda loop: -abs(loop[1])))
    if len(loops) > 3:
        return None
    if len(loops) > 1 and loops[-1][0] < min(_SHORT_ROW, loops[-2][0]):
        loops[-2:] = loops[-1], loops[-2]
    while len(loops) < 3:
        loops.insert(0, (1, *(0 for _ in strides)))
    (planes, rows, length), *each = zip(*loops)
    return Walk(planes, rows, length, ceil_div(length, STRETCH)), [Strides(*own) for own in each]


@lru_cache(maxsize=4096)
def map_launch(
    function: ScalarFunction,
    shortcut: Shortcut | None,
    backend: Backend,
    shape: Shape,
    outs: int,
    formats: tuple[Format, ...],
    in_place: bool,
) -> Launch | None:
    """For outs and operands of these formats. None if they are not aligned, or take more than three loops."""
    kinds: list[Parameter] = []
    strides = []
    for each in formats:
        if isinstance(each, type):
            kinds.append(each)
        elif len(each) == 1:
            kinds.append(Counter)
            strides.append(each[0])
        else:
            own_shape, own_strides, dtype = each
            if (in_elements := element_strides(own_shape, own_strides, dtype.itemsize, len(shape))) is None:
                return None
            kinds.append(dtype)
            strides.append(in_elements)
    if (found := _walk(shape, strides)) is None:
        return None
    walk, walked = found
    is_long = not backend.is_gpu and walk.length >= STRETCH
    in_fours = backend.is_gpu and prod(shape) >= _MANY_ON_GPU
    kernel = map_kernel(function, tuple(kinds[:outs]), tuple(kinds[outs:]), shortcut, is_long, in_fours)
    return Launch(entry_of(kernel, backend, walk.planes * walk.rows * walk.stretches), (*walked, walk, int(in_place)))


def sliced(operand: Operand, shape: Shape, box: Box) -> Operand:
    """The part at `box` of an operand that broadcasts to `shape`."""
    if type(operand) is Counter:
        skipped = sum(part.start * step for part, step in zip(box, operand.strides))
        return Counter(operand.first + skipped, operand.strides)
    if isinstance(operand, _VALUES):
        return operand
    if operand.shape != shape:
        operand = module_of(operand).broadcast_to(operand, shape)
    return operand[*box, ...]


def _layers(shape: Shape) -> list[Box]:
    """Boxes that take one loop fewer."""
    axis = min((axis for axis, length in enumerate(shape) if length > 1), key=shape.__getitem__)
    return [(*[slice(0, None)] * axis, slice(index, index + 1)) for index in range(shape[axis])]


def run_map(
    function: ScalarFunction,
    outs: Sequence[Array],
    operands: Sequence[Operand],
    shortcut: Shortcut | None = None,
    in_place: bool = False,
) -> None:
    """Arrays are aligned, in native byte order, and broadcast to the shape of the `outs`. It may use threads."""
    shape, size = outs[0].shape, outs[0].size
    if size >= _MANY and (boxes := backend_of(outs[0]).shares(shape, range(len(shape)), cost=2)):
        in_threads(partial(_run_part, function, outs, operands, shortcut, in_place), boxes)
    elif size:
        _run_whole(function, outs, operands, shortcut, in_place)


def _run_whole(
    function: ScalarFunction,
    outs: Sequence[Array],
    operands: Sequence[Operand],
    shortcut: Shortcut | None,
    in_place: bool,
) -> None:
    first = outs[0]
    formats: list[Format] = []
    arguments = [*outs, *operands]
    for position, each in enumerate(arguments):
        if isinstance(each, type(first)):
            formats.append((each.shape, each.strides, each.dtype))
        elif isinstance(each, Counter):
            formats.append((each.strides,))
            arguments[position] = each.first
        else:
            formats.append(type(each))
    if launch := map_launch(function, shortcut, backend_of(first), first.shape, len(outs), tuple(formats), in_place):
        launch.run(*arguments, *launch.last)
    else:
        for box in _layers(first.shape):
            _run_part(function, outs, operands, shortcut, in_place, box)


def _run_part(
    function: ScalarFunction,
    outs: Sequence[Array],
    operands: Sequence[Operand],
    shortcut: Shortcut | None,
    in_place: bool,
    box: Box,
) -> None:
    parts = [sliced(each, outs[0].shape, box) for each in operands]
    _run_whole(function, [out[box] for out in outs], parts, shortcut, in_place)
