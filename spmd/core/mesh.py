"""A grid of ranks, and the device on which they compute."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from typing import Any

from ..collectives.world import group_for, is_a_ranks_child
from ..kernels.backend.devices import module_for
from ..rules.grid import fitted_shape, parse_shape, unravel
from .gpus import gpus


class Mesh:
    """The ranks of `comm`, by default the whole job, as a grid in C order. One axis may be -1.

    `spmd run --mesh` and `--device` set the defaults. Meshes with the same ranks, shape and device are equal.
    """

    def __init__(
        self,
        shape: int | Sequence[int] | None = None,
        names: Sequence[str] | None = None,
        *,
        device: str | None = None,
        comm: Any = None,
    ) -> None:
        self._use(os.environ.get("SPMD_DEVICE", "cpu") if device is None else device)
        self._group = group_for(comm)
        self.rank, self.size = self._group.rank, self._group.size
        if shape is None:
            is_given = "SPMD_MESH" in os.environ and comm is None and not (self.size == 1 and is_a_ranks_child())
            shape = parse_shape(os.environ["SPMD_MESH"]) if is_given else -1
        self.shape = fitted_shape(shape, self.size)
        self.coords = unravel(self.rank, self.shape)
        self.names = None if names is None else (names,) if isinstance(names, str) else tuple(names)
        if self.names is not None and not len(set(self.names)) == len(self.names) == len(self.shape):
            raise ValueError(f"a mesh of shape {self.shape} needs {len(self.shape)} distinct names, not {names}")

    def _use(self, device: str) -> None:
        self.device, self._xp = device, module_for(device)
        self._gpu: int | None = None
        if device == "cuda":
            self._gpu = gpus().for_a_new_mesh()

    def _on(self, device: str) -> Mesh:
        other = copy.copy(self)
        other._use(device)
        return other

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def _key(self) -> tuple:
        return self._group.members, self.shape, self.device, self._gpu

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        names = f", names={self.names}" if self.names else ""
        return f"Mesh({self.shape}{names}, device={self.device!r})"
