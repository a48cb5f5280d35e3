"""Writes down what each operation of one rank receives and gives. It sends nothing and resolves nothing.

A line of a trace is JSON. Hashes of blocks add up, so the checker can join the ranks' lines afterwards.
"""

from __future__ import annotations

import json
import os
import shutil
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..array import ShardedArray
from ..collectives.entry import HOOKS, Operation
from ..collectives.errors import users_line
from ..collectives.world import group_for
from ..inspection import rows_by_id
from ..kernels.devices import Array, as_plain_array, on_gpu, to_host
from ..kernels.fingerprint import block_hash, rows_hash
from ..pending import SETTLED_HOOKS
from ..rules import Layout, Shard
from ..streams import Stream

_SILENT = frozenset(["resolve", "float, int, bool, item", "Generator.per_rank"])
#: Their plain arguments may differ between ranks.
_TAKE_LOCAL_VALUES = frozenset(["from_local", "gather", "store", "fingerprint"])
_REDUCTIONS = frozenset(f"Communicator.{name}" for name in ("allsum", "allreduce", "reduce_scatter", "bincount"))
_NUMBERS = (bool, int, float, complex, np.generic)


class Orders(NamedTuple):
    """What the checker wants of a run."""

    folder: str
    #: The key and role of a value to save, after which the run ends.
    dump: tuple[str, str] | None = None
    stops_at_checkpoint: bool = False


ORDERS_VARIABLE = "SPMD_TRACE"


def orders_from_environment() -> Orders | None:
    """Taken out of it, so that a job that the script starts is not traced."""
    text = os.environ.pop(ORDERS_VARIABLE, None)
    return Orders(*json.loads(text)) if text else None


class _Part(NamedTuple):
    """This rank's part of a value: a block at `box` of `shape`, or rows with `ids`."""

    block: Array
    shape: tuple[int, ...]
    box: tuple[slice, ...]
    ids: Array = None


def _whole(array: Array) -> _Part:
    return _Part(array, array.shape, tuple(slice(0, length) for length in array.shape))


def _leaves(role: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) in (tuple, list, dict) and len(value) <= 1000:
        for key, item in value.items() if type(value) is dict else enumerate(value):
            yield from _leaves(f"{role}[{key!r}]", item)
    else:
        yield role, value


@lru_cache(maxsize=1024)
def _kind(dtype: np.dtype, shape: tuple) -> str:
    return f"{dtype.name} {shape}".replace("'", "")


