"""Calls a scalar function on blocks as if it were a ufunc: it casts, broadcasts, and makes or fills the results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType

import numpy as np

from ..backend.devices import Array, Scalar, backend_of_type, on_gpu
from ..backend.memo import Memo
from ..backend.shapes import Shape, broadcast_shape, c_strides
from ..loops.casts import as_loop_operand, cast, is_aligned
from ..loops.map_loop import ScalarFunction
from ..loops.mapping import Format, Operand, is_small, map_launch, run_map
from .formulas import SHORTCUTS

#: The dtypes of the operands, then those of the results.
Loop = tuple[np.dtype, ...]
Outs = Sequence[Array | None] | None
Results = Array | tuple[Array, ...]
#: Called like a ufunc: with its operands, and optionally a tuple `out`.
BlockFunction = Callable[..., Results]


def common_shape(operands: Sequence[Operand]) -> Shape:
    return broadcast_shape(*[getattr(each, "shape", ()) for each in operands])


def _loops_can_write(array: Array) -> bool:
    """They go through a bare pointer, which knows no subclass and no read-only flag."""
    is_plain = array.flags.writeable if type(array) is np.ndarray else on_gpu(array)
    return is_plain and is_aligned(array)


def delivered(results: Sequence[Array], out: Outs) -> Results:
    """The results, after each has been written to its target in `out`."""
    for result, target in zip(results, out or ()):
        if target is not None and target is not result:
            target[...] = result if target.dtype == result.dtype else cast(result, target.dtype)
    return results[0] if len(results) == 1 else tuple(results)


def run_function(
    function: ScalarFunction,
    dtypes: Sequence[np.dtype],
    xp: ModuleType,
    inputs: Sequence[Operand],
    shape: Shape,
    out: Outs,
) -> Results:
    """Results of `dtypes` from inputs that loops can read, written into those of `out` that are not None."""
    results, in_place = [], False
    for dtype, target in zip(dtypes, out or [None] * len(dtypes)):
        if target is not None and target.dtype == dtype and _loops_can_write(target):
            results.append(target)
            in_place = in_place or id(target) in map(id, inputs)
        else:
            results.append(xp.empty(shape, dtype))
    run_map(function, results, inputs, SHORTCUTS.get(function), in_place)
    return delivered(results, out)


@dataclass(frozen=True, slots=True)
class _Call:
    """A call whose one new result takes one launch."""

    shape: Shape
    #: The position of each scalar that is not of the loop's type, and that type.
    conversions: tuple[tuple[int, type[np.generic]], ...]
    run: Callable[..., object]
    last: tuple


def _single_call(function: ScalarFunction, loop: Loop, xp: ModuleType, *formats: Format) -> _Call | None:
    """None if an array has to be copied first, or there is more to do than one launch."""
    shapes, conversions, loaded = [], [], list[Format]()
    for position, (each, dtype) in enumerate(zip(formats, loop)):
        if isinstance(each, type) and issubclass(each, Scalar):
            loaded.append(dtype.type)
            if each is not dtype.type:
                conversions.append((position, dtype.type))
        elif isinstance(each, tuple) and each[-1] == dtype:
            loaded.append(each)
            shapes.append(each[0])
        else:
            return None
    shape = broadcast_shape(*shapes)
    if len(loop) != len(formats) + 1 or not is_small(shape):
        return None
    result = shape, c_strides(shape, loop[-1].itemsize), loop[-1]
    backend = backend_of_type(xp.ndarray)
    launch = map_launch(function, SHORTCUTS.get(function), backend, shape, 1, (result, *loaded), False)
    return launch and _Call(shape, tuple(conversions), *launch)


@cache
def as_block_function(function: ScalarFunction, loop: Loop, xp: ModuleType) -> BlockFunction:
    """As `run_function`, for any operands. `loop` has the dtypes to cast them to, then those of the results."""
    calls = Memo(partial(_single_call, function, loop, xp))
    array_type: type[Array] = xp.ndarray
    empty, result_dtype = xp.empty, loop[-1]

    def run(*operands: Array | Scalar, out: Outs = None) -> Results:
        formats: tuple[Format, ...] = ()
        for each in operands:
            if isinstance(each, array_type):
                formats += ((each.shape, each.strides, each.dtype),)
            else:
                formats += (type(each),)
        if out or (call := calls[formats]) is None:
            return _prepare_and_run(function, loop, xp, operands, out)
        result = empty(call.shape, result_dtype)
        arguments = [result, *operands, *call.last]
        for position, kind in call.conversions:
            arguments[1 + position] = kind(operands[position])
        call.run(*arguments)
        return result

    def run_on_one(x: Array | Scalar, out: Outs = None) -> Results:
        """As `run`, whose loops and lists would take a tenth of a small call."""
        if out or not isinstance(x, array_type) or (call := calls[((x.shape, x.strides, x.dtype),)]) is None:
            return _prepare_and_run(function, loop, xp, (x,), out)
        call.run(result := empty(call.shape, result_dtype), x, *call.last)
        return result

    return run_on_one if len(loop) == 2 else run


def _prepare_and_run(
    function: ScalarFunction, loop: Loop, xp: ModuleType, operands: Sequence[Array | Scalar], out: Outs
) -> Results:
    given = [each for each in out or () if each is not None]
    inputs = [as_loop_operand(operand, dtype, given) for operand, dtype in zip(operands, loop)]
    return run_function(function, loop[len(operands) :], xp, inputs, common_shape([*operands, *given]), out)
