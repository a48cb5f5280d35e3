"""Map: a local function of the operands' blocks, once those lie as its rule asks."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple, cast

import numpy as np

from ..collectives.entry import Guarantee
from ..core.array import ShardedArray
from ..core.dispatch import Operands, Options, Plan
from ..core.forms import Form, numpys_order, order_of_a_copy
from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh, group_of
from ..core.operands import Opaque
from ..core.views import note_write
from ..kernels.backend.devices import Array, Backend, backend_of
from ..kernels.backend.formats import checked_dtype
from ..kernels.backend.memo import Memo
from ..kernels.backend.shapes import Axes, Box, Shape
from ..kernels.loops.mapping import sliced
from ..rules import Inference, Layout, Rule, catalog, infer, infer_reverse, parse
from .pending import pieces_of
from .plans import Input, Primitive, Site
from .transfers import Fetch

#: From here on it pays to work on a moved operand part by part, and to share a block among threads.
LARGE_BLOCK = 1 << 17


class Local(NamedTuple):
    """A map's local function for one site, and what it gives."""

    #: Called with the blocks and scalars. For a map that is applied into arrays, also with their blocks as `out`.
    function: Callable[..., Any]
    #: Of its results. Without them the function is asked, and the ranks' answers are compared.
    dtypes: Sequence[np.dtype] | None = None
    #: Whether it takes `out`, and works on any box of its operands.
    works_on_boxes: bool = False
    #: In place of the primitive's, with the name under which it is refused.
    guarantee: tuple[str, Guarantee] | None = None
    #: The letter of NumPy's `order=`.
    order: str = "K"
    #: Whether NumPy treats the result as a copy of the first operand, as to its order and as to being a scalar.
    is_copy: bool = False
    #: Whether NumPy gives a result without axes as a scalar.
    gives_scalars: bool = True
    #: For a result with lengths that no rule can state: its layout, or the axes that take their blocks' lengths.
    layout: Layout | None = None
    new_axes: Axes = ()


class Map(Primitive):
    """`local(site, *options)` gives the function. The rule may be a function of the options, and None is elementwise.

    Under a rule that reduces, the blocks that the function gives are the pieces of a `Partial`.
    """

    def __init__(
        self,
        name: str,
        local: Callable[..., Local],
        *,
        guarantee: Guarantee,
        rule: str | Rule | Callable[..., Rule] | None = None,
        shown_rule: str | None = None,
    ) -> None:
        super().__init__(name, guarantee, shown_rule or rule or "elementwise")
        self.local, self._rule = local, rule

    def plan(self, inputs: tuple[Input, ...], options: Options) -> Plan:
        rule = self._rule(*options) if callable(self._rule) else self._rule
        layouts, output = inferred(rule, inputs)
        site = site_of(inputs, layouts, output)
        local = self.local(site, *options)
        if local.dtypes is None or output.partial_axes:
            return _OpenMapPlan(self, site, local)
        return MapPlan(self, options, site, local, local.dtypes)


def inferred(rule: str | Rule | None, inputs: Sequence[Input]) -> Inference:
    """The rule's layouts for the operands that it sees. The others keep theirs."""
    forms = [each.form for each in inputs if each.type is not Opaque]
    layouts, output = infer(
        catalog.elementwise(len(forms)) if rule is None else parse(rule),
        *(form.layout for form in forms),
        itemsizes=tuple(form.dtype.itemsize for form in forms),
    )
    seen = iter(layouts)
    return Inference(tuple(each.form.layout if each.type is Opaque else next(seen) for each in inputs), output)


def site_of(inputs: tuple[Input, ...], layouts: tuple[Layout, ...], output: Layout) -> Site:
    return Site(inputs[0].form.backend, inputs[0].form.rank, inputs, layouts, output)


def broadcasting_to(target: Layout, inputs: Sequence[Input]) -> tuple[Layout, ...]:
    """The layouts in which the operands broadcast to each rank's block in `target`."""
    shapes = [each.form.shape for each in inputs]
    if (whole := np.broadcast_shapes(target.shape, *shapes)) != target.shape:
        raise ValueError(f"output operand with shape {target.shape} doesn't match the broadcast shape {whole}")
    return infer_reverse(catalog.elementwise(len(shapes) + 1), target, target.shape, *shapes).inputs[1:]


def _iterated(*arrays: np.ndarray) -> np.ndarray:
    """The array that a ufunc would allocate for these operands."""
    return np.nditer([*arrays, None], ["zerosize_ok"]).operands[-1]  # type: ignore[arg-type]


