"""The loop that applies a scalar function to broadcast operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..backend.devices import Array, module_of
from ..backend.shapes import ceil_div
from ..backend.threads import in_threads, shares
from ..compiler.generating import generated
from ..compiler.intrinsics import Pointer, lane, lanes, private, team, teams, wide_vectors
from ..compiler.kernel import Kernel, Parameter
from .tiling import merge_loops

_STRETCH = 512
_SHORT_ROW = 16
_MANY, _MANY_ON_GPU = 1 << 15, 1 << 20

#: For a function with a rare branch: a version without it, and a test for the arguments that need it.
Shortcut = tuple[Callable[..., Any], Callable[..., bool]]


class Walk(NamedTuple):
    """Three loops. A team takes one stretch of the innermost at a time."""

    planes: int
    rows: int
    length: int
    stretches: int


class Strides(NamedTuple):
    plane: int
    row: int
    step: int


class Counter(NamedTuple):
    """An operand that is not in memory: `first` plus the element's coordinates times `strides`."""

    first: int
    strides: tuple[int, ...]

    @classmethod
    def of_box(cls, shape: Sequence[int], box: Sequence[slice]) -> Counter:
        """The positions in C order of the block at `box` in an array of `shape`."""
        strides = tuple(prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(sum(part.start * stride for part, stride in zip(box, strides)), strides)


def _copy(target: Pointer, target_step: int, source: Pointer, step: int, count: int) -> None:
    if target_step == 1 and step == 1:
        for index in range(count):
            target[index] = source[index]
    elif target_step == 1 and step == 0:
        value = source[0]
        for index in range(count):
            target[index] = value
    else:
        for index in range(count):
            target[index * target_step] = source[index * step]


def _dense(buffer: Pointer, source: Pointer, step: int, count: int) -> Pointer:
    if step == 1:
        return source
    _copy(buffer, 1, source, step, count)
    return buffer


# A CPU vectorises only with unit strides, and where results do not overwrite operands, so it stages the others.
_LOOP = """def map_all({parameters}, walk, in_place):
    wide_vectors()
    for job in range(team(), walk.planes * walk.rows * walk.stretches, teams()):
        row = job if walk.stretches == 1 else (job // walk.stretches if job >= walk.stretches else 0)
        first = (job - row * walk.stretches) * {stretch}
        plane = row // walk.rows if row >= walk.rows else 0
        row -= plane * walk.rows
        count = min({stretch}, walk.length - first)
        {locating}
        if lanes() == 1:
            {staging}
            {rare_branch}:
                for index in range(count):
                    {dense_targets} = usual({dense_values})
            {unstaging}
        else:
            done = 0
            {in_fours}
            for index in range(done + lane(), count, lanes()):
                {targets} = function({values})
"""
# A GPU thread loads for four elements before it computes any, which covers the memory's latency.
_IN_FOURS = """while done + 128 <= count:
                {loads}
                {results}
                done += 128"""
_RARE_BRANCH = """is_rare = False
            for index in range(count):
                is_rare |= needs_all({values})
            if is_rare:
                for index in range(count):
                    {targets} = function({values})
            else"""


@cache
def map_kernel(
    function: Callable[..., Any],
    outs: tuple[np.dtype, ...],
    kinds: tuple[Any, ...],
    shortcut: Shortcut | None = None,
    is_long: bool = False,
    in_fours: bool = False,
) -> Kernel:
    """An operand is an array of the given dtype, a `Counter`, or a scalar or NamedTuple of the given type."""
    names, types = list[str](), list[Parameter]()
    locating, staging, unstaging, dense, strided = (list[str]() for _ in range(5))
    for number, kind in enumerate(outs + kinds):
        own, at, step = f"operand{number}", f"at{number}", f"strides{number}.step"
        if kind is not Counter and not isinstance(kind, np.dtype):
            names, types = [*names, own], [*types, kind]
            value = f"({', '.join(f'{own}.{field}' for field in kind._fields)})" if hasattr(kind, "_fields") else own
            dense, strided = [*dense, value], [*strided, value]
            continue
        names, types = [*names, own, f"strides{number}"], [*types, int if kind is Counter else kind, Strides]
        locating.append(f"{at} = {own} + (plane * strides{number}.plane + row * strides{number}.row + first * {step})")
        if kind is Counter:
            dense, strided = [*dense, f"{at} + index * {step}"], [*strided, f"{at} + index * {step}"]
            continue
        dense, strided = [*dense, f"dense{number}[index]"], [*strided, f"{at}[index * {step}]"]
        buffer = f"private(np.{np.dtype(kind).type.__name__.replace('bool', 'bool_')}, {_STRETCH})"
        if number < len(outs):
            staging.append(f"staged{number} = count if in_place or {step} != 1 else 0")
            staging.append(f"dense{number} = {buffer} if staged{number} else {at}")
            unstaging.append(f"copy({at}, {step}, dense{number}, 1, staged{number})")
        else:
            staging.append(f"dense{number} = dense({buffer}, {at}, {step}, count)")
    dense_targets, dense_values = ", ".join(dense[: len(outs)]), ", ".join(dense[len(outs) :])
    turns = [[each.replace("index", f"(done + lane() + {32 * turn})") for each in strided] for turn in range(4)]
    held = [[f"held{turn}_{number}" for number in range(len(kinds))] for turn in range(4)]
    loads = (f"{name} = {value}" for own, turn in zip(held, turns) for name, value in zip(own, turn[len(outs) :]))
    results = (f"{', '.join(turn[: len(outs)])} = function({', '.join(own)})" for own, turn in zip(held, turns))
    source = _LOOP.format(
        in_fours=_IN_FOURS.format(loads="; ".join(loads), results="; ".join(results)) if in_fours else "",
        parameters=", ".join(names),
        stretch=_STRETCH,
        locating="; ".join(locating),
        staging="; ".join(staging),
        unstaging="; ".join(unstaging),
        rare_branch=_RARE_BRANCH.format(targets=dense_targets, values=dense_values) if shortcut else "if True",
        dense_targets=dense_targets,
        dense_values=dense_values,
        targets=", ".join(strided[: len(outs)]),
        values=", ".join(strided[len(outs) :]),
    )
    usual, needs_all = shortcut or (function, None)
    scope = {"function": function, "usual": usual, "needs_all": needs_all, "copy": _copy, "dense": _dense}
    intrinsics = {each.name: each for each in (lane, lanes, private, team, teams, wide_vectors)}
    return Kernel(generated(source, **scope, **intrinsics), *types, Walk, int, interleaved=is_long)


def _walk(shape: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[Walk, list[Strides]] | None:
    loops = merge_loops(sorted(zip(shape, *strides), key=lambda loop: -abs(loop[1])))
    if len(loops) > 3:
        return None
    if len(loops) > 1 and loops[-1][0] < min(_SHORT_ROW, loops[-2][0]):
        loops[-2:] = loops[-1], loops[-2]
    lengths, *each = zip(*([(1, *[0] * len(strides))] * 3 + loops)[-3:])
    return Walk(*lengths, ceil_div(lengths[2], _STRETCH)), [Strides(*own) for own in each]  # type: ignore[call-arg]


def _element_strides(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, ndim: int) -> tuple[int, ...]:
    own = [stride // itemsize if length > 1 else 0 for length, stride in zip(shape, strides)]
    return (0,) * (ndim - len(own)) + tuple(own)


def sliced(operand: Any, shape: tuple[int, ...], box: tuple[slice, ...]) -> Any:
    """The part at `box` of an operand that broadcasts to `shape`."""
    if type(operand) is Counter:
        return Counter(
            operand.first + sum(part.start * step for part, step in zip(box, operand.strides)), operand.strides
        )
    if isinstance(operand, int | float | complex | np.generic | tuple):
        return operand
    return (operand if operand.shape == shape else module_of(operand).broadcast_to(operand, shape))[*box, ...]


@lru_cache(maxsize=4096)
def _launch(
    function: Callable[..., Any], shortcut: Shortcut | None, outs: int, gpu: bool, *formats: Any
) -> tuple[Kernel, Walk, list[Strides | None]] | None:
    """Each format is a shape, strides and a dtype; a `Counter`'s strides alone; or the type of a value."""
    shape, kinds, strides = formats[0][0], list[Any](), []
    for each in formats:
        if isinstance(each, type):
            kinds.append(each)
        else:
            kinds.append(Counter if len(each) == 1 else each[2])
            strides.append(
                each[0] if len(each) == 1 else _element_strides(each[0], each[1], each[2].itemsize, len(shape))
            )
    if (found := _walk(shape, *strides)) is None:
        return None
    walk, walked = found[0], iter(found[1])
    is_long = walk.length >= _STRETCH and prod(shape) >= _MANY
    kernel = map_kernel(
        function, tuple(kinds[:outs]), tuple(kinds[outs:]), shortcut, is_long, gpu and prod(shape) >= _MANY_ON_GPU
    )
    return kernel, walk, [None if isinstance(each, type) else next(walked) for each in formats]


def run_map(
    function: Callable[..., Any],
    outs: Sequence[Array],
    operands: Sequence[Any],
    shortcut: Shortcut | None = None,
    in_place: bool = False,
    alone: bool = False,
) -> None:
    """Arrays are aligned, in native byte order, and broadcast to the shape of the `outs`. It may use threads."""
    first, everything = outs[0], (*outs, *operands)
    shape, size, gpu = first.shape, first.size, type(first) is not np.ndarray

    def run_part(box: tuple[slice, ...]) -> None:
        run_map(
            function,
            [out[box] for out in outs],
            [sliced(each, shape, box) for each in operands],
            shortcut,
            in_place,
            True,
        )

    if size >= _MANY and not (gpu or alone) and (boxes := shares(shape, range(len(shape)), cost=2)):
        in_threads(run_part, boxes)
        return
    if not size:
        return
    formats = [
        (each.shape, each.strides, each.dtype)
        if type(each) is type(first)
        else (each.strides,)
        if type(each) is Counter
        else type(each)
        for each in everything
    ]
    if (found := _launch(function, shortcut, len(outs), gpu, *formats)) is None:
        axis = min((axis for axis, length in enumerate(shape) if length > 1), key=shape.__getitem__)
        for index in range(shape[axis]):
            run_part((*[slice(0, None)] * axis, slice(index, index + 1)))
        return
    kernel, walk, strides = found
    arguments: list[Any] = []
    for each, own in zip(everything, strides):
        arguments += (each.first if type(each) is Counter else each, own) if own else (each,)
    kernel.run(walk.planes * walk.rows * walk.stretches, *arguments, walk, int(in_place))
