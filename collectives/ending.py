"""Watches how this rank ends. Without that, the others could wait for ever for one that has failed or left."""

from __future__ import annotations

import atexit
import dis
import gc
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType, TracebackType
from typing import NoReturn

from .transports.process import claim_the_rank, end_the_job, may_have_other_ranks, running_mpi


class _Exit:
    """Finds out the script's exit status, which Python does not tell an `atexit` function."""

    def __init__(self) -> None:
        self._code: object = None
        main_threads_frame = sys._current_frames().get(threading.main_thread().ident or 0)
        self._main_frame = [frame for frame, _ in traceback.walk_stack(main_threads_frame)][-1]
        self._usual_flush = sys.stderr.flush
        sys.exit = self._exit
        with suppress(AttributeError):
            sys.stderr.flush = self._flush  # type: ignore[method-assign]

    def _exit(self, code: object = None, /) -> NoReturn:
        self._code = code
        raise SystemExit(code)

    def _flush(self) -> None:
        """Python flushes after a script's last line, while the exception of a `raise SystemExit` is still alive."""
        self._usual_flush()
        if sys._getframe().f_back is None and self._was_raised():
            exits = [each for each in gc.get_objects() if issubclass(type(each), SystemExit)]
            if len(exits) == 1:
                self._code = exits[0].code

    def _was_raised(self) -> bool:
        """A script that has caught its `SystemExit` goes on, and then returns."""
        frame = self._main_frame
        return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")

    @property
    def code(self) -> object:
        return self._code if self._was_raised() else None


def _leave_before_a_hard_exit(process: int) -> None:
    """A launcher takes `os._exit(0)` for the job's good end, and stops the other ranks in silence."""
    usual_exit = os._exit

    def hard_exit(status: int) -> NoReturn:
        if status == 0:
            _leave(process, None)
        usual_exit(status)

    os._exit = hard_exit


def _leave(process: int, ending: _Exit | None) -> None:
    """Starts MPI if need be, since launchers do not notice a rank that ends well before MPI has started."""
    if process != os.getpid() or not may_have_other_ranks():
        return
    with suppress(ImportError, RuntimeError):
        from .mpi_groups import leave

        code = ending and ending.code
        if code is None or code == 0:
            leave(has_failed=False)
        elif not leave(has_failed=True):
            # The others may be in a wait that is not spmd's.
            status = code if isinstance(code, int) else 1
            end_the_job(f"it called sys.exit({code!r}), and other ranks went on\n", status)


def _watch_for_finalize() -> None:
    if running_mpi():
        importlib.import_module(".mpi_groups", __package__)


class _AfterMpiStarts:
    """A script may import mpi4py after spmd, and call `MPI.Finalize()` before it makes any mesh."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "mpi4py.MPI":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and spec.loader:
            start = spec.loader.exec_module

            def start_and_watch(module: ModuleType) -> None:
                start(module)
                _watch_for_finalize()

            spec.loader.exec_module = start_and_watch  # type: ignore[method-assign]
        return spec


def watch_for_the_end() -> None:
    claim_the_rank()
    ending = None
    if may_have_other_ranks():
        ending = _Exit()
        _leave_before_a_hard_exit(os.getpid())
        _watch_for_finalize()
        if "mpi4py.MPI" not in sys.modules:
            sys.meta_path.insert(0, _AfterMpiStarts())
    atexit.register(_leave, os.getpid(), ending)
    usual_hook = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not may_have_other_ranks():
            return usual_hook(kind, error, trace)
        end_the_job("".join(traceback.format_exception(kind, error, trace)))

    sys.excepthook = hook
