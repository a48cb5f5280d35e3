"""Every GPU kernel compiles, which needs NVRTC but no GPU."""

from pathlib import Path

import numpy as np
import pytest
from kernel_bodies import random_branching_kernel, random_kernel

from spmd.kernels.backend.formats import format_of, loaded_as
from spmd.kernels.frontend.translation import Translator
from spmd.kernels.linalg import ozaki
from spmd.kernels.loops import gpu_loops, states
from spmd.kernels.loops.casts import conversion
from spmd.kernels.loops.gpu_loops import Reading
from spmd.kernels.loops.map_loop import Counter, map_kernel
from spmd.kernels.math import cupy_ufuncs
from spmd.kernels.math.arithmetic import numpy_arithmetic
from spmd.kernels.math.formulas import FORMULAS, SHORTCUTS, clipped, next_float16
from spmd.kernels.random import discrete, draws, samplers
from spmd.kernels.random.philox import Key
from spmd.kernels.reduce import bin_search, bin_sums, extremes, products, rounding, running_sums, terms
from spmd.kernels.reduce.fingerprint import hash_kernel
from spmd.kernels.reduce.rounding import Division

pytestmark = [pytest.mark.nvrtc, pytest.mark.slow]
F2, F4, F8, C8, C16, BOOL, I8 = map(np.dtype, "efdFD?l")


