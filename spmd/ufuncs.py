"""Elementwise operations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from .aliasing import about_to_write
from .array import ShardedArray
from .guarantees import check_guarantee
from .kernels.devices import Array, checked_dtype, is_same_view, module_of, on_gpu, to_module
from .kernels.elementwise import BlockFunction, block_function, cast, is_same_on_any_device, run_kernel
from .kernels.formulas import clipped
from .kernels.mapping import sliced
from .kernels.threads import ELEMENTS_FOR_A_THREAD, in_threads, shares
from .mesh import Mesh
from .movement import layout_of, moved_parts
from .primitive import (
    Operand,
    all_sharded,
    apply,
    as_operand,
    block_in,
    blocks_for,
    checked_out,
    inferred,
    joined,
    mesh_of,
)
from .registry import IMPLEMENTATIONS, operation, unsupported
from .rules import Layout, catalog

_UNSET: Any = object()
_BOOL = np.dtype(bool)
_RULES = [catalog.elementwise(count) for count in range(4)]
_LARGE_BLOCK = 1 << 17


def dtype_kind(operand: Operand) -> Any:
    """What NumPy's promotion sees of an operand."""
    kind = type(operand)
    return kind if kind is float or kind is int or kind is complex else _BOOL if kind is bool else operand.dtype


class _Loop(NamedTuple):
    function: BlockFunction
    dtype: np.dtype
    is_portable: bool


@lru_cache(maxsize=4096, typed=True)
def _resolved(ufunc: np.ufunc, device: str, dtype: Any, casting: Any, *kinds: Any) -> _Loop:
    kinds += (None,) * (ufunc.nargs - len(kinds))
    asked: dict[str, Any] = (
        {} if dtype is None else {"signature": (None,) * ufunc.nin + (checked_dtype(dtype),) * ufunc.nout}
    )
    loop = tuple(map(checked_dtype, ufunc.resolve_dtypes(kinds, casting=casting, **asked)))
    function = block_function(ufunc, loop, device, dtype is None and casting == "same_kind")
    return _Loop(function, loop[-1], is_same_on_any_device(ufunc, loop[0]))


def _loop(ufunc: np.ufunc, *details: Any) -> _Loop:
    loop = _resolved(ufunc, *details)
    if not loop.is_portable:
        check_guarantee(f"numpy.{ufunc.__name__}", "layout")
    return loop


def _call_into(function: BlockFunction, blocks: Sequence[Any], out: Array) -> None:
    """spmd's own kernels use threads by themselves."""
    if type(function) is np.ufunc and out.size >= 2 * ELEMENTS_FOR_A_THREAD:
        slowest_first = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
        if (boxes := shares(out.shape, slowest_first)) and not any(
            each is not out and np.may_share_memory(each, out) for each in blocks
        ):
            in_threads(lambda box: function(*(sliced(each, out.shape, box) for each in blocks), out=(out[box],)), boxes)
            return
    function(*blocks, out=(out,))


def _computed(loop: _Loop, mesh: Mesh, operands: Sequence[Operand], inputs: Sequence[Layout], output: Layout) -> Array:
    """A large block. Where an operand only gains a border, as a shifted slice does, the rest is not copied."""
    xp, shape = mesh._xp, output.block_shape(mesh.rank)
    moving = [
        index for index, each in enumerate(operands) if type(each) is ShardedArray and each._layout is not inputs[index]
    ]
    shifted = next(
        (
            index
            for index in moving
            if operands[index].shape == output.shape and operands[index].placements == output.placements
        ),
        None,
    )
    blocks = [None if index == shifted else block_in(mesh, *each) for index, each in enumerate(zip(operands, inputs))]
    model = next((each for each in blocks if getattr(each, "shape", None) == shape), None)
    out = xp.empty(shape, loop.dtype) if model is None or 0 in model.strides else xp.empty_like(model, loop.dtype)
    if shifted is None:
        _call_into(loop.function, blocks, out)
        return out
    for box, part in moved_parts(operands[shifted], output):
        _call_into(loop.function, [part if each is None else sliced(each, shape, box) for each in blocks], out[box])
    return out


