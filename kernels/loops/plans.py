"""Folds that take one launch. A reducer remembers a plan by its operands' formats, so a small call is cheap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType

from ..backend.devices import Backend, backend_of_type
from ..backend.shapes import Axes, Shape, broadcast_shape, kept_shape
from .fold import Finish, Fold, Term
from .operands import ArrayFormat, is_for_one_thread, loops_in_place, loops_on
from .tiling import Tiling

# With this few outputs and more terms for each, the work is split along the depth too.
_FEW_ON_GPU = 8192
_SHALLOW_ON_GPU = 4096


@dataclass(frozen=True, slots=True)
class FoldPlan:
    """`run(out, a, b, tiling, *others)` fills an array of `shape`, as that of a `FoldLaunch` does."""

    xp: ModuleType
    shape: Shape
    run: Callable[..., bool | None]
    tiling: Tiling


def is_too_deep(backend: Backend, outputs: int, terms: int) -> bool:
    """Whether a GPU would idle if it gave each output to one block."""
    return backend.is_gpu and outputs <= _FEW_ON_GPU and terms > outputs * _SHALLOW_ON_GPU


def _may_need_threads(backend: Backend, loops: Tiling) -> bool:
    return not backend.is_gpu and not is_for_one_thread(loops)


def plan_fold(fold: Fold, finish: Finish, axes: Axes, kind: type, a: ArrayFormat, b: ArrayFormat) -> FoldPlan | None:
    """For arrays of type `kind`. None if they have to be copied, or the work has to be split."""
    backend, loops = backend_of_type(kind), loops_in_place(fold, axes, a, b)
    if not loops or _may_need_threads(backend, loops):
        return None
    if is_too_deep(backend, loops.outputs, loops.outputs * loops.depth):
        return None
    run, tiling, _ = loops_on(backend).fold_launch(fold, finish, loops)
    return FoldPlan(backend.xp, kept_shape(broadcast_shape(a[0], b[0]), axes), run, tiling)


def plan_absorb(term: Term, axes: Axes, kind: type, a: ArrayFormat, b: ArrayFormat) -> FoldPlan | None:
    """As `plan_fold`, for wide accumulators with the term's own window."""
    backend, loops = backend_of_type(kind), loops_in_place(term.fold, axes, a, b)
    if not loops or _may_need_threads(backend, loops):
        return None
    run, tiling, _ = loops_on(backend).absorb_launch(term, loops)
    return FoldPlan(backend.xp, (loops.outputs, term.window.words), run, tiling)
