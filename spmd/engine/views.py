"""The moves for which NumPy gives a view, and assignment to one. `core/views.py` keeps them in step with their base."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import Form
from ..core.lineage import text_token
from ..core.mesh import Mesh
from ..core.operands import form_of, from_block
from ..core.views import Window, local_view, note_write, remote_view, unread_view
from ..kernels.backend.devices import Array
from ..rules import Layout
from .maps import Into, IntoPlan
from .moves import after_header, after_steps
from .plans import PLANS, Input, Primitive, apply
from .routes import ASSIGN_ROWS
from .steps import Step, positions_in
from .transfers import joint_call

# Sending an element with its place costs about so many times as much as sending it in a box.
_ROUTING_COST = 16


class Viewing(NamedTuple):
    """How a view comes from its base. Without steps, every rank's block of it is a view of its block of the base."""

    #: NumPy's own view, of the base's ghost.
    ghost: np.ndarray
    layout: Layout
    #: Gives a view of the base's block, on which the steps work.
    take: Callable[[Array], Array]
    steps: Sequence[Step] = ()
    #: Whether NumPy gives the element itself, which shares nothing.
    is_scalar: bool = False


class View(Primitive):
    """`describe(form, *options)` gives the `Viewing`. A view of a scalar is a copy, unless it `keeps_scalars`."""

    def __init__(
        self, name: str, describe: Callable[..., Viewing], *, rule: str = "planned move", keeps_scalars: bool = False
    ) -> None:
        # A view computes nothing.
        super().__init__(name, "device", rule)
        self._describe, self._keeps_scalars = describe, keeps_scalars

    def plan(self, inputs: tuple[Input, ...], options: Options) -> ViewPlan:
        base = inputs[0].form
        return ViewPlan(base, self._describe(base, *options), self._keeps_scalars)


def view_without_reading(primitive: View, options: Options, x: ShardedArray) -> ShardedArray:
    """For a view without steps. Properties give such views, so this resolves nothing and sends nothing."""
    return unread_view(x, PLANS[primitive, options, form_of(x)][-1])  # type: ignore[arg-type]


def _copying(take: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda block: take(block).copy()


def _address(ghost: np.ndarray) -> int:
    return ghost.__array_interface__["data"][0]


class ViewPlan(Plan):
    def __init__(self, base: Form, viewing: Viewing, keeps_scalars: bool) -> None:
        ghost, layout, self.take, self._steps, is_scalar = viewing
        self.offset = _address(ghost) - _address(base.ghost)
        self.form = base.view(layout, ghost, base.is_scalar and keeps_scalars)
        self.salt = text_token(self.form.shape, self.form.strides, self.form.dtype, self.offset)
        self._copies = is_scalar or (base.is_scalar and not keeps_scalars and ghost.flags.writeable)
        if self._copies:
            self.form = base.new(layout, ghost.dtype, None, is_scalar)
        if self._copies and not self._steps:
            self.local = _copying(self.take)
        self.pull_call = joint_call(step.call for step in self._steps)

    @cached_property
    def _steps_back(self) -> list[Step]:
        return [step.inverse for step in reversed(self._steps)]

    @cached_property
    def push_call(self) -> str | None:
        return joint_call(step.call for step in self._steps_back)

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        if self._copies:
            return ShardedArray(mesh, self.form, self.read(mesh, blocks[0], lineage).copy(), lineage)
        if self._steps:
            return remote_view(operands[0], self, lineage)
        return local_view(operands[0], self, self.take(blocks[0]), lineage)

    def read(self, mesh: Mesh, base: Array, lineage: int) -> Array:
        """The view's block, with no tie to the base."""
        if not self._steps:
            return self.take(base)
        return after_header(self.pull_call, self._steps, mesh, self.take(base), lineage)

    def pull(self, mesh: Mesh, base: Array) -> Array:
        return after_steps(self._steps, mesh, self.take(base))

    def push(self, mesh: Mesh, view: Array, base: Array, base_form: Form, written: Window) -> None:
        is_small = written.form.size * _ROUTING_COST < self.form.size and written.form.dtype == base_form.dtype
        if not (self.push_call and is_small):
            base_form.backend.write(self.take(base), after_steps(self._steps_back, mesh, view))
            return
        layout = written.form.layout.with_axes([None, *range(written.form.ndim)])
        positions = positions_in(written.form, written.form.strides, self.offset + written.offset)[None]
        blocks = *_indices_at(positions, base_form), written.block[None]
        operands = from_block(mesh, base_form.layout, base, 0), *(from_block(mesh, layout, each, 0) for each in blocks)
        apply(ASSIGN_ROWS, (tuple(range(base_form.ndim)),), *operands)


def _indices_at(positions: Array, form: Form) -> list[Array]:
    """For each axis, the indices of the elements that NumPy would have so many bytes from the first."""
    rest = positions - sum(min(stride, 0) * (length - 1) for length, stride in zip(form.shape, form.strides))
    indices = [positions * 0] * form.ndim
    for axis in form.order:
        if stride := form.strides[axis]:
            steps, rest = rest // abs(stride), rest % abs(stride)
            indices[axis] = steps if stride > 0 else form.shape[axis] - 1 - steps
    return indices


class Assignment(NamedTuple):
    """How a value gets into a part of an array."""

    #: That part, as a view without steps.
    window: Viewing
    #: The value as a view whose axes broadcast to the window's, or None if its own do.
    arrangement: Viewing | None = None


class Assign(Primitive):
    """Writes the second operand into a part of the first, which `describe(target, value, *options)` gives."""

    def __init__(self, name: str, describe: Callable[..., Assignment], writing: Into) -> None:
        super().__init__(name, writing.guarantee, "planned move")
        self._describe, self._writing = describe, writing

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        target, value = inputs
        described = self._describe(target.form, value.form, *options)
        window, arrangement = ViewPlan(target.form, described.window, keeps_scalars=True), None
        if described.arrangement:
            arrangement = ViewPlan(value.form, described.arrangement, keeps_scalars=True)
            value = Input(arrangement.form, value.type)
        return _AssignPlan(window, arrangement, self._writing.plan((value, Input(window.form, ShardedArray)), ()))


class _AssignPlan(Plan):
    def __init__(self, window: ViewPlan, arrangement: ViewPlan | None, writing: IntoPlan) -> None:
        self._window, self._arrangement, self._writing = window, arrangement, writing
        self.salt = hash((window.salt, arrangement.salt if arrangement else 0))

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        window = self._window
        part, value = window.take(blocks[0]), blocks[1]
        if self._arrangement:
            value = self._arrangement.read(mesh, value, lineage)
        self._writing.write(mesh, [value], (part,), lineage)
        note_write(operands[0], lineage, (window.form, part, window.offset))
        return operands[0]
