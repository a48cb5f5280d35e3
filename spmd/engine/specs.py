"""An operation is one spec. NumPy's dispatch, the array's methods, the docs and the conformance test come from it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import wraps

from ..collectives.entry import HOOKS as HOOKS
from ..collectives.entry import OPERATIONS, Guarantee, Operation, entry_to
from ..core.array import ShardedArray
from ..core.guarantees import check_guarantee
from .plans import Primitive


@dataclass(frozen=True, eq=False)
class Spec(Operation):
    #: The NumPy functions that it stands for. A ufunc's method is a pair, such as `(np.add, "reduce")`.
    stands_for: tuple[Hashable, ...]
    #: Its name as a method of the array.
    method: str | None
    #: What the engine runs for it. A composite operation has none, and calls other operations.
    primitive: Primitive | None


#: By what they stand for.
IMPLEMENTATIONS: dict[Hashable, Callable[..., object]] = {}


def operation[**Parameters, Result](
    *stands_for: Hashable,
    runs: Primitive | None = None,
    guarantee: Guarantee | None = None,
    method: str | None = None,
    waits: bool = False,
    name: str | None = None,
    moves: str = "composite",
    is_opt_in: bool = False,
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Decorator: makes a function an operation, with the guarantee of the primitive that it `runs`, or its own.

    `waits` says that the host may wait for the GPU. For the docs, `moves` says how an operation without a primitive
    moves data. One that `is_opt_in` is refused only under a guarantee that the user has asked for.
    """
    if (runs is None) == (guarantee is None):
        raise TypeError("an operation needs either the primitive that it runs, or a guarantee of its own")

    def register(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        its_name = name or function.__qualname__.strip("_")
        if runs:
            declared, rule = runs.guarantee, runs.shown_rule
        else:
            assert guarantee is not None
            declared, rule = guarantee, moves
            function = _enforcing(function, its_name, declared, is_opt_in)
        OPERATIONS.append(spec := Spec(its_name, declared, rule, waits, function, stands_for, method, runs))
        entry = entry_to(spec, function)
        IMPLEMENTATIONS.update(dict.fromkeys(stands_for, entry))
        if method:
            install_method(method, entry_to(spec, function))
        return entry

    return register


def _enforcing[**Parameters, Result](
    function: Callable[Parameters, Result], name: str, guarantee: Guarantee, is_opt_in: bool
) -> Callable[Parameters, Result]:
    if guarantee == "device":
        return function

    @wraps(function)
    def enforcing(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        check_guarantee(name, guarantee, "run" if is_opt_in else "layout")
        return function(*arguments, **options)

    return enforcing


def install_method(name: str, function: Callable[..., object]) -> None:
    function.__name__, function.__qualname__ = name, f"ShardedArray.{name}"
    setattr(ShardedArray, name, function)


def array_method[Function: Callable[..., object]](name: str) -> Callable[[Function], Function]:
    """Decorator for a method whose arguments are not those of an operation, and which calls one."""

    def install(function: Function) -> Function:
        install_method(name, function)
        return function

    return install
