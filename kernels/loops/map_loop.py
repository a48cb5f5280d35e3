"""The loop that applies a scalar function to broadcast operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..backend.shapes import Shape, c_strides
from ..compiler.generating import generated
from ..compiler.intrinsics import WARP, Number, Pointer, lane, lanes, private, team, teams, wide_vectors
from ..compiler.kernel import Kernel, Parameter

STRETCH = 512

#: A device function from one element of each operand to one of each result.
ScalarFunction = Callable[..., Number | float | tuple[Number, ...]]
#: For a function with a rare branch: a version without it, and a test for the arguments that need it.
Shortcut = tuple[ScalarFunction, Callable[..., bool]]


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
    def of_box(cls, shape: Shape, box: Sequence[slice]) -> Counter:
        """The positions in C order of the block at `box` in an array of `shape`."""
        strides = c_strides(shape)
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


def _in_fours(targets: list[str], values: list[str]) -> str:
    loads, results = [], []
    for turn in range(4):
        index = f"(done + lane() + {WARP * turn})"
        held = [f"held{turn}_{number}" for number in range(len(values))]
        loads += [f"{name} = {value.replace('index', index)}" for name, value in zip(held, values)]
        results.append(f"{', '.join(targets).replace('index', index)} = function({', '.join(held)})")
    return _IN_FOURS.format(loads="; ".join(loads), results="; ".join(results))


def _passed_on(name: str, kind: type) -> str:
    """A scalar goes to the function as it is, and a NamedTuple as a plain tuple."""
    if hasattr(kind, "_fields"):
        return f"({', '.join(f'{name}.{field}' for field in kind._fields)})"
    return name


@cache
def map_kernel(
    function: ScalarFunction,
    outs: tuple[np.dtype, ...],
    kinds: tuple[Parameter, ...],
    shortcut: Shortcut | None = None,
    is_long: bool = False,
    in_fours: bool = False,
) -> Kernel:
    """An operand is an array of the given dtype, a `Counter`, or a scalar or NamedTuple of the given type.

    The kernel takes the outs, the operands, the `Strides` of each array and counter, a `Walk`, and whether it works
    in place.
    """
    operands: dict[str, Parameter] = {}
    strides: dict[str, Parameter] = {}
    locating, staging, unstaging, dense, strided = (list[str]() for _ in range(5))
    for number, kind in enumerate(outs + kinds):
        own, at, step = f"operand{number}", f"at{number}", f"strides{number}.step"
        operands[own] = int if kind is Counter else kind
        if kind is not Counter and not isinstance(kind, np.dtype):
            dense.append(_passed_on(own, kind))
            strided.append(_passed_on(own, kind))
            continue
        strides[f"strides{number}"] = Strides
        locating.append(f"{at} = {own} + (plane * strides{number}.plane + row * strides{number}.row + first * {step})")
        if kind is Counter:
            dense.append(f"{at} + index * {step}")
            strided.append(f"{at} + index * {step}")
            continue
        dense.append(f"dense{number}[index]")
        strided.append(f"{at}[index * {step}]")
        buffer = f"private(np.{np.dtype(kind).type.__name__.replace('bool', 'bool_')}, {STRETCH})"
        if number < len(outs):
            staging.append(f"staged{number} = count if in_place or {step} != 1 else 0")
            staging.append(f"dense{number} = {buffer} if staged{number} else {at}")
            unstaging.append(f"copy({at}, {step}, dense{number}, 1, staged{number})")
        else:
            staging.append(f"dense{number} = dense({buffer}, {at}, {step}, count)")
    parameters = operands | strides
    dense_targets, dense_values = ", ".join(dense[: len(outs)]), ", ".join(dense[len(outs) :])
    targets, values = strided[: len(outs)], strided[len(outs) :]
    source = _LOOP.format(
        in_fours=_in_fours(targets, values) if in_fours else "",
        parameters=", ".join(parameters),
        stretch=STRETCH,
        locating="; ".join(locating),
        staging="; ".join(staging),
        unstaging="; ".join(unstaging),
        rare_branch=_RARE_BRANCH.format(targets=dense_targets, values=dense_values) if shortcut else "if True",
        dense_targets=dense_targets,
        dense_values=dense_values,
        targets=", ".join(targets),
        values=", ".join(values),
    )
    usual, needs_all = shortcut or (function, None)
    scope = {"function": function, "usual": usual, "needs_all": needs_all, "copy": _copy, "dense": _dense}
    intrinsics = {each.name: each for each in (lane, lanes, private, team, teams, wide_vectors)}
    return Kernel(generated(source, **scope, **intrinsics), *parameters.values(), Walk, int, interleaved=is_long)
