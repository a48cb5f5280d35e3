"""Views and writes.

Where each rank's part of a view lies in its own block of the base, the view's block is a view of that. Otherwise it is
a *remote view*, whose block is a copy: a read fetches it again if the base has changed, and a write goes back at once.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from ..collectives import CollectiveError
from ..kernels.backend.devices import Array, to_host
from .array import ShardedArray, Source
from .family import NO_FAMILY, Resident
from .forms import Form
from .mesh import Mesh
from .pending import NO_BLOCK, Pending, PendingView


class Window(NamedTuple):
    """The part of an array that has been written."""

    form: Form
    block: Array
    #: Where NumPy would have its first element, in bytes from the array's.
    offset: int


class IndexMap(Protocol):
    """How a view's elements come from its base's."""

    form: Form
    #: Where NumPy would have the view's first element, in bytes from the base's.
    offset: int
    salt: int
    #: The collective that fetches the view; None where no rank needs another's elements.
    pull_call: str | None
    #: The part of the base's block that goes into the view, as a view.
    take: Callable[[Array], Array]

    @property
    def push_call(self) -> str | None:
        """As `pull_call`, for writing it back."""

    def pull(self, mesh: Mesh, base: Array) -> Array:
        """The view's block."""

    def push(self, mesh: Mesh, view: Array, base: Array, base_form: Form, written: Window) -> None:
        """Writes the view's block, or at least what is `written` of it, into the base's."""


def local_view(base: ShardedArray, index_map: IndexMap, block: Array, lineage: int) -> ShardedArray:
    """The view whose `block` shares the memory of the base's."""
    family, source = base._family, base._source
    if not family.is_shared or family.loose_copy is not None:
        family = base._shared_family()
    if source is not None and type(source) is _InCopy:
        source = _InCopy(source.copy, source.offset + index_map.offset)
    view = object.__new__(ShardedArray)
    view._mesh, view._form, view._block = base._mesh, index_map.form, block
    view._lineage, view._source, view._family = lineage ^ family.writes, source, family
    return view


def unread_view(base: ShardedArray, index_map: IndexMap) -> ShardedArray:
    """As `local_view`, of an array that may be pending or out of date. It sends nothing."""
    pending, lineage = base._source, hash((index_map.salt, base._lineage ^ base._family.writes))
    if pending is None or not isinstance(pending, Pending):
        return local_view(base, index_map, index_map.take(base._block), lineage)
    view = local_view(base, index_map, NO_BLOCK, lineage)
    view._source = PendingView(base, index_map.take)
    pending.views = [*(each for each in pending.views if each() is not None), weakref.ref(view)]
    return view


def remote_view(base: ShardedArray, index_map: IndexMap, lineage: int) -> ShardedArray:
    """Of a base that holds its values. This is a collective if the index map's `pull_call` is one."""
    was_shared, family = base._family.is_shared, base._shared_family()
    copy = _Copy(base, index_map, is_loose=not was_shared)
    copy.fetch(base)
    if copy.is_local and (not copy.block.size or base._form.backend.xp.may_share_memory(copy.block, base._block)):
        return local_view(base, index_map, copy.block, lineage)
    if index_map.pull_call:
        if family.watchers is None:
            family.watchers = weakref.WeakSet()
        family.watchers.add(copy)
    return ShardedArray(base._mesh, index_map.form, copy.block, lineage ^ family.writes, _InCopy(copy, 0), family)


def note_write(array: ShardedArray, lineage: int, window: tuple[Form, Array, int] | None = None) -> None:
    """To be called once the array's block, or a `Window` of it, has been written by an operation of this lineage."""
    family = array._family
    if family is NO_FAMILY:
        array._lineage ^= lineage
        return
    family.writes ^= lineage
    if family.loose_copy is not None:
        array._shared_family()
    if type(source := array._source) is _InCopy:
        form, block, offset = window or (array._form, array._block, 0)
        source.copy.write_back(Window(form, block, source.offset + offset))


def is_remote(array: ShardedArray) -> bool:
    return type(array._source) is _InCopy


def may_be_out_of_date(array: ShardedArray) -> bool:
    source = array._source
    return type(source) is _InCopy and source.copy.may_be_out_of_date()


def check_with_all_ranks(array: ShardedArray) -> None:
    """A collective for a remote view: it then has whatever any rank has written to its base through `.local`."""
    if type(source := array._source) is _InCopy:
        source.copy.check_with_all_ranks()
        source.prepare(array)


class _InCopy(Source):
    """The source of a remote view, and of the views that share its copy, from `offset` bytes into that."""

    __slots__ = ("copy", "offset")

    def __init__(self, copy: _Copy, offset: int) -> None:
        self.copy, self.offset = copy, offset

    def prepare(self, array: ShardedArray) -> None:
        if self.copy.is_cut_off or (self.copy.is_local and self.copy.base() is None):
            array._source = None
        else:
            self.copy.refresh()

    def prepare_alone(self, array: ShardedArray) -> bool:
        if not self.copy.refresh_alone():
            raise CollectiveError(
                "this is a view of elements that other ranks hold, and its base has changed: "
                "call `spmd.resolve(x)` on all ranks first"
            )
        return self.copy.base() is None

    def describe(self, array: ShardedArray) -> str | None:
        return None if array.ndim or self.copy.refresh_alone() else "out of date"


