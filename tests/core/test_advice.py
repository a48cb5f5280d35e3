"""The code that an error advises is run, on layouts that cut the axis in question."""

import operator
import re

import numpy as np
import pytest
from layouts import on_mesh
from oracles import assert_same_bits, values

import spmd
from spmd import Shard
from spmd.core.advice import ADVICE

FLOATS, INTEGERS = values(0, (5, 5), np.float64), np.arange(25).reshape(5, 5) * 7 % 11
TABLE = np.arange(0, 12, 3)

CALLS = {
    "sort": (FLOATS, lambda x: np.sort(x)),
    "argsort": (INTEGERS, lambda x: np.argsort(x, kind="stable")),
    "cumprod": (FLOATS, lambda x: np.cumprod(x, -1)),
    "multiply.accumulate": (FLOATS, lambda x: np.multiply.accumulate(x, -1)),
    **{f"fft.{name}": (FLOATS, getattr(np.fft, name)) for name in ("fft", "ifft", "rfft", "irfft")},
    "unique": (INTEGERS, np.unique),
    "matvec": (INTEGERS, lambda x: np.matvec(x, x[0])),
    "vecmat": (INTEGERS, lambda x: np.vecmat(x[0], x)),
    "repeat": (FLOATS, lambda x: np.repeat(x, 2, axis=0)),
    "tile": (FLOATS, lambda x: np.tile(x, 2)),
    "append": (FLOATS, lambda x: np.append(x, x, axis=0)),
    "diagonal": (FLOATS, np.diagonal),
    "trace": (INTEGERS, np.trace),
    "argwhere": (INTEGERS, np.argwhere),
    "searchsorted": (INTEGERS, lambda x: np.searchsorted(TABLE, x)),
    "add.outer": (FLOATS, lambda x: np.add.outer(x[0], x[0])),
    "subtract.outer": (FLOATS, lambda x: np.subtract.outer(x[0], x[0])),
    "multiply.outer": (FLOATS, lambda x: np.multiply.outer(x[0], x[0])),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("ranks", "axis"), [(1, 0), (3, 0), (3, 1), (7, 1)])
def test_the_advised_code_gives_numpys_bits(name, ranks, axis):
    array, call = CALLS[name]

    def on_rank():
        mesh = spmd.Mesh(device="cpu" if ADVICE[name].startswith("on a CPU") else None)
        x = spmd.distribute(array, mesh, [Shard(axis)])
        with pytest.raises(TypeError, match=f"numpy.{name} is not supported") as raised:
            call(x)
        code = re.search("`(.*?)`", str(raised.value))[1]
        scope = {"np": np, "spmd": spmd, "x": x, "v": x[0], "table": TABLE}
        assert_same_bits(eval(code, scope).gather(), call(array))

    spmd.simulate(on_rank, ranks)


@pytest.mark.parametrize(
    ("call", "kind", "advice"),
    [
        (np.linalg.inv, TypeError, r"`x\.gather\(\)`, on all ranks"),
        (lambda x: np.einsum("ij,jk", x, x), TypeError, "`@`, `np.tensordot`"),
        (lambda x: np.pad(x, 1, "mean"), TypeError, r"`x\.gather\(\)`, on all ranks"),
        (lambda x: x.ravel("K"), TypeError, '"C" or "F"'),
        (lambda x: np.round(x * 1j), TypeError, "`x.real` and `x.imag`"),
        (lambda x: (x * 1j).prod(), TypeError, "gather the values on all ranks"),
        (lambda x: np.array([x, x]), TypeError, "`np.stack`"),
        (operator.methodcaller("sort"), AttributeError, "local_map"),
        (operator.methodcaller("tolist"), AttributeError, r"`x\.gather\(\)\.tolist\(\)`"),
    ],
)
def test_what_is_missing_names_a_way(call, kind, advice):
    with pytest.raises(kind, match=advice) as raised:
        call(spmd.ones((2, 2)))
    assert "`.local`" not in str(raised.value)


@pytest.mark.parametrize("key", [np.array([4, 0, 0, 2]), np.array([True, False, True, True, False])])
def test_indexing_a_plain_table(key):
    def on_rank(mesh):
        sharded = spmd.distribute(key, mesh)
        with pytest.raises(TypeError, match="with a plain table") as raised:
            FLOATS[sharded]
        code = re.findall("`(.*?)`", str(raised.value))[-1]
        assert_same_bits(
            eval(code, {"spmd": spmd, "table": FLOATS, "idx": sharded, "mask": sharded}).gather(), FLOATS[key]
        )

    on_mesh(3, on_rank)


def test_a_weighted_choice_without_replacement():
    p = np.array([0.5, 0, 0.25, 0.25])

    def on_rank(mesh):
        rng = spmd.random.Generator(0)
        with pytest.raises(TypeError, match="without replacement") as raised:
            rng.choice(4, 3, replace=False, p=p)
        keys, chosen = re.findall("`(.*?)`", str(raised.value))
        return eval(chosen, {"np": np, "size": 3, "keys": eval(keys, {"rng": rng, "p": p})}).tolist()

    first, *others = on_mesh(1, on_rank) + on_mesh(3, on_rank)
    assert sorted(first) == [0, 2, 3]
    assert others == [first] * 3
