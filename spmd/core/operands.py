"""Takes arrays apart for the engine, and turns other values into operands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import numpy as np

from ..kernels.backend.devices import Array, as_plain_operand, backend_for, on_gpu, refuse_masked
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.shapes import Axes
from ..rules import Layout
from .array import ShardedArray
from .forms import Form, form_for
from .lineage import FEW_SAMPLES, MANY_SAMPLES, Token, array_token, number_token, text_token
from .mesh import Mesh, common_mesh
from .pending import Pending
from .types import ArrayLike, Operand, Scalar
from .views import check_with_all_ranks


class Opaque[Value](NamedTuple):
    """An operand that goes to the local function as it is, and that the rule does not see."""

    value: Value
    token: Token = 0


PYTHON_NUMBERS = (bool, int, float, complex)
_NUMPY_NUMBERS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
READY_TYPES = frozenset([ShardedArray, Opaque, *PYTHON_NUMBERS, *_NUMPY_NUMBERS])


def as_operand(value: ArrayLike) -> Operand:
    """Python scalars stay as they are, since they take the dtype of the arrays that they meet."""
    if type(value) in READY_TYPES:
        return value  # type: ignore[return-value]
    array = as_plain_operand(value)
    array = array.astype(checked_dtype(array.dtype), copy=False)
    return array if array.ndim or on_gpu(array) else array[()]


def token_of(operand: Operand, samples: int = FEW_SAMPLES) -> Token:
    """What an operand adds to a lineage."""
    if type(operand) is ShardedArray:
        return lineage_of(operand)
    if isinstance(operand, np.generic):
        return number_token(float(operand) if isinstance(operand, np.floating) else operand.item())
    if isinstance(operand, int | float | complex):
        return number_token(operand)
    return array_token(cast(Array, operand), samples)


def needs_a_sharded_array() -> TypeError:
    return TypeError("this needs a sharded array: make one with `spmd.distribute`")


def mesh_of(values: Sequence[object]) -> Mesh:
    mesh = None
    for value in values:
        if type(value) is ShardedArray and value._mesh is not mesh:
            mesh = value._mesh if mesh is None else common_mesh(mesh, value._mesh)
    if mesh is None:
        raise needs_a_sharded_array()
    return mesh


def form_of(array: ShardedArray) -> Form:
    """It is Partial while the array is pending."""
    return array._form


def layout_of(array: ShardedArray) -> Layout:
    """Resolves the array if it is pending."""
    if isinstance(array._source, Pending):
        array._source.prepare(array)
    return array._form.layout


def block_of(array: ShardedArray) -> Array:
    """To be read only. Like any read, this may be a collective."""
    if array._source is not None:
        array._source.prepare(array)
    return array._block


def held_block(array: ShardedArray) -> Array:
    """The block as it stands, which for a remote view may be out of date. This sends nothing."""
    return array._block


def lineage_of(array: ShardedArray) -> int:
    return array._lineage ^ array._family.writes


def is_pending(array: ShardedArray) -> bool:
    return isinstance(array._source, Pending)


def is_exposed(array: ShardedArray) -> bool:
    """Whether this rank's user can write to it unseen."""
    return array._family.is_exposed


def stand_in(array: ShardedArray) -> ShardedArray:
    """An array with the same values, which can be resolved while this one stays pending."""
    return ShardedArray(array._mesh, array._form, array._block, array._lineage, array._source, array._family)


def mark_as_the_users(array: ShardedArray) -> None:
    """For an array whose block the user holds on every rank."""
    family = array._shared_family()
    family.is_exposed = family.is_volatile = True


def form_on(mesh: Mesh, layout: Layout, dtype: np.dtype, order: Axes | None = None, is_scalar: bool = False) -> Form:
    return form_for(layout, dtype, mesh.rank, backend_for(mesh.device), order, is_scalar)


def from_block(mesh: Mesh, layout: Layout, block: Array, lineage: int) -> ShardedArray:
    return ShardedArray(mesh, form_on(mesh, layout, block.dtype), block, lineage)


def as_it_is_now(array: ShardedArray) -> ShardedArray:
    """To be read only: its values after a check with all ranks, as an array whose further reads send nothing."""
    check_with_all_ranks(array)
    block = block_of(array)
    return ShardedArray(array._mesh, array._form, block, lineage_of(array))


def in_order(array: ShardedArray, order: Axes | None, is_scalar: bool = False) -> ShardedArray:
    """A new result that nothing else holds, marked as NumPy would have laid it out."""
    block, form = block_of(array), array._form
    return ShardedArray(array._mesh, form.new(form.layout, form.dtype, order, is_scalar), block, lineage_of(array))


@lru_cache(maxsize=1024)
def replicated(shape: tuple[int, ...], mesh_shape: tuple[int, ...]) -> Layout:
    return Layout(shape, mesh_shape, [])


def as_sharded(mesh: Mesh, value: ArrayLike, dtype: np.dtype | None = None) -> ShardedArray:
    """A plain value as a replicated array, which may share its memory. A Python scalar gets `dtype`."""
    operand = as_operand(value)
    if type(operand) is ShardedArray:
        common_mesh(mesh, operand._mesh)
        return operand
    if type(operand) in PYTHON_NUMBERS:
        operand = np.asarray(operand, dtype)
        checked_dtype(operand.dtype)
    plain = as_plain_operand(operand)
    lineage = hash((_PLAIN, array_token(plain, MANY_SAMPLES) if mesh.size > 1 else 0))
    return from_block(mesh, replicated(plain.shape, mesh.shape), backend_for(mesh.device).adopt(plain), lineage)


_PLAIN = text_token("a plain array")


def all_sharded(*values: ArrayLike) -> list[ShardedArray]:
    mesh = mesh_of(values)
    return [as_sharded(mesh, value) for value in values]


def as_element(value: Scalar | ShardedArray, dtype: np.dtype) -> np.generic:
    """What `a[i] = value` stores. Unlike a cast, it raises for most values that `dtype` cannot hold."""
    if type(value) not in READY_TYPES:
        refuse_masked(value)
    cell = np.empty(1, dtype)
    cell[0] = value
    return cell[0]


def as_assigned(value: ArrayLike, dtype: np.dtype) -> Operand:
    """A value for `a[key] = value`. Python's numbers, in lists too, become `dtype`; arrays are left to a cast."""
    if type(value) is ShardedArray or on_gpu(value):
        return cast(Operand, value)
    refuse_masked(value)
    return as_operand(np.asarray(value, None if hasattr(value, "__array__") else dtype))


def checked_out(out: object) -> ShardedArray:
    if type(out) is not ShardedArray:
        raise TypeError(
            f"a sharded result cannot be written into {type(out).__name__}: "
            "`spmd.distribute` the target first, or `.gather()` the operands on all ranks"
        )
    return out
