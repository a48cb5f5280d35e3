"""A grid of ranks, and the device on which they compute."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from ..collectives.group import Group
from ..collectives.world import group_for, is_a_ranks_child
from ..kernels.backend import config
from ..kernels.backend.devices import backend_for
from ..rules import Layout, Placement, Replicate
from ..rules.grid import fitted_shape, parse_shape, unravel
from .gpus import gpus

if TYPE_CHECKING:
    from mpi4py import MPI

#: One for each mesh axis, in order or by its name. None means that mesh axis i shards array axis i.
Placements = Iterable[Placement] | Mapping[str, Placement] | None


class Mesh:
    """A grid of ranks in C order. Meshes with the same ranks, shape and device are equal.

    Parameters
    ----------
    shape
        The number of ranks along each axis, of which one may be -1. By default one axis, or `spmd run --mesh`.
    names
        A name for each axis. Placements may then be given as a dict by name, and axes that it leaves out replicate.
    device
        `"cpu"` or `"cuda"`. By default the CPU, or `spmd run --device`.
    comm
        An mpi4py communicator. By default the whole job.

    Attributes
    ----------
    rank, size
        This rank's number, and how many there are.
    coords
        This rank's place in the grid.
    shape, names, device
        As given, with the defaults filled in.

    Examples
    --------
    >>> mesh = spmd.Mesh((1, -1), ["time", "space"])
    >>> spmd.zeros((4, 6), mesh=mesh, placements={"space": spmd.Shard(1)}).placements
    (Replicate(), Shard(1))
    """

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        names: Sequence[str] | None = None,
        *,
        device: str | None = None,
        comm: MPI.Intracomm | None = None,
    ) -> None:
        device = backend_for(config.default_device() if device is None else device).name
        self._group = group_for(comm)
        self.rank, self.size = self._group.rank, self._group.size
        if shape is None:
            given = config.default_mesh()
            is_meant = comm is None and not (self.size == 1 and is_a_ranks_child())
            shape = parse_shape(given) if given is not None and is_meant else -1
        self.shape = fitted_shape(shape, self.size)
        self.coords = unravel(self.rank, self.shape)
        if isinstance(names, str):
            names = [names]
        self.names = None if names is None else tuple(names)
        if self.names is not None and not len(set(self.names)) == len(self.names) == len(self.shape):
            raise ValueError(f"a mesh of shape {self.shape} needs {len(self.shape)} distinct names, not {names}")
        self._use(device)

    def _use(self, device: str) -> None:
        self.device = device
        self._gpu = gpus().for_a_new_mesh() if backend_for(device).is_gpu else None
        self._key = self._group.members, self.shape, device, self._gpu

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        names = f", names={self.names}" if self.names else ""
        return f"Mesh({self.shape}{names}, device={self.device!r})"


def group_of(mesh: Mesh) -> Group:
    return mesh._group


def gpu_of(mesh: Mesh) -> int | None:
    return mesh._gpu


def on_device(mesh: Mesh, device: str) -> Mesh:
    other = copy.copy(mesh)
    other._use(device)
    return other


def checked_mesh(mesh: object) -> Mesh:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a `spmd.Mesh`, not {type(mesh).__name__}")
    return mesh or Mesh()


def common_mesh(first: Mesh, other: Mesh) -> Mesh:
    if first._key != other._key:
        raise ValueError(
            f"arrays are on different meshes, {first} and {other}: make them on one mesh, of the same ranks"
        )
    return first


def in_mesh_order(mesh: Mesh, placements: Placements) -> Iterable[Placement] | None:
    if not isinstance(placements, Mapping):
        return placements
    if unknown := [name for name in placements if name not in (mesh.names or ())]:
        raise ValueError(f"{mesh} has no axis named {unknown[0]!r}: name its axes with `Mesh(shape, names)`")
    return [placements.get(name, Replicate()) for name in mesh.names or ()]


_default_layout = lru_cache(maxsize=1024)(Layout)


def layout_on(mesh: Mesh, shape: Sequence[int], placements: Placements) -> Layout:
    if placements is None:
        return _default_layout(tuple(shape), mesh.shape)
    return Layout(shape, mesh.shape, in_mesh_order(mesh, placements))
