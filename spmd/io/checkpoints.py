"""Checkpoints: a program's state in one file, for any rank count and device. `docs/files.md` has the format."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any, BinaryIO, TypedDict

import numpy as np

from ..core.array import ShardedArray
from ..core.family import Resident, mesh_holding
from ..core.mesh import Mesh, Placements, checked_mesh, common_mesh, group_of, in_mesh_order
from ..core.operands import block_of, from_block, layout_of, lineage_of, replicated
from ..core.read_only import ReadOnlyBlock
from ..debug.inspection import fingerprint
from ..engine.specs import operation
from ..kernels.backend.devices import Array, as_plain_array, backend_for, on_gpu, to_host
from ..kernels.backend.formats import checked_dtype
from ..kernels.floats.digits import Window
from ..ops.accumulator import Accumulator, Words, restored_accumulator, saved_form
from ..ops.creation import created
from ..random import Generator
from ..random.stream import SavedState, Stream, own_state, own_stream, parent_of, restore
from ..rules import Layout, Placement, Replicate, Shard
from .npy import CHECKPOINT_MAGIC, is_possible_shape, wrong_format
from .shared_file import Reader
from .versions import FilePath, agreed_path, different_files, one_version, write_atomically

VERSION = 1
#: The magic bytes, the version, and the manifest's length and SHA-256.
_HEAD = struct.Struct("<8sIQ32s")
_CONTAINERS = {"list": list, "tuple": tuple}
# Far enough below Python's recursion limit that whatever is saved also loads.
_DEEPEST = 100
_HASHED_AT_ONCE = 1 << 20

#: A value in the manifest: None, a bool, an integer, a string, or a dict whose one key says what its item is.
type Tree = Any
#: Those of all arrays in a value, or for a dict, those of each key's.
type NestedPlacements = Placements | Mapping[Any, NestedPlacements]


class _ArrayNode(TypedDict):
    #: In the manifest's `bytes`.
    index: int
    shape: list[int]
    dtype: str
    #: For each mesh axis, the array axis that it shards.
    sharded: list[int | None]
    fingerprint: str


class _AccumulatorNode(TypedDict, total=False):
    """It has `sums`, or else all the others."""

    sums: Tree
    words: Tree
    digits: list[int]
    dtype: str


class _Manifest(TypedDict):
    state: Tree
    generators: list[SavedState]
    #: The size of each array in turn.
    bytes: list[int]


class _Encoder:
    """Turns a state into a JSON tree, and lists the arrays whose bytes follow it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.arrays: list[ShardedArray] = []
        self.generators: list[Stream] = []

    def _array(self, x: ShardedArray, checksum: str) -> _ArrayNode:
        self.arrays.append(x)
        axes = [each.axis if isinstance(each, Shard) else None for each in layout_of(x).placements]
        index = len(self.arrays) - 1
        return _ArrayNode(index=index, shape=list(x.shape), dtype=x.dtype.name, sharded=axes, fingerprint=checksum)

    def _accumulator(self, value: Accumulator, name: str) -> _AccumulatorNode:
        state = saved_form(value)
        if not isinstance(state, Words):
            return {"sums": self.encode(state, name)}
        return {"words": self.encode(state.words, name), "digits": list(state.window), "dtype": state.dtype.name}

    def encode(self, value: object, name: str) -> Tree:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if type(value) is float or type(value) is bytes:
            return {kind.__name__: value.hex()}
        if type(value) is complex:
            return {"complex": [value.real.hex(), value.imag.hex()]}
        if type(value) is list or type(value) is tuple:
            return {kind.__name__: [self.encode(item, f"{name}[{index}]") for index, item in enumerate(value)]}
        if isinstance(value, dict):
            return {
                "dict": [[self.encode(key, name), self.encode(item, f"{name}[{key!r}]")] for key, item in value.items()]
            }
        if type(value) is ShardedArray:
            return {"sharded": self._array(value, fingerprint(value))}
        if type(value) is Accumulator:
            return {"accumulator": self._accumulator(value, name)}
        if type(value) is Generator:
            parent = parent_of(value)
            if parent not in self.generators:
                self.generators.append(parent)
            return {"generator" if parent is value else "per_rank": self.generators.index(parent)}
        if kind in (np.ndarray, np.memmap, ReadOnlyBlock) or isinstance(value, np.generic) or on_gpu(value):
            tag = "device_array" if on_gpu(value) else "array"
            if isinstance(value, np.generic):
                tag = "scalar"
            # The fingerprints are compared, with a clearer error than a lineage would give.
            plain = backend_for(self._mesh.device).adopt(as_plain_array(value))
            whole = from_block(self._mesh, replicated(plain.shape, self._mesh.shape), plain, 0)
            return {tag: self._array(whole, fingerprint(value))}
        raise TypeError(
            f"{name} is a {kind.__name__}, which a checkpoint cannot hold: use arrays, generators, accumulators, "
            "numbers, strings, bytes, None, and lists, tuples and dicts of them"
        )


