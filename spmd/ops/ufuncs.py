"""Ufuncs, and writing into arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh
from ..core.views import about_to_write
from ..engine.moves import layout_of, moved_parts
from ..engine.operands import Operand, as_operand, block_in, blocks_for, checked_out, inferred, joined, mesh_of
from ..engine.specs import IMPLEMENTATIONS, operation
from ..kernels.backend.devices import Array, is_same_view, module_of, on_gpu, to_module
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.threads import ELEMENTS_FOR_A_THREAD, in_threads, shares
from ..kernels.loops.casts import cast
from ..kernels.loops.mapping import sliced
from ..kernels.math.ufuncs import BlockFunction, block_function, is_same_on_any_device
from ..rules import Layout, catalog, infer

_BOOL = np.dtype(bool)
_RULES = [catalog.elementwise(count) for count in range(4)]
_LARGE_BLOCK = 1 << 17
# NumPy's vector loops for these give wrong values with some strides of `out`, and strides depend on the layout.
_NEED_CONTIGUOUS_OUT = frozenset([np.isnan, np.isinf, np.isfinite, np.signbit, np.negative])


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


def _call_once(function: BlockFunction, blocks: Sequence[Any], out: Array) -> None:
    if getattr(function, "func", function) in _NEED_CONTIGUOUS_OUT and not out.flags.c_contiguous:
        _write(out, function(*blocks), True)
    else:
        function(*blocks, out=(out,))


def _call_into(function: BlockFunction, blocks: Sequence[Any], out: Array) -> None:
    """spmd's own kernels use threads by themselves."""
    if type(function) is np.ufunc and out.size >= 2 * ELEMENTS_FOR_A_THREAD:
        slowest_first = sorted(range(out.ndim), key=lambda axis: -abs(out.strides[axis]))
        if (boxes := shares(out.shape, slowest_first)) and not any(
            each is not out and np.may_share_memory(each, out) for each in blocks
        ):
            in_threads(
                lambda box: _call_once(function, [sliced(each, out.shape, box) for each in blocks], out[box]), boxes
            )
            return
    _call_once(function, blocks, out)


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


@lru_cache(maxsize=4096)
def _recipe(ufunc: np.ufunc, mesh_shape: tuple[int, ...], device: str, *formats: Any) -> tuple[_Loop, Layout] | None:
    """For small blocks that are where they need to be. A format is a layout and a dtype, or a Python number's type."""
    layouts, kinds = zip(*(each if type(each) is tuple else (Layout((), mesh_shape), each) for each in formats))
    loop, (inputs, output) = _resolved(ufunc, device, None, "same_kind", *kinds), infer(_RULES[len(formats)], *layouts)
    return (
        (loop, output)
        if inputs == layouts and loop.is_portable and ufunc.nout == 1 and output.largest_size < _LARGE_BLOCK
        else None
    )


def _by_recipe(ufunc: np.ufunc, inputs: tuple, out: Any) -> ShardedArray | None:
    """The usual case, with all that can be worked out ahead looked up at once."""
    mesh, blocks = None, []
    formats: list[Any] = []
    for each in inputs:
        kind = type(each)
        if kind is ShardedArray and not each._pending and (mesh is None or each._mesh is mesh or each._mesh == mesh):
            mesh = each._mesh
            formats.append((each._layout, each._block.dtype))
            blocks.append(each._block)
        elif kind is float or kind is int:
            formats.append(kind)
            blocks.append(each)
        else:
            return None
    if mesh is None or not (recipe := _recipe(ufunc, mesh.shape, mesh.device, *formats)):
        return None
    loop, output = recipe
    if out is None:
        result = loop.function(*blocks)
        return ShardedArray(mesh, output, result if output.shape else mesh._xp.asarray(result))
    if (
        (target := out[0]) is not inputs[0]
        or type(target) is not ShardedArray
        or target._layout is not output
        or target._block.dtype != loop.dtype
        or ufunc in _NEED_CONTIGUOUS_OUT
    ):
        return None
    about_to_write(target)
    loop.function(*blocks, out=(target._block,))
    return target


def _checked_exponent(base: Any, exponent: Any, where: Any, dtype: Any) -> Any:
    """NumPy refuses a negative power of integers, but only on the ranks that hold one, and a GPU not at all."""
    if type(exponent) is float or (type(exponent) is int and exponent >= 0):
        return exponent
    base, checked = as_operand(base), as_operand(exponent)
    if dtype is None:
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in (base, checked)))
    if np.dtype(dtype).kind != "i" or not getattr(base, "size", 1):
        return exponent
    is_negative = checked < 0
    if np.any(is_negative if where is True else is_negative & as_mask(where)):
        raise ValueError("Integers to negative integer powers are not allowed.")
    # Elements that `where` leaves out are computed too.
    return exponent if where is True else checked * np.logical_not(is_negative)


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
    if ufunc is np.power:
        inputs = inputs[0], _checked_exponent(inputs[0], inputs[1], where, dtype)
    if where is True and dtype is None and casting == "same_kind" and not others:
        result = _by_recipe(ufunc, inputs, out)
        if result is not None:
            return result
    if others and (unknown := set(others) - {"order", "subok"}):
        raise unsupported(f"{ufunc.__name__} with {min(unknown)}=", "leave it out, and choose the loop with dtype=")
    operands = [as_operand(value) for value in inputs]
    kinds = [dtype_kind(operand) for operand in operands]
    if out is None:
        if where is not True:
            raise TypeError("where= needs out=, or the other elements would be left to chance")
        mesh = mesh_of(operands)
        loop = _loop(ufunc, mesh.device, dtype, casting, *kinds)
        layouts, output = inferred(_RULES[len(operands)], mesh, operands)
        if output.largest_size >= _LARGE_BLOCK and ufunc.nout == 1 and loop.is_portable:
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


def in_dtype(block: Any, dtype: np.dtype, xp: Any) -> Any:
    if type(block) in (bool, int, float, complex) or isinstance(block, np.generic):
        return np.asarray(block, dtype)[()]
    return block if block.dtype == dtype or (xp is np and dtype.kind not in "iu") else cast(block, dtype)


def _write(target: Array, block: Any, mask: Any) -> None:
    xp = module_of(target)
    block = in_dtype(block, target.dtype, xp)
    if on_gpu(block) and xp.may_share_memory(target, block):
        # CuPy's copy would race. `x[1:] += v` ends by assigning a view to itself.
        if is_same_view(target, block):
            return
        block = block.copy()
    xp.copyto(target, block, casting="unsafe", **({} if mask is True else {"where": to_module(mask, xp)}))


@operation(np.copyto, rule=catalog.elementwise(2))
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    source, dtype = as_operand(src), checked_out(dst).dtype
    if not hasattr(source, "dtype"):
        # NumPy itself decides what becomes of a Python number.
        source = np.empty((), dtype)
        np.copyto(source, src, casting)
        source = source[()]
    elif not np.can_cast(source.dtype, dtype, casting):
        raise TypeError(f"cannot cast from {source.dtype} to {dtype} according to the rule {casting!r}")
    while source.ndim > dst.ndim and len(source) == 1:
        source = source[0]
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


def written_to(out: Any, result: Any, casting: str = "unsafe") -> ShardedArray:
    """The `result` of an operation that takes `out=`."""
    if out is None:
        return result
    if checked_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    copyto(out, result, casting)
    return out
