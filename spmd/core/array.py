"""The sharded array. Its operations live in other modules and reach it through the registry."""

from __future__ import annotations

import dis
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from math import prod
from types import CodeType
from typing import TYPE_CHECKING, Any

import numpy as np

from ..engine.specs import IMPLEMENTATIONS, operation
from ..kernels.backend.devices import Array, to_host, to_module
from ..rules import Layout, Placement
from .advice import not_converted, unsupported
from .mesh import Mesh
from .read_only import read_only
from .streams import wait_for_home
from .views import Stale, Storage, expose, writing_back

if TYPE_CHECKING:
    from .pending import Pending


def _method(key: Any) -> Callable[..., Any]:
    def method(self: ShardedArray, *arguments: Any, **options: Any) -> Any:
        return IMPLEMENTATIONS[key](self, *arguments, **options)

    method.__doc__ = f"As `numpy.ndarray.{getattr(key, '__name__', key)}`, for the whole array."
    return method


def _opts_out(other: object) -> bool:
    return other is None or isinstance(other, str) or getattr(type(other), "__array_ufunc__", True) is None


class _OnlyOnTheClass:
    """NumPy looks for `__array_ufunc__` on the class. Masked arrays look on the instance, and hand over
    `masked * sharded` only if they find None there."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: type) -> Callable[..., Any] | None:
        return self._method if instance is None else None


def _unary(ufunc: np.ufunc) -> Callable[[ShardedArray], ShardedArray]:
    return lambda self: IMPLEMENTATIONS[np.ufunc](ufunc, self)


def _forward(ufunc: np.ufunc) -> Callable[[ShardedArray, Any], Any]:
    return lambda self, other: NotImplemented if _opts_out(other) else IMPLEMENTATIONS[np.ufunc](ufunc, self, other)


def _equality(ufunc: np.ufunc) -> Callable[[ShardedArray, Any], Any]:
    forward = _forward(ufunc)

    def method(self: ShardedArray, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return np.full_like(self, ufunc is np.not_equal, bool)
        return forward(self, other)

    return method


def _reflected(ufunc: np.ufunc) -> Callable[[ShardedArray, Any], Any]:
    return lambda self, other: NotImplemented if _opts_out(other) else IMPLEMENTATIONS[np.ufunc](ufunc, other, self)


@lru_cache(maxsize=1024)
def _is_stored_by_index(code: CodeType, offset: int) -> bool:
    following = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    return next((name for name in following if name != "SWAP"), "") in ("STORE_SUBSCR", "STORE_SLICE")


def _in_place(compute: Callable[..., ShardedArray]) -> Callable[[ShardedArray, Any], Any]:
    def method(self: ShardedArray, other: Any) -> ShardedArray:
        if self._is_result and not self._layout.shape:
            return compute(self, other, out=None)
        # A write to a snapshot raises, but in `x[i] += v` Python makes one before it assigns.
        write_back = self._storage and writing_back(self)
        if not write_back or not _is_stored_by_index((caller := sys._getframe(1)).f_code, caller.f_lasti):
            return compute(self, other, out=(self,))
        result = compute(self, other, out=(self.copy(),))
        write_back(result)
        return result

    return method


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[[ShardedArray, Any], Any], ...]:
    in_place = _in_place(lambda self, other, out: IMPLEMENTATIONS[np.ufunc](ufunc, self, other, out=out))
    return _forward(ufunc), _reflected(ufunc), in_place


# NumPy's `**` takes these shortcuts, which can differ from `np.power` in the last bit.
_POWERS = {(int, 2): np.square, (int, -1): np.reciprocal, (float, 0.5): np.sqrt}


class ShardedArray:
    """An array spread over a mesh. Make one with `spmd.distribute`, `spmd.from_local`, `spmd.zeros` and so on.

    All ranks of the mesh call each operation together. Properties, `repr` and `str` never communicate.
    """

    __slots__ = ("__weakref__", "_block", "_ghost", "_is_result", "_layout", "_mesh", "_pending", "_storage", "_stream")
    _ghost: np.ndarray
    # Above CuPy's arrays, which would otherwise not hand over `their_array * sharded`.
    __array_priority__ = 1000
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, mesh: Mesh, layout: Layout, block: Array, pending: Pending | Stale | None = None) -> None:
        self._mesh, self._layout, self._block = mesh, layout, block
        self._pending = pending
        self._storage: Storage | None = None
        self._stream: Any = None
        #: Whether NumPy would have given a scalar, if there are no axes.
        self._is_result = True

    @property
    def mesh(self) -> Mesh:
        return self._mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        return self._layout.placements

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype:
        dtype = (self._pending or self._block).dtype
        return dtype if dtype.isnative else dtype.newbyteorder("=")

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return prod(self._layout.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        return self._mesh.device

    @property
    def local(self) -> Array:
        """This rank's block. A NumPy block is read-only if it is a replica or part of a snapshot."""
        if self._pending:
            raise self._pending.refusal(self)
        if self._mesh._xp is not np:
            wait_for_home(self)
        expose(self)
        shared = self._layout.replicated_axes or (self._storage and self._storage.has_base)
        return read_only(self._block) if shared else self._block

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where this rank's block sits in the whole array."""
        return self._layout.box(self._mesh.rank)

    def _resolved_block(self) -> Array:
        if self._pending:
            self._pending.settle(self)
        return self._block

    def redistribute(
        self, placements: Iterable[Placement] | None = None, *, like: ShardedArray | None = None
    ) -> ShardedArray:
        """A copy with these placements and even cuts, or with the layout and cuts of `like`."""
        return IMPLEMENTATIONS["redistribute"](self, placements, like)

    def gather(self, root: int | None = None) -> Any:
        """The whole array as a new NumPy array: on every rank, or on `root` with None elsewhere."""
        return IMPLEMENTATIONS["gather"](self, root)

    @operation(rule="none", waits=True, name="to_device")
    def to_device(self, device: str) -> ShardedArray:
        """The same values and layout on `"cpu"` or `"cuda"`; this very array if it is there already."""
        if device == self.device:
            return self
        mesh, block = self._mesh._on(device), self._resolved_block()
        return ShardedArray(mesh, self._layout, to_module(block.astype(self.dtype, copy=False), mesh._xp))

    def _value(self) -> np.ndarray:
        return self.gather() if self._layout.shape else self._scalar()

    def item(self) -> Any:
        if self.size != 1:
            raise ValueError("can only convert an array of size 1 to a Python scalar")
        return self._value().item()

    @operation(rule="reducer merge", waits=True, name="float, int, bool, item")
    def _scalar(self) -> np.ndarray:
        if self._layout.shape:
            raise TypeError("only 0-dimensional arrays can be converted to Python scalars")
        return to_host(self._resolved_block())

    def __float__(self) -> float:
        return float(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError("only integer scalar arrays can be converted to a scalar index")
        return operator.index(self._scalar())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth value of an array of shape {self.shape} is ambiguous: use any() or all()")
        return bool(self._value())

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec else str(self)

    def __len__(self) -> int:
        if not self._layout.shape:
            raise TypeError("len() of unsized object")
        return self._layout.shape[0]

    def __iter__(self) -> Iterator[ShardedArray]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __getitem__(self, key: Any) -> ShardedArray:
        return IMPLEMENTATIONS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        IMPLEMENTATIONS["setitem"](self, key, value)

    def __repr__(self) -> str:
        state = f"{self._pending.state}, " if self._pending else "" if self.ndim else f"{self._block}, "
        layout = f"placements={self.placements}, {self._mesh}"
        return f"ShardedArray({state}shape={self.shape}, dtype={self.dtype}, {layout})"

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        raise not_converted(self.dtype)

    def __array_function__(self, function: Any, types: Any, arguments: tuple, options: dict) -> Any:
        if function not in IMPLEMENTATIONS:
            raise unsupported(f"{function.__module__}.{function.__name__}")
        return IMPLEMENTATIONS[function](*arguments, **options)

    @_OnlyOnTheClass
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        if method == "__call__":
            return IMPLEMENTATIONS[np.ufunc](ufunc, *operands, **options)
        if (ufunc, method) not in IMPLEMENTATIONS:
            raise unsupported(f"numpy.{ufunc.__name__}.{method}")
        if method in ("reduce", "accumulate"):
            options.setdefault("axis", 0)
            options["out"] = options.get("out", [None])[0]
            if options.get("dtype", ...) is None:
                del options["dtype"]
        return IMPLEMENTATIONS[ufunc, method](*operands, **options)

    def __reduce__(self) -> Any:
        raise TypeError(
            "a sharded array cannot be pickled, since no rank has all of it: "
            "use `spmd.save_checkpoint`, or `.gather()` it on all ranks first"
        )

    def __copy__(self) -> ShardedArray:
        return self.copy()

    def __deepcopy__(self, memo: dict) -> ShardedArray:
        return self.copy()

    def _power(self, exponent: Any, out: tuple[ShardedArray] | None) -> ShardedArray:
        if type(exponent) in (int, float):
            shortcut, is_inexact = _POWERS.get((type(exponent), exponent)), self.dtype.kind in "fc"
            if shortcut is np.square or (shortcut and is_inexact):
                return IMPLEMENTATIONS[np.ufunc](shortcut, self, out=out)
        return IMPLEMENTATIONS[np.ufunc](np.power, self, exponent, out=out)

    def __pow__(self, exponent: Any) -> ShardedArray:
        return NotImplemented if _opts_out(exponent) else self._power(exponent, None)

    __rpow__, __ipow__ = _reflected(np.power), _in_place(_power)
    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __divmod__, __rdivmod__ = _forward(np.divmod), _reflected(np.divmod)
    __eq__, __ne__ = _equality(np.equal), _equality(np.not_equal)
    __lt__, __le__ = _forward(np.less), _forward(np.less_equal)
    __gt__, __ge__ = _forward(np.greater), _forward(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def conjugate(self) -> ShardedArray:
        # The ufunc has no loop for bool, and would give int8.
        return self.copy() if self.dtype.kind == "b" else IMPLEMENTATIONS[np.ufunc](np.conjugate, self)

    conj = conjugate

    def transpose(self, *axes: Any) -> ShardedArray:
        listed = axes[0] if len(axes) == 1 and not isinstance(axes[0], int | np.integer) else axes or None
        return IMPLEMENTATIONS[np.transpose](self, listed)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> ShardedArray:
        return IMPLEMENTATIONS[np.reshape](self, shape[0] if len(shape) == 1 else shape, order, copy=copy)

    def flatten(self, order: str = "C") -> ShardedArray:
        return self.reshape(-1, order=order, copy=True)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("fill takes one number: assign an array with `x[...] = values`")
        self[...] = value

    def _set_real(self, value: Any) -> None:
        self.real[...] = value

    def _set_imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise TypeError("array does not have imaginary part to set")
        self.imag[...] = value

    T = property(transpose)
    mT = property(_method(np.matrix_transpose))
    real, imag = property(_method(np.real), _set_real), property(_method(np.imag), _set_imag)
    swapaxes = _method(np.swapaxes)
    astype, copy, clip = _method(np.astype), _method(np.copy), _method(np.clip)
    sum, mean = _method(np.sum), _method(np.mean)
    max, min = _method(np.max), _method(np.min)
    any, all = _method(np.any), _method(np.all)
    prod, var, std = _method(np.prod), _method(np.var), _method(np.std)
    argmax, argmin, cumsum = _method(np.argmax), _method(np.argmin), _method(np.cumsum)
    ravel, squeeze, dot = _method(np.ravel), _method(np.squeeze), _method(np.dot)
    take, nonzero, round = _method(np.take), _method(np.nonzero), _method(np.round)


def _missing(name: str) -> property:
    def refuse(self: ShardedArray) -> None:
        # An AttributeError, so that `hasattr` tells the truth.
        raise AttributeError(str(unsupported(f"ndarray.{name}")))

    return property(refuse)


# Not `__getattr__`, which would slow every other attribute.
for _name in dir(np.ndarray):
    if not _name.startswith("_") and callable(getattr(np.ndarray, _name)) and not hasattr(ShardedArray, _name):
        setattr(ShardedArray, _name, _missing(_name))
