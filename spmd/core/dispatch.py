"""Takes a call's operands apart, and hands them to the plan for their forms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ..collectives.entry import function_from
from ..kernels.backend.devices import Array
from ..kernels.backend.formats import DTYPES
from .array import ShardedArray
from .family import NO_FAMILY
from .forms import Form
from .lineage import FEW_SAMPLES, LARGEST_PLAIN, LEAST_PLAIN, Token, array_token, number_token
from .mesh import Mesh, common_mesh
from .operands import READY_TYPES, Opaque, as_operand, needs_a_sharded_array, token_of
from .pending import Pending, resolve_together
from .types import ArrayLike

#: What a plan is told of an operand: a sharded array's form, a plain array's shape and dtype, or else its type.
Given = Form | tuple[tuple[int, ...], np.dtype] | type
#: The arguments of a call that are no operands, such as axes and dtypes. Equal options share a plan.
Options = tuple[Any, ...]
#: A call's operands. Its plan knows which of them are sharded arrays.
Operands = Sequence[Any]


class Plan:
    """All that can be worked out ahead of a call. It holds no mesh and no values."""

    #: What the call adds to its operands' lineage.
    salt: int
    #: Set if the whole plan is this function of the blocks, which gives the block of one new array of `form`.
    local: Callable[..., Array] | None = None
    form: Form

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        """For any other plan. `blocks` holds each operand's block or plain value, and `lineage` is the call's."""
        raise NotImplementedError


#: A plan's `salt`, `local` and `form`, and the plan. Reading them from plans of many classes would take longer.
Planned = tuple[int, Callable[..., Array] | None, Form | None, Plan]


def planned(plan: Plan) -> Planned:
    return plan.salt, plan.local, plan.form if plan.local else None, plan


class Apply[Primitive](Protocol):
    def __call__(self, primitive: Primitive, options: Options, /, *operands: ArrayLike | Opaque) -> ShardedArray: ...


# Every call runs through this function. It is written out for each number of operands, since a loop over them with
# its lists would take longer than a small operation does.
_APPLY = """
def apply(primitive, options, {operands}):
    mesh = None
    {taking_apart}
    if mesh is None:
        raise needs_a_sharded_array()
    salt, local, form, plan = plans[primitive, options, {given}]
    lineage = hash((salt, {tokens}))
    if local is None:
        return plan.execute(mesh, [{blocks}], lineage, ({operands},))
    result = new(ShardedArray)
    result._mesh = mesh
    result._form = form
    result._block = local({blocks})
    result._lineage = lineage
    result._source = None
    result._family = NO_FAMILY
    return result
"""
_TAKING_APART = """
    if type(operand{n}) is ShardedArray:
        if operand{n}._source is not None:
            read(operand{n}, ({operands},))
        if operand{n}._mesh is not mesh:
            mesh = operand{n}._mesh if mesh is None else common_mesh(mesh, operand{n}._mesh)
        block{n}, given{n}, token{n} = operand{n}._block, operand{n}._form, operand{n}._lineage
        if operand{n}._family is not NO_FAMILY:
            token{n} ^= operand{n}._family.writes
    elif type(operand{n}) is float or type(operand{n}) is int:
        block{n}, given{n}, token{n} = operand{n}, type(operand{n}), operand{n}
        if not LEAST_PLAIN < token{n} < LARGEST_PLAIN:
            token{n} = number_token(token{n})
    else:
        block{n}, given{n}, token{n} = plain(operand{n})
"""


def applying[Primitive](plans: Mapping[tuple, Planned], count: int) -> Apply[Primitive]:
    """`apply(primitive, options, *operands)` for so many operands, by `plans[primitive, options, *given]`."""
    stems = {"operands": "operand", "blocks": "block", "given": "given", "tokens": "token"}
    listed = {name: ", ".join(f"{stem}{n}" for n in range(count)) for name, stem in stems.items()}
    taking_apart = "".join(_TAKING_APART.format(n=n, **listed) for n in range(count))
    return function_from(
        _APPLY.format(taking_apart=taking_apart, **listed),
        __name__,
        plans=plans,
        new=object.__new__,
        read=_read,
        plain=_plain,
        ShardedArray=ShardedArray,
        NO_FAMILY=NO_FAMILY,
        common_mesh=common_mesh,
        number_token=number_token,
        LEAST_PLAIN=LEAST_PLAIN,
        LARGEST_PLAIN=LARGEST_PLAIN,
        needs_a_sharded_array=needs_a_sharded_array,
    )


def _read(array: ShardedArray, among: Operands) -> None:
    """Resolves a pending result, together with the others, or brings a remote view up to date."""
    if len(among) > 1 and isinstance(array._source, Pending) and array._source.sends:
        resolve_together(among)
    elif array._source is not None:
        array._source.prepare(array)


def _plain(value: ArrayLike | Opaque) -> tuple[object, Given, Token]:
    if type(value) is np.ndarray and value.ndim and value.dtype in DTYPES:
        return value, (value.shape, value.dtype), array_token(value, FEW_SAMPLES)
    if isinstance(value, Opaque):
        return value, Opaque, value.token
    operand = as_operand(value)
    if type(operand) in READY_TYPES:
        return operand, type(operand), token_of(operand)
    assert not isinstance(operand, ShardedArray | int | float | complex | np.generic)
    return operand, (operand.shape, operand.dtype), array_token(operand, FEW_SAMPLES)
