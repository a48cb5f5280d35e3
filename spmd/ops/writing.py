"""Writing one array into another."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.array import ShardedArray
from ..core.operands import PYTHON_NUMBERS, as_operand, checked_out
from ..core.types import ArrayLike, Casting, Operand
from ..engine.maps import Into, Local, Map
from ..engine.plans import Site, apply
from ..engine.specs import operation
from ..kernels.math.library import converting, writing


def _copying(site: Site, casting: Casting = "unsafe") -> Local:
    source, target = site.inputs[0], site.inputs[-1].form
    if not np.can_cast(source.form.dtype, target.dtype, casting):
        raise TypeError(f"cannot cast from {source.form.dtype} to {target.dtype} according to the rule {casting!r}")
    convert = converting(source.form.dtype, source.is_scalar, target.dtype, site.backend)
    has_vectors = target.ndim == 1 and source.type is ShardedArray and source.form.ndim > 0
    return Local(writing(convert, site.backend, has_vectors), works_on_boxes=True)


#: Its operands are the values, perhaps a mask, and the target.
WRITE = Into(Map("copyto", _copying, guarantee="device"))


def as_mask(where: ArrayLike) -> Operand:
    mask = as_operand(where)
    if (dtype := np.dtype(getattr(mask, "dtype", type(mask)))) != np.bool_:
        raise TypeError(f"where= must be bool, not {dtype}")
    return mask


@operation(np.copyto, runs=WRITE)
def copyto(dst: ShardedArray, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True) -> None:
    """Writes `src` into `dst`, which keeps its layout. `src` and `where` may be plain, or in any other layout.

    Parameters
    ----------
    dst, src, casting, where
        As in `numpy.copyto`.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> np.copyto(x, spmd.distribute([0.5, 1.5, 2.5]), where=x > 3)
    >>> spmd.print(x)
    [[3.  1.  2.5]
     [1.  1.5 2.5]]
    """
    source: Any = as_operand(src)
    dtype = checked_out(dst).dtype
    if type(source) in PYTHON_NUMBERS:
        # NumPy itself decides what becomes of a Python number.
        cell = np.empty((), dtype)
        np.copyto(cell, source, casting)
        source = cell[()]
    while source.ndim > dst.ndim and len(source) == 1:
        source = source[0]
    if where is True:
        apply(WRITE, (casting,), source, dst)
    else:
        apply(WRITE, (casting,), source, as_mask(where), dst)


def written_to(out: ShardedArray | None, result: ShardedArray, casting: Casting = "unsafe") -> ShardedArray:
    """The `result` of an operation that takes `out=`."""
    if out is None:
        return result
    if checked_out(out).shape != result.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    copyto(out, result, casting)
    return out