def _result_form(site: Site, local: Local, layout: Layout, dtype: np.dtype) -> Form:
    first = site.inputs[0].form
    if local.is_copy:
        return first.new(layout, dtype, order_of_a_copy(first, local.order), first.is_scalar)
    forms = [each.form for each in site.inputs]
    if local.order != "K":
        is_fortran = local.order == "F" or (local.order == "A" and all(each.ghost.flags.f_contiguous for each in forms))
        order = tuple(reversed(range(len(layout.shape)))) if is_fortran else None
    elif np.broadcast_shapes(*(each.shape for each in forms)) == layout.shape:
        order = numpys_order(_iterated, forms)
    else:
        order = None
    return first.new(layout, dtype, order, local.gives_scalars)


def _shifted_operand(site: Site) -> int | None:
    """One that only gains a border, as a shifted slice does."""
    for index, ((form, kind), layout) in enumerate(zip(site.inputs, site.layouts)):
        if kind is ShardedArray and form.layout is not layout and form.shape == site.output.shape:
            return index
    return None


def _giving_an_array(function: Callable[..., Array], xp: ModuleType, operands: int) -> Callable[..., Array]:
    """NumPy's own functions give a scalar for a result without axes."""
    if type(function) is np.ufunc and operands == 2:
        return lambda first, second: function(first, second, out=...)
    if type(function) is np.ufunc:
        return partial(function, out=...)
    return lambda *blocks: xp.asarray(function(*blocks))


class _Blockwise(Plan):
    def __init__(self, primitive: Map, site: Site, local: Local, in_parts: bool = False) -> None:
        self._function = local.function
        self._shifted = _shifted_operand(site) if in_parts else None
        fetch = Fetch(site.inputs, site.layouts, self._shifted)
        self._fetch = fetch if fetch.is_needed else None
        declared = local.guarantee or (primitive.name, primitive.guarantee)
        #: None for the strongest guarantee, which no program refuses.
        self._declared = None if declared[1] == "device" else declared
        self._has_to_prepare = bool(self._declared or self._fetch)
        self._prepare = fetch.run if fetch.is_needed and not self._declared else self._check_and_fetch

    def _check_and_fetch(self, mesh: Mesh, blocks: list[Array], lineage: int) -> None:
        if self._declared:
            check_guarantee(*self._declared)
        if self._fetch:
            self._fetch.run(mesh, blocks, lineage)

    def _parts(self, blocks: list[Array]) -> list[tuple[Box, Array]]:
        return cast(list, blocks[cast(int, self._shifted)])

    def _fill_by_parts(self, blocks: list[Array], out: Array) -> None:
        parts = self._parts(blocks)
        for box, part in parts:
            own = [part if each is parts else sliced(each, out.shape, box) for each in blocks]
            self._function(*own, out=(out[box],))


class MapPlan(_Blockwise):
    def __init__(self, primitive: Map, options: Options, site: Site, local: Local, dtypes: Sequence[np.dtype]) -> None:
        layout = local.layout or site.output
        self._forms = [_result_form(site, local, layout, dtype) for dtype in dtypes]
        self.form, self._xp = self._forms[0], site.backend.xp
        self.salt, self._is_single = primitive.salt(options, self.form), len(dtypes) == 1
        self._fills = local.works_on_boxes and self._is_single and layout.largest_size >= LARGE_BLOCK
        super().__init__(primitive, site, local, in_parts=self._fills)
        if self._is_single and not layout.shape:
            self._function = _giving_an_array(self._function, self._xp, len(site.inputs))
        if self._is_single and not (self._has_to_prepare or self._fills):
            self.local = self._function

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        self._prepare(mesh, blocks, lineage)
        result = self._filled(blocks) if self._fills else self._function(*blocks)
        if self._is_single:
            return ShardedArray(mesh, self.form, result, lineage)
        return tuple(  # type: ignore[return-value]
            ShardedArray(mesh, form, self._xp.asarray(block), hash((lineage, index)))
            for index, (form, block) in enumerate(zip(self._forms, result))
        )

    def _filled(self, blocks: list[Array]) -> Array:
        shape, dtype = self.form.block_shape, self.form.dtype
        model = next((each for each in blocks if getattr(each, "shape", None) == shape), None)
        out = self._xp.empty(shape, dtype) if model is None or 0 in model.strides else self._xp.empty_like(model, dtype)
        if self._shifted is None:
            self._function(*blocks, out=(out,))
        else:
            self._fill_by_parts(blocks, out)
        return out


class _Outcome(NamedTuple):
    """What follows from the shapes and dtypes of the blocks that a function has given."""

    forms: list[Form]
    #: For `vouch_for`.
    meaning: str
    checksum: int


