"""A generator's place in the Philox stream."""

from __future__ import annotations

import operator
import struct
from functools import lru_cache
from typing import Self, TypedDict

import numpy as np

from ..core.guarantees import check_guarantee
from ..core.mesh import Mesh, checked_mesh
from ..engine.specs import operation
from ..kernels.backend.shapes import ceil_div
from ..kernels.random.philox import Key

THREADS_PER_BLOCK = 256
#: Of the stream that `docs/random.md` specifies.
VERSION = 1
# A subsequence's number within the grid has 32 bits.
_LARGEST_GRID = 1 << 24
# Its high half holds a domain, above 8 bits for the retries of a rejection sampler.
_DOMAIN_SHIFT = 40


class State(TypedDict):
    version: int
    seed: int
    grid: int
    position: int


class SavedState(State):
    """As a checkpoint holds it."""

    #: For each rank, that of its own stream, if it has one.
    per_rank: list[State | None] | None


def _signed(word: int) -> int:
    return (word + (1 << 63)) % (1 << 64) - (1 << 63)


@lru_cache(maxsize=64)
def _reciprocal_bits(number: int) -> int:
    return int(struct.unpack("q", struct.pack("d", 1 / number))[0])


class Stream:
    def __init__(self, seed: int, grid: int = 1024) -> None:
        if not isinstance(seed, int | np.integer):
            raise TypeError(f"the seed must be an integer that all ranks share, not {seed!r}")
        self._seed, self._grid = int(seed), operator.index(grid)
        if not 0 <= self._seed < 1 << 64:
            raise ValueError(f"the seed must be from 0 to 2**64 - 1, not {seed}")
        if not 1 <= self._grid <= _LARGEST_GRID:
            raise ValueError(f"grid must be from 1 to {_LARGEST_GRID}, not {grid}")
        self._position = 0
        #: For a per-rank stream: the mesh whose rank owns it, and the stream that it came from.
        self._owner: Mesh | None = None
        self._parent: Self | None = None
        self._per_rank: dict[int, Self] = {}

    def __repr__(self) -> str:
        owner = f", rank {self._owner.rank} only" if self._owner else ""
        return f"{type(self).__name__}(seed={self._seed}, grid={self._grid}, position={self._position}{owner})"

    @operation(guarantee="run", moves="none", name="Generator.per_rank", is_opt_in=True)
    def per_rank(self, mesh: Mesh | None = None) -> Self:
        """This rank's own stream, which gives plain arrays. Its values change with the rank count.

        It overlaps no other rank's stream nor this generator's. A second call gives the same object. Under an
        explicit `spmd.require` of more than `"run"`, it is refused.

        Parameters
        ----------
        mesh
            It gives the rank's number and the device of the arrays. By default `Mesh()`.

        Examples
        --------
        >>> spmd.simulate(lambda: spmd.random.Generator(0).per_rank().integers(100, size=2).tolist(), 2)
        [[69, 89], [8, 68]]
        """
        if self._owner:
            raise ValueError("this stream is already a rank's own")
        return own_stream(self, checked_mesh(mesh))

    def _advance(self, calls: int, grid: int = 0) -> Key:
        """Where a draw of so many Philox calls starts. The stream moves past it."""
        domain, subsequences = 0, THREADS_PER_BLOCK * (grid or self._grid)
        if self._owner:
            check_guarantee("a per_rank stream", "run", by_default="run")
            domain = _signed((self._owner.rank + 1) << _DOMAIN_SHIFT)
        key = Key(_signed(self._seed), _signed(self._position), domain, subsequences, _reciprocal_bits(subsequences))
        self._position += ceil_div(calls, subsequences)
        return key

    @property
    def state(self) -> State:
        """A dict of four integers. Assign it to any generator to go on from there."""
        return {"version": VERSION, "seed": self._seed, "grid": self._grid, "position": self._position}

    @state.setter
    def state(self, state: State) -> None:
        if not isinstance(state, dict) or not {"version", "seed", "grid", "position"} <= state.keys():
            raise TypeError("a state is a dict with a version, seed, grid and position, as `.state` gives it")
        if state["version"] != VERSION:
            raise ValueError(f"version {state['version']} of the random stream needs a newer spmd")
        checked, position = Stream(state["seed"], state["grid"]), operator.index(state["position"])
        if not 0 <= position < 1 << 64:
            raise ValueError(f"the position must be from 0 to 2**64 - 1, not {position}")
        if (checked._seed, checked._grid) != (self._seed, self._grid):
            self._per_rank = {}
        self._seed, self._grid, self._position = checked._seed, checked._grid, position


def parent_of(stream: Stream) -> Stream:
    """The stream that a rank's own has come from; otherwise itself."""
    return stream._parent or stream


def own_state(stream: Stream) -> State | None:
    """That of this rank's own stream, if it has made one."""
    return next((own.state for own in stream._per_rank.values()), None)


def own_stream[AnyStream: Stream](stream: AnyStream, mesh: Mesh) -> AnyStream:
    own = stream._per_rank.setdefault(mesh.rank, type(stream)(stream._seed, stream._grid))
    own._owner, own._parent = mesh, stream
    return own


def restore[AnyStream: Stream](stream: AnyStream, state: SavedState, mesh: Mesh) -> AnyStream:
    """From a checkpoint."""
    stream.state = state
    if (per_rank := state["per_rank"]) and len(per_rank) != mesh.size:
        raise ValueError(
            f"this checkpoint holds per-rank random streams for {len(per_rank)} ranks, which cannot go on with "
            f"{mesh.size}: load it on {len(per_rank)} ranks"
        )
    if per_rank and (own := per_rank[mesh.rank]):
        own_stream(stream, mesh).state = own
    return stream
