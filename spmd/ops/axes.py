"""Views that rearrange an array's axes, or take a part of its complex numbers. No element changes its rank."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter, itemgetter, methodcaller

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ..core.array import ShardedArray
from ..core.forms import Form
from ..core.operands import form_of
from ..core.types import ArrayLike, AxisLike
from ..engine.maps import Local, Map
from ..engine.plans import Site, apply
from ..engine.specs import IMPLEMENTATIONS, array_method, operation
from ..engine.steps import Moving, Reshaping
from ..engine.views import View, Viewing, view_without_reading
from ..kernels.backend.devices import Array, as_complex, as_real
from ..kernels.backend.shapes import Axes
from ..rules.reshaping import squeezed

# These read no values, so they are no operations.
IMPLEMENTATIONS[np.shape] = lambda a: a.shape
IMPLEMENTATIONS[np.ndim] = lambda a: a.ndim
IMPLEMENTATIONS[np.size] = lambda a, axis=None: int(np.size(form_of(a).ghost, axis))
IMPLEMENTATIONS[np.iscomplexobj] = lambda x: x.dtype.kind == "c"
IMPLEMENTATIONS[np.isrealobj] = lambda x: x.dtype.kind != "c"
IMPLEMENTATIONS[np.result_type] = lambda *given: np.result_type(
    *(each.dtype if type(each) is ShardedArray else each for each in given)
)


def _transposing(form: Form, order: Axes | None) -> Viewing:
    order = tuple(reversed(range(form.ndim))) if order is None else order
    return Viewing(form.ghost.transpose(order), form.layout.with_axes(order), methodcaller("transpose", order))


_TRANSPOSE = View("transpose", _transposing, rule="ab->ba", keeps_scalars=True)


@operation(np.transpose, runs=_TRANSPOSE)
def transpose(a: ShardedArray, axes: Sequence[int] | None = None) -> ShardedArray:
    """A view with the axes in another order. The placements follow their axes, so nothing is sent.

    Parameters
    ----------
    a, axes
        As in `numpy.transpose`.

    Examples
    --------
    >>> spmd.print(np.transpose(spmd.distribute(np.arange(6.0).reshape(2, 3))))
    [[0. 3.]
     [1. 4.]
     [2. 5.]]
    """
    order = None if axes is None else normalize_axis_tuple(axes, a.ndim)
    if order is not None and len(order) != a.ndim:
        raise ValueError(f"axes {axes} don't match a {a.ndim}-D array: name each axis once")
    return view_without_reading(_TRANSPOSE, (order,), a)


@array_method("transpose")
def _transpose(self: ShardedArray, *axes: int | Sequence[int] | None) -> ShardedArray:
    """A view with the axes in this order, by default reversed.

    Parameters
    ----------
    *axes
        The old axis for each new one, as separate arguments or as one sequence.

    Examples
    --------
    >>> spmd.print(spmd.distribute(np.arange(6.0).reshape(2, 3)).transpose(1, 0))
    [[0. 3.]
     [1. 4.]
     [2. 5.]]
    """
    if len(axes) == 1 and not isinstance(axes[0], int | np.integer):
        return transpose(self, axes[0])
    return transpose(self, axes or None)  # type: ignore[arg-type]


@operation(np.swapaxes, runs=_TRANSPOSE, method="swapaxes")
def swapaxes(a: ShardedArray, axis1: int, axis2: int) -> ShardedArray:
    """A view with two axes exchanged. Nothing is sent.

    Parameters
    ----------
    a, axis1, axis2
        As in `numpy.swapaxes`.

    Examples
    --------
    >>> x = spmd.distribute(np.arange(6.0).reshape(3, 2, 1))
    >>> spmd.print(np.swapaxes(x, 0, 2))
    [[[0. 2. 4.]
      [1. 3. 5.]]]
    """
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return view_without_reading(_TRANSPOSE, (tuple(order),), a)


@operation(np.moveaxis, runs=_TRANSPOSE)
def moveaxis(a: ShardedArray, source: int | Sequence[int], destination: int | Sequence[int]) -> ShardedArray:
    """A view with some axes in new places. Nothing is sent.

    Parameters
    ----------
    a, source, destination
        As in `numpy.moveaxis`.

    Examples
    --------
    >>> x = spmd.distribute(np.arange(6.0).reshape(2, 3, 1))
    >>> spmd.print(np.moveaxis(x, -1, 0))
    [[[0. 1. 2.]
      [3. 4. 5.]]]
    """
    # The lengths of an empty array carry the axis numbers through NumPy's own checks.
    return transpose(a, np.moveaxis(np.broadcast_to(0, range(a.ndim)), source, destination).shape)


@operation(np.matrix_transpose, np.linalg.matrix_transpose, runs=_TRANSPOSE)
def matrix_transpose(x: ShardedArray) -> ShardedArray:
    """A view with the last two axes exchanged. Nothing is sent.

    Parameters
    ----------
    x
        As in `numpy.matrix_transpose`.

    Examples
    --------
    >>> spmd.print(np.matrix_transpose(spmd.distribute(np.arange(6.0).reshape(2, 3))))
    [[0. 3.]
     [1. 4.]
     [2. 5.]]
    """
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least two axes, not {x.ndim}")
    return swapaxes(x, -1, -2)


def _taking_part(form: Form, name: str) -> Viewing:
    # The imaginary part of real numbers is a read-only array of zeros.
    is_zeros = name == "imag" and form.dtype.kind != "c"
    ghost = np.broadcast_to(form.ghost, form.shape, subok=True) if is_zeros else getattr(form.ghost, name)
    return Viewing(ghost, form.layout, attrgetter(name))


_PART = View("part", _taking_part, rule="elementwise", keeps_scalars=True)


@operation(np.real, runs=_PART)
def real(val: ShardedArray) -> ShardedArray:
    """A view of the real parts, in the same layout.

    Parameters
    ----------
    val
        As in `numpy.real`.

    Examples
    --------
    >>> spmd.print(np.real(spmd.distribute([1 + 2j, 3 - 4j, 5j])))
    [1. 3. 0.]
    """
    return view_without_reading(_PART, ("real",), val)


@operation(np.imag, runs=_PART)
def imag(val: ShardedArray) -> ShardedArray:
    """A view of the imaginary parts, in the same layout. Those of a real array are read-only zeros.

    Parameters
    ----------
    val
        As in `numpy.imag`.

    Examples
    --------
    >>> spmd.print(np.imag(spmd.distribute([1 + 2j, 3 - 4j, 5j])))
    [ 2. -4.  5.]
    """
    return view_without_reading(_PART, ("imag",), val)


def _set_real(self: ShardedArray, value: ArrayLike) -> None:
    self.real[...] = value


def _set_imag(self: ShardedArray, value: ArrayLike) -> None:
    if self.dtype.kind != "c":
        raise TypeError("array does not have imaginary part to set")
    self.imag[...] = value


_PROPERTIES = {
    "T": property(transpose, doc="A view with the axes reversed."),
    "mT": property(matrix_transpose, doc="A view with the last two axes swapped."),
    "real": property(real, _set_real, doc="A view of the real parts."),
    "imag": property(imag, _set_imag, doc="A view of the imaginary parts."),
}
for _name, _property in _PROPERTIES.items():
    setattr(ShardedArray, _name, _property)


def _expanding(form: Form, axes: Axes) -> Viewing:
    ndim = form.ndim + len(axes)
    axes, old = normalize_axis_tuple(axes, ndim), iter(range(ndim))
    sources = [None if axis in axes else next(old) for axis in range(ndim)]
    key = (*(None if axis is None else slice(None) for axis in sources), ...)
    return Viewing(form.ghost[key], form.layout.with_axes(sources), itemgetter(key))


_EXPAND = View("expand_dims", _expanding, rule="ab->a1b")


@operation(np.expand_dims, runs=_EXPAND)
def expand_dims(a: ShardedArray, axis: int | Sequence[int]) -> ShardedArray:
    """A view with new axes of length 1, which are not sharded. Nothing is sent.

    Parameters
    ----------
    a, axis
        As in `numpy.expand_dims`.

    Examples
    --------
    >>> spmd.print(np.expand_dims(spmd.distribute([3.0, 1.0, 4.0, 1.0, 5.0]), 0))
    [[3. 1. 4. 1. 5.]]
    """
    return apply(_EXPAND, (tuple(axis) if isinstance(axis, tuple | list) else (axis,),), a)


def with_ndim(a: ShardedArray, ndim: int) -> ShardedArray:
    """With leading axes of length 1, as broadcasting adds them."""
    return expand_dims(a, tuple(range(ndim - a.ndim))) if a.ndim < ndim else a


def _squeezing(form: Form, axis: AxisLike) -> Viewing:
    ghost, layout = form.ghost.squeeze(axis), form.layout
    units = tuple(index for index, length in enumerate(form.shape) if length == 1)
    axes = units if axis is None or not form.ndim else normalize_axis_tuple(axis, form.ndim)
    if axes and not ghost.ndim:
        # There is no axis left on which one rank alone could hold the element.
        whole, output = layout.unsharded(axes), layout.with_axes([])
        return Viewing(ghost, output, itemgetter(...), [Moving(form, layout, whole), Reshaping(form, whole, output)])
    output = squeezed(layout, axes)
    if 0 in form.block_shape:
        return Viewing(ghost, output, methodcaller("reshape", output.block_shape(form.rank)))
    return Viewing(ghost, output, methodcaller("squeeze", axes))


_SQUEEZE = View("squeeze", _squeezing, rule="a1b->ab", keeps_scalars=True)


@operation(np.squeeze, runs=_SQUEEZE, method="squeeze")
def squeeze(a: ShardedArray, axis: AxisLike = None) -> ShardedArray:
    """A view without axes of length 1. Nothing is sent, unless no axis is left and every rank needs the element.

    Parameters
    ----------
    a, axis
        As in `numpy.squeeze`.

    Examples
    --------
    >>> spmd.print(np.squeeze(spmd.distribute([[1.0], [2.0], [3.0]])))
    [1. 2. 3.]
    """
    if isinstance(axis, list):
        raise TypeError("axis must be an integer or a tuple of them, not list")
    return apply(_SQUEEZE, (axis,), a)


def _splitting(site: Site) -> Local:
    ndim = len(site.output.shape)
    layout = site.output.with_axes([*range(ndim), None]).with_cuts({ndim: (0, 2)})
    return Local(as_real, [np.finfo(site.dtypes[0]).dtype], layout=layout)


def _joining(site: Site) -> Local:
    def join(*parts: Array) -> Array:
        return as_complex(site.backend.xp.stack(parts, -1))

    return Local(join, [np.promote_types(site.dtypes[0], np.complex64)])


_SPLIT, _JOIN = Map("parts", _splitting, guarantee="device"), Map("complex", _joining, guarantee="device")


def parts_of(a: ShardedArray) -> ShardedArray:
    """To be read only: a complex array with a last axis for its real and imaginary parts."""
    return apply(_SPLIT, (), a)


def from_parts(real: ShardedArray, imag: ShardedArray) -> ShardedArray:
    return apply(_JOIN, (), real, imag)
