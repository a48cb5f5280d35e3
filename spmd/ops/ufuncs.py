"""Ufuncs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.operands import as_operand, checked_out
from ..core.types import ArrayLike, Casting, DTypeLike
from ..engine.maps import Into, Local, Map
from ..engine.plans import Site, apply
from ..engine.specs import IMPLEMENTATIONS, operation
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import checked_dtype
from ..kernels.math.library import for_any_out
from ..kernels.math.ufuncs import block_function, is_same_on_any_device
from .writing import as_mask, copyto


def _loop(
    site: Site, ufunc: np.ufunc, dtype: np.dtype | None = None, casting: Casting = "same_kind", order: str = "K"
) -> Local:
    kinds = [each.kind for each in site.inputs] + [None] * (ufunc.nargs - len(site.inputs))
    asked: dict[str, Any] = {} if dtype is None else {"signature": (None,) * ufunc.nin + (dtype,) * ufunc.nout}
    loop = tuple(map(checked_dtype, ufunc.resolve_dtypes(tuple(kinds), casting=casting, **asked)))
    function = block_function(ufunc, loop, site.backend.name, dtype is None and casting == "same_kind")
    is_portable = is_same_on_any_device(ufunc, loop[0])
    return Local(
        for_any_out(function, site.output.largest_size),
        loop[ufunc.nin :],
        works_on_boxes=is_portable,
        guarantee=(f"numpy.{ufunc.__name__}", "device" if is_portable else "layout"),
        order=order,
    )


UFUNC = Map("ufunc", _loop, guarantee="layout")
UFUNC_INTO = Into(UFUNC)


def _loop_beside(site: Site, ufunc: np.ufunc, dtype: np.dtype | None, casting: Casting, order: str) -> Local:
    """The last operand only lends its shape and layout."""
    local = _loop(site._replace(inputs=site.inputs[:-1]), ufunc, dtype, casting, order)
    xp, shape = site.backend.xp, site.output.block_shape(site.rank)

    def call(*blocks: Array) -> Array | tuple[Array, ...]:
        computed = local.function(*blocks[:-1])
        if type(computed) is tuple:
            return tuple(xp.broadcast_to(each, shape).copy() for each in computed)
        return xp.broadcast_to(computed, shape)

    return local._replace(function=call, works_on_boxes=False)


_UFUNC_BESIDE = Map("ufunc", _loop_beside, guarantee="layout")


def _checked_exponent(base: ArrayLike, exponent: ArrayLike, where: ArrayLike, dtype: DTypeLike | None) -> ArrayLike:
    """NumPy refuses a negative power of integers, but only on the ranks that hold one, and a GPU not at all."""
    if type(exponent) is float or (type(exponent) is int and exponent >= 0):
        return exponent
    base, checked = as_operand(base), as_operand(exponent)
    if dtype is None:
        dtype = np.result_type(*(getattr(each, "dtype", each) for each in (base, checked)))
    if np.dtype(dtype).kind != "i" or not getattr(base, "size", 1):
        return exponent
    is_negative: Any = checked < 0  # type: ignore[operator]
    if np.any(is_negative if where is True else is_negative & as_mask(where)):
        raise ValueError("Integers to negative integer powers are not allowed.")
    # Elements that `where` leaves out are computed too.
    return exponent if where is True else checked * np.logical_not(is_negative)


@operation(np.ufunc, runs=UFUNC)
def ufunc_(
    ufunc: np.ufunc, *inputs: ArrayLike, out: Sequence[ShardedArray | None] | None = None, **options: Any
) -> ShardedArray:
    """Every ufunc and arithmetic operator. The operands broadcast, and move to one layout if theirs differ.

    Most have the same bits on any device. `docs/operations.md` lists those that have them only on any layout.

    Parameters
    ----------
    ufunc
        Which one, such as `np.add`.
    *inputs
        Its operands: sharded arrays, plain arrays that every rank has, and scalars.
    out
        A sharded array or None for each result. The operands then move to its layout.
    **options
        `where`, `dtype`, `casting` and `order`, as in `numpy.ufunc`. `where` needs `out`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> spmd.print(np.maximum(2 * x, spmd.distribute([5.0, 0.0, 10.0])))
    [[ 6.  2. 10.]
     [ 5. 10. 18.]]
    """
    if ufunc.signature:
        if ufunc not in IMPLEMENTATIONS:
            raise unsupported(f"numpy.{ufunc.__name__}")
        return IMPLEMENTATIONS[ufunc](*inputs, out=out[0] if out else None, **options)  # type: ignore[return-value]
    if options or ufunc is np.power or (out and len(out) > 1):
        return _with_options(ufunc, inputs, out, **options)
    if out is None:
        return apply(UFUNC, (ufunc,), *inputs)
    return apply(UFUNC_INTO, (ufunc,), *inputs, checked_out(out[0]))


def _with_options(
    ufunc: np.ufunc,
    inputs: Sequence[ArrayLike],
    out: Sequence[ShardedArray | None] | None,
    where: ArrayLike = True,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
    order: str | None = "K",
    subok: bool = True,
    **unknown: object,
) -> ShardedArray:
    if unknown:
        raise unsupported(f"{ufunc.__name__} with {min(unknown)}=", "leave it out, and choose the loop with dtype=")
    if ufunc is np.power:
        inputs = inputs[0], _checked_exponent(inputs[0], inputs[1], where, dtype)
    options = ufunc, None if dtype is None else checked_dtype(dtype), casting, (order or "K").upper()
    if out is None:
        if where is not True:
            raise TypeError("where= needs out=, or the other elements would be left to chance")
        return apply(UFUNC, options, *inputs)
    targets = [checked_out(each) for each in out if each is not None]
    if len(out) == 1 and where is True:
        return apply(UFUNC_INTO, options, *inputs, *targets)
    # Elements that `where` leaves out must not warn.
    with np.errstate(all=None if where is True else "ignore"):
        computed = apply(_UFUNC_BESIDE, options, *inputs, targets[0])
    results = []
    for result, target in zip(computed if ufunc.nout > 1 else [computed], out):
        if target is not None:
            copyto(target, result, casting, where)
        results.append(result if target is None else target)
    return results[0] if ufunc.nout == 1 else tuple(results)  # type: ignore[return-value]
