"""Every operation against NumPy and against itself on other layouts, by the example in its docstring.

An example makes its inputs with `spmd.distribute` or a creating function, and shows its results with `spmd.print`.
Here it runs with stand-ins for `spmd`, which swap the inputs and record the results.
"""

import doctest
import inspect
import linecache
import re
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import layouts, meshes, on_mesh, seeds, shard
from oracles import assert_same_bits, from_parts, host

import spmd
from spmd.collectives.entry import HOOKS, OPERATIONS
from spmd.engine import plans
from spmd.engine.specs import Spec
from spmd.kernels.math.ufuncs import is_same_on_any_device

pytestmark = [pytest.mark.real_ranks, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SPECS = [each for each in OPERATIONS if each.function.__module__.startswith("spmd.ops.")]
UFUNCS = {each.__name__: each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}
DTYPE_CODES = "?bBhHiIlLefdFD"
#: docs/guarantees.md gives these a formula of their own, by the kind of their first operand.
OWN_FORMULAS = {
    "f": {"exp", "log", "expm1", "log1p", "sin", "cos", "tanh", "power"},
    "c": {"multiply", "square", "divide", "absolute"},
}


class Case(NamedTuple):
    spec: Spec
    source: str
    is_same_on_any_device: bool
    #: Whether NumPy's last bits may differ even though nothing is summed.
    has_own_formula: bool = False
    is_from_docstring: bool = True


def doctest_of(spec):
    names = {"np": np, "spmd": spmd}
    return doctest.DocTestParser().get_doctest(inspect.getdoc(spec.function) or "", names, spec.name, None, 0)


def ufunc_operand(code, place):
    """Source for the first operand, a matrix, or for a later one, a row."""
    kind, shape = np.dtype(code).kind, (3,) if place else (2, 3)
    if kind == "f":
        values = "[2.0, 0.5, -1.25]" if place else "[0.25, -1.5, 3.0, 0.75, np.inf, np.nan]"
    elif kind == "c":
        values = "[2 + 1j, 0.5j, -1.25]" if place else "[0.25 + 1j, -1.5j, 3, 1 - 1j, -2 + 0.5j, 0.75]"
    elif kind == "b":
        values = "[1, 0, 1]" if place else "[1, 0, 0, 1, 1, 0]"
    else:
        # NumPy refuses a negative exponent, and its integer reciprocal of 0 depends on the machine.
        values = "[2, 0, 3]" if place else "[1, 4, 5, -3, 2, 7]"
    return f"spmd.distribute(np.array({values}).astype('{code}').reshape({shape}))"


def ufunc_cases(spec):
    """Each loop of each ufunc. Only one loop of a ufunc is not slow: that of float64 or int64 if it has one."""
    for name, ufunc in sorted(UFUNCS.items()):
        loops = {each.partition("->")[0] for each in ufunc.types}
        loops = [each for each in loops if set(each) <= set(DTYPE_CODES)]
        for index, loop in enumerate(sorted(loops, key=lambda each: (each[0] != "d", each[0] != "l", each))):
            operands = ", ".join(ufunc_operand(code, place) for place, code in enumerate(loop))
            first = np.dtype(loop[0])
            is_portable = is_same_on_any_device(ufunc, first)
            has_own_formula = not is_portable or name in OWN_FORMULAS.get(first.kind, ())
            case = Case(spec, f"spmd.print(np.{name}({operands}))\n", is_portable, has_own_formula, False)
            yield pytest.param(case, id=f"{name}-{loop}", marks=[pytest.mark.slow] if index else [])


def cases():
    for spec in SPECS:
        source = "".join(example.source for example in doctest_of(spec).examples)
        yield pytest.param(Case(spec, source, spec.guarantee == "device"), id=spec.name)
        if np.ufunc in spec.stands_for:
            yield from ufunc_cases(spec)


def fresh_like(array, rng):
    """Other values that suit the same example: integers, which may be indices, and NaN and Inf only change places."""
    shuffled = rng.permutation(array.reshape(-1)).reshape(array.shape)
    if array.dtype.kind == "c":
        return from_parts(fresh_like(array.real, rng), fresh_like(array.imag, rng))
    if array.dtype.kind != "f":
        return shuffled
    drawn = rng.normal(size=array.shape) * 2.0 ** rng.integers(-3, 3, array.shape)
    return np.where(np.isfinite(shuffled), drawn, shuffled).astype(array.dtype)


class StandIn:
    """What an example sees as `spmd`. Without a seed, the inputs keep the example's values."""

    def __init__(self, seed):
        self._rng = None if seed is None else np.random.default_rng(seed)
        self.results = []

    def distribute(self, source):
        array = np.array(source)
        return self._placed(array if self._rng is None else fresh_like(array, self._rng))

    def print(self, *values):
        for value in values:
            if isinstance(value, tuple | list):
                self.print(*value)
            else:
                self.results.append(value.gather() if isinstance(value, spmd.ShardedArray) else np.array(host(value)))

    def run(self, source):
        # A kernel needs to find its source.
        filename = f"<example {hash(source)}>"
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        with np.errstate(all="ignore"):
            exec(compile(source, filename, "exec"), {"np": np, "spmd": self})
        return self.results


class OnNumPy(StandIn):
    def _placed(self, array):
        return array

    def __getattr__(self, name):
        return getattr(np, name)


class OnMesh(StandIn):
    """`place(array)` shards each input."""

    def __init__(self, seed, place):
        super().__init__(seed)
        self._placed = place

    def __getattr__(self, name):
        found = getattr(spmd, name)
        is_creating = inspect.isfunction(found) and found.__module__ == spmd.zeros.__module__
        return partial(self._created, found) if is_creating else found

    def _created(self, create, *arguments, **options):
        shape = create(*arguments, **options).shape
        return create(*arguments, **options, like=self._placed(np.zeros(shape)))


def on_one_rank(function):
    return spmd.simulate(function, 1)[0]


def one_ranks_results(source, seed, device):
    """With the shapes of the example's inputs."""
    shapes = []

    def place(array):
        shapes.append(array.shape)
        return spmd.distribute(array, spmd.Mesh(device=device))

    return on_one_rank(lambda: OnMesh(seed, place).run(source)), shapes


def numpys_results(case, seed):
    """None if the example uses a name that NumPy lacks."""
    try:
        return OnNumPy(seed).run(case.source)
    except AttributeError:
        assert not case.spec.stands_for, "the example of a NumPy function must run on NumPy"
        return None


def kinds_of(base):
    return [base, *(kind for each in base.__subclasses__() for kind in kinds_of(each))]


def primitives_of(case, device):
    """Those that run within the example's calls of its operation, which must be there."""
    planned, calls = [], []

    def noting(plan):
        def noted(primitive, *arguments):
            planned.append(primitive)
            return plan(primitive, *arguments)

        return noted

    def hook(call, proceed):
        plans.PLANS.cache_clear()
        planned.clear()
        result = proceed()
        if call.operation is case.spec:
            calls.append(list(planned))
        return result

    with pytest.MonkeyPatch.context() as patch:
        for kind in kinds_of(plans.Primitive):
            if "plan" in vars(kind):
                patch.setattr(kind, "plan", noting(kind.plan))
        HOOKS.append(hook)
        try:
            one_ranks_results(case.source, None, device)
        finally:
            HOOKS.remove(hook)
    assert calls, "the example in the docstring must call the operation"
    return [primitive for call in calls for primitive in call]


def rounds_only_once(primitive):
    """Whether it adds or multiplies many terms, where NumPy rounds after each."""
    return bool(re.search(r"(sum|prod)\(|scan", primitive.shown_rule)) or getattr(primitive, "commute", False)


def assert_close(actual, expected):
    if expected.dtype.kind not in "fc":
        return assert_same_bits(actual, expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    # The inputs are of order 1, and so is what cancels in a sum.
    tolerance = 32 * float(np.finfo(expected.dtype).eps)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_all(check, actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        check(got, wanted)


def check_printed_text(spec):
    report = []
    outcome = on_one_rank(lambda: doctest.DocTestRunner(verbose=False).run(doctest_of(spec), out=report.append))
    assert not outcome.failed, "".join(report)


@pytest.mark.parametrize("case", list(cases()))
def test_an_operation_gives_numpys_answer_with_the_same_bits_anywhere(case, request):
    device, examples = request.config.getoption("--device"), request.config.getoption("--examples")
    if device == "cuda" and "np.spacing(" in case.source:
        with pytest.raises(TypeError, match="CuPy has no such ufunc"):
            one_ranks_results(case.source, None, device)
        return
    primitives = primitives_of(case, device)
    assert case.spec.primitive in [None, *primitives], "the operation must run the primitive that it declares"
    if case.is_from_docstring:
        check_printed_text(case.spec)
    has_numpys_bits = not case.has_own_formula and not any(map(rounds_only_once, primitives))

    def check_values(seed):
        expected = numpys_results(case, seed)
        reference, shapes = one_ranks_results(case.source, seed, "cpu" if case.is_same_on_any_device else device)
        assert reference, "the example must show a result with `spmd.print`"
        if expected is not None:
            assert_all(assert_same_bits if has_numpys_bits else assert_close, reference, expected)
        return reference, shapes

    own_results, shapes = check_values(None)

    # The loops of the ufuncs are many, and all take one path.
    @settings(max_examples=examples if case.is_from_docstring else max(examples // 4, 2))
    @given(st.data(), meshes, st.integers(0, 3), seeds)
    def check_anywhere(data, mesh_shape, strides, seed):
        try:
            reference, _ = check_values(seed)
        except ValueError:
            # These values do not suit the example, and NumPy must say so too.
            with pytest.raises(ValueError):
                OnNumPy(seed).run(case.source)
            reference, seed = own_results, None
        drawn = [data.draw(layouts(shape, mesh_shape)) for shape in shapes]

        def on_rank(mesh):
            unused = iter(drawn)
            return OnMesh(seed, lambda array: shard(array, mesh, next(unused), strides)).run(case.source)

        for results in on_mesh(mesh_shape, on_rank):
            assert_all(assert_same_bits, results, reference)

    check_anywhere()
