"""Seeded random programs, as lines of Python that run on NumPy arrays and then on sharded ones.

To add a step, write a function under `@step` that calls `p.let` or `p.do`.
"""

import math
import random
from typing import NamedTuple

import numpy as np
import oracles
from layouts import MESHES, on_mesh, shard

import spmd
from spmd import Partial, Replicate, Shard
from spmd.core.operands import form_of
from spmd.rules import Layout

STEPS = []
REAL, ANY = "biuf", "biufc"
# The oracles work in rational arithmetic.
LARGEST = 300


class Line(NamedTuple):
    code: str
    #: A copy of each of NumPy's variables after this line.
    state: dict


class DoesNotApply(Exception):
    """The step found no fitting array, or NumPy refused its line."""


class Program:
    def __init__(self, seed, dtypes, length=25):
        self.seed, self.dtypes, self.rng = seed, dtypes, random.Random(seed)
        self.mesh = self.rng.choice(MESHES)
        self.lines, self.names = [], []
        self.scope = {"np": np, "oracles": oracles, "values": oracles.values, "running_sums": running_sums}
        self.scope["ordered_like"] = ordered_like
        while len(self.lines) < length:
            try:
                self.rng.choice(STEPS)(self)
            except DoesNotApply:
                if len(self.names) < 3:
                    self.new(self.shape())

    def __str__(self):
        listing = "\n".join(f"{number:3}  {line.code}" for number, line in enumerate(self.lines))
        return f"--program-seed {self.seed}, on a mesh of shape {self.mesh}:\n{listing}"

    def __getitem__(self, name):
        return self.scope[name]

    def do(self, code, oracle=None):
        """Adds a statement. NumPy runs `oracle` in its place, if there is one."""
        try:
            with np.errstate(all="ignore"):
                exec(oracle or code, self.scope)
        except (TypeError, ValueError, IndexError, OverflowError):
            raise DoesNotApply from None
        self.lines.append(Line(code, {name: np.array(self[name]) for name in self.names}))

    def let(self, code, oracle=None, is_view=False):
        """Adds a variable, and gives its name."""
        name, oracle = f"v{len(self.names)}", oracle or code
        if not is_view:
            oracle = f"np.array({oracle})"
        self.do(f"{name} = {code}", f"{name} = {oracle}")
        self.names.append(name)
        self.lines[-1].state[name] = np.array(self[name])
        return name

    def one_of(self, *choices):
        return self.rng.choice(choices)

    def shape(self):
        return tuple(self.one_of(0, 1, 2, *range(2, 8), *range(3, 7)) for _ in range(self.one_of(1, 2, 2, 2, 3)))

    def placements(self, ndim):
        return [self.one_of(Replicate(), *map(Shard, range(ndim)), *map(Shard, range(ndim))) for _ in self.mesh]

    def place(self, source, shape):
        """A variable with any placements, cuts and strides."""
        even = Layout(shape, self.mesh, self.placements(len(shape)))
        cuts = [[0, *sorted(self.rng.randint(0, old[-1]) for _ in old[2:]), old[-1]] for old in even.cuts]
        layout = f"Layout({shape}, mesh.shape, {list(even.placements)}, {self.one_of(cuts, cuts, None)})"
        return self.let(f"shard({source}, mesh, {layout}, {self.rng.randrange(4)})", f"np.array({source}, order='C')")

    def new(self, shape, dtype=None):
        dtype, kind = dtype or self.one_of(*self.dtypes), self.one_of("ordinary", self.one_of(*oracles.KINDS))
        return self.place(f"values({self.rng.randrange(1000)}, {shape}, '{dtype}', '{kind}')", shape)

    def pick(self, kinds=ANY, min_ndim=0, fits=lambda array: True):
        """One of the variables, by preference a recent one."""
        found = [
            name
            for name in self.names
            if self[name].dtype.kind in kinds
            and self[name].ndim >= min_ndim
            and self[name].size <= LARGEST
            and fits(self[name])
        ]
        if not found:
            raise DoesNotApply
        return self.rng.choice(found + found[-3:])

    def target(self, kinds=ANY):
        """A variable to write to. A result without axes stands for one of NumPy's scalars, which have no writes."""
        return self.pick(kinds, 1, lambda array: array.flags.writeable)

    def partner(self, shape, dtype):
        """An operand of `dtype` that broadcasts to `shape`: a number, a plain array, or an old or new variable."""
        way = self.rng.randrange(5)
        if way == 0:
            return {"b": "True", "f": "1.5", "c": "1.5"}.get(dtype.kind, "3")
        own = tuple(self.one_of(1, length, length, length) for length in shape[self.one_of(0, 0, 1) :])
        if way == 1:
            return f"values(0, {own}, '{dtype}')"
        try:
            return self.pick(fits=lambda array: array.dtype == dtype and array.shape in (shape, shape[1:], own))
        except DoesNotApply:
            return self.new(own, dtype.name)

    def axis(self, name):
        return self.rng.randrange(self[name].ndim)

    def axes(self, name):
        ndim = self[name].ndim
        return self.one_of(None, tuple(self.rng.sample(range(ndim), self.rng.randint(min(ndim, 1), ndim))))

    def slices(self, name, steps=(1, 1, 2, 3)):
        def one(length):
            step = self.one_of(*steps)
            ends = [self.one_of("", "", 1, self.rng.randint(0, length)), self.one_of("", "", -1)]
            return "{}:{}:{}".format(*(ends if step > 0 else ends[::-1]), step)

        return [one(length) for length in self[name].shape]

    def basic_key(self, name):
        entries = self.slices(name, (1, 1, 2, -1, -2))
        axis = self.axis(name)
        if self[name].shape[axis] and self.one_of(True, False):
            entries[axis] = str(self.rng.randrange(-self[name].shape[axis], self[name].shape[axis]))
        return ", ".join(entries)

    def fancy_key(self, name):
        """Plain or sharded indices along one axis, with repeats; or a mask."""
        axis = self.axis(name)
        length = self[name].shape[axis]
        if not length or self.rng.random() < 0.3:
            return self.new(self[name].shape[: axis + 1], "bool")
        indices = [self.rng.randrange(-length, length) for _ in range(self.rng.randint(1, 7))]
        index = self.place(f"np.array({indices})", (len(indices),)) if self.one_of(True, False) else indices
        return f"{':, ' * axis}{index}"

    def shape_at(self, name, key):
        return np.shape(eval(f"{name}[{key}]", self.scope))

    def run(self):
        try:
            on_mesh(self.mesh, self._on_rank)
        except Exception as error:
            error.add_note(str(self))
            raise

    def _on_rank(self, mesh):
        state, count = {}, 0

        def check(name):
            try:
                oracles.assert_same_bits(scope[name].gather(), state[name])
                assert memory_order(form_of(scope[name]).ghost) == memory_order(self[name])
            except AssertionError as error:
                error.add_note(f"{name} differs after {count} lines")
                raise

        scope = {"np": np, "spmd": spmd, "mesh": mesh, "values": oracles.values, "shard": shard, "check": check}
        scope |= {each.__name__: each for each in (Layout, Partial, Replicate, Shard)}
        for line in self.lines:
            try:
                exec(line.code, scope)
            except Exception as error:
                error.add_note(f"in line {count}")
                raise
            state, count = line.state, count + 1
        # Until here, results that nothing used were still pending.
        for name in state:
            check(name)


