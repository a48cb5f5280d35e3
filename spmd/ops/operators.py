"""Python's operators, and the protocols through which NumPy hands its calls over."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.advice import unsupported
from ..core.array import ShardedArray
from ..core.operands import form_of
from ..core.types import ArrayLike
from ..engine.plans import apply_to_one, apply_to_three, apply_to_two
from ..engine.specs import HOOKS, IMPLEMENTATIONS, array_method, install_method
from ..kernels.backend.float_modes import is_ieee_mode
from ..kernels.math.powers import power_shortcut
from .creation import full_like
from .products import matmul
from .ufuncs import UFUNC, UFUNC_INTO, ufunc_

_UNARY: dict[str, np.ufunc] = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_TAKEN = frozenset([ShardedArray, int, float])

Operator = Callable[[ShardedArray, ArrayLike], ShardedArray]


def _opts_out(other: object) -> bool:
    return other is None or isinstance(other, str) or getattr(type(other), "__array_ufunc__", True) is None


def _unary(ufunc: np.ufunc) -> Callable[[ShardedArray], ShardedArray]:
    options = (ufunc,)

    def method(self: ShardedArray) -> ShardedArray:
        return ufunc_(ufunc, self) if HOOKS or not is_ieee_mode() else apply_to_one(UFUNC, options, self)

    method.__doc__ = f"As `numpy.{ufunc.__name__}`."
    return method


def _binary(ufunc: np.ufunc, is_reflected: bool = False) -> Operator:
    options, has_own_front = (ufunc,), ufunc in (np.matmul, np.power)

    def method(self: ShardedArray, other: ArrayLike) -> ShardedArray:
        if type(other) not in _TAKEN and _opts_out(other):
            return NotImplemented
        first, second = (other, self) if is_reflected else (self, other)
        # With nothing for the entry to do, going round it saves a quarter of a small call.
        if HOOKS or has_own_front or not is_ieee_mode():
            return ufunc_(ufunc, first, second)
        return apply_to_two(UFUNC, options, first, second)

    method.__doc__ = f"As `numpy.{ufunc.__name__}`."
    if ufunc.nout == 2:
        method.__annotations__["return"] = "tuple[ShardedArray, ShardedArray]"
    return method


def _target(array: ShardedArray) -> tuple[ShardedArray] | None:
    return None if form_of(array).is_scalar else (array,)


def _in_place(ufunc: np.ufunc) -> Operator:
    options, has_own_front = (ufunc,), ufunc is np.matmul

    def method(self: ShardedArray, other: ArrayLike) -> ShardedArray:
        if HOOKS or has_own_front or not is_ieee_mode():
            return ufunc_(ufunc, self, other, out=_target(self))
        if form_of(self).is_scalar:
            return apply_to_two(UFUNC, options, self, other)
        return apply_to_three(UFUNC_INTO, options, self, other, self)

    method.__doc__ = f"As `numpy.{ufunc.__name__}`, in place: the array keeps its layout."
    return method


def _equality(ufunc: np.ufunc) -> Operator:
    forward = _binary(ufunc)

    def method(self: ShardedArray, other: ArrayLike) -> ShardedArray:
        if other is None or isinstance(other, str):
            return full_like(self, ufunc is np.not_equal, bool)
        return forward(self, other)

    method.__doc__ = forward.__doc__
    return method


for _name, _ufunc in _UNARY.items():
    install_method(f"__{_name}__", _unary(_ufunc))
for _name, _ufunc in (_COMPARISONS | _ARITHMETIC | {"divmod": np.divmod}).items():
    install_method(f"__{_name}__", _binary(_ufunc))
for _name, _ufunc in (_ARITHMETIC | {"divmod": np.divmod, "pow": np.power, "matmul": np.matmul}).items():
    install_method(f"__r{_name}__", _binary(_ufunc, is_reflected=True))
for _name, _ufunc in (_ARITHMETIC | {"matmul": np.matmul}).items():
    install_method(f"__i{_name}__", _in_place(_ufunc))
install_method("__eq__", _equality(np.equal))
install_method("__ne__", _equality(np.not_equal))


def _power(base: ShardedArray, exponent: ArrayLike, out: tuple[ShardedArray] | None) -> ShardedArray:
    if shortcut := power_shortcut(exponent, base.dtype):
        return ufunc_(shortcut, base, out=out)
    return ufunc_(np.power, base, exponent, out=out)


@array_method("__matmul__")
def _matrix_product(self: ShardedArray, other: ArrayLike) -> ShardedArray:
    """As `numpy.matmul`. Each entry is exact, and rounded once."""
    if type(other) not in _TAKEN and _opts_out(other):
        return NotImplemented
    return ufunc_(np.matmul, self, other) if HOOKS else matmul(self, other)


@array_method("__pow__")
def _raised(self: ShardedArray, other: ArrayLike) -> ShardedArray:
    """As `numpy.power`."""
    return NotImplemented if _opts_out(other) else _power(self, other, None)


@array_method("__ipow__")
def _raised_in_place(self: ShardedArray, other: ArrayLike) -> ShardedArray:
    """As `numpy.power`, in place: the array keeps its layout."""
    return _power(self, other, _target(self))


@array_method("__iter__")
def _rows(self: ShardedArray) -> Iterator[ShardedArray]:
    return map(self.__getitem__, range(len(self)))


@array_method("__contains__")
def _contains(self: ShardedArray, value: ArrayLike) -> bool:
    return bool((self == value).any())


@array_method("__array_function__")
def _array_function(
    self: ShardedArray,
    function: Callable[..., object],
    types: Collection[type],
    arguments: Sequence[object],
    options: Mapping[str, object],
) -> object:
    if function not in IMPLEMENTATIONS:
        raise unsupported(f"{function.__module__}.{function.__name__}")
    return IMPLEMENTATIONS[function](*arguments, **options)


class _ArrayUfunc(property):
    """NumPy looks for `__array_ufunc__` on the class, where a property is itself, and calls it. Masked arrays look on
    the instance, and hand over `masked * sharded` only if they find None there."""

    def __call__(
        self, array: ShardedArray, ufunc: np.ufunc, method: str, *operands: ArrayLike, **options: Any
    ) -> object:
        if method == "__call__":
            if len(operands) == 1 and not (options or HOOKS or ufunc.signature) and is_ieee_mode():
                return apply_to_one(UFUNC, (ufunc,), operands[0])
            return ufunc_(ufunc, *operands, **options)
        if (ufunc, method) not in IMPLEMENTATIONS:
            raise unsupported(f"numpy.{ufunc.__name__}.{method}")
        if method in ("reduce", "accumulate"):
            options.setdefault("axis", 0)
            options["out"] = options.get("out", [None])[0]
            if options.get("dtype", ...) is None:
                del options["dtype"]
        return IMPLEMENTATIONS[ufunc, method](*operands, **options)


ShardedArray.__array_ufunc__ = _ArrayUfunc(lambda array: None)  # type: ignore[attr-defined]


def _missing(name: str) -> property:
    def refuse(self: ShardedArray) -> None:
        # An AttributeError, so that `hasattr` tells the truth.
        raise AttributeError(str(unsupported(f"ndarray.{name}")))

    return property(refuse)


# Not `__getattr__`, which would slow every other attribute. An operation that comes later takes its method's place.
for _name in dir(np.ndarray):
    if not _name.startswith("_") and callable(getattr(np.ndarray, _name)) and not hasattr(ShardedArray, _name):
        setattr(ShardedArray, _name, _missing(_name))