@operation(np.ufunc, guarantee="layout", rule=catalog.elementwise(2))
def ufunc_(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Sequence[Any] | None = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    **others: Any,
) -> Any:
    if ufunc.signature:
        if ufunc not in IMPLEMENTATIONS:
            raise unsupported(f"numpy.{ufunc.__name__}")
        return IMPLEMENTATIONS[ufunc](*inputs, out=out[0] if out else None, dtype=dtype, **others)
    if others and (unknown := set(others) - {"order", "subok"}):
        raise unsupported(f"{ufunc.__name__} with {min(unknown)}=")
    operands = [as_operand(value) for value in inputs]
    kinds = [dtype_kind(operand) for operand in operands]
    if out is None:
        if where is not True:
            raise TypeError("where= needs out=, or the other elements would be left to chance")
        mesh = mesh_of(operands)
        loop = _loop(ufunc, mesh.device, dtype, casting, *kinds)
        layouts, output = inferred(_RULES[len(operands)], mesh, operands)
        if output.largest_size >= _LARGE_BLOCK and ufunc.nout == 1:
            return ShardedArray(mesh, output, _computed(loop, mesh, operands, layouts, output))
        return joined(mesh, output, loop.function(*map(block_in, (mesh,) * len(operands), operands, layouts)))
    out_kinds = [None if each is None else checked_out(each).dtype for each in out]
    function = _loop(ufunc, mesh_of([*out, *operands]).device, dtype, casting, *kinds, *out_kinds).function
    if len(out) == 1 and where is True:
        _call_into(function, blocks_for(out[0], operands), out[0]._block)
        return out[0]
    first = next(each for each in out if each is not None)
    *blocks, mask = blocks_for(first, [*operands, as_mask(where)])
    # Elements that `where` leaves out must not warn.
    with np.errstate(all=None if where is True else "ignore"):
        computed = function(*blocks)
    results = []
    for block, target in zip(computed if ufunc.nout > 1 else [computed], out):
        if target is first:
            _write(first._block, block, mask)
        else:
            whole = first._mesh._xp.broadcast_to(block, first._block.shape).copy()
            result = ShardedArray(first._mesh, first._layout, whole)
            target = result if target is None else copyto(target, result, "unsafe", where) or target
        results.append(target)
    return results[0] if ufunc.nout == 1 else tuple(results)


def as_mask(where: Any) -> Operand:
    mask = as_operand(where)
    if dtype_kind(mask) != _BOOL:
        raise TypeError(f"where= must be bool, not {np.dtype(dtype_kind(mask))}")
    return mask


def _in_dtype(block: Any, dtype: np.dtype, xp: Any) -> Any:
    if type(block) in (bool, int, float, complex) or isinstance(block, np.generic):
        return np.asarray(block, dtype)[()]
    return block if block.dtype == dtype or (xp is np and dtype.kind not in "iu") else cast(block, dtype)


def _write(target: Array, block: Any, mask: Any) -> None:
    xp = module_of(target)
    block = _in_dtype(block, target.dtype, xp)
    if on_gpu(block) and xp.may_share_memory(target, block):
        # CuPy's copy would race. `x[1:] += v` ends by assigning a view to itself.
        if is_same_view(target, block):
            return
        block = block.copy()
    xp.copyto(target, block, casting="unsafe", **({} if mask is True else {"where": to_module(mask, xp)}))


@operation(np.copyto, rule=catalog.elementwise(2))
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source = as_operand(src)
    source_dtype = getattr(source, "dtype", None) or np.result_type(checked_out(dst).dtype, source)
    if not np.can_cast(source_dtype, checked_out(dst).dtype, casting):
        raise TypeError(f"cannot cast from {source_dtype} to {dst.dtype} according to the rule {casting!r}")
    if (
        where is True
        and type(source) is ShardedArray
        and source.shape == dst.shape
        and layout_of(source).largest_size >= _LARGE_BLOCK
    ):
        mesh, parts = mesh_of([dst, source]), moved_parts(source, layout_of(dst))
        if len(parts) > 1 and mesh._xp.may_share_memory(source._block, dst._block):
            parts = [(box, part.copy()) for box, part in parts]
        about_to_write(dst)
        for box, part in parts:
            _write(dst._block[box], part, True)
        return
    block, mask = blocks_for(dst, [source, as_mask(where)])
    _write(dst._block, block, mask)


def written_to(out: Any, result: Any) -> ShardedArray:
    """The `result` of an operation that takes `out=`."""
    if out is None:
        return result
    if checked_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    copyto(out, result, "unsafe")
    return out


