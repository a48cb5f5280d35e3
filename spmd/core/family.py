"""What an array has in common with its views."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from cupy.cuda import Stream

    from .mesh import Mesh


class Watcher(Protocol):
    """A remote view's copy of its base's elements."""

    def hold_base(self, base: Resident) -> None: ...

    def note_exposure(self) -> None: ...


class Family:
    """The arrays that NumPy would have let share memory."""

    __slots__ = ("homes", "is_exposed", "is_shared", "is_volatile", "loose_copy", "watchers", "writes")

    def __init__(self) -> None:
        #: The exclusive-or of a hash of each write to any of them.
        self.writes = 0
        #: Whether more than one array or block of the user's may have reached the memory.
        self.is_shared = False
        #: Whether this rank's user has had a writable block, and so may write unseen at any time.
        self.is_exposed = False
        #: Whether all ranks know that of some rank.
        self.is_volatile = False
        self.watchers: weakref.WeakSet[Watcher] | None = None
        #: A copy that lets its base go, since nothing else has seen or changed that.
        self.loose_copy: weakref.ref[Watcher] | None = None
        #: The GPU streams that own its memory, unless that is the first stream alone.
        self.homes: tuple[Stream, ...] = ()

    def expose(self) -> None:
        self.is_exposed = True
        for watcher in self.watchers or ():
            watcher.note_exposure()


#: Stands for the family of each array that has needed none yet. It never changes.
NO_FAMILY = Family()


class Resident:
    """What has memory on a mesh: an array or an accumulator."""

    __slots__ = ("_family", "_mesh")
    _family: Family
    _mesh: Mesh | None

    def _awaits_memory(self) -> bool:
        """Whether the next operation on it may give it new memory, as any does to an accumulator."""
        return True

    def _has_memory(self) -> bool:
        return True

    def _own_family(self) -> Family:
        if self._family is NO_FAMILY:
            self._family = Family()
        return self._family

    def _shared_family(self) -> Family:
        """For an array that is about to get a view, to be exposed or to be written."""
        family = self._own_family()
        family.is_shared = True
        if family.loose_copy is not None:
            if copy := family.loose_copy():
                copy.hold_base(self)
            else:
                family.loose_copy = None
        return family


def mesh_holding(resident: Resident) -> Mesh | None:
    return resident._mesh
