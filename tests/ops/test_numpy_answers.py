"""Corners in which the installed NumPy is the oracle: values, dtypes and the types of errors."""

import numpy as np
import pytest
from layouts import RANK_COUNTS, on_mesh
from oracles import assert_same_bits

import spmd

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore")]

# Three ranks leave one without elements.
RANKS = 3 if 3 in RANK_COUNTS else RANK_COUNTS[0]
ERRORS = (OverflowError, IndexError, TypeError, ValueError, ZeroDivisionError)
NUMBERS = ["True", "2", "-1", "300", "2**63", "2**70", "1.5", "nan", "1j", "np.int64(300)", "np.float64(nan)"]
LISTS = ["[1, 300]", "[nan, 1]", "[1j, 1]", "[-1, 1]", "[2**53 + 1, 1.0]", "(1.5, 2)", "range(299, 301)", "[2**70, 1]"]


def outcome(code, x, module):
    """The value of the last of the statements, or the type of the error."""
    *statements, last = code.split("; ")
    scope = {"np": np, "nan": np.nan, "inf": np.inf, "x": x, "module": module}
    try:
        with np.errstate(all="ignore"):
            exec("\n".join(statements), scope)
            return eval(last, scope)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))


def assert_as_numpy(codes, dtypes, shapes=((2,),)):
    arrays = [
        (np.arange(np.prod(shape)) % 5).astype(dtype).reshape(shape) for dtype in dtypes.split() for shape in shapes
    ]
    cases = [(code, array, outcome(code, array.copy(), np)) for code in codes for array in arrays]

    def on_rank(mesh):
        for code, array, expected in cases:
            x = spmd.distribute(array, mesh)
            got = outcome(code, x, spmd)
            try:
                if isinstance(expected, type):
                    assert got is expected
                    assert_same_bits(x.gather(), array)
                else:
                    assert not isinstance(got, type)
                    assert_same_bits(got.gather(), expected)
            except AssertionError as error:
                error.add_note(f"{code} for {array!r}: NumPy gives {expected!r}")
                raise

    on_mesh(RANKS, on_rank)


@pytest.mark.parametrize("key", [":2", "...", "::-1", "[1, 0]", "x == x", "True"])
def test_assigned_lists_are_converted_number_by_number(key):
    assert_as_numpy([f"x[{key}] = {value}; x" for value in LISTS], "bool uint8 int64 float32")


@pytest.mark.parametrize("key", [":", "0", ":0", "[1]", "x == 1"])
def test_assigned_numbers(key):
    assert_as_numpy([f"x[{key}] = {value}; x" for value in NUMBERS], "bool int8 uint8 int64 float32")


def test_assigned_values_with_too_many_axes():
    keys = ["x == x", "x != x", "0", ":", "..."]
    values = ["[[7]]", "np.array([[7]])", "np.ones((1, 1, 1))", "np.ones((2, 3))"]
    codes = [f"x[{key}] = {value}; x" for key in keys for value in values]
    assert_as_numpy([*codes, "np.copyto(x, np.ones((1, 1, 1), int)); x"], "int64", [(2,), (2, 3)])


@pytest.mark.parametrize(
    "code",
    [
        "np.where(x == 1, x, {})",
        "np.concatenate([x, {}], None)",
        "np.pad(x, 1, constant_values={})",
        "np.copyto(x, {}); x",
        "np.copyto(x, {}, 'no'); x",
    ],
)
def test_numbers_beside_arrays(code):
    numbers = [number for number in NUMBERS if number != "2**70"]
    assert_as_numpy([code.format(number) for number in numbers], "bool int8 uint64 float16")


def test_dtypes_of_operators_and_methods():
    codes = ["x ** 2", "x ** -1", "x.conj()", "x.round()", "x.round(1)", "x.round(-1)", "np.clip(2, x, x)"]
    codes += ["np.clip(x, 0, np.int8(1))", "np.clip(x, 0.5, np.float32(2))"]
    assert_as_numpy(codes, "bool int8 float32", [(2,), (), (0, 2)])


