"""The engine executes an operation's rule, and enforces its guarantee."""

import numpy as np
import pytest
from layouts import on_mesh

import spmd
from spmd.collectives.entry import OPERATIONS
from spmd.engine.maps import Local, Map
from spmd.engine.plans import apply
from spmd.engine.specs import operation


@pytest.fixture(autouse=True)
def forgetting_new_operations():
    known = list(OPERATIONS)
    yield
    OPERATIONS[:] = known


def doubling(guarantee):
    return Map("doubling", lambda site: Local(lambda block: block * 2, site.dtypes), guarantee=guarantee)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_rule_that_reduces_gives_the_sum_of_all_blocks(ranks):
    total = Map("total", lambda site: Local(lambda block: block.sum()), guarantee="run", rule="i-> sum(i)")

    def on_rank(mesh):
        with spmd.require("run"):
            return float(apply(total, (), spmd.arange(6.0, mesh=mesh)))

    assert set(on_mesh(ranks, on_rank)) == {15.0}


@pytest.mark.parametrize(
    ("declared", "allowed"), [("run", {"run"}), ("layout", {"run", "layout"}), ("device", {"run", "layout", "device"})]
)
@pytest.mark.parametrize("is_composite", [False, True])
def test_a_weaker_guarantee_than_the_required_one_is_refused(declared, allowed, is_composite):
    if is_composite:
        double = operation(guarantee=declared)(lambda x: x * 2)
    else:
        primitive = doubling(declared)
        double = operation(runs=primitive)(lambda x: apply(primitive, (), x))

    def on_rank(mesh):
        x = spmd.arange(3.0, mesh=mesh)
        # From the weakest on, so that the others meet a plan that is cached.
        for required in ("run", "layout", "device"):
            with spmd.require(required):
                if required in allowed:
                    assert np.array_equal(double(x).gather(), [0, 2, 4])
                else:
                    with pytest.raises(spmd.GuaranteeError):
                        double(x)

    on_mesh(2, on_rank)


def test_a_guarantee_has_no_default():
    with pytest.raises(TypeError, match="guarantee"):
        operation(np.sort)
    with pytest.raises(TypeError, match="guarantee"):
        Map("doubling", lambda site: Local(np.negative))


def test_a_plan_is_made_once_for_each_layout_and_dtype():
    sites = []

    def local(site):
        sites.append(site)
        return Local(lambda block: block * 2, site.dtypes)

    primitive = Map("doubling", local, guarantee="device")

    def on_rank():
        for x in [spmd.ones(4), spmd.zeros(4), spmd.ones(4, np.float32), spmd.ones(5), spmd.ones(4)]:
            apply(primitive, (), x)

    spmd.simulate(on_rank, 1)
    assert len(sites) == 3
