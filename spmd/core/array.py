"""The sharded array's state and properties. Its methods come from the specs of the operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import numpy as np

from ..kernels.backend.devices import Array
from ..rules import Placement
from .advice import not_converted
from .family import NO_FAMILY, Family, Resident
from .forms import Form
from .mesh import Mesh
from .read_only import read_only
from .streams import wait_for_homes

if TYPE_CHECKING:
    from .methods import Methods
else:

    class Methods:
        __slots__ = ()


class Source:
    """Where an array gets its values while its block may not hold them: a pending result, or a remote view's base."""

    __slots__ = ()

    def prepare(self, array: ShardedArray) -> None:
        """Makes the block hold the values. This may be a collective."""
        raise NotImplementedError

    def prepare_alone(self, array: ShardedArray) -> bool:
        """The same with no message, or else it raises. It says whether a write to the block would count."""
        raise NotImplementedError

    def describe(self, array: ShardedArray) -> str | None:
        """A word for the state of an array whose block is not to be shown."""
        raise NotImplementedError


class ShardedArray(Resident, Methods):
    """An array spread over a mesh, with the methods and operators of NumPy's.

    Make one with `spmd.distribute`, `spmd.from_local`, `spmd.zeros` and so on. All ranks of the mesh call each
    operation together. Properties, `repr` and `str` never communicate.
    """

    __slots__ = ("__weakref__", "_block", "_form", "_lineage", "_source")
    # Above CuPy's arrays, which would otherwise not hand over `their_array * sharded`.
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]
    _mesh: Mesh

    def __init__(
        self,
        mesh: Mesh,
        form: Form,
        block: Array,
        lineage: int,
        source: Source | None = None,
        family: Family = NO_FAMILY,
    ) -> None:
        self._mesh = mesh
        self._form = form
        self._block = block
        #: The array's lineage is this, exclusive-or its family's `writes`.
        self._lineage = lineage
        self._source = source
        self._family = family

    def _awaits_memory(self) -> bool:
        return self._block is None

    def _has_memory(self) -> bool:
        return self._block is not None

    @property
    def mesh(self) -> Mesh:
        """The ranks that hold it."""
        return self._mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """How it lies along each axis of the mesh."""
        return self._form.layout.placements

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the whole array."""
        return self._form.shape

    @property
    def dtype(self) -> np.dtype:
        """The type of its elements."""
        return self._form.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._form.ndim

    @property
    def size(self) -> int:
        """The number of elements in the whole array."""
        return self._form.size

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self._form.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of the whole array."""
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        """`"cpu"` or `"cuda"`."""
        return self._mesh.device

    @property
    def local(self) -> Array:
        """This rank's block, without a copy. A NumPy block is read-only if it is a replica or a remote view's."""
        form = self._form
        if form.backend.is_gpu:
            wait_for_homes(self)
        writes_count = self._source is None or self._source.prepare_alone(self)
        if form.is_read_only or not writes_count or (form.layout.replicated_axes and not form.backend.is_gpu):
            return read_only(self._block)
        self._shared_family().expose()
        return self._block

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where this rank's block sits in the whole array."""
        return self._form.box

    def __len__(self) -> int:
        if not self._form.shape:
            raise TypeError("len() of unsized object")
        return self._form.shape[0]

    def __repr__(self) -> str:
        state = self._source and self._source.describe(self)
        if not state and not self.ndim:
            state = str(self._block)
        described = f"shape={self.shape}, dtype={self.dtype}, placements={self.placements}, {self._mesh}"
        return f"ShardedArray({state}, {described})" if state else f"ShardedArray({described})"

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        raise not_converted(self.dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a sharded array cannot be pickled, since no rank has all of it: "
            "use `spmd.save_checkpoint`, or `.gather()` it on all ranks first"
        )
