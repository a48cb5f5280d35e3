"""The types of the arguments that operations share."""

from __future__ import annotations

from collections.abc import Sequence
from types import EllipsisType
from typing import Literal, SupportsIndex

import numpy as np
import numpy.typing as npt

from ..kernels.backend.devices import Array
from .array import ShardedArray

type Scalar = complex | np.generic
#: A sharded array, or a plain array or scalar that every rank has.
type Operand = ShardedArray | Array | Scalar
#: Whatever can become an operand, such as a list.
type ArrayLike = ShardedArray | npt.ArrayLike
type DTypeLike = npt.DTypeLike
type ShapeLike = SupportsIndex | Sequence[SupportsIndex]
#: One axis or several. None means all.
type AxisLike = int | tuple[int, ...] | None
type Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
#: What stands between the brackets of `x[...]`.
type Index = ArrayLike | slice | EllipsisType | tuple[ArrayLike | slice | EllipsisType | None, ...] | None
