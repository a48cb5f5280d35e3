"""Blocks that the user may read but not write."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ..kernels.backend.devices import Array, module_of, on_gpu

if TYPE_CHECKING:
    import cupy

# The methods that would give a subclass for new memory too.
_ALLOCATING = """__getitem__ __copy__ __deepcopy__ argmax argmin argpartition argsort astype byteswap
    choose compress conj conjugate copy cumprod cumsum dot flatten ravel repeat reshape round take"""


class ReadOnlyBlock(np.ndarray):
    """Refuses DLPack, whose consumers may ignore the read-only flag. Its views do too; its results are plain arrays."""

    # Where NumPy picks among its operands' types, the plain one wins.
    __array_priority__ = -100.0

    def __dlpack__(self, /, **options: Any) -> Any:
        if not self.flags.writeable and not options.get("copy"):
            raise BufferError(
                "this block is read-only, which torch and others ignore in DLPack: export a copy, "
                "as in `from_dlpack(block.copy())` or `from_dlpack(block, copy=True)`"
            )
        return super().__dlpack__(**options)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, return_scalar: bool = False, /) -> Any:
        return array[()] if return_scalar else _guarded(array)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        return _guarded(super().__array_function__(function, types, tuple(map(_plain, arguments)), options))

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _plain(value: Any) -> Any:
    return np.asarray(value) if type(value) is ReadOnlyBlock else value


def _guarded(result: Any) -> Any:
    """New memory as a plain array, and a read-only view as a `ReadOnlyBlock` again."""
    if type(result) is tuple or type(result) is list:
        return type(result)(map(_guarded, result))
    result = _plain(result)
    return result.view(ReadOnlyBlock) if type(result) is np.ndarray and not result.flags.writeable else result


def _on_the_plain_array(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def wrapped(self: ReadOnlyBlock, *arguments: Any, **options: Any) -> Any:
        return _guarded(method(np.asarray(self), *arguments, **options))

    return wrapped


for _name in _ALLOCATING.split():
    setattr(ReadOnlyBlock, _name, _on_the_plain_array(getattr(np.ndarray, _name)))


def read_only(array: Array) -> Array:
    """A view that refuses writes. CuPy has none."""
    if type(array) is np.ndarray:
        array = array.view(ReadOnlyBlock)
        array.flags.writeable = False
    return array


def protected(block: Array) -> Array:
    """For the user's function, whose writes must not reach the operand. CuPy has no read-only arrays."""
    return block.copy(order="K") if on_gpu(block) else read_only(block)


def is_only_in(blocks: list[Array], index: int) -> bool:
    """Whether a block's memory is writable, and can be reached through this one entry alone."""
    # Each count is the one holder's reference and that of the call's argument. A view refers to its base.
    if sys.getrefcount(blocks[index]) > 2 or weakref.getweakrefcount(blocks[index]):
        return False
    block = blocks[index]
    if block.base is not None:
        return False
    if not on_gpu(block):
        return block.flags.owndata and block.flags.writeable
    return _alone_in_the_pool(block)


def _alone_in_the_pool(block: cupy.ndarray) -> bool:
    """A CuPy array without a base may still wrap another array's pointer, or another library's memory."""
    is_pooled = isinstance(block.data.mem, module_of(block).cuda.memory.PooledMemory)
    return is_pooled and sys.getrefcount(block.data) == 2 and sys.getrefcount(block.data.mem) == 2