@operation(np.astype, rule=catalog.elementwise(1))
def astype(
    x: ShardedArray, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
) -> ShardedArray:
    dtype = checked_dtype(dtype)
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast from {x.dtype} to {dtype} according to the rule {casting!r}")
    if dtype == x.dtype and not copy:
        return x
    return apply(catalog.elementwise(1), lambda block: cast(block, dtype), x)


@operation(np.copy, rule=catalog.elementwise(1))
def copy(a: ShardedArray, order: str = "K", subok: bool = False) -> ShardedArray:
    copied = astype(a, a.dtype)
    copied._is_result = a._is_result
    return copied


@operation(np.where, rule=catalog.elementwise(3))
def where(condition: Any, x: Any = _UNSET, y: Any = _UNSET) -> Any:
    if x is _UNSET:
        return condition.nonzero()
    if y is _UNSET:
        raise ValueError("either both or neither of x and y should be given")
    operands = [as_operand(value) for value in (condition, x, y)]
    dtype = np.result_type(*(getattr(operand, "dtype", operand) for operand in operands[1:]))
    xp = mesh_of(operands)._xp

    def choose(mask: Any, *choices: Any) -> Any:
        return xp.where(xp.asarray(_in_dtype(mask, _BOOL, xp)), *(_in_dtype(each, dtype, xp) for each in choices))

    return apply(catalog.elementwise(3), choose, *operands)


def _clips_alike(dtype: np.dtype, low: Any, high: Any, x: Any) -> bool:
    """Whether the array library's own `clip` meets no pair of zeros, and flushes no subnormal."""
    if not {type(low), type(high)} <= {int, float}:
        return False
    return dtype.kind in "iu" or (dtype.kind == "f" and x.device == "cpu" and dtype.type(low) != 0 != dtype.type(high))


@operation(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(a, low), high)`."""
    low, high = a_min if min is None else min, a_max if max is None else max
    result = as_operand(a)
    if getattr(result, "dtype", _BOOL).kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range does not clip.
        limits = np.iinfo(result.dtype)
        low = None if type(low) is int and low <= limits.min else low
        high = None if type(high) is int and high >= limits.max else high
    if low is not None and high is not None:
        operands = [result, as_operand(low), as_operand(high)]
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in operands))
        if out is None and _clips_alike(dtype, low, high, result):
            return apply(catalog.elementwise(1), lambda block: block.clip(low, high), result)
        if out is None and dtype.char in "fd":
            return apply(
                catalog.elementwise(3), partial(run_kernel, clipped, [dtype] * 4, mesh_of(operands)._xp), *operands
            )
        result, low = np.maximum(result, low), None
    if low is None and high is None:
        return np.positive(result, out=out)
    return np.minimum(result, high, out=out) if low is None else np.maximum(result, low, out=out)


@operation(np.round, np.around)
def round_(a: ShardedArray, decimals: int = 0, out: Any = None) -> ShardedArray:
    """NumPy's formula: `rint(a * 10**decimals) / 10**decimals`."""
    if a.dtype.kind == "c":
        raise unsupported("numpy.round of complex values")
    if a.dtype.kind in "iu" and decimals >= 0:
        return written_to(out, a.copy())
    scale = 10.0 ** abs(decimals)
    rounded: Any = (
        np.rint(a) if not decimals else np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    )
    return written_to(out, rounded.astype(a.dtype, copy=False))


@operation(np.nan_to_num)
def nan_to_num(
    x: ShardedArray, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> ShardedArray:
    x = x.copy() if copy else x
    for part in [x.real, x.imag] if x.dtype.kind == "c" else [x] * (x.dtype.kind == "f"):
        limits = np.finfo(part.dtype)
        found = np.isnan(part), part == np.inf, part == -np.inf
        for mask, value, default in zip(found, (nan, posinf, neginf), (0.0, limits.max, limits.min)):
            copyto(part, default if value is None else value, where=mask)
    return x


@operation(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> ShardedArray:
    a, b = as_operand(a), as_operand(b)
    b = b.astype(np.result_type(b.dtype, 1.0), copy=False) if hasattr(b, "dtype") else b * 1.0
    with np.errstate(invalid="ignore"):
        close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@operation(np.allclose, waits=True)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


@operation(np.array_equal, waits=True)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    a1, a2 = all_sharded(a1, a2)
    if a1.shape != a2.shape:
        return False
    return bool(((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2).all())
