# Written by tools/write_method_stubs.py.
# ruff: noqa: E501, I001
# fmt: off

from collections.abc import Callable
from collections.abc import Collection
from collections.abc import Iterator
from collections.abc import Mapping
from collections.abc import Sequence
from typing import Any
from typing import overload
import numpy as np
from .array import ShardedArray
from .mesh import Placements
from .types import ArrayLike
from .types import AxisLike
from .types import Casting
from .types import DTypeLike
from .types import Index
from .types import Scalar
from .types import ShapeLike

class Methods:
    @property
    def T(self) -> ShardedArray:
        """A view with the axes reversed."""
    def __abs__(self) -> ShardedArray:
        """As `numpy.absolute`."""
    def __add__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.add`."""
    def __and__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_and`."""
    def __array_function__(
        self, function: Callable[..., object], types: Collection[type], arguments: Sequence[object], options: Mapping[str, object]
    ) -> object: ...
    def __bool__(self) -> bool: ...
    def __complex__(self) -> complex: ...
    def __contains__(self, value: ArrayLike) -> bool: ...
    def __copy__(self) -> ShardedArray: ...
    def __deepcopy__(self, memo: dict[int, object]) -> ShardedArray: ...
    def __divmod__(self, other: ArrayLike) -> tuple[ShardedArray, ShardedArray]:
        """As `numpy.divmod`."""
    def __eq__(self, other: ArrayLike) -> ShardedArray:  # type: ignore[override]
        """As `numpy.equal`."""
    def __float__(self) -> float: ...
    def __floordiv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.floor_divide`."""
    def __format__(self, spec: str) -> str: ...
    def __ge__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.greater_equal`."""
    def __getitem__(self, key: Index, /) -> ShardedArray:
        """`x[key]`, with indices into the whole array: a view wherever NumPy gives one, and otherwise a copy."""
    def __gt__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.greater`."""
    def __iadd__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.add`, in place: the array keeps its layout."""
    def __iand__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_and`, in place: the array keeps its layout."""
    def __ifloordiv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.floor_divide`, in place: the array keeps its layout."""
    def __ilshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.left_shift`, in place: the array keeps its layout."""
    def __imatmul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.matmul`, in place: the array keeps its layout."""
    def __imod__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.remainder`, in place: the array keeps its layout."""
    def __imul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.multiply`, in place: the array keeps its layout."""
    def __index__(self) -> int: ...
    def __int__(self) -> int: ...
    def __invert__(self) -> ShardedArray:
        """As `numpy.invert`."""
    def __ior__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_or`, in place: the array keeps its layout."""
    def __ipow__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.power`, in place: the array keeps its layout."""
    def __irshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.right_shift`, in place: the array keeps its layout."""
    def __isub__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.subtract`, in place: the array keeps its layout."""
    def __iter__(self) -> Iterator[ShardedArray]: ...
    def __itruediv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.divide`, in place: the array keeps its layout."""
    def __ixor__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_xor`, in place: the array keeps its layout."""
    def __le__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.less_equal`."""
    def __lshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.left_shift`."""
    def __lt__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.less`."""
    def __matmul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.matmul`. Each entry is exact, and rounded once."""
    def __mod__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.remainder`."""
    def __mul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.multiply`."""
    def __ne__(self, other: ArrayLike) -> ShardedArray:  # type: ignore[override]
        """As `numpy.not_equal`."""
    def __neg__(self) -> ShardedArray:
        """As `numpy.negative`."""
    def __or__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_or`."""
    def __pos__(self) -> ShardedArray:
        """As `numpy.positive`."""
    def __pow__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.power`."""
    def __radd__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.add`."""
    def __rand__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_and`."""
    def __rdivmod__(self, other: ArrayLike) -> tuple[ShardedArray, ShardedArray]:
        """As `numpy.divmod`."""
    def __rfloordiv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.floor_divide`."""
    def __rlshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.left_shift`."""
    def __rmatmul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.matmul`."""
    def __rmod__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.remainder`."""
    def __rmul__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.multiply`."""
    def __ror__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_or`."""
    def __rpow__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.power`."""
    def __rrshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.right_shift`."""
    def __rshift__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.right_shift`."""
    def __rsub__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.subtract`."""
    def __rtruediv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.divide`."""
    def __rxor__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_xor`."""
    def __setitem__(self, key: Index, value: ArrayLike, /) -> None:
        """`x[key] = value`, with indices into the whole array. Where they repeat, the last value in C order stays."""
    def __sub__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.subtract`."""
    def __truediv__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.divide`."""
    def __xor__(self, other: ArrayLike) -> ShardedArray:
        """As `numpy.bitwise_xor`."""
    def all(
        self, axis: AxisLike = None, out: ShardedArray | None = None, keepdims: bool = False, *, where: ArrayLike = True, initial: Scalar | None = None
    ) -> ShardedArray:
        """Whether all elements are true."""
    def any(
        self, axis: AxisLike = None, out: ShardedArray | None = None, keepdims: bool = False, *, where: ArrayLike = True, initial: Scalar | None = None
    ) -> ShardedArray:
        """Whether any element is true."""
    def argmax(
        self, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
    ) -> ShardedArray:
        """The index in the whole array of the first maximum, or of the first NaN."""
    def argmin(
        self, axis: int | None = None, out: ShardedArray | None = None, *, keepdims: bool = False
    ) -> ShardedArray:
        """The index in the whole array of the first minimum, or of the first NaN."""
    def astype(
        self, dtype: DTypeLike, order: str = 'K', casting: Casting = 'unsafe', subok: bool = True, copy: bool = True
    ) -> ShardedArray:
        """The values as another dtype, in the same layout. A float that an integer cannot hold converts as on x86."""
    def clip(
        self, a_min: ArrayLike | None = None, a_max: ArrayLike | None = None, out: ShardedArray | None = None, *, min: ArrayLike | None = None, max: ArrayLike | None = None
    ) -> ShardedArray:
        """`minimum(maximum(a, low), high)`, in which -0 lies below +0."""
    def conj(self) -> ShardedArray:
        """The complex conjugates, in the same layout."""
    def conjugate(self) -> ShardedArray:
        """The complex conjugates, in the same layout."""
    def copy(self, order: str = 'C') -> ShardedArray:
        """A new array with the same values and layout."""
    def cumsum(
        self, axis: int | None = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None
    ) -> ShardedArray:
        """Running sums, each of them exact and rounded once. Along a sharded axis the ranks exchange their totals."""
    def dot(self, b: ArrayLike, out: ShardedArray | None = None) -> ShardedArray:
        """NumPy's `dot`, in which each entry is the exact sum of exact products, rounded once."""
    def fill(self, value: complex) -> None:
        """Sets every element to one number."""
    def flatten(self, order: str = 'C') -> ShardedArray:
        """A copy with one axis."""
    @overload
    def gather(self, root: None = None) -> np.ndarray:
        """The whole array as a new NumPy array, also from a GPU. All ranks call it."""
    @overload
    def gather(self, root: int) -> np.ndarray | None:
        """The whole array as a new NumPy array, also from a GPU. All ranks call it."""
    @property
    def imag(self) -> ShardedArray:
        """A view of the imaginary parts."""
    @imag.setter
    def imag(self, value: ArrayLike) -> None: ...
    def item(self) -> Any:
        """Its only element, as a Python number. All ranks call this."""
    @property
    def mT(self) -> ShardedArray:
        """A view with the last two axes swapped."""
    def max(
        self, axis: AxisLike = None, out: ShardedArray | None = None, keepdims: bool = False, initial: Scalar | None = None, where: ArrayLike = True
    ) -> ShardedArray:
        """The largest elements. One NaN gives NaN, and +0 counts as larger than -0."""
    def mean(
        self, axis: AxisLike = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None, keepdims: bool = False, *, where: ArrayLike = True
    ) -> ShardedArray:
        """The exact mean: the sum is divided before it is rounded, and that happens once."""
    def min(
        self, axis: AxisLike = None, out: ShardedArray | None = None, keepdims: bool = False, initial: Scalar | None = None, where: ArrayLike = True
    ) -> ShardedArray:
        """The smallest elements. One NaN gives NaN, and -0 counts as smaller than +0."""
    def nonzero(self) -> tuple[ShardedArray, ...]:
        """The indices in the whole array of the elements that are not zero, as a sharded array for each axis."""
    def prod(
        self, axis: AxisLike = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None, keepdims: bool = False, initial: Scalar | None = None, where: ArrayLike = True
    ) -> ShardedArray:
        """The exact product, rounded once. Integers wrap as in NumPy, and complex values are refused."""
    def ravel(self, order: str = 'C') -> ShardedArray:
        """The elements along one axis: a view wherever NumPy gives one. Elements may have to change ranks."""
    @property
    def real(self) -> ShardedArray:
        """A view of the real parts."""
    @real.setter
    def real(self, value: ArrayLike) -> None: ...
    def redistribute(self, placements: Placements = None, *, like: ShardedArray | None = None) -> ShardedArray:
        """A copy in another layout. Only the elements that change rank are sent."""
    def reshape(self, *shape: ShapeLike, order: str = 'C', copy: bool | None = None) -> ShardedArray:
        """The same elements in another shape: a view wherever NumPy gives one."""
    def round(self, decimals: int = 0, out: ShardedArray | None = None) -> ShardedArray:
        """Rounds by NumPy's formula, `rint(a * 10**decimals) / 10**decimals`. Complex values are refused."""
    def squeeze(self, axis: AxisLike = None) -> ShardedArray:
        """A view without axes of length 1. Nothing is sent, unless no axis is left and every rank needs the element."""
    def std(
        self, axis: AxisLike = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None, ddof: float = 0, keepdims: bool = False, *, where: ArrayLike = True, mean: ArrayLike | None = None, correction: float | None = None
    ) -> ShardedArray:
        """The square root of the variance, which comes from an exact sum."""
    def sum(
        self, axis: AxisLike = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None, keepdims: bool = False, initial: Scalar | None = None, where: ArrayLike = True
    ) -> ShardedArray:
        """The exact sum, rounded once. Over a sharded axis the result is `Partial` until it is used."""
    def swapaxes(self, axis1: int, axis2: int) -> ShardedArray:
        """A view with two axes exchanged. Nothing is sent."""
    def take(
        self, indices: ArrayLike, axis: int | None = None, out: ShardedArray | None = None, mode: str = 'raise'
    ) -> ShardedArray:
        """`np.take`, also for a plain table that every rank has and sharded indices."""
    def to_device(self, device: str) -> ShardedArray:
        """The same values and layout on another device, or this very array if it is there already."""
    def transpose(self, *axes: int | Sequence[int] | None) -> ShardedArray:
        """A view with the axes in this order, by default reversed."""
    def var(
        self, axis: AxisLike = None, dtype: DTypeLike | None = None, out: ShardedArray | None = None, ddof: float = 0, keepdims: bool = False, *, where: ArrayLike = True, mean: ArrayLike | None = None, correction: float | None = None
    ) -> ShardedArray:
        """The exact sum of `(a - mean)**2`, each rounded as in NumPy, divided by `n - ddof` and rounded once."""