class Tracer:
    def __init__(self, orders: Orders) -> None:
        group = group_for()
        self._orders, self._rank, self._size = orders, group.rank, group.size
        # Unbuffered, since another rank's failure ends this one without warning.
        self._file = open(Path(orders.folder, f"{self._rank}.trace"), "wb", buffering=0)  # noqa: SIM115
        self._counts: Counter[str] = Counter()
        self._waiting: dict[int, tuple[weakref.ref, str, str]] = {}
        #: Only `from_local` can put rows in an order that depends on the layout.
        self._rows_may_move = self._is_done = False

    def write(self, **fields: Any) -> None:
        self._file.write(json.dumps(fields).encode() + b"\n")

    def close(self, has_finished: bool) -> None:
        if has_finished:
            self.write(finished=self._size)
        self._file.close()

    def _summary(self, key: str, role: str, part: _Part) -> list[Any]:
        """The kind of value, which part this is, its hash, its hash in any order, and its text if it is one number."""
        block, shape, box, ids = part
        place = [[each.start, each.stop] for each in box]
        if self._orders.dump and tuple(self._orders.dump) == (key, role):
            arrays: dict[str, Any] = {"block": to_host(block), "starts": [start for start, _ in place]}
            arrays |= {} if ids is None else {"ids": to_host(ids)}
            np.savez(Path(self._orders.folder, f"{self._rank}.npz"), **arrays)
            self._is_done = True
        if ids is not None:
            return [_kind(block.dtype, ("rows", *shape[1:])), self._rank, rows_hash(block, ids), None, None]
        unordered = block_hash(block, shape, box, in_order=False) if self._rows_may_move else None
        return [
            _kind(block.dtype, shape),
            place,
            block_hash(block, shape, box),
            unordered,
            None if shape else repr(block.item()),
        ]

    def _described(self, key: str, role: str, value: Any) -> list[Any] | None:
        if type(value) is ShardedArray:
            if not value._pending:
                return self._summary(key, role, _Part(value._block, value.shape, value.local_slices))
            identity = id(value)
            self._waiting[identity] = weakref.ref(value, lambda _: self._waiting.pop(identity, None)), key, role
            return None
        if isinstance(value, _Part):
            return self._summary(key, role, value)
        if isinstance(value, Stream):
            return ["generator", [], 0, None, repr(value)]
        if isinstance(value, _NUMBERS):
            return [
                f"{np.result_type(type(value)).name} ()",
                [],
                0,
                None,
                repr(value.item() if isinstance(value, np.generic) else value),
            ]
        return self._summary(key, role, _whole(as_plain_array(value, 0)))

    def settled(self, array: ShardedArray) -> None:
        if waiting := self._waiting.pop(id(array), None):
            _, key, role = waiting
            self.write(key=key, values={role: self._described(key, role, array)})

    def _next_key(self, sequence: str) -> str:
        self._counts[sequence] += 1
        return f"{sequence}#{self._counts[sequence]}"

    def _record(self, name: str, x: Any, ids: Any = None) -> None:
        key = self._next_key(f"record {name}")
        if ids is not None:
            # Copies, which are resolved and moved in place of what the script holds.
            rows, ids = rows_by_id(
                *(
                    ShardedArray(a._mesh, a._layout, a._block, a._pending) if type(a) is ShardedArray else a
                    for a in (x, ids)
                )
            )
            x = _whole(rows)._replace(ids=ids)
        elif type(x) is not ShardedArray and not isinstance(x, _NUMBERS):
            x = as_plain_array(x)
        self.write(
            key=key, name=f"record({name!r})", line=users_line(), values={"value": self._described(key, "value", x)}
        )

    def _is_input(self, name: str, value: Any, options: dict) -> bool:
        """Whether no traced operation has given this value."""
        if type(value) is ShardedArray:
            return not value._pending and value._storage is not None and value._storage.is_exposed
        if name in _TAKE_LOCAL_VALUES or options.get("root") is not None:
            return False
        is_in_memory = type(value) is np.ndarray or on_gpu(value)
        return isinstance(value, (*_NUMBERS, Stream)) or (is_in_memory and value.dtype.kind in "biufc")

    def _reduced(self, name: str, arguments: tuple, options: dict, result: Any) -> Any:
        if not name.endswith("reduce_scatter"):
            return result
        shape = np.shape(arguments[1] if len(arguments) > 1 else options["a"])
        return _Part(result, shape, Layout(shape, [self._size], [Shard(0)]).box(arguments[0].rank))

    def _keep_checkpoint(self, path: Any) -> None:
        """Lets the checker put back what was there, so that every run starts alike."""
        target = os.path.realpath(path)
        if self._rank == 0 and self._next_key(f"checkpoint {target}").endswith("#1"):
            backup = (
                shutil.copy2(target, Path(self._orders.folder, f"{len(self._counts)}.old"))
                if os.path.isfile(target)
                else None
            )
            self.write(checkpoint=target, backup=backup and str(backup))

    def around(self, described: Operation, arguments: tuple, options: dict, proceed: Callable[[], Any]) -> Any:
        name = f"numpy.{arguments[0].__name__}" if described.name == "ufunc" else described.name
        if self._is_done:
            raise SystemExit
        if name in _SILENT or name == "record":
            result = proceed()
            if name == "record":
                self._record(*arguments, **options)
            return result
        if name == "save_checkpoint":
            self._keep_checkpoint(arguments[0] if arguments else options["path"])
        self._rows_may_move |= name == "from_local"
        skipped = int(described.name == "ufunc")
        given = [(f"argument {index}", each) for index, each in enumerate(arguments[skipped:], 1)] + list(
            options.items()
        )
        leaves = [leaf for role, value in given for leaf in _leaves(role, value)]
        key, is_reduction = f"#{self._counts[''] + 1}", name in _REDUCTIONS and arguments[0].size == self._size
        inputs = (
            {}
            if name.startswith("Communicator") or "at" in options
            else {
                role: self._described(key, role, value)
                for role, value in leaves
                if self._is_input(name, value, options)
            }
        )
        result = proceed()
        if is_reduction:
            outputs = [("result", self._reduced(name, arguments, options, result))]
        else:
            changed = [("target", arguments[0])] if result is None and arguments and name != "gather" else []
            outputs = [
                (role, each) for role, each in (*_leaves("result", result), *changed) if type(each) is ShardedArray
            ]
            sharded = [each for _, each in (*outputs, *leaves) if type(each) is ShardedArray]
            # Ranks do not all take part in work on plain arrays, or on a part of the job.
            if not name.endswith("_checkpoint") and not (sharded and sharded[0]._mesh.size == self._size):
                return result
        values = inputs | {role: self._described(key, role, each) for role, each in outputs}
        self.write(key=self._next_key(""), name=name, line=users_line(), values=values)
        if name == "save_checkpoint" and self._orders.stops_at_checkpoint:
            raise SystemExit
        return result


_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def _around(described: Operation, arguments: tuple, options: dict, proceed: Callable[[], Any]) -> Any:
    tracer = _tracer.get()
    return tracer.around(described, arguments, options, proceed) if tracer else proceed()


def _settled(array: ShardedArray) -> None:
    if tracer := _tracer.get():
        tracer.settled(array)


@cache
def _install() -> None:
    # First in the list is innermost, so that streams are in order before a block is read.
    HOOKS.insert(0, _around)
    SETTLED_HOOKS.append(_settled)


@contextmanager
def tracing(orders: Orders) -> Iterator[None]:
    """Traces this rank within a `with` block, and marks the trace as finished unless the block fails."""
    _install()
    tracer, has_finished = Tracer(orders), False
    token = _tracer.set(tracer)
    try:
        yield
        has_finished = True
    except SystemExit as stop:
        has_finished = not stop.code
        if not has_finished:
            raise
    finally:
        _tracer.reset(token)
        tracer.close(has_finished)
