"""Settings of the processor under which its arithmetic is not that of IEEE 754."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager

# From its bits, since a literal would be read in the very mode that it tests.
(_LEAST_SUBNORMAL,) = struct.unpack("<d", (1).to_bytes(8, "little"))
_QUARTER_ULP, _THREE_QUARTERS_ULP = 2.0**-54, 3 * 2.0**-54
#: `FE_DFL_ENV` in the C libraries of Linux, and more bytes than their `fenv_t` has.
_DEFAULT_ENVIRONMENT, _ENVIRONMENT_BYTES = ctypes.c_void_p(-1), 256


class GuaranteeError(RuntimeError):
    """An operation promises less than the program requires, or cannot keep its promise here.

    Examples
    --------
    >>> try:
    ...     with spmd.require("device"):
    ...         np.tan(spmd.ones(3))
    ... except spmd.GuaranteeError as error:
    ...     print(str(error).partition(", and")[0])
    numpy.tan gives the same bits on any layout, but not on every device
    """


def is_ieee_mode() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest. Libraries built with fast math turn that off."""
    return _LEAST_SUBNORMAL + _LEAST_SUBNORMAL > 0.0 and 1.0 + _THREE_QUARTERS_ULP > 1.0 + _QUARTER_ULP


@contextmanager
def ieee_mode() -> Iterator[None]:
    """Sets that mode for a `with` block. Threads that start meanwhile inherit it."""
    library, users_mode = ctypes.CDLL(None), ctypes.create_string_buffer(_ENVIRONMENT_BYTES)
    library.fegetenv(users_mode)
    library.fesetenv(_DEFAULT_ENVIRONMENT)
    try:
        if not is_ieee_mode():
            raise GuaranteeError("this thread flushes subnormals or does not round to nearest: turn that mode off")
        yield
    finally:
        library.fesetenv(users_mode)
