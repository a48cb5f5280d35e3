"""The types of a kernel's values, as `cupyx.jit` wants them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from cupyx.jit import _cuda_types
from cupyx.jit._cuda_types import TypeBase
from cupyx.jit._internal_types import Data

from ..kernel import Parameter, fields_of

INT64 = _cuda_types.Scalar(np.int64)
VOID = _cuda_types.void


class _ComparedByName:
    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class PointerType(_ComparedByName, _cuda_types.Ptr):
    pass


class _Tuple(_ComparedByName, _cuda_types.Tuple):
    pass


@cache
def _record_type(record: type) -> TypeBase:
    """A NamedTuple of ints as an array passed by value."""

    def field(index: int) -> Callable[[TypeBase, Data], Data]:
        return lambda _, instance: Data(f"{instance.code}.at[{index}]", INT64)

    members: dict[str, Callable[..., object]] = {name: field(index) for index, name in enumerate(fields_of(record))}
    members["__str__"] = lambda _: f"Record<{len(fields_of(record))}>"
    return type(record.__name__, (TypeBase,), members)()


def hashable(ctype: TypeBase) -> TypeBase:
    return _Tuple(ctype.types) if isinstance(ctype, _cuda_types.Tuple) else ctype


def cuda_type(parameter: Parameter) -> TypeBase:
    if isinstance(parameter, np.dtype):
        return PointerType(_cuda_types.Scalar(parameter))
    return _record_type(parameter) if fields_of(parameter) else _cuda_types.Scalar(parameter)
