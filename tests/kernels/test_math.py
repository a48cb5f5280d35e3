import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import ROOT
from layouts import check_anywhere, seeds, shapes
from oracles import KINDS, assert_same_bits, values

import spmd

mpmath = pytest.importorskip("mpmath")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UNARY = ["exp", "log", "expm1", "log1p", "sin", "cos", "tanh"]
precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def ours(name, *arrays):
    return getattr(np, name)(*map(spmd.distribute, arrays)).gather()


def worst_error(name, *arrays):
    """In units of the last place, over the results that are finite and real."""
    info, worst = np.finfo(arrays[0].dtype), 0.0
    with mpmath.workprec(1300 if name in ("sin", "cos") else 120):
        for got, *arguments in zip(ours(name, *arrays).tolist(), *(array.tolist() for array in arrays)):
            exact = getattr(mpmath, name)(*map(mpmath.mpf, arguments))
            if abs(exact) <= float(info.max):
                unit = mpmath.ldexp(1, max(mpmath.frexp(exact)[1] - 1, info.minexp) - info.nmant)
                worst = max(float(abs(got - exact) / unit), worst) if np.isfinite(got) else np.inf
    return worst


def arguments_for(name, dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    edge = np.log(float(info.max))
    wide, near = values(0, count, dtype, "wide"), rng.normal(size=count) * 2.0 ** rng.integers(-60, 2, count)
    parts = [wide, values(0, count // 8, dtype, "tiny"), near, rng.uniform(-2, 2, count)]
    if name in ("exp", "expm1", "tanh"):
        parts = [
            np.clip(part, -2 * edge, 2 * edge)
            for part in (*parts, rng.uniform(-1.06, 1, count) * edge, rng.uniform(-40, 40, count))
        ]
    elif name in ("sin", "cos"):
        # The last is the double that is closest to a multiple of pi / 2.
        turns = rng.integers(1, 2 ** rng.integers(1, 40, count)) * (np.pi / 2)
        parts += [turns, rng.uniform(-1e9, 1e9, count), [min(6381956970095103 * 2.0**797, float(info.max))]]
    else:
        parts += [1 + near, near - 1]
    drawn = np.concatenate(parts).astype(dtype)
    return drawn[drawn > {"log": 0, "log1p": -1}.get(name, -np.inf)]


@precisions
@pytest.mark.parametrize("name", UNARY)
def test_within_one_unit_in_the_last_place(name, dtype, request):
    assert worst_error(name, arguments_for(name, dtype, 10 * request.config.getoption("--examples"))) < 1


@precisions
def test_power_is_within_one_unit(dtype, request):
    rng, count = np.random.default_rng(0), 15 * request.config.getoption("--examples")
    near_one = 1 + rng.normal(size=count) * 2.0 ** rng.integers(-np.finfo(dtype).nmant + 2, -3, count)
    bases = np.concatenate([abs(values(0, count, dtype, "wide")), rng.uniform(0.5, 2, count), near_one]).astype(dtype)
    bases = bases[(bases != 1) & (bases > 0)]
    exponents = rng.uniform(-1.06, 1, len(bases)) * np.log(float(np.finfo(dtype).max)) / np.log(bases.astype(float))
    assert worst_error("power", bases, exponents.astype(dtype)) < 1
    assert worst_error("power", rng.uniform(-9, 9, count).astype(dtype), rng.integers(-9, 9, count).astype(dtype)) < 1
    assert_same_bits(
        ours("power", np.array([2, 3, 10, -2], dtype), np.array([10, 4, 5, -3], dtype)),
        np.array([1024, 81, 1e5, -0.125], dtype),
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_special_values_are_numpys(dtype):
    info = np.finfo(dtype)
    special = np.array([0.0, 1, np.inf, np.nan, info.max, info.smallest_subnormal, 2, 3, 0.5], dtype)
    special = np.concatenate([special, -special])
    for name, arrays in [*((name, [special]) for name in UNARY), ("power", np.meshgrid(special, special))]:
        got, expected = ours(name, *arrays), getattr(np, name)(*arrays)
        is_special = (
            ~np.isfinite(expected)
            | (expected == 0)
            | ~np.isfinite(arrays).all(axis=0)
            | (np.array(arrays) == 0).any(axis=0)
        )
        assert_same_bits(got[is_special], expected[is_special])
        np.testing.assert_allclose(got, expected, rtol=4 * float(info.eps))


@pytest.mark.real_ranks
@given(st.data(), shapes(), seeds, st.sampled_from(KINDS), st.sampled_from([np.float32, np.float64]))
def test_layout_and_overwriting_change_no_bit(data, shape, seed, kind, dtype):
    array = values(seed, shape, dtype, kind)

    def run(x):
        overwritten = x.copy()
        return np.exp(x), np.sin(x), np.log(overwritten, out=overwritten), x**x, np.power(x, 1.7), 2.0**x

    alone = spmd.simulate(lambda: [each.gather() for each in run(spmd.distribute(array, spmd.Mesh(1)))], 1)[0]
    check_anywhere(data, run, alone, array)


def test_the_coefficients_are_those_that_the_script_derives():
    derived = subprocess.run(
        [sys.executable, ROOT / "tools" / "derive_coefficients.py"], capture_output=True, text=True
    )
    assert derived.stdout == (ROOT / "kernels" / "math" / "coefficients.py").read_text()


def test_require_refuses_what_promises_less():
    x = spmd.ones(3)
    with spmd.require("device"):
        assert float(np.exp(x - 1).sum()) == 3
        with pytest.raises(spmd.GuaranteeError, match=r"numpy\.arctan gives the same bits on any layout"):
            np.arctan(x)
    with spmd.require("layout"), pytest.raises(spmd.GuaranteeError, match="per_rank"):
        spmd.random.Generator(0).per_rank()
    with pytest.raises(spmd.GuaranteeError, match="local_map of never_called"):
        spmd.local_map(never_called, x, guarantee="run")
    with spmd.require("run"):
        assert float(spmd.local_map(lambda block: -block, x, guarantee="run").sum()) == -3
    with pytest.raises(ValueError, match="must be"):
        spmd.require("everything")


def never_called(block):
    raise AssertionError
