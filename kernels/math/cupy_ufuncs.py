"""CuPy's ufuncs, with NumPy's casts and with float32 subnormals."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ..backend.devices import Array, Scalar, backend_for, module_of
from ..backend.formats import INT32, SINGLE, format_of
from ..compiler.generating import generated
from ..compiler.intrinsics import Intrinsic
from ..loops.casts import as_loop_operand, cast
from ..loops.map_loop import ScalarFunction
from .calls import BlockFunction, Loop, Outs, Results, as_block_function, delivered


@cache
def cupy_routine(name: str, loop: str) -> ScalarFunction:
    """CuPy's code for one element, in a loop such as `"ff->f"`."""
    inputs, outputs = loop.split("->")
    parameters = ", ".join("ab"[: len(inputs)])
    routines = {f"routine{output}": Intrinsic(f"{name} {loop} {output}") for output in range(len(outputs))}
    results = ", ".join(f"{routine}({parameters})" for routine in routines)
    return generated(f"def call({parameters}):\n    return {results}\n", **routines)


def _run_cupy(ufunc: np.ufunc, loop: Sequence[np.dtype], *operands: Array | Scalar, out: Outs = None) -> Results:
    """Casts here, since CuPy's own promotion and casts are not always NumPy's."""
    if (
        not out
        and ufunc.nout == 1
        and all([getattr(each, "dtype", None) is dtype for each, dtype in zip(operands, loop)])
    ):
        result = ufunc(*operands)
        return result if result.dtype == loop[-1] else cast(result, loop[-1])
    inputs = [
        # A comparison may hold a Python integer that its dtype cannot.
        operand if type(operand) is int and dtype.kind in "iu" else as_loop_operand(operand, dtype, ())
        for operand, dtype in zip(operands, loop)
    ]
    if out and len(out) == 1 and out[0] is not None and out[0].dtype == loop[-1]:
        return ufunc(*inputs, out[0])
    computed = ufunc(*inputs)
    results = [
        result if result.dtype == dtype else cast(result, dtype)
        for result, dtype in zip(computed if ufunc.nout > 1 else [computed], loop[ufunc.nin :])
    ]
    return delivered(results, out)


def _with_short_exponent(ldexp: BlockFunction, x: Array | Scalar, exponent: Array, out: Outs = None) -> Results:
    """CuPy would drop an exponent's high bits."""
    return ldexp(x, module_of(exponent).clip(exponent, -(1 << 20), 1 << 20), out=out)


def cupy_function(name: str, loop: Loop, inputs: int) -> BlockFunction:
    xp = backend_for("cuda").xp
    if not isinstance(getattr(xp, name, None), xp.ufunc):
        raise TypeError(
            f'{name} is not supported on a GPU, since CuPy has no such ufunc: call it on `x.to_device("cpu")`'
        )
    if name.startswith("logical_") and loop[0].kind == "c":
        return partial(_run_cupy, getattr(xp, name), (np.dtype(bool),) * len(loop))
    if name == "ldexp" and loop[1].itemsize == 8:
        return partial(_with_short_exponent, cupy_function(name, (loop[0], INT32, loop[2]), inputs))
    if loop[0].kind not in "fc" or format_of(loop[0]) is not SINGLE:
        return partial(_run_cupy, getattr(xp, name), loop)
    # CuPy's own kernels flush float32 subnormals, so its code for the element is compiled again.
    codes = "".join(dtype.char for dtype in loop)
    return as_block_function(cupy_routine(name, f"{codes[:inputs]}->{codes[inputs:]}"), loop, xp)
