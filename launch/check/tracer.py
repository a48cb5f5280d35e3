"""Writes down what each operation of one rank receives and gives. It sends nothing and resolves nothing.

A line of a trace is JSON. Hashes of blocks add up, so the checker can join the ranks' lines afterwards.
"""

from __future__ import annotations

import json
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np

from ...collectives.communicator import Communicator, group_of_communicator
from ...collectives.entry import HOOKS, Call, leaves
from ...collectives.errors import users_line
from ...collectives.group import Group
from ...collectives.world import group_for, simulated_world
from ...core.array import ShardedArray
from ...core.family import Resident, mesh_holding
from ...core.mesh import Mesh, group_of
from ...core.operands import held_block, is_exposed, is_pending, stand_in
from ...core.pending import SETTLED_HOOKS
from ...core.read_only import ReadOnlyBlock
from ...core.types import ArrayLike
from ...core.views import check_with_all_ranks, is_remote, may_be_out_of_date
from ...debug.inspection import parts_of_value, rows_by_id
from ...kernels.backend.devices import Array, as_plain_array, on_gpu, to_host
from ...kernels.reduce.fingerprint import block_hash, rows_hash
from ...random.stream import Stream
from ...rules import Layout, Shard
from .backups import Keeper, identity_of, keepers, unwatched, watch_files
from .capture import capture_output
from .strands import Strand, current_strand, follow, follow_new_threads, following
from .traces import Summary, TraceLine

_SILENT = frozenset(["resolve", "float, int, bool, item", "Generator.per_rank"])
#: Their plain arguments may differ between ranks.
_TAKE_LOCAL_VALUES = frozenset(["from_local", "gather", "store", "fingerprint"])
_REDUCTIONS = frozenset(f"Communicator.{name}" for name in ("allsum", "allreduce", "reduce_scatter", "bincount"))
_LONGEST_LISTED = 1000
_NUMBERS = (bool, int, float, complex, np.generic)

#: What the user has passed. Their types follow from the operation's name.
Arguments = Sequence[Any]
Options = Mapping[str, Any]


class Orders(NamedTuple):
    """What the checker wants of a run."""

    folder: str
    #: The folder for copies of checkpoints.
    backups: str
    records_only: bool = False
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
    ids: Array | None = None


def _whole(array: Array) -> _Part:
    return _Part(array, array.shape, tuple(slice(0, length) for length in array.shape))


def _leaves(role: str, value: object) -> Iterator[tuple[str, object]]:
    return leaves(role, value, _LONGEST_LISTED)


def _stand_in(x: ArrayLike) -> ArrayLike:
    return stand_in(x) if type(x) is ShardedArray else x


def _is_behind(value: object) -> bool:
    return type(value) is ShardedArray and may_be_out_of_date(value)


def _group_behind(value: object) -> Group | None:
    """Of an array, an accumulator, a mesh or a `Communicator`."""
    if isinstance(value, Resident):
        value = mesh_holding(value)
    if isinstance(value, Communicator):
        return group_of_communicator(value)
    return group_of(value) if isinstance(value, Mesh) else None


@lru_cache(maxsize=1024)
def _kind(dtype: np.dtype, shape: tuple[int | str, ...]) -> str:
    return f"{dtype.name} {shape}".replace("'", "")


def _as_text(kind: str, text: str) -> Summary:
    return Summary(kind, [], 0, None, text)


