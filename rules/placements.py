"""How an array lies along one axis of a mesh."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass

REDUCE_OPS = ("sum", "prod", "max", "min", "any", "all")


@dataclass(frozen=True, slots=True, repr=False)
class Shard:
    """The placement in which each rank holds one range of an array axis.

    Parameters
    ----------
    axis
        The array axis that is cut. A negative one counts from the end.

    Examples
    --------
    >>> spmd.simulate(lambda: spmd.zeros((4, 5), placements=[spmd.Shard(1)]).local.shape, 2)
    [(4, 3), (4, 2)]
    """

    axis: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "axis", operator.index(self.axis))

    def __repr__(self) -> str:
        return f"Shard({self.axis})"


@dataclass(frozen=True, slots=True)
class Replicate:
    """The placement in which each rank holds the same values.

    Examples
    --------
    >>> spmd.simulate(lambda: spmd.zeros((4, 5), placements=[spmd.Replicate()]).local.shape, 2)
    [(4, 5), (4, 5)]
    """


@dataclass(frozen=True, slots=True, repr=False)
class Partial:
    """The placement in which each rank holds a contribution to a reduction that is still pending.

    Parameters
    ----------
    op
        How the contributions combine: `"sum"`, `"prod"`, `"max"`, `"min"`, `"any"` or `"all"`.

    Examples
    --------
    >>> spmd.simulate(lambda: spmd.arange(4).max().placements, 2)[0]
    (Partial("max"),)
    """

    op: str = "sum"

    def __post_init__(self) -> None:
        check_op(self.op)

    def __repr__(self) -> str:
        return f'Partial("{self.op}")'


#: How an array lies along one axis of a mesh.
Placement = Shard | Replicate | Partial


def check_op(op: object) -> None:
    if op not in REDUCE_OPS:
        raise ValueError(f"unknown reduction {op!r}: use one of {', '.join(map(repr, REDUCE_OPS))}")


def complete(placements: Iterable[Placement] | None, mesh_ndim: int, ndim: int) -> tuple[Placement, ...]:
    """One checked placement per mesh axis, with non-negative array axes."""
    if placements is None:
        return tuple(Shard(axis) if axis < ndim else Replicate() for axis in range(mesh_ndim))
    if not isinstance(placements, Iterable):
        raise TypeError(f"placements must be a list with one entry per mesh axis, such as [{placements!r}]")
    checked = [_checked(placement, ndim) for placement in placements]
    if len(checked) > mesh_ndim:
        raise ValueError(
            f"{len(checked)} placements {checked} for a {mesh_ndim}-D mesh: give at most one per mesh axis"
        )
    if len({placement for placement in checked if isinstance(placement, Partial)}) > 1:
        raise ValueError(f"placements {checked} mix reductions: every Partial of an array needs the same op")
    return (*checked, *[Replicate()] * (mesh_ndim - len(checked)))


def _checked(placement: object, ndim: int) -> Placement:
    if not isinstance(placement, Placement):
        raise TypeError(f"{placement!r} is not a placement: use Shard(axis), Replicate() or Partial(op)")
    if not isinstance(placement, Shard):
        return placement
    if not -ndim <= placement.axis < ndim:
        raise ValueError(f"{placement} is out of range for a {ndim}-D array: shard an axis that it has")
    return Shard(placement.axis % ndim)
