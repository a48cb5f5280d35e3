"""The same values in another layout, on another device, or as NumPy's and Python's own."""

from __future__ import annotations

import operator
from typing import Any, overload

import numpy as np

from ..core.array import ShardedArray
from ..core.forms import Form, order_of_a_copy
from ..core.mesh import Mesh, Placements, common_mesh, layout_on, on_device
from ..core.operands import block_of, form_of, form_on, lineage_of, replicated
from ..core.pending import resolve_together
from ..core.views import check_with_all_ranks
from ..engine.moves import TO_LAYOUT, Move, Movement
from ..engine.plans import apply
from ..engine.specs import array_method, operation
from ..engine.steps import Moving
from ..kernels.backend.devices import backend_for, to_host
from ..rules import Layout


def layout_like(like: object, shape: tuple[int, ...] | None) -> Layout:
    if not isinstance(like, ShardedArray):
        raise TypeError(f"like= takes a sharded array, not {type(like).__name__}")
    if shape is not None and shape != like.shape:
        raise ValueError(f"like= has shape {like.shape}, not {shape}: give placements instead")
    return form_of(like).layout.resolved()


def check_partial(layout: Layout, dtype: np.dtype) -> None:
    if layout.partial_op in ("any", "all") and dtype.kind != "b":
        raise TypeError(f'Partial("{layout.partial_op}") holds bool values, not {dtype}')


def checked_root(root: int, mesh: Mesh) -> int:
    if not 0 <= operator.index(root) < mesh.size:
        raise ValueError(f"root {root} is not one of the mesh's {mesh.size} ranks")
    return operator.index(root)


@operation(runs=TO_LAYOUT, method="redistribute")
def redistribute(x: ShardedArray, placements: Placements = None, *, like: ShardedArray | None = None) -> ShardedArray:
    """A copy in another layout. Only the elements that change rank are sent.

    Parameters
    ----------
    x
        A sharded array.
    placements
        One for each mesh axis, with even cuts. By default mesh axis i shards array axis i.
    like
        In place of `placements`, an array of the same shape and mesh whose placements and cuts it takes.

    Examples
    --------
    >>> x = spmd.distribute([[3.0, 1.0, 4.0], [1.0, 5.0, 9.0]])
    >>> whole = x.redistribute([spmd.Replicate()] * x.mesh.ndim)
    >>> spmd.print(whole.local)
    [[3. 1. 4.]
     [1. 5. 9.]]
    """
    if like is None:
        target = layout_on(x.mesh, x.shape, placements)
    elif placements is not None:
        raise TypeError("give placements or like=, not both")
    else:
        target = layout_like(like, x.shape)
        common_mesh(x.mesh, like.mesh)
    check_partial(target, x.dtype)
    return apply(TO_LAYOUT, (target, True), x)


def _to_whole(form: Form, root: int | None) -> Movement:
    mesh = form.layout.mesh
    target = (
        replicated(form.shape, mesh) if root is None or not form.ndim else Layout.on_one_rank(form.shape, mesh, root)
    )
    # The header compares the replicas' lineages.
    return Movement(target, [Moving(form, form.layout, target)], call=f"a gather of {form.dtype} in {form.layout}")


_GATHER = Move("gather", _to_whole, guarantee="device")


@overload
def gather(x: ShardedArray, root: None = None) -> np.ndarray: ...
@overload
def gather(x: ShardedArray, root: int) -> np.ndarray | None: ...
@operation(runs=_GATHER, method="gather", waits=True)
def gather(x: ShardedArray, root: int | None = None) -> np.ndarray | None:
    """The whole array as a new NumPy array, also from a GPU. All ranks call it.

    Parameters
    ----------
    x
        A sharded array.
    root
        The one rank that gets it, while the others get None. By default all get it.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(np.sort(x.gather()))
    [1. 1. 3. 4. 5.]
    """
    if root is not None:
        root = checked_root(root, x.mesh)
    check_with_all_ranks(x)
    whole = apply(_GATHER, (root,), x)
    return to_host(block_of(whole)) if root in (None, x.mesh.rank) else None


@operation(guarantee="device", moves="none", method="to_device", waits=True)
def to_device(x: ShardedArray, device: str) -> ShardedArray:
    """The same values and layout on another device, or this very array if it is there already.

    Parameters
    ----------
    x
        A sharded array.
    device
        `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(x.to_device("cpu"))
    [3. 1. 4. 1. 5.]
    """
    if device == x.device:
        return x
    mesh, block, form = on_device(x.mesh, device), block_of(x), form_of(x)
    new = form_on(mesh, form.layout, form.dtype, order_of_a_copy(form, "K"), form.is_scalar)
    return ShardedArray(mesh, new, backend_for(device).adopt(block.astype(form.dtype, copy=False)), lineage_of(x))


@operation(guarantee="device", moves="reducer merge")
def resolve[*Values](*arrays: *Values) -> tuple[*Values]:
    """Resolves pending results in place, small ones in one round of messages, and returns its arguments.

    It also brings up to date any view of elements that other ranks hold.

    Parameters
    ----------
    *arrays
        Sharded arrays. Other values pass through.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> total, largest = spmd.resolve(x.sum(), x.max())
    >>> spmd.print(total, largest)
    14.0 5.0
    """
    resolve_together(arrays)
    for array in arrays:
        if type(array) is ShardedArray:
            check_with_all_ranks(array)
    return arrays


@operation(guarantee="device", moves="reducer merge", waits=True, name="float, int, bool, item")
def _scalar(x: ShardedArray, /) -> np.ndarray:
    """An array without axes on the host, for `float`, `int`, `bool`, `item` and the like. All ranks call those.

    Parameters
    ----------
    x
        A sharded array without axes. If it is pending, this resolves it.

    Examples
    --------
    >>> x = spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0])
    >>> spmd.print(float(x.max()), int(x.argmin()), bool(x[0] > 2))
    5.0 1 True
    """
    if form_of(x).ndim:
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
    block = block_of(x)
    return block if type(block) is np.ndarray else to_host(block)


@array_method("item")
def _item(self: ShardedArray) -> Any:
    """Its only element, as a Python number. All ranks call this.

    Examples
    --------
    >>> spmd.print(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]).sum().item())
    14.0
    """
    if self.size != 1:
        raise ValueError("can only convert an array of size 1 to a Python scalar")
    return (gather(self) if self.ndim else _scalar(self)).item()


@array_method("__float__")
def _float(self: ShardedArray) -> float:
    return float(_scalar(self))


@array_method("__int__")
def _int(self: ShardedArray) -> int:
    return int(_scalar(self))


@array_method("__complex__")
def _complex(self: ShardedArray) -> complex:
    return complex(_scalar(self))


@array_method("__index__")
def _index(self: ShardedArray) -> int:
    if self.dtype.kind not in "iu":
        raise TypeError("only integer scalar arrays can be converted to a scalar index")
    return operator.index(_scalar(self))


@array_method("__bool__")
def _truth(self: ShardedArray) -> bool:
    if not self.ndim:
        return bool(_scalar(self))
    if self.size != 1:
        raise ValueError(f"the truth value of an array of shape {self.shape} is ambiguous: use any() or all()")
    return bool(gather(self))


@array_method("__format__")
def _formatted(self: ShardedArray, spec: str) -> str:
    return format(_scalar(self), spec) if spec else str(self)