class Tracer:
    def __init__(self, orders: Orders) -> None:
        self._group = group = group_for()
        self._orders, self._rank, self._size = orders, group.rank, group.size
        # Unbuffered, since another rank's failure ends this one without warning.
        self._file = open(Path(orders.folder, f"{self._rank}.trace"), "wb", buffering=0)  # noqa: SIM115
        self._process, self.keeper = os.getpid(), Keeper(orders.backups)
        self._saved: set[str] = set()
        self._skipped: set[tuple[str, bool]] = set()
        #: The checkpoint functions that the script has called, in order.
        self.checkpoint_calls: dict[str, None] = {}
        self._waiting: dict[int, tuple[weakref.ref[ShardedArray], str, str]] = {}
        #: Only `from_local` can put rows in an order that depends on the layout.
        self._rows_may_move = self._is_done = False

    def write(self, **fields: Unpack[TraceLine]) -> None:
        self._file.write(json.dumps(fields).encode() + b"\n")

    def finish(self) -> None:
        self.write(finished=self._size)

    def close(self) -> None:
        self._file.close()

    @property
    def is_active(self) -> bool:
        """A forked child is no rank."""
        return not self._file.closed and os.getpid() == self._process

    def _summary(self, key: str, role: str, part: _Part) -> Summary:
        block, shape, box, ids = part
        place = [[each.start, each.stop] for each in box]
        if self._orders.dump and tuple(self._orders.dump) == (key, role):
            path, starts = Path(self._orders.folder, f"{self._rank}.npz"), [start for start, _ in place]
            if ids is None:
                np.savez(path, block=to_host(block), starts=starts)
            else:
                np.savez(path, block=to_host(block), starts=starts, ids=to_host(ids))
            self._is_done = True
        if ids is not None:
            return Summary(_kind(block.dtype, ("rows", *shape[1:])), self._rank, rows_hash(block, ids), None, None)
        unordered = block_hash(block, shape, box, in_order=False) if self._rows_may_move else None
        text = None if shape else repr(block.item())
        return Summary(_kind(block.dtype, shape), place, block_hash(block, shape, box), unordered, text)

    def _described(self, key: str, role: str, value: object) -> Summary | None:
        if type(value) is ShardedArray:
            if not is_pending(value):
                return self._summary(key, role, _Part(held_block(value), value.shape, value.local_slices))
            identity = id(value)
            self._waiting[identity] = weakref.ref(value, lambda _: self._waiting.pop(identity, None)), key, role
            return None
        if isinstance(value, _Part):
            return self._summary(key, role, value)
        if isinstance(value, Stream):
            return _as_text("generator", repr(value))
        if isinstance(value, _NUMBERS):
            number = value.item() if isinstance(value, np.generic) else value
            return _as_text(f"{np.result_type(type(value)).name} ()", repr(number))
        return self._summary(key, role, _whole(as_plain_array(value, 0)))

    def settled(self, array: ShardedArray) -> None:
        if waiting := self._waiting.pop(id(array), None):
            _, key, role = waiting
            self.write(key=key, values={role: self._described(key, role, array)})

    def _write_event(self, strand: Strand, event: TraceLine) -> None:
        event.update({"line": users_line(), "strand": strand.path, "after": strand.operations})
        self.write(**event)

    def _record(self, strand: Strand, name: str, x: object, ids: ArrayLike | None = None) -> None:
        key = strand.take_key(f"record {name}")
        values: dict[str, Summary | None] = {}
        parts = [("value", x)] if isinstance(x, _NUMBERS) and ids is None else parts_of_value(x)
        for role, part in parts:
            if type(part) is ShardedArray:
                check_with_all_ranks(part)
            if isinstance(part, str):
                values[role] = _as_text("text", part)
            elif ids is None:
                values[role] = self._described(key, role, part)
            else:
                # Copies, which are resolved and moved in place of what the script holds.
                rows, row_ids = rows_by_id(_stand_in(part), _stand_in(ids))
                values[role] = self._described(key, role, _whole(rows)._replace(ids=row_ids))
        self._write_event(strand, TraceLine(key=key, name=f"record({name!r})", values=values))

    def _is_input(self, name: str, value: object, options: Options) -> bool:
        """Whether no traced operation has given this value."""
        if type(value) is ShardedArray:
            return is_exposed(value) and not is_pending(value) and not is_remote(value)
        if name in _TAKE_LOCAL_VALUES or options.get("root") is not None:
            return False
        if type(value) in (np.ndarray, ReadOnlyBlock) or on_gpu(value):
            return as_plain_array(value).dtype.kind in "biufc"
        return isinstance(value, (*_NUMBERS, Stream))

    def _reduced(self, name: str, arguments: Arguments, options: Options, result: object) -> object:
        if not name.endswith("reduce_scatter") or arguments[0].size != self._size:
            return result
        shape = np.shape(arguments[1] if len(arguments) > 1 else options["a"])
        return _Part(as_plain_array(result), shape, Layout(shape, [self._size], [Shard(0)]).box(arguments[0].rank))

    def _with_checkpoint(self, name: str, path: object, proceed: Callable[[], object]) -> object:
        """Any rank may save, and the checker puts back what was there, so that every run starts alike."""
        if not isinstance(path, str | bytes | os.PathLike):
            return proceed()
        target = os.path.realpath(os.fsdecode(path))
        with unwatched():
            if name == "load_checkpoint":
                self.keeper.loaded.add(target)
                self.write(loaded=identity_of(target))
                result = proceed()
            else:
                if self._orders.stops_at_checkpoint and target in self._saved:
                    raise SystemExit
                self.keeper.keep(target)
                result = proceed()
                self._saved.add(target)
                self.write(saved=identity_of(target))
        self.checkpoint_calls[name] = None
        return result

    def _stops_before(self, arguments: Arguments) -> bool:
        """Not right after the save, since the script may go on to rename its checkpoint."""
        if not (self._orders.stops_at_checkpoint and self._saved):
            return False
        return any(group and group.size == self._size for group in map(_group_behind, arguments))

    def _skip(self, name: str, is_split: bool) -> None:
        if (name, is_split) not in self._skipped:
            self._skipped.add((name, is_split))
            self.write(skipped=name, is_split=is_split)

    def around(self, strand: Strand, call: Call, proceed: Callable[[], object]) -> object:
        described = call.operation
        arguments: Arguments = call.arguments
        options: Options = call.options
        name = f"numpy.{arguments[0].__name__}" if described.name == "ufunc" else described.name
        is_checkpoint = name.endswith("_checkpoint")
        if self._is_done or (not is_checkpoint and self._stops_before(arguments)):
            raise SystemExit
        if is_checkpoint:
            proceed = partial(self._with_checkpoint, name, arguments[0] if arguments else options.get("path"), proceed)
        if simulated_world.get() not in (None, self._group):
            self._skip("what runs in `simulate`", is_split=False)
            return proceed()
        if name == "record":
            proceed()
            self._record(strand, *arguments, **options)
            return None
        if name in _SILENT or (self._orders.records_only and not is_checkpoint):
            return proceed()
        if described.name == "ufunc":
            arguments = arguments[1:]  # The first is the ufunc itself.
        return self._traced(strand, name, arguments, options, proceed)

    def _traced(
        self, strand: Strand, name: str, arguments: Arguments, options: Options, proceed: Callable[[], object]
    ) -> object:
        self._rows_may_move |= name == "from_local"
        given = [*((f"argument {index}", each) for index, each in enumerate(arguments, 1)), *options.items()]
        listed, key = [leaf for role, value in given for leaf in _leaves(role, value)], strand.key()
        has_inputs = not (name.startswith("Communicator") or "at" in options or self._orders.records_only)
        inputs = [(role, value) for role, value in listed if has_inputs and self._is_input(name, value, options)]
        values = {role: self._described(key, role, value) for role, value in inputs}
        result = proceed()
        if name in _REDUCTIONS:
            group, outputs = _group_behind(arguments[0]), [("result", self._reduced(name, arguments, options, result))]
        else:
            changed = [("target", arguments[0])] if result is None and arguments and name != "gather" else []
            outputs = [
                (role, each) for role, each in (*_leaves("result", result), *changed) if type(each) is ShardedArray
            ]
            group = self._group_of(name, [each for _, each in (*outputs, *listed)])
        # Ranks do not all take part in work on plain arrays, or on a part of the job.
        if group is None or group.size != self._size:
            if group is not None or name.startswith(("kernel", "Communicator")) or "at" in options:
                self._skip(name, is_split=group is not None)
            return result
        if not self._orders.records_only:
            # A remote view that is behind its base has that base's values, which have been compared.
            current = [(role, each) for role, each in outputs if not _is_behind(each)]
            values |= {role: self._described(key, role, each) for role, each in current}
        event = TraceLine(key=strand.take_key(), name=name, values=values, on_own_communicator=group is not self._group)
        self._write_event(strand, event)
        return result

    def _group_of(self, name: str, values: list[object]) -> Group | None:
        """The ranks that have made a call with these results and arguments."""
        if not name.endswith("_checkpoint"):
            return next((group_of(each.mesh) for each in values if type(each) is ShardedArray), None)
        return next(filter(None, map(_group_behind, values)), self._group)