def memory_order(array):
    """It decides whether a later reshape is a view."""
    axes = [axis for axis, length in enumerate(np.shape(array)) if length > 1 and np.size(array)]
    return sorted(axes, key=lambda axis: -abs(array.strides[axis]))


def ordered_like(model, values):
    """An oracle's values, laid out as NumPy lays out its own."""
    result = np.empty_like(model, values.dtype)
    result[...] = values
    return result


def step(function):
    STEPS.append(function)
    return function


def running_sums(array, axis):
    sums = array.cumsum(axis)
    for end in range(array.shape[axis]):
        np.moveaxis(sums, axis, 0)[end] = oracles.exact_sum(array.take(range(end + 1), axis), axis)
    return sums


@step
def arithmetic(p):
    a = p.pick("iuf")
    b = p.partner(p[a].shape, p[a].dtype)
    p.let(f" {p.one_of('+', '-', '*', '/', '<', '==')} ".join(p.rng.sample([a, b], 2)))


@step
def mixed_dtypes(p):
    p.let(f"{p.pick(REAL)} {p.one_of('+', '*', '>=')} {p.pick(REAL)}")


@step
def unary(p):
    p.let(f"np.{p.one_of('negative', 'abs', 'sqrt', 'floor', 'square', 'isnan')}({p.pick('if')})")


