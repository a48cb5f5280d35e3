"""The types of the arguments that operations share."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from ..kernels.backend.devices import Array
from .array import ShardedArray

Scalar: TypeAlias = complex | np.generic
#: A sharded array, or a plain array or scalar that every rank has.
Operand: TypeAlias = ShardedArray | Array | Scalar
#: Whatever can become an operand, such as a list.
ArrayLike: TypeAlias = ShardedArray | npt.ArrayLike
DTypeLike: TypeAlias = npt.DTypeLike
ShapeLike: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
#: One axis or several. None means all.
AxisLike: TypeAlias = int | tuple[int, ...] | None
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
#: What stands between the brackets of `x[...]`.
Index: TypeAlias = ArrayLike | slice | EllipsisType | tuple[ArrayLike | slice | EllipsisType | None, ...] | None