def _around(call: Call, proceed: Callable[[], object]) -> object:
    strand = current_strand()
    if strand and strand.tracer.is_active:
        return strand.tracer.around(strand, call, proceed)
    return proceed()


def _settled(array: ShardedArray) -> None:
    if (strand := current_strand()) and strand.tracer.is_active:
        strand.tracer.settled(array)


@cache
def _install() -> None:
    # First in the list is innermost, so that streams are in order before a block is read.
    HOOKS.insert(0, _around)
    SETTLED_HOOKS.append(_settled)
    follow_new_threads()
    watch_files()


def trace_this_process(orders: Orders) -> Tracer:
    """With its output, and to its very end, since threads and `atexit` functions outlive a script."""
    _install()
    tracer = Tracer(orders)
    capture_output(orders.folder, group_for().rank, tracer.checkpoint_calls)
    keepers.append(tracer.keeper)
    follow(Strand(tracer))
    return tracer


@contextmanager
def tracing(orders: Orders) -> Iterator[None]:
    """Traces this rank within a `with` block, and marks the trace as finished unless the block fails."""
    _install()
    tracer = Tracer(orders)
    keepers.append(tracer.keeper)
    try:
        with following(Strand(tracer)):
            yield
    except SystemExit as stop:
        if stop.code:
            raise
        tracer.finish()
    else:
        tracer.finish()
    finally:
        keepers.remove(tracer.keeper)
        tracer.close()