def test_rounding_to_many_decimals():
    assert_as_numpy([f"np.round(x / 7e{digits - 3}, {digits})" for digits in (23, 25, 100, 400)], "float64", [(5,)])


def test_setting_parts():
    assert_as_numpy(["x.real = 3; x", "x.imag = [4, 5]; x", "x.real += 1; x"], "float64 complex128")


def test_out_is_not_cast_unsafely():
    calls = ["np.concatenate([x[:1], x[1:]], out={})", "np.matmul(x, x, out={})", "np.outer(x[0], x[1], out={})"]
    assert_as_numpy([call.format("x.astype(np.int8)") for call in calls], "int64 float64", [(2, 2)])


def test_initial_is_one_number():
    calls = [f"np.{name}(x, initial={value})" for name in ("sum", "max") for value in ("[1]", "300", "nan")]
    assert_as_numpy(calls, "int8 float64")


@pytest.mark.parametrize("name", ["var", "std", "nanvar"])
def test_variances_with_no_freedom_left(name):
    options = ["ddof=2", "ddof=3", "ddof=2.5", "ddof=1.5", "0, ddof=2", "ddof=2, where=x < 2", "ddof=1, where=x < 2"]
    codes = [f"np.{name}({array}, {option})" for option in options for array in ("x", "x * 0")]
    assert_as_numpy(codes, "int64 float64", [(2,), (1, 2)])


def test_empty_masks_and_other_odd_keys():
    keys = ["np.zeros(0, bool)", "np.zeros((2, 0), bool)", "np.zeros((0, 4), bool)", "..., np.zeros(0, bool)"]
    keys += ["np.zeros(1, bool)", "[], 7", "'a'"]
    codes = [code.format(key) for key in keys for code in ("x[{}]", "x[{}] = 7; x")]
    assert_as_numpy(codes, "int64", [(2,), (2, 3), (0, 2)])


def test_integers_added_and_subtracted_at_indices():
    values = ["2", "-1", "300", "np.array([3, 200], np.uint8)", "np.array([-128, 1], np.int8)", "[True, False]"]
    codes = [f"np.{name}.at(x, [0, 0], {value}); x" for name in ("add", "subtract") for value in values]
    assert_as_numpy(codes, "uint8 int64 float64")


def test_arange():
    ends = ["0", "-2", "2.5", "250", "np.uint8(250)", "np.uint8(3)", "np.float32(0.1)"]
    steps = ["1", "-50", "0", "0.7", "np.int8(-3)", "inf", "nan", "None"]
    codes = [f"module.arange({start}, {stop}, {step})" for start in ends for stop in ends for step in steps]
    codes += ["module.arange(3, dtype=bool)", "module.arange(2, dtype=bool)", "module.arange(-2, -3, dtype=np.uint8)"]
    assert_as_numpy(codes, "bool")


@pytest.mark.parametrize("name", ["isnan", "isinf", "isfinite", "signbit", "negative"])
def test_a_strided_out(name):
    """NumPy's own answer is wrong here, so the oracle is its call without `out`."""
    ufunc, array = getattr(np, name), np.resize([1, np.nan, -np.inf, -2, 3], (300, 8))
    expected = ufunc(array)
    expected[:, 1:] = 0

    def on_rank(mesh):
        x, out = spmd.distribute(array, mesh), spmd.zeros(array.shape, expected.dtype, mesh=mesh)
        ufunc(x[:, :1], out=out[:, :1])
        assert_same_bits(out.gather(), expected)
        column = x[:, :1]
        np.negative(column, out=column)
        assert_same_bits(column.gather(), -array[:, :1])

    on_mesh(RANKS, on_rank)


MASKED = np.ma.array([1.0, 99.0], mask=[False, True])