class _OpenMapPlan(_Blockwise):
    """For a function whose results are known only once it has run."""

    salt = 0

    def __init__(self, primitive: Map, site: Site, local: Local) -> None:
        super().__init__(primitive, site, local)
        self._name = local.guarantee[0] if local.guarantee else primitive.name
        self._site, self._new_axes = site, local.new_axes
        self._outcomes = Memo(self._outcome)

    def _form_of(self, backend: Backend, shape: Shape, dtype: np.dtype) -> Form:
        site, layout = self._site, self._site.output
        if backend is not site.backend:
            raise TypeError(f"{self._name} must return arrays on the mesh's device, {site.backend.name}")
        if self._new_axes and len(shape) == len(layout.shape):
            layout = layout.with_cuts({axis % len(shape): (0, shape[axis]) for axis in self._new_axes})
        if shape != (wanted := layout.block_shape(site.rank)):
            raise ValueError(f"{self._name} gave a block of shape {shape}, but the rule calls for {wanted}")
        return site.inputs[0].form.new(layout, checked_dtype(dtype))

    def _outcome(self, *blocks: tuple[Backend, Shape, np.dtype]) -> _Outcome:
        forms = [self._form_of(*each) for each in blocks]
        listed = " and ".join(f"{form.dtype} in {form.layout}" for form in forms)
        return _Outcome(forms, f"{self._name}, which gave {listed}", zlib.crc32(listed.encode()))

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        self._prepare(mesh, blocks, lineage)
        returned = self._function(*blocks)
        results, described = [], []
        for each in returned if type(returned) is tuple else [returned]:
            results.append(block := np.asarray(each) if isinstance(each, np.generic) else each)
            described.append((backend_of(block), block.shape, block.dtype))
        forms, meaning, checksum = self._outcomes[tuple(described)]
        (group := group_of(mesh)).vouch_for(meaning, checksum)
        arrays: list[ShardedArray] = []
        for form, block in zip(forms, results):
            # The function may differ from call to call, and from rank to rank.
            own = hash((lineage, group.position(), len(arrays)))
            is_partial = form.layout.partial_axes
            arrays.append(
                pieces_of(mesh, form.layout, block, own) if is_partial else ShardedArray(mesh, form, block, own)
            )
        return tuple(arrays) if type(returned) is tuple else arrays[0]  # type: ignore[return-value]


class Into(Primitive):
    """An elementwise map whose last `outs` operands take its results. Their layout is the one that counts."""

    def __init__(self, mapping: Map, outs: int = 1) -> None:
        super().__init__(mapping.name, mapping.guarantee, mapping.shown_rule)
        self._map, self._outs = mapping, outs

    def plan(self, inputs: tuple[Input, ...], options: Options) -> IntoPlan:
        targets, sources = [each.form for each in inputs[-self._outs :]], inputs[: -self._outs]
        check_writable(*targets)
        if any(each.layout is not targets[0].layout for each in targets):
            raise ValueError("all of out must have one shape and layout: make them with like=")
        output = targets[0].layout
        site = Site(targets[0].backend, targets[0].rank, inputs, broadcasting_to(output, sources), output)
        return IntoPlan(self._map, options, site, self._map.local(site, *options), self._outs)


def check_writable(*forms: Form) -> None:
    if any(form.is_read_only for form in forms):
        raise ValueError("assignment destination is read-only: write to a `.copy()` of it")


class IntoPlan(_Blockwise):
    def __init__(self, primitive: Map, options: Options, site: Site, local: Local, outs: int) -> None:
        in_parts = local.works_on_boxes and outs == 1 and site.output.largest_size >= LARGE_BLOCK
        super().__init__(primitive, site, local, in_parts)
        self._outs, self._xp = outs, site.backend.xp
        self.salt = primitive.salt(options, site.inputs[-1].form)

    def write(self, mesh: Mesh, blocks: list[Array], outs: tuple[Array, ...], lineage: int) -> None:
        if self._has_to_prepare:
            self._prepare(mesh, blocks, lineage)
        if self._shifted is None:
            self._function(*blocks, out=outs)
            return
        # A part that is written early must not be one that is read later.
        (out,), parts = outs, self._parts(blocks)
        if len(parts) > 1:
            parts[:] = [(box, self._apart_from(out, part)) for box, part in parts]
            blocks = [each if each is parts or each is out else self._apart_from(out, each) for each in blocks]
        self._fill_by_parts(blocks, out)

    def _apart_from(self, out: Array, block: Array) -> Array:
        return block.copy() if type(block) is type(out) and self._xp.may_share_memory(block, out) else block

    def execute(self, mesh: Mesh, blocks: list[Array], lineage: int, operands: Operands) -> ShardedArray:
        count = self._outs
        if count == 1:
            self.write(mesh, blocks, (blocks.pop(),), lineage)
            note_write(operands[-1], lineage)
            return operands[-1]
        self.write(mesh, blocks[:-count], tuple(blocks[-count:]), lineage)
        for index, out in enumerate(operands[-count:]):
            note_write(out, hash((lineage, index)))
        return tuple(operands[-count:])  # type: ignore[return-value]