def sum_kernels():
    for source, result in [(F2, F2), (F4, F4), (F8, F8), (np.dtype("i2"), F8), (np.dtype("u8"), F8)]:
        term = terms.elements(source)
        yield gpu_loops.absorb_kernel(term, Reading())
        if source.itemsize > 2:
            yield gpu_loops.absorb_kernel(term, Reading(16 // source.itemsize, source == F4))
        for division in Division if source == F8 else [Division.SAME]:
            yield gpu_loops.fold_kernel(
                term.fold, rounding.cascade_finish(result, term.fold.planes == 5, division), Reading()
            )
        yield rounding.redo_kernel(term, result)
        yield rounding.round_kernel(result)


def extreme_kernels():
    for dtype in (F4, F8):
        reducer = extremes.Extreme(dtype, (0,), largest=dtype == F4, skips_nan=dtype == F4)
        for fold in (reducer.fold, extremes.first_extreme(dtype, True, dtype == F8)):
            yield gpu_loops.fold_kernel(fold, states.storing(fold), Reading(16 // dtype.itemsize))
            yield states.merge_kernel(fold, states.storing(fold))
        yield states.merge_kernel(reducer.fold, reducer.to_values)
        yield gpu_loops.fold_kernel(reducer.fold, reducer.to_values, Reading())


def term_kernels():
    for dtype, pair in ((F4, C8), (F8, C16)):
        values = [terms.magnitude, terms.unless_nan, terms.squared_deviation_unless_nan]
        listed = [terms.of_floats(value, dtype, 2) for value in values]
        listed += [terms.products(dtype), terms.squares(dtype), terms.products_unless_nan(dtype)]
        listed += [terms.complex_products(pair, True, True)]
        yield from (gpu_loops.absorb_kernel(term, Reading()) for term in listed)
        rough, folded = terms.products(dtype).rough, products.product_fold(dtype)
        yield from (gpu_loops.fold_kernel(fold, states.storing(fold), Reading()) for fold in (rough, folded))
        yield states.merge_kernel(folded, products.product_finish(dtype))
        yield rounding.redo_kernel(terms.products(dtype), dtype)


def composite_kernels():
    for dtype in (F2, F4, F8):
        yield running_sums.scan_kernel(
            F8 if dtype == F4 else loaded_as(dtype), dtype, "tiles" if dtype == F4 else "lines"
        )
    for add, bins in [(bin_sums._add_to_cascade, F8), (bin_sums._add_integer, I8), (bin_sums._adding_to_words(F8), I8)]:
        yield bin_sums.scatter_kernel(add, bins, I8, F4)
    yield bin_search.binning_kernel(F4, F8)
    yield gpu_loops.fold_kernel(ozaki.NORM_FOLD, ozaki.NORM_FINISH, Reading())
    yield map_kernel(ozaki.leading_part, (F8,), (F8, F8))


def elementwise_kernels():
    for code, formulas in FORMULAS.items():
        for name, formula in formulas.items():
            dtype = np.dtype(code)
            result = np.finfo(dtype).dtype if name == "absolute" else dtype
            yield map_kernel(formula, (result,), (dtype,) * getattr(np, name).nin, SHORTCUTS.get(formula))
    for dtype in map(np.dtype, "bLdF"):
        for name, function in numpy_arithmetic(dtype).items():
            yield map_kernel(
                function,
                (BOOL if dtype == C8 else dtype,) * getattr(np, name).nout,
                (dtype, dtype.type)[: getattr(np, name).nin],
            )
    yield map_kernel(clipped, (F4,), (F4, np.float32, F4))
    yield map_kernel(next_float16, (F4,), (F4, np.float32))
    for source, target in [(F4, F8), (F8, F4), (F4, BOOL), (F4, I8), (F8, np.dtype("u8"))]:
        yield map_kernel(conversion(source, target), (target,), (source,))
    yield from (
        map_kernel(extremes.ordering(dtype, True)[0], (format_of(dtype).key_dtype,), (dtype,)) for dtype in (F4, F8)
    )


def user_kernels():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "ops")
        import test_user_functions as users

    calls = [
        (users.arithmetic, [np.ones(1, F4), np.ones(1, F4)]),
        (users.bit_twiddling, [np.ones(1, "I"), np.ones(1, "h")]),
        (users.control_flow, [np.ones(1, I8), np.ones(1, F8)]),
        (users.transcendental.function, [np.ones(1, F4)]),
        (users.noisy.function, [np.ones(1, F8), Key(0, 0, 0, 0, 0)]),
        *(generate(seed)[:2] for generate in (random_kernel, random_branching_kernel) for seed in range(2)),
    ]
    for function, arguments in calls:
        translated, dtypes, _, types = Translator(function).translation_for(arguments)
        kinds = [Key if type(each) is Key else own.dtype for each, own in zip(arguments, types)]
        yield map_kernel(translated, dtypes, (Counter, *kinds), in_fours=True)


def random_kernels():
    listed = [samplers.continuous(name, dtype, dtype == F4) for name in samplers.STANDARD for dtype in (F4, F8)]
    listed += [samplers.BERNOULLI, samplers.DROPOUT_MASK, samplers.dropout(F4), samplers.dropout(F8)]
    yield from map(
        draws.draw_kernel, [*listed, *map(samplers.integers, (I8, BOOL, np.dtype("b")), (True, False, True))]
    )
    yield draws.STRIDED_KERNEL
    yield map_kernel(draws.strided_element, (F4,), (Key, I8))
    for function, kinds in [
        (discrete.poisson, [F8]),
        (discrete.binomial, [np.int64, F8]),
        (discrete.permuted, [np.int64]),
    ]:
        yield map_kernel(function, (I8,), (Key, Counter, *kinds))


def ufunc_kernels():
    import cupy

    for ufunc in {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}:
        if not isinstance(getattr(cupy, ufunc.__name__, None), cupy.ufunc):
            continue
        for loop in ufunc.types:
            if loop[0] == "F" and ufunc.__name__.startswith("logical_"):
                continue  # Their operands are cast to bool first.
            if loop[0] in "fF" and ufunc.__name__ not in FORMULAS[loop[0]]:
                dtypes = tuple(map(np.dtype, loop.replace("->", "")))
                name = ufunc.__name__
                function = numpy_arithmetic(dtypes[0]).get(name) or cupy_ufuncs.cupy_routine(name, loop)
                yield map_kernel(function, dtypes[ufunc.nin :], dtypes[: ufunc.nin])


def other_kernels():
    yield from (hash_kernel(np.dtype(f"u{size}")) for size in (1, 2, 4, 8))


@pytest.mark.parametrize("family", [family for name, family in list(globals().items()) if name.endswith("_kernels")])
@pytest.mark.parametrize("half", [0, 1])
def test_kernels_compile(family, half, tmp_path, monkeypatch):
    from spmd.kernels.compiler import gpu_target

    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path))
    for kernel in list(family())[half::2]:
        name, code = gpu_target.build(kernel, "90")
        assert name.encode() in code, kernel


def test_a_gpu_that_nvrtc_does_not_know(tmp_path, monkeypatch):
    from spmd.kernels.compiler import gpu_target

    monkeypatch.setenv("SPMD_CACHE_DIR", str(tmp_path))
    name, code = gpu_target.build(hash_kernel(np.dtype("u8")), "990")
    assert f".entry {name}".encode() in code
    with pytest.raises(RuntimeError, match="`cuda12` extra"):
        gpu_target.build(hash_kernel(np.dtype("u8")), "35")
