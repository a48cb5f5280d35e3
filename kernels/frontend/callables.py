"""What a kernel can call besides plain functions, NumPy's and `math`'s."""

from __future__ import annotations

from types import FunctionType


def global_index() -> int:
    """Inside a kernel, the element's position in the whole result, in C order.

    It takes no parameters, and is the same on any ranks and layout. That makes it the index for `uniform_at` and its
    relatives.

    Returns
    -------
    int
        From 0 to the result's size, less one.

    Raises
    ------
    TypeError
        If it is called outside a function under `spmd.kernel`.

    Examples
    --------
    A kernel's source must be in a file or a notebook.

    >>> @spmd.kernel
    ... def numbered(x):
    ...     return x + spmd.global_index()
    >>> numbered(spmd.zeros((2, 3))).gather()
    array([[0., 1., 2.],
           [3., 4., 5.]])
    """
    raise TypeError("global_index() can be called only inside a function under `@spmd.kernel`")


class WrappedFunction:
    """The base of `Translator`, and so of what `@spmd.kernel` gives. Another kernel calls its `function`."""

    function: FunctionType