def _meshes_in(value: object, depth: int = 0) -> Iterator[Mesh]:
    if depth > _DEEPEST:
        raise ValueError(f"the state holds itself, or is nested more than {_DEEPEST} deep: flatten it")
    if isinstance(value, Resident) and (mesh := mesh_holding(value)):
        yield mesh
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _meshes_in(item, depth + 1)


def _digest(tree: object) -> str:
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()


@operation(guarantee="device", moves="own block", waits=True)
def save_checkpoint(path: FilePath, state: Mapping[Any, object]) -> None:
    """Saves a program's state in one file, which loads on any number of ranks and either device.

    Whatever happens, the path holds the previous checkpoint or the new one, whole.

    Parameters
    ----------
    path
        The same on all ranks, on a file system that they share.
    state
        A dict of sharded and plain arrays, generators, accumulators, numbers, strings, bytes and None, and of lists,
        tuples and dicts of them. A plain value must be the same on all ranks.

    Examples
    --------
    >>> spmd.save_checkpoint("run.ckpt", {"step": 7, "rng": spmd.random.Generator(0)})
    >>> spmd.print(spmd.load_checkpoint("run.ckpt"))
    {'step': 7, 'rng': Generator(seed=0, grid=1024, position=0)}
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, not {type(state).__name__}")
    mesh = reduce(common_mesh, list(_meshes_in(state)) or [Mesh()])
    encoder, call = _Encoder(mesh), "save_checkpoint"
    entries = [[encoder.encode(key, "a key"), encoder.encode(value, f"state[{key!r}]")] for key, value in state.items()]
    streams = [generator.state for generator in encoder.generators]
    own = {repr(key): _digest(entry) for key, entry in zip(state, entries)} | {"a generator": _digest(streams)}
    everyone = group_of(mesh).share(call, [own, [own_state(generator) for generator in encoder.generators]])
    for rank, (theirs, _) in enumerate(everyone):
        if differing := sorted(set(theirs.items()) ^ set(everyone[0][0].items())):
            raise ValueError(
                f"{differing[0][0]} in the state differs between ranks 0 and {rank}, and a checkpoint keeps only one "
                "value: make it a sharded array, or leave it out"
            )
    generators = []
    for index, stream in enumerate(streams):
        per_rank = [states[index] for _, states in everyone]
        generators.append(SavedState(**stream, per_rank=per_rank if any(per_rank) else None))
    sizes = [array.nbytes for array in encoder.arrays]
    manifest = json.dumps(_Manifest(state={"dict": entries}, generators=generators, bytes=sizes)).encode()
    head = _HEAD.pack(CHECKPOINT_MAGIC, VERSION, len(manifest), hashlib.sha256(manifest).digest())
    write_atomically(mesh, call, path, head + manifest, encoder.arrays)


def _damaged(path: str, cause: str) -> ValueError:
    return ValueError(f"the checkpoint {path} is damaged: {cause}")


def _manifest_text(path: str, file: BinaryIO) -> bytes:
    head = file.read(_HEAD.size)
    if not head.startswith(CHECKPOINT_MAGIC):
        raise wrong_format(path, head, "a checkpoint, or its start is damaged")
    _, version, length, digest = _HEAD.unpack(head.ljust(_HEAD.size, b"\xff"))
    if len(head) == _HEAD.size and version != VERSION:
        raise ValueError(f"the checkpoint {path} is damaged, or its format {version} needs a newer spmd")
    if _HEAD.size + length > os.fstat(file.fileno()).st_size:
        raise _damaged(path, "it ends within its manifest")
    # In pieces first, since a damaged length may be more than the memory holds.
    found = hashlib.sha256()
    for start in range(0, length, _HASHED_AT_ONCE):
        found.update(file.read(min(_HASHED_AT_ONCE, length - start)))
    if found.digest() != digest:
        raise _damaged(path, "its manifest does not match its checksum")
    file.seek(_HEAD.size)
    return file.read(length)


def _manifest(path: str, text: bytes, size: int) -> tuple[_Manifest, list[int]]:
    """The manifest, and where each array starts."""
    try:
        manifest = json.loads(text)
        offsets = list(accumulate(manifest["bytes"], initial=_HEAD.size + len(text)))
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, f"its manifest cannot be read ({error!r:.200})") from None
    if offsets[-1] != size or offsets != sorted(offsets):
        raise _damaged(path, f"it has {size} bytes, and its manifest lists {offsets[-1]}")
    return manifest, offsets


def _placements_by_key(placements: NestedPlacements) -> Mapping[Any, Any] | None:
    """None unless they go by a state's keys. A dict of single placements goes by the names of the mesh's axes."""
    if not isinstance(placements, Mapping):
        return None
    if placements and all(isinstance(each, Placement) for each in placements.values()):
        return None
    return placements


def _on_its_axes(placements: Iterable[Placement], ndim: int) -> list[Placement]:
    """An array that lacks an axis is replicated where the others are sharded along it."""
    return [Replicate() if isinstance(each, Shard) and not -ndim <= each.axis < ndim else each for each in placements]


class _Decoder:
    def __init__(self, mesh: Mesh, path: str, reader: Reader, manifest: _Manifest, offsets: list[int]) -> None:
        self._mesh, self._path, self._reader, self._offsets = mesh, path, reader, offsets
        self._generators = [restore(Generator(0), state, mesh) for state in manifest["generators"]]

    def _array(self, node: _ArrayNode, placements: Placements) -> ShardedArray:
        mesh, shape, dtype = self._mesh, node["shape"], checked_dtype(node["dtype"])
        start, stop = self._offsets[node["index"]], self._offsets[node["index"] + 1]
        if not is_possible_shape(shape, dtype) or prod(shape) * dtype.itemsize != stop - start:
            raise _damaged(self._path, "an array's shape does not match its size")
        in_order = in_mesh_order(mesh, placements)
        if in_order is None:
            # On a mesh with more axes, those go on sharding what the last one did.
            axes = (node["sharded"] + node["sharded"][-1:] * mesh.ndim)[: mesh.ndim]
            in_order = [Replicate() if axis is None else Shard(axis) for axis in axes]
        layout = Layout(shape, mesh.shape, _on_its_axes(in_order, len(shape)))
        x = self._reader.read(start, layout.resolved(), dtype.newbyteorder("<"))
        if fingerprint(x) != node["fingerprint"]:
            raise _damaged(self._path, f"a {x.dtype} array of shape {x.shape} does not match its checksum")
        return created(mesh, layout, block_of(x), lineage_of(x))

    def _plain_array(self, node: _ArrayNode) -> Array:
        return block_of(self._array(node, []))

    def _accumulator(self, node: _AccumulatorNode) -> Accumulator:
        if "words" not in node:
            return restored_accumulator(self.decode(node["sums"], None))
        words = self.decode(node["words"], None)
        return restored_accumulator(Words(words, Window(*node["digits"]), checked_dtype(node["dtype"])))

    def decode(self, tree: Tree, placements: NestedPlacements) -> Any:
        if not isinstance(tree, dict):
            return tree
        ((tag, node),) = tree.items()
        if tag == "dict":
            pairs = ((self.decode(key, None), item) for key, item in node)
            by_key = _placements_by_key(placements)
            return {key: self.decode(item, placements if by_key is None else by_key.get(key)) for key, item in pairs}
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](self.decode(item, placements) for item in node)
        readers: dict[str, Callable[[Tree], object]] = {
            "float": float.fromhex,
            "bytes": bytes.fromhex,
            "complex": lambda parts: complex(*map(float.fromhex, parts)),
            "sharded": lambda node: self._array(node, placements),
            "device_array": self._plain_array,
            "array": lambda node: to_host(self._plain_array(node))[...],
            "scalar": lambda node: to_host(self._plain_array(node))[()],
            "accumulator": self._accumulator,
            "generator": self._generators.__getitem__,
            "per_rank": lambda index: own_stream(self._generators[index], self._mesh),
        }
        return readers[tag](node)


@operation(guarantee="device", moves="own block", waits=True)
def load_checkpoint(path: FilePath, mesh: Mesh | None = None, placements: NestedPlacements = None) -> dict[Any, Any]:
    """The state that `save_checkpoint` has saved. A damaged file is refused.

    Parameters
    ----------
    path
        The same on all ranks, on a file system that they share.
    mesh
        The ranks that hold the arrays, with even cuts. By default `Mesh()`.
    placements
        For all arrays, as a list or a dict by mesh axis name; or a dict of those by the state's keys. By default an
        array gets the placements that it had.

    Examples
    --------
    >>> spmd.save_checkpoint("run.ckpt", {"x": spmd.ones((2, 3))})
    >>> spmd.load_checkpoint("run.ckpt", placements={"x": [spmd.Shard(1)]})["x"].placements
    (Shard(1),)
    """
    mesh = checked_mesh(mesh)
    call = "load_checkpoint"
    found: list[tuple[_Manifest, list[int]]] = []
    name = agreed_path(mesh, call, path)
    with one_version(mesh, call, name) as (file, reader):

        def read() -> str:
            text = _manifest_text(name, file)
            found.append(_manifest(name, text, os.fstat(file.fileno()).st_size))
            return hashlib.sha256(text).hexdigest()

        if len(set(group_of(mesh).share_outcome(call, read))) > 1:
            raise different_files(name)
        ((manifest, offsets),) = found
        try:
            state = _Decoder(mesh, name, reader, manifest, offsets).decode(manifest["state"], placements)
        except (KeyError, IndexError, RecursionError) as error:
            raise _damaged(name, f"its manifest cannot be read ({error!r:.200})") from None
    if unknown := [key for key in _placements_by_key(placements) or () if key not in state]:
        raise ValueError(f"placements names {unknown[0]!r}, but the checkpoint has only {list(state)}")
    return state