@step
def difference_of_neighbours(p):
    a = p.pick("iufc", 1)
    others = ":, " * p.axis(a)
    p.let(f"{a}[{others}1:] - {a}[{others}:-1]")


@step
def choose(p):
    a = p.pick()
    p.let(f"np.where({p.partner(p[a].shape, np.dtype(bool))}, {a}, {p.partner(p[a].shape, p[a].dtype)})")


@step
def cast(p):
    a, dtype = p.pick(REAL), np.dtype(p.one_of(*p.dtypes))
    if p[a].dtype.kind == "f" and dtype.kind in "iu":
        # NumPy leaves a value that does not fit to the machine.
        a = f"np.where(({a} >= 0) & ({a} < 100), {a}, 7)"
    p.let(f"{a}.astype('{dtype}')")


@step
def float_sum(p):
    a, is_mean = p.pick("fc"), p.one_of(True, False)
    axes = p.axes(a)
    code = f"{a}.{'mean' if is_mean else 'sum'}({axes})"
    p.let(code, f"ordered_like({a}.sum({axes}), oracles.exact_sum({a}, {axes}, mean={is_mean}))")


@step
def float_extreme(p):
    a, is_max = p.pick("f", fits=np.size), p.one_of(True, False)
    axes = p.axes(a)
    code = f"{a}.{'max' if is_max else 'min'}({axes})"
    p.let(code, f"ordered_like({code}, oracles.extreme({a}, {axes}, {is_max}))")


@step
def integer_reduction(p):
    a = p.pick("biu")
    p.let(f"{a}.{p.one_of('sum', 'prod', 'max', 'min', 'any', 'all')}({p.axes(a)}, keepdims={p.one_of(True, False)})")


@step
def arg_extreme(p):
    a = p.pick(REAL, 1)
    p.let(f"{a}.{p.one_of('argmax', 'argmin')}({p.one_of(None, p.axis(a))})")


@step
def scan(p):
    a = p.pick(ANY, 1)
    axis = p.axis(a)
    p.let(f"{a}.cumsum({axis})", f"running_sums({a}, {axis})" if p[a].dtype.kind in "fc" else None)


@step
def product(p):
    a = p.pick("ifc", fits=lambda array: array.ndim == 2 and array.size < 60)
    b = p.one_of(f"{a}.T", None) or p.new((p[a].shape[1], p.rng.randint(1, 5)), p[a].dtype.name)
    p.let(f"{a} @ {b}", None if p[a].dtype.kind == "i" else f"oracles.exact_matmul({a}, {b})")


@step
def sliced_view(p):
    a = p.pick(ANY, 1)
    p.let(f"{a}[{', '.join(p.slices(a))}]", is_view=True)


