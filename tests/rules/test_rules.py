import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import ALL_MESHES, layouts, shapes

from spmd.rules import Layout, Partial, Replicate, Shard, catalog, infer, infer_grad, infer_reverse, parse, plan_move
from spmd.rules.planner import elements_moved

MERGES = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "any": np.logical_or, "all": np.logical_and}

RULES = [
    (catalog.MATMUL, np.matmul, [(2, 3, 4), (4, 5)]),
    (catalog.along((1,), 2), lambda a: a.cumsum(1), [(3, 4)]),
    (catalog.elementwise(1), np.negative, [(5, 3)]),
    (catalog.elementwise(2), np.subtract, [(5, 3), (5, 3)]),
    (catalog.elementwise(2), np.subtract, [(4, 1, 3), (5, 1)]),
    (catalog.elementwise(2), np.subtract, [(), (0, 3)]),
    (catalog.transpose((2, 0, 1)), lambda a: a.transpose(2, 0, 1), [(2, 5, 3)]),
    (catalog.reduction("sum", (3,), (0, 2)), lambda a: a.sum((0, 2)), [(5, 3, 4)]),
    (catalog.reduction("sum", (2, 1), (1,)), lambda a, b: (a * b).sum(1), [(5, 3), (3,)]),
    (catalog.reduction("sum", (2, 2), (0,)), lambda a, b: (a * b).sum(0), [(5, 3), (1, 3)]),
    (catalog.reduction("max", (2,), (1,), True), lambda a: a.max(1, keepdims=True, initial=-99), [(3, 5)]),
    (catalog.reduction("prod", (2,), (0, 1)), np.prod, [(3, 1)]),
    (catalog.reduction("any", (2,), (0,)), lambda a: (a > 5).any(0), [(4, 5)]),
    (catalog.reduction("all", (2,), (1,)), lambda a: (a > -5).all(1), [(4, 5)]),
    ("ij,jk->ik sum(j)", np.matmul, [(5, 4), (4, 3)]),
    ("...j->...j whole(j)", np.sort, [(3, 4, 5)]),
]


def every_layout(shape, mesh):
    choices = [*map(Shard, range(len(shape))), Replicate()]
    return [Layout(shape, mesh, placements) for placements in itertools.product(choices, repeat=len(mesh))]


def assert_solves(inference, function, arrays):
    """The blocks' results, merged where Partial, are blocks of NumPy's answer for the whole arrays."""
    inputs, output = inference
    whole, ranks = np.asarray(function(*arrays)), range(math.prod(output.mesh))
    assert output.shape == whole.shape
    local = [function(*(array[layout.box(rank)] for array, layout in zip(arrays, inputs))) for rank in ranks]
    coords = np.array(np.unravel_index(ranks, output.mesh)).T
    others = [axis for axis, placement in enumerate(output.placements) if not isinstance(placement, Partial)]
    for rank in ranks:
        pieces = [local[peer] for peer in ranks if (coords[peer, others] == coords[rank, others]).all()]
        merged = MERGES[output.partial_op].reduce(pieces) if output.partial_op else local[rank]
        np.testing.assert_array_equal(merged, whole[output.box(rank)], strict=True)


@pytest.mark.parametrize("mesh", [(1,), (2,), (3,), (2, 2), (2, 3)])
@pytest.mark.parametrize(("rule", "function", "operand_shapes"), RULES, ids=[str(case[0]) for case in RULES])
def test_each_rule_on_every_placement(rule, function, operand_shapes, mesh):
    arrays = [np.random.default_rng(0).integers(-9, 9, shape) for shape in operand_shapes]
    for operand_layouts in itertools.product(*(every_layout(shape, mesh) for shape in operand_shapes)):
        inference = infer(rule, *operand_layouts)
        assert_solves(inference, function, arrays)
        assert infer(rule, *inference.inputs) == inference
        reverse = infer_reverse(rule, inference.output, *operand_shapes)
        assert reverse.output is inference.output
        assert_solves(reverse, function, arrays)


@given(st.data(), st.sampled_from(RULES), st.sampled_from(ALL_MESHES))
def test_rules_with_any_cuts(data, case, mesh):
    rule, function, operand_shapes = case
    arrays = [np.random.default_rng(1).integers(-9, 9, shape) for shape in operand_shapes]
    assert_solves(infer(rule, *(data.draw(layouts(shape, mesh)) for shape in operand_shapes)), function, arrays)
    wanted = data.draw(layouts(np.shape(function(*arrays)), mesh))
    assert_solves(infer_reverse(rule, wanted, *operand_shapes), function, arrays)


def test_the_smaller_operand_moves():
    rows, columns = (Layout((64, 64), (4,), [Shard(axis)]) for axis in (0, 1))
    assert infer("...,...->...", rows, columns, itemsizes=(1, 8)).output is columns
    assert infer("...,...->...", rows, columns, itemsizes=(8, 1)).output is rows


@given(st.data(), shapes(), st.sampled_from(ALL_MESHES))
def test_a_plan_delivers_each_element_once(data, shape, mesh):
    source, target = data.draw(layouts(shape, mesh)), data.draw(layouts(shape, mesh))
    whole, ranks = np.arange(math.prod(shape)).reshape(shape), range(math.prod(mesh))
    sent = {
        (rank, peer): whole[source.box(rank)][box]
        for rank in ranks
        for peer, box in plan_move(source, target, rank).sends
    }
    assert sum(part.size for (rank, peer), part in sent.items() if rank != peer) == elements_moved(source, target)
    for rank in ranks:
        block = np.full(target.block_shape(rank), -1)
        for peer, box in plan_move(source, target, rank).receives:
            assert (block[box] == -1).all()
            block[box] = sent.pop((peer, rank))
        np.testing.assert_array_equal(block, whole[target.box(rank)])
    assert not sent


def test_default_cuts_are_those_of_array_split():
    layout = Layout((10, 3), (2, 2), [Shard(0), Shard(0)])
    assert [layout.block_shape(rank)[0] for rank in range(4)] == list(map(len, np.array_split(range(10), 4)))
    assert pickle.loads(pickle.dumps(layout)) is layout


@pytest.mark.parametrize("line", ["ij,jk->ik sum(j)", "...,...->...", "ij->1j max(i)", "ij->ij whole(j)", "i-> any(i)"])
def test_a_rule_prints_as_it_was_written(line):
    assert str(parse(line)) == line


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ij", "cannot read"),
        ("ii->i", "repeats"),
        ("i->j", "no input"),
        ("i->i sum(i)", "reduces"),
        ("i-> avg(i)", "allowed"),
    ],
)
def test_bad_rules(line, cause):
    with pytest.raises(ValueError, match=cause):
        parse(line)


def test_the_gradient_of_a_replicated_operand_is_partial():
    batch, weights = Layout((8, 6), (2, 2), [Shard(0), Replicate()]), Layout((6, 4), (2, 2), [Replicate(), Shard(1)])
    (of_batch, of_weights), of_output = infer_grad(catalog.MATMUL, batch, weights)
    assert of_output.placements == (Shard(0), Shard(1))
    assert (of_batch.placements, of_weights.placements) == ((Shard(0), Partial()), (Partial(), Shard(1)))
    assert infer_grad("ij->j sum(i)", batch) == ((batch,), Layout((6,), (2, 2), []))
