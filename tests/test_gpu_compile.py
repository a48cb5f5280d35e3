"""Every GPU kernel compiles, which needs NVRTC but no GPU."""

import numpy as np
import pytest

from spmd.kernels import draws, elementwise, extremes, gpu_loops, rounding, terms
from spmd.kernels.fingerprint import hash_kernel
from spmd.kernels.formulas import FORMULAS
from spmd.kernels.mapping import map_kernel
from spmd.kernels.rounding import Division

pytestmark = pytest.mark.nvrtc
F2, F4, F8, C8, C16, BOOL = map(np.dtype, "efdFD?")


def sum_kernels():
    for source, result in [(F2, F2), (F4, F4), (F8, F8), (np.dtype("i2"), F8), (np.dtype("u8"), F8)]:
        term = terms.elements(source)
        yield gpu_loops.absorb_kernel(term)
        for division in Division if source == F8 else [Division.SAME]:
            yield gpu_loops.fold_kernel(term.fold, rounding.cascade_finish(result, term.paired, division))
            yield rounding.redo_kernel(term, result, division)
            yield rounding.round_kernel(result, division)


def extreme_kernels():
    for dtype in (F4, F8):
        reducer = extremes.Extreme(dtype, (0,), largest=dtype == F4)
        for fold in (reducer._from_values, reducer._from_keys):
            for finish in (reducer._to_values, reducer._to_keys):
                yield gpu_loops.fold_kernel(fold, finish)


def elementwise_kernels():
    for (kind, name), formula in FORMULAS.items():
        for dtype in (F4, F8) if kind == "f" else (C8, C16):
            yield map_kernel(formula, np.finfo(dtype).dtype if name == "absolute" else dtype, dtype, dtype)
    yield map_kernel(FORMULAS["f", "maximum"], F4, F4, np.float32)
    for source, target in [(F4, F8), (F8, F4), (F4, BOOL)]:
        yield map_kernel(elementwise._conversion(target), target, source, source)


def ufunc_kernels():
    import cupy

    for ufunc in {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}:
        if not isinstance(getattr(cupy, ufunc.__name__, None), cupy.ufunc):
            continue
        for loop in ufunc.types:
            if loop[0] in "fF" and (np.dtype(loop[0]).kind, ufunc.__name__) not in FORMULAS:
                dtypes = tuple(map(np.dtype, loop.replace("->", "")))
                functions = elementwise.block_function(ufunc, dtypes, "cuda", True).args[0]
                for function, result in zip(functions, dtypes[ufunc.nin :]):
                    yield map_kernel(function, result, dtypes[0], dtypes[ufunc.nin - 1])


def other_kernels():
    yield draws.STRIDED_KERNEL
    yield from (draws.uniform_kernel(dtype, scaled) for dtype in (F4, F8) for scaled in (False, True))
    yield from (hash_kernel(np.dtype(f"u{size}")) for size in (1, 2, 4, 8))


@pytest.mark.parametrize("family", [sum_kernels, extreme_kernels, elementwise_kernels, ufunc_kernels, other_kernels])
def test_kernels_compile(family):
    from spmd.kernels.gpu_target import build

    for kernel in family():
        name, code = build(kernel, "90")
        assert name.encode() in code, kernel
