"""A fold's states as arrays, with a first axis for its planes, so that parts of a reduction can meet later."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

from ..backend.devices import Array, backend_of, module_of
from ..backend.formats import INT64
from ..backend.shapes import Axes, Box, ceil_div, kept_shape
from ..backend.threads import in_threads
from ..compiler.intrinsics import WARP, Pointer, lane, lanes, team, teams, wide_vectors
from ..compiler.kernel import Kernel
from .fold import Finish, Fold, State, state_memory
from .operands import broadcast, divisor_arguments, is_for_one_thread, loops_for, loops_on, readable_pieces, shares_of
from .tiling import Tiling

#: `combine(piece, function)` is `function` of the stacked pieces of all ranks that share a reduction. The
#: function gives one value for each index of the last axis, and may be called on a slice of it.
Combine = Callable[[Array, Callable[[Array], Array]], Array]

#: With more outputs than this, unreadable operands are cut between outputs rather than along the depth.
FEW_OUTPUTS = 64
# How many states one GPU thread merges in a launch.
_MERGED_AT_ONCE = 32


def alone(piece: Array, function: Callable[[Array], Array]) -> Array:
    return function(piece[None])


@cache
def storing(fold: Fold, merging: bool = False) -> Finish:
    """Writes the state itself, or merges it into the one that is there. The divisor is the planes' pitch."""
    merge = fold.merge
    load, store = state_memory(fold.planes)

    def write(state: State, out: Pointer, index: int, pitch: int, unused: Pointer) -> bool:
        if merging:
            state = merge(load(out + index, pitch), state)
        store(out + index, pitch, state)
        return False

    return Finish(fold.state_dtype, write)


class _Stack(NamedTuple):
    """Sizes and strides of states with axes (parts, planes, outputs), merged in groups of `group` parts."""

    parts: int
    group: int
    outputs: int
    part_stride: int
    pitch: int
    stride: int


@cache
def merge_kernel(fold: Fold, finish: Finish) -> Kernel:
    merge, write = fold.merge, finish.write
    load, _ = state_memory(fold.planes)

    def merge_all(out: Pointer, states: Pointer, stack: _Stack, divisor: int, divisors: Pointer) -> None:
        wide_vectors()
        if stack.parts == 1:
            for index in range(team() * lanes() + lane(), stack.outputs, teams() * lanes()):
                write(load(states + index * stack.stride, stack.pitch), out, index, divisor, divisors)
            return
        jobs = (stack.parts + stack.group - 1) // stack.group * stack.outputs
        for index in range(team() * lanes() + lane(), jobs, teams() * lanes()):
            group = index // stack.outputs if index >= stack.outputs else 0
            own = states + (group * stack.group * stack.part_stride + (index - group * stack.outputs) * stack.stride)
            state = load(own, stack.pitch)
            for part in range(1, min(stack.group, stack.parts - group * stack.group)):
                state = merge(state, load(own + part * stack.part_stride, stack.pitch))
            write(state, out, index, divisor, divisors)

    return Kernel(merge_all, finish.dtype, fold.state_dtype, _Stack, int, INT64)


@lru_cache(maxsize=4096)
def _stack(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, group: int) -> tuple[_Stack, int]:
    """Also the teams that it has work for."""
    parts, _, outputs = shape
    stack = _Stack(parts, group, outputs, *(stride // itemsize for stride in strides))
    return stack, ceil_div(ceil_div(parts, group) * outputs, WARP)


def _merge_groups(fold: Fold, finish: Finish, out: Array, states: Array, group: int, divisor: int | Array) -> Array:
    stack, teams = _stack(states.shape, states.strides, states.itemsize, group)
    merge_kernel(fold, finish).run(teams, out, states, stack, *divisor_arguments(divisor, out))
    return out


def _few_parts(fold: Fold, states: Array) -> Array:
    while len(states) > _MERGED_AT_ONCE and backend_of(states).busy_threads > 1:
        out = module_of(states).empty(
            (fold.planes, ceil_div(len(states), _MERGED_AT_ONCE), states.shape[2]), states.dtype
        )
        states = _merge_groups(fold, storing(fold), out, states, _MERGED_AT_ONCE, out[0].size).swapaxes(0, 1)
    return states


def finished(fold: Fold, finish: Finish, states: Array, divisor: int | Array = 1) -> Array:
    """One result for each output of states with axes (parts, planes, outputs), of any strides."""
    out, states = module_of(states).empty(states.shape[2], finish.dtype), _few_parts(fold, states)
    return _merge_groups(fold, finish, out, states, len(states), divisor)


def merged(fold: Fold, states: Array) -> Array:
    """States with axes (planes, outputs), from ones with axes (parts, planes, outputs)."""
    if len(states) == 1:
        return states[0]
    out, states = module_of(states).empty(states.shape[1:], states.dtype), _few_parts(fold, states)
    return _merge_groups(fold, storing(fold), out, states, len(states), out.shape[1])


def _piece_states(fold: Fold, operands: Sequence[Array], loops: Tiling) -> Array:
    backend, outputs = backend_of(operands[0]), loops.outer * loops.inner
    run, tiling, parts = loops_on(backend).fold_launch(fold, storing(fold), loops, True)
    states = backend.xp.empty((fold.planes, parts * outputs), fold.state_dtype)
    run(states, operands[0], operands[-1], tiling, parts * outputs, states)
    if parts == 1:
        return states
    return merged(fold, states.reshape(fold.planes, parts, outputs).swapaxes(0, 1))


def fold_states(fold: Fold, operands: Sequence[Array], axes: Axes, whole_depth: bool = False) -> Array:
    """States with axes (planes, outputs). A fold that uses positions needs the `whole_depth` at once."""
    loops = loops_for(fold, operands, axes)
    if loops and is_for_one_thread(loops):
        return _piece_states(fold, operands, loops)
    return _states_in_pieces(fold, broadcast(operands), axes, whole_depth)


def _states_in_pieces(fold: Fold, operands: Sequence[Array], axes: Axes, whole_depth: bool) -> Array:
    xp, shape = module_of(operands[0]), kept_shape(operands[0].shape, axes)
    kept = [axis for axis in range(operands[0].ndim) if axis not in axes]

    def parts_of(box: Box) -> list[Array]:
        own = [each[box] for each in operands] if box else operands
        return [_piece_states(fold, pieces, loops) for _, pieces, loops in readable_pieces(fold, own, axes, axes)]

    if not operands[0].size:
        return xp.asarray(fold.start()[: fold.planes], fold.state_dtype)[:, None].repeat(prod(shape), axis=1)
    if prod(shape) <= FEW_OUTPUTS and not whole_depth:
        boxes = shares_of(operands[0], axes)
        parts = [part for own in in_threads(parts_of, boxes) for part in own] if boxes else parts_of(())
        return parts[0] if len(parts) == 1 else merged(fold, xp.stack(parts))
    states = None
    for box, pieces, loops in readable_pieces(fold, operands, axes, kept):
        part = _piece_states(fold, pieces, loops)
        if loops.outputs == prod(shape):
            return part
        states = xp.empty((fold.planes, *shape), fold.state_dtype) if states is None else states
        target = states[:, *(box[axis] for axis in kept)]
        target[...] = part.reshape(target.shape)
    assert states is not None
    return states.reshape(fold.planes, -1)
