"""Move: the same elements in another layout or order, as a new array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import Form, order_of_a_copy
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh, group_of
from ..core.pending import with_value
from ..kernels.backend.devices import Array
from ..kernels.backend.shapes import Axes
from ..rules import Layout
from .plans import Input, Primitive, apply
from .steps import Moving, Step
from .transfers import joint_call


class Movement(NamedTuple):
    """How the elements of a move's first operand get into the result's `layout`."""

    layout: Layout
    steps: Sequence[Step]
    #: Otherwise the result may share the operand's memory, and is to be read only.
    copies: bool = True
    #: The order of the result's axes in NumPy's memory; by default C's.
    order: Axes | None = None
    #: `finish(block, *other operands)` fills in what no step has brought.
    finish: Callable[..., None] | None = None
    #: A collective that is opened even if no rank sends.
    call: str | None = None


class Move(Primitive):
    """`describe(form, *options)` gives the `Movement`."""

    def __init__(self, name: str, describe: Callable[..., Movement], *, guarantee: Guarantee) -> None:
        super().__init__(name, guarantee, "planned move")
        self._describe = describe

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        return _MovePlan(self, options, inputs[0].form, self._describe(inputs[0].form, *options))


class _MovePlan(Plan):
    def __init__(self, primitive: Move, options: Options, source: Form, movement: Movement) -> None:
        self._primitive, self._movement = primitive, movement
        self._form = source.new(movement.layout, source.dtype, movement.order, source.is_scalar)
        self.salt = primitive.salt(options, self._form)
        sending = joint_call(step.call for step in movement.steps)
        self._call = sending or movement.call
        # A step that sends gives a new block.
        self._may_need_copy = movement.copies and not sending

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        movement, form = self._movement, self._form
        check_guarantee(self._primitive.name, self._primitive.guarantee)
        block = after_header(self._call, movement.steps, mesh, blocks[0], lineage)
        if self._may_need_copy and (not block.size or form.backend.xp.may_share_memory(block, blocks[0])):
            block = block.astype(form.dtype, order="C")
        if movement.finish:
            movement.finish(block, *blocks[1:])
        return with_value(mesh, form, block, lineage)


def after_header(call: str | None, steps: Sequence[Step], mesh: Mesh, block: Array, lineage: int) -> Array:
    """The ranks agree on the `call` of the steps, if any, and take them."""
    if not call:
        return after_steps(steps, mesh, block)
    with (group := group_of(mesh)).turn:
        group.agree(call, lineage)
        return after_steps(steps, mesh, block)


def after_steps(steps: Sequence[Step], mesh: Mesh, block: Array) -> Array:
    for step in steps:
        block = step.moved(mesh, block)
    return block


def _to_layout(form: Form, layout: Layout, copies: bool) -> Movement:
    return Movement(layout, [Moving(form, form.layout, layout.resolved())], copies, order_of_a_copy(form, "K"))


TO_LAYOUT = Move("redistribute", _to_layout, guarantee="device")


def moved(x: ShardedArray, layout: Layout) -> ShardedArray:
    """To be read only, since it may share x's memory."""
    return apply(TO_LAYOUT, (layout, False), x)
