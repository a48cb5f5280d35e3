"""Checkpoints: a program's state in one file, for any rank count and device. `docs/files.md` has the format."""

from __future__ import annotations

import hashlib
import json
import os
import struct
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any, BinaryIO

import numpy as np

from ..core.array import ShardedArray
from ..core.family import Resident, mesh_holding
from ..core.mesh import Mesh, checked_mesh, common_mesh, group_of, in_mesh_order
from ..core.operands import block_of, from_block, layout_of, lineage_of, replicated
from ..core.read_only import ReadOnlyBlock
from ..debug.inspection import fingerprint
from ..engine.specs import operation
from ..kernels.backend.devices import as_plain_array, backend_for, on_gpu, to_host
from ..kernels.backend.formats import checked_dtype
from ..kernels.floats.digits import Window
from ..ops.accumulator import Accumulator, Words, restored_accumulator, saved_form
from ..ops.creation import created
from ..random import Generator
from ..random.stream import own_state, own_stream, parent_of, restore
from ..rules import Layout, Replicate, Shard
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


class _Encoder:
    """Turns a state into a JSON tree, and lists the arrays whose bytes follow it."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.arrays: list[ShardedArray] = []
        self.generators: list[Generator] = []

    def _array(self, x: ShardedArray, checksum: str) -> dict[str, Any]:
        self.arrays.append(x)
        axes = [each.axis if isinstance(each, Shard) else None for each in layout_of(x).placements]
        described = {"shape": x.shape, "dtype": x.dtype.name, "sharded": axes, "fingerprint": checksum}
        return {"index": len(self.arrays) - 1, **described}

    def _accumulator(self, value: Accumulator, name: str) -> Any:
        state = saved_form(value)
        if not isinstance(state, Words):
            return {"sums": self.encode(state, name)}
        return {"words": self.encode(state.words, name), "digits": state.window, "dtype": state.dtype.name}

    def encode(self, value: Any, name: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind in (float, bytes):
            return {kind.__name__: value.hex()}
        if kind is complex:
            return {"complex": [value.real.hex(), value.imag.hex()]}
        if kind in (list, tuple):
            return {kind.__name__: [self.encode(item, f"{name}[{index}]") for index, item in enumerate(value)]}
        if isinstance(value, dict):
            return {
                "dict": [[self.encode(key, name), self.encode(item, f"{name}[{key!r}]")] for key, item in value.items()]
            }
        if kind is ShardedArray:
            return {"sharded": self._array(value, fingerprint(value))}
        if kind is Accumulator:
            return {"accumulator": self._accumulator(value, name)}
        if kind is Generator:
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


def _meshes_in(value: Any, depth: int = 0) -> Iterator[Mesh]:
    if depth > _DEEPEST:
        raise ValueError(f"the state holds itself, or is nested more than {_DEEPEST} deep: flatten it")
    if isinstance(value, Resident) and (mesh := mesh_holding(value)):
        yield mesh
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _meshes_in(item, depth + 1)


def _digest(tree: Any) -> str:
    return hashlib.sha256(json.dumps(tree).encode()).hexdigest()


@operation(guarantee="device", moves="own block", waits=True)
def save_checkpoint(path: FilePath, state: Mapping[Any, Any]) -> None:
    """Saves a dict of arrays, generators, accumulators and plain values, which may be nested.

    Whatever happens, the path holds the previous checkpoint or the new one, whole.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"the state must be a dict, not {type(state).__name__}")
    mesh = reduce(common_mesh, list(_meshes_in(state)) or [Mesh()])
    encoder, call = _Encoder(mesh), "save_checkpoint"
    entries = [[encoder.encode(key, "a key"), encoder.encode(value, f"state[{key!r}]")] for key, value in state.items()]
    streams = [dict[str, Any](generator.state) for generator in encoder.generators]
    own = {repr(key): _digest(entry) for key, entry in zip(state, entries)} | {"a generator": _digest(streams)}
    everyone = group_of(mesh).share(call, [own, [own_state(generator) for generator in encoder.generators]])
    for rank, (theirs, _) in enumerate(everyone):
        if differing := sorted(set(theirs.items()) ^ set(everyone[0][0].items())):
            raise ValueError(
                f"{differing[0][0]} in the state differs between ranks 0 and {rank}, and a checkpoint keeps only one "
                "value: make it a sharded array, or leave it out"
            )
    for index, stream in enumerate(streams):
        per_rank = [states[index] for _, states in everyone]
        stream["per_rank"] = per_rank if any(each is not None for each in per_rank) else None
    sizes = [array.nbytes for array in encoder.arrays]
    manifest = json.dumps({"state": {"dict": entries}, "generators": streams, "bytes": sizes}).encode()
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