class _Copy:
    """A remote view's elements.

    Whether to fetch them again is decided from what all ranks know. A block that the user has got from `.local` is
    known to one rank alone, so each fetch tells the others, and from then on every read fetches.
    """

    block: Array

    def __init__(self, base: ShardedArray, index_map: IndexMap, is_loose: bool) -> None:
        self._mesh, self._map, self._family = base._mesh, index_map, base._family
        self._base_lineage = base._lineage
        self.is_local = not (index_map.pull_call or index_map.push_call)
        #: Whether all ranks know that no array is left to share the elements with.
        self.is_cut_off = False
        # The base of `(a + b).reshape(...)` is not kept alive, since nothing could tell.
        self.base: Callable[[], ShardedArray | None] = weakref.ref(base)
        self._held = None if is_loose else base
        if is_loose:
            self._family.loose_copy = weakref.ref(self)
        self._seen_writes: int | None = None
        #: Of this rank's part of the base, when it was first exposed after the last fetch.
        self._checksum: int | None = None
        self._has_news = False

    def hold_base(self, base: Resident) -> None:
        if self.base() is base:
            self._held, self._family.loose_copy = self.base(), None

    def _own_checksum(self, base: ShardedArray) -> int:
        return zlib.crc32(to_host(self._map.take(base._block)).tobytes())

    def note_exposure(self) -> None:
        if (base := self.base()) is not None:
            self._has_news = True
            if self._checksum is None:
                self._checksum = self._own_checksum(base)

    def _was_written_unseen(self, base: ShardedArray) -> bool:
        return self._checksum is not None and self._checksum != self._own_checksum(base)

    def _lineage(self) -> int:
        return hash((self._map.salt, self._base_lineage ^ self._family.writes))

    def _compare_notes(self, call: str) -> None:
        """A header. The base may have died on only some ranks, if garbage holds it on the others."""
        base = self.base()
        own = np.array([self._family.is_exposed, base is None])
        is_exposed, is_lost = self._mesh._group.agree(call, self._lineage(), own, np.logical_or).tolist()
        if is_lost:
            self._cut_off()
        elif is_exposed:
            self._family.is_volatile, self._held = True, base

    def _cut_off(self) -> None:
        self.is_cut_off, self.base, self._held = True, lambda: None, None

    def check_with_all_ranks(self) -> None:
        base = self.base()
        if self._map.pull_call and not self.is_cut_off:
            self._compare_notes(f"a check before {self._map.pull_call}")
            self._checksum, self._has_news = None, False
        elif base is not None and type(base._source) is _InCopy:
            # No read here: a rank on which this view shares its base's block would not make that one.
            base._source.copy.check_with_all_ranks()

    def fetch(self, base: ShardedArray) -> None:
        with self._mesh._group.turn:
            if self._map.pull_call:
                self._compare_notes(self._map.pull_call)
            values = self._map.pull(self._mesh, base._block)
        if self._seen_writes is None:
            self.block = values
        else:
            # In place, since other views share this memory.
            base._form.backend.write(self.block, values)
        self._seen_writes, self._checksum, self._has_news = self._family.writes, None, False

    def may_be_out_of_date(self) -> bool:
        family = self._family
        is_suspect = self._seen_writes != family.writes or family.is_volatile or family.is_exposed
        return is_suspect and self.base() is not None

    def refresh(self) -> None:
        base, family, call = self.base(), self._family, self._map.pull_call
        if base is None:
            return
        if type(base._source) is _InCopy:
            base._source.copy.refresh()
        if (
            self._seen_writes != family.writes
            or family.is_volatile
            or (family.is_exposed and not call)
            or (call and self._has_news and self._mesh._group.offer(f"{call}, again", self._lineage()))
        ):
            self.fetch(base)
        elif self._was_written_unseen(base):
            raise CollectiveError(
                "this view has elements that other ranks hold, and only some ranks have written to its base through "
                "`.local` since it was taken: call `spmd.resolve(view)` on all ranks after such a write"
            )
        self._has_news = False

    def refresh_alone(self) -> bool:
        """Whether it is up to date, as far as this rank can tell and bring about."""
        if (base := self.base()) is None:
            return True
        if type(base._source) is _InCopy and not base._source.copy.refresh_alone():
            return False
        if self._map.pull_call:
            return self._seen_writes == self._family.writes and not self._was_written_unseen(base)
        if self.may_be_out_of_date():
            self.fetch(base)
        return True

    def write_back(self, written: Window) -> None:
        base, self._seen_writes = self.base(), self._family.writes
        with self._mesh._group.turn:
            if self._map.push_call and not self.is_cut_off:
                self._compare_notes(self._map.push_call)
            if base is None or self.is_cut_off:
                return
            self._map.push(self._mesh, self.block, base._block, base._form, written)
        if self._checksum is not None:
            self._checksum = self._own_checksum(base)
        if type(source := base._source) is _InCopy:
            source.copy.write_back(written._replace(offset=source.offset + self._map.offset + written.offset))
