"""Runs a kernel's Python numbers in Python before the kernel is launched.

A kernel holds a Python integer in 64 bits. Arguments and loop counters can take it past that, or past the dtype
that it meets. They are the same for all elements, so one run without the elements shows whether they do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice

import numpy as np

from .values import KernelError, fits

#: The rehearsal's variables, by their names in the kernel.
Variables = dict[str, object]

_PYTHONS_ERRORS = (ArithmeticError, TypeError, ValueError)


class Lines:
    """Python source that is being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1

    def add(self, line: str) -> None:
        self.lines.append("    " * self._depth + line)

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        self.add("pass")
        yield
        self._depth -= 1


def _require(holds: bool, refusal: str) -> None:
    if not holds:
        raise KernelError(refusal)


def _try_out(branch: Callable[[], None], variables: Variables) -> None:
    """A branch that elements may or may not take. Python's own errors in it prove nothing."""
    before = dict(variables)
    try:
        branch()
    except KernelError:
        raise
    except _PYTHONS_ERRORS:
        pass
    variables.clear()
    variables.update(before)


class Rehearsal(Lines):
    def __init__(self) -> None:
        super().__init__()
        self.has_checks = False
        self._scope: dict[str, object] = {"require": _require, "try_out": _try_out, "fits": fits}
        self._scope |= {"count": count, "islice": islice}

    def name(self, thing: object) -> str:
        name = f"known{len(self._scope)}"
        self._scope[name] = thing
        return name

    def require(self, condition: str, refusal: str) -> None:
        self.has_checks = True
        self.add(f"require({condition}, {self.name(refusal)})")

    @contextmanager
    def possible_branch(self) -> Iterator[None]:
        """Within it, `return` leaves the branch."""
        with self.under("def branch():"):
            yield
        self.add("try_out(branch, v)")

    def compiled(self, name: str) -> Callable[[Sequence[object]], Variables]:
        """Takes the kernel's arguments and gives the variables at its end, or raises `KernelError`."""
        defined: dict[str, Callable[..., None]] = {}
        exec("\n".join(["def rehearse(v, given):", *self.lines]), self._scope, defined)

        def rehearse(arguments: Sequence[object]) -> Variables:
            variables: Variables = defaultdict(lambda: None)
            try:
                with np.errstate(all="ignore"):
                    defined["rehearse"](variables, arguments)
            except KernelError:
                raise
            except _PYTHONS_ERRORS as error:
                raise KernelError(f"cannot run {name}: its Python numbers give {error!r}") from None
            return variables

        return rehearse