@step
def property_view(p):
    a = p.pick()
    p.let(
        f"{a}.{p.one_of('T', 'mT' if p[a].ndim > 1 else 'T', 'real', 'imag' if p[a].dtype.kind == 'c' else 'T')}",
        is_view=True,
    )


@step
def axis_view(p):
    a = p.pick(ANY, 1, lambda array: array.ndim < 4)
    p.let(p.one_of(f"np.expand_dims({a}, {p.axis(a)})", f"np.moveaxis({a}, {p.axis(a)}, {p.axis(a)})"), is_view=True)


@step
def remote_view(p):
    a = p.pick(ANY, 1)
    lengths = tuple(p.rng.sample(p[a].shape, p[a].ndim))
    merged = (math.prod(lengths[:2]), *lengths[2:])
    reshapes = f"{a}.reshape({p.one_of(lengths, merged)})", f"{a}.ravel()"
    code = p.one_of(f"{a}[{p.basic_key(a)}]", *reshapes, f"np.flip({a}, {p.axis(a)})")
    p.let(code + p.one_of("", "", ".copy()"), is_view=True)


@step
def broadcast(p):
    a = p.pick(ANY, 1, lambda array: array.ndim < 3)
    p.let(f"np.broadcast_to({a}[..., :1], {(2, *p[a].shape)})", is_view=True)


@step
def fancy_read(p):
    a = p.pick(ANY, 1)
    p.let(f"{a}[{p.fancy_key(a)}]")


@step
def shift(p):
    a = p.pick(ANY, 1)
    mode = p.one_of("constant", "edge", "wrap", "symmetric")
    p.let(p.one_of(f"np.roll({a}, {p.rng.randint(-9, 9)}, {p.axis(a)})", f"np.pad({a}, (1, 0), '{mode}')"))


@step
def join(p):
    a = p.pick(ANY, 1, lambda array: array.ndim < 4)
    b = p.pick(fits=lambda array: array.shape == p[a].shape)
    p.let(f"np.{p.one_of('concatenate', 'stack')}([{a}, {b}], {p.axis(a)})")


@step
def redistribute(p):
    a = p.pick()
    placements = p.placements(p[a].ndim)
    if p[a].dtype.kind == "f" and p.rng.random() < 0.2:
        placements[0] = Partial("sum")
    p.let(f"{a}.redistribute({placements})", a)


@step
def in_place(p):
    a = p.target("iuf")
    p.do(f"{a} {p.one_of('+=', '-=', '*=')} {p.partner(p[a].shape, p[a].dtype)}")


@step
def unary_into(p):
    a = p.target("bif")
    if p[a].dtype == bool:
        name, b = p.one_of("isnan", "isinf"), p.new(p[a].shape, "float64")
    else:
        name, b = "negative", p.new(p[a].shape, p[a].dtype.name)
    p.do(f"np.{name}({b}, out={a})", f"{a}[...] = np.{name}({b})")


@step
def overlapping_write(p):
    a = p.target("iufc")
    others, (first, second) = ":, " * p.axis(a), p.rng.sample(["1:", ":-1"], 2)
    p.do(f"{a}[{others}{first}] {p.one_of('=', '+=')} {a}[{others}{second}]")


@step
def assign(p):
    a = p.target()
    key = p.one_of(p.basic_key, p.fancy_key)(a)
    value = p.partner(p.shape_at(a, key), p[a].dtype)
    # NumPy's own assignment misses some overlaps.
    p.do(f"{a}[{key}] = {value}", f"{a}[{key}] = np.copy({value})")


@step
def update_by_index(p):
    a = p.target("iufc")
    key = p.one_of(p.basic_key, p.fancy_key)(a)
    p.do(f"{a}[{key}] += {p.partner(p.shape_at(a, key), p[a].dtype)}")


@step
def resolve(p):
    p.do(f"spmd.resolve({p.pick()}, {p.pick()}, {p.pick()})", "pass")


@step
def check(p):
    p.do(f"check('{p.pick()}')", "pass")