@pytest.mark.parametrize(
    "code",
    [
        "(x * m).sum()",
        "m * x",
        "x += m",
        "x @ m",
        "x + [m, m]",
        "x + np.ma.masked",
        "x[:] = m",
        "x[[0, 1]] = m",
        "x[0] = np.ma.masked",
        "x[m > 0]",
        "np.where(x > 0, x, m)",
        "np.concatenate([x, m])",
        "np.average(x, weights=m)",
        "np.add.at(x, [0, 1], m)",
        "np.quantile(x, m / 100)",
        "np.histogram(x, m)",
        "np.pad(x, 1, constant_values=m)",
        "np.sum(x, initial=m[1])",
        "np.full_like(x, m)",
        "spmd.local_map(np.add, x, m)",
        "spmd.random.Generator(0).normal(m, like=x)",
    ],
)
def test_masked_cells_are_refused(code):
    def on_rank(mesh):
        x = spmd.ones(2, mesh=mesh)
        with pytest.raises(ValueError, match=r"masked cells.*m\.filled"):
            exec(code, {"np": np, "spmd": spmd, "x": x, "m": MASKED})
        assert x.gather().tolist() == [1, 1]

    on_mesh(RANKS, on_rank)


@pytest.mark.parametrize("name", ["allsum", "allreduce", "reduce_scatter", "allgather", "alltoall", "broadcast"])
def test_masked_cells_on_one_rank_are_refused_on_all(name):
    def on_rank(mesh):
        with pytest.raises(ValueError, match="masked cells"):
            getattr(spmd.Communicator(), name)(MASKED if mesh.rank == 0 else np.ones(2))

    on_mesh(RANKS, on_rank)


def test_masked_weights_and_outputs_are_refused():
    def on_rank(mesh):
        comm = spmd.Communicator()
        for call in (lambda: comm.bincount([0, 1], MASKED, 2), lambda: comm.allreduce(np.ones(2), out=MASKED)):
            with pytest.raises(ValueError, match="masked cells"):
                call()

    on_mesh(RANKS, on_rank)


def test_the_ways_to_pass_masked_cells():
    def on_rank(mesh):
        x = spmd.full(2, 3.0, mesh=mesh)
        assert float(np.nansum(x * MASKED.filled(np.nan))) == float((x * MASKED.filled(0)).sum()) == 3
        assert_same_bits(spmd.distribute(MASKED, mesh).gather(), np.array([1, np.nan]))

    on_mesh(RANKS, on_rank)


class WithUnit(np.ndarray):
    def __array_ufunc__(self, *arguments, **options):
        return NotImplemented


@pytest.mark.parametrize("kind", [np.matrix, WithUnit])
def test_subclasses_with_their_own_arithmetic_are_refused(kind):
    def on_rank(mesh):
        x, other = spmd.ones((2, 2), mesh=mesh), np.eye(2).view(kind)
        for call in (lambda: x * other, lambda: spmd.Communicator().allreduce(other)):
            with pytest.raises(TypeError, match=r"np\.asarray"):
                call()
        # NumPy's assignment takes the bare values too.
        x[:] = other
        assert_same_bits(x.gather(), np.eye(2))

    on_mesh(RANKS, on_rank)


@pytest.mark.real_ranks
def test_a_negative_integer_power_raises_on_all_ranks_before_any_write():
    def on_rank(mesh):
        x, exponents = spmd.full(6, 2, mesh=mesh), spmd.arange(-1, 5, mesh=mesh)
        for exponent in (exponents, -1, np.int8(-1)):
            with pytest.raises(ValueError, match="negative integer powers"):
                np.power(x, exponent, out=x)
        assert np.power(x, exponents, out=x, where=exponents >= 0).gather().tolist() == [2, 1, 2, 4, 8, 16]

    on_mesh(RANK_COUNTS[-1], on_rank)


def test_no_element_equals_none():
    x = spmd.ones((2, 3))
    for other in (None, "text"):
        assert_same_bits((x == other).gather(), np.ones((2, 3)) == other)
        assert_same_bits((other != x).gather(), other != np.ones((2, 3)))