def _manifest(path: str, text: bytes, size: int) -> tuple[dict[str, Any], list[int]]:
    """The manifest, and where each array starts."""
    try:
        manifest = json.loads(text)
        offsets = list(accumulate(manifest["bytes"], initial=_HEAD.size + len(text)))
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        raise _damaged(path, f"its manifest cannot be read ({error!r:.200})") from None
    if offsets[-1] != size or offsets != sorted(offsets):
        raise _damaged(path, f"it has {size} bytes, and its manifest lists {offsets[-1]}")
    return manifest, offsets


class _Decoder:
    def __init__(self, mesh: Mesh, path: str, reader: Reader, manifest: dict[str, Any], offsets: list[int]) -> None:
        self._mesh, self._path, self._reader, self._offsets = mesh, path, reader, offsets
        self._generators = [restore(Generator(0), state, mesh) for state in manifest["generators"]]

    def _array(self, node: dict[str, Any], placements: Any) -> ShardedArray:
        mesh, shape, dtype = self._mesh, node["shape"], checked_dtype(node["dtype"])
        start, stop = self._offsets[node["index"]], self._offsets[node["index"] + 1]
        if not is_possible_shape(shape, dtype) or prod(shape) * dtype.itemsize != stop - start:
            raise _damaged(self._path, "an array's shape does not match its size")
        if placements is None:
            # On a mesh with more axes, those go on sharding what the last one did.
            axes = (node["sharded"] + node["sharded"][-1:] * mesh.ndim)[: mesh.ndim]
            placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
        placements = list(in_mesh_order(mesh, placements))
        lacking = [isinstance(each, Shard) and not -len(shape) <= each.axis < len(shape) for each in placements]
        layout = Layout(shape, mesh.shape, [Replicate() if lacks else each for each, lacks in zip(placements, lacking)])
        x = self._reader.read(start, layout.resolved(), dtype.newbyteorder("<"))
        if fingerprint(x) != node["fingerprint"]:
            raise _damaged(self._path, f"a {x.dtype} array of shape {x.shape} does not match its checksum")
        return created(mesh, layout, block_of(x), lineage_of(x))

    def _accumulator(self, node: dict[str, Any]) -> Accumulator:
        if "words" not in node:
            return restored_accumulator(self.decode(node["sums"], None))
        words = self.decode(node["words"], None)
        return restored_accumulator(Words(words, Window(*node["digits"]), checked_dtype(node["dtype"])))

    def decode(self, tree: Any, placements: Any) -> Any:
        if not isinstance(tree, dict):
            return tree
        ((tag, node),) = tree.items()
        if tag == "dict":
            pairs = ((self.decode(key, None), item) for key, item in node)
            by_key = isinstance(placements, Mapping)
            return {key: self.decode(item, placements.get(key) if by_key else placements) for key, item in pairs}
        if tag in _CONTAINERS:
            return _CONTAINERS[tag](self.decode(item, placements) for item in node)
        if tag in ("array", "scalar", "device_array"):
            block = block_of(self._array(node, []))
            return block if tag == "device_array" else to_host(block)[() if tag == "scalar" else ...]
        readers: dict[str, Any] = {
            "float": float.fromhex,
            "bytes": bytes.fromhex,
            "complex": lambda parts: complex(*map(float.fromhex, parts)),
            "sharded": lambda node: self._array(node, placements),
            "accumulator": self._accumulator,
            "generator": self._generators.__getitem__,
            "per_rank": lambda index: own_stream(self._generators[index], self._mesh),
        }
        return readers[tag](node)


@operation(guarantee="device", moves="own block", waits=True)
def load_checkpoint(path: FilePath, mesh: Mesh | None = None, placements: Any = None) -> dict[Any, Any]:
    """The state that was saved, with even cuts on this mesh.

    Arrays get the placements that they had, or `placements`: one list for all, or a dict of lists by key.
    """
    mesh = checked_mesh(mesh)
    call, found = "load_checkpoint", list[Any]()
    name = agreed_path(mesh, call, path)
    with one_version(mesh, call, name) as (file, reader):

        def read() -> str:
            text = _manifest_text(name, file)
            found.extend(_manifest(name, text, os.fstat(file.fileno()).st_size))
            return hashlib.sha256(text).hexdigest()

        if len(set(group_of(mesh).share_outcome(call, read))) > 1:
            raise different_files(name)
        try:
            state = _Decoder(mesh, name, reader, *found).decode(found[0]["state"], placements)
        except (KeyError, IndexError, RecursionError) as error:
            raise _damaged(name, f"its manifest cannot be read ({error!r:.200})") from None
    if isinstance(placements, Mapping) and (unknown := [key for key in placements if key not in state]):
        raise ValueError(f"placements names {unknown[0]!r}, but the checkpoint has only {list(state)}")
    return state
