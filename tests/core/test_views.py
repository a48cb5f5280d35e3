"""Views share their elements as NumPy's do, on any layout."""

import gc
import operator
import weakref
from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from layouts import RANK_COUNTS, check_anywhere, check_on_ranks, on_mesh
from oracles import assert_same_bits

import spmd
from spmd import Shard

pytestmark = pytest.mark.real_ranks
SEVERAL_RANKS = [ranks for ranks in RANK_COUNTS if ranks > 1][:2]


def numbered(*shape):
    return np.arange(float(np.prod(shape))).reshape(shape)


VIEWS = [
    "x.T",
    "x[1::2, 1:]",
    "x[2:3].squeeze()",
    "x[2:3, 1:2].squeeze()",
    "x[None].T[1:]",
    "np.moveaxis(x, 0, 1)[:2].real",
    "x[::-1]",
    "x[2]",
    "x[:, 1]",
    "x[4, 2, ...]",
    "x.reshape(4, 6)",
    "x.T.reshape(24, order='F')",
    "np.flip(x)",
    "x.ravel()[3:]",
    "x[::-1][1, ::-2]",
    "x.reshape(2, 3, 4)[1].ravel()[::-1]",
    # NumPy copies for these.
    "x.T.ravel()",
    "x[:, :2].reshape(-1)",
    "x[1, 1]",
    "x[np.array(1)]",
    "x.flatten()",
]


@pytest.mark.parametrize("view", VIEWS)
@given(data=st.data())
def test_a_view_shares_what_numpys_does(data, view):
    def run(x):
        part, sibling = eval(view, {"np": np, "x": x}), x[1]
        part += 100
        x *= 2
        before = part * 1
        sibling[1:] -= 7
        return x, part, before, sibling

    check_anywhere(data, run, run(numbered(6, 4)), numbered(6, 4))


def rows_in_a_list(x):
    rows = [x[0], x[1]]
    for _ in range(3):
        rows[0] += 1
    return x


def unpacked_rows(q):
    h, hu, _ = q[:3]
    h += 1
    hu *= h
    return q


def a_column(q):
    vx = q[:, 0]
    vx += 1
    return q


def scattered_into_a_flat_view(rho):
    np.add.at(rho.ravel(), [0, 5, 5, 23], np.array([1.0, 2, 3, 4]))
    return rho


def added_in_place_by_hand(x):
    x[0] = operator.iadd(x[0], 1)
    return x


def a_scalar_has_no_views(x):
    s = x.sum()
    for v in (np.expand_dims(s, 0), s[None], s.reshape(1), s[...]):
        v *= 2
    return s


def a_result_keeps_its_operands_order(a):
    y = a.T + 1
    y.T.reshape(-1)[0] = 5
    y.reshape(-1)[1] = 6
    return y


def a_view_outlives_its_base(x):
    base = x + 1
    first, last = base[0], base[::-1]
    del base
    first += 10
    return last


def a_change_just_before_the_base_goes(x):
    base = x + 1
    flat = base.reshape(8, 3)
    base += 1
    del base
    return flat


def overlapping_assignments(x):
    x[1] = x[0]
    x[2:] = x[:1:-1]
    x[1:] += x[:-1]
    x.ravel()[::2] = x.ravel()[:12].copy()
    return x


@pytest.mark.parametrize(
    "program",
    [
        rows_in_a_list,
        unpacked_rows,
        a_column,
        scattered_into_a_flat_view,
        added_in_place_by_hand,
        a_scalar_has_no_views,
        a_result_keeps_its_operands_order,
        a_view_outlives_its_base,
        a_change_just_before_the_base_goes,
        overlapping_assignments,
    ],
)
def test_programs_with_views(program):
    expected = program(numbered(6, 4))
    check_on_ranks(program, expected, numbered(6, 4))
    # Unlike the block that `from_local` shares, a copy is known to change only through spmd.
    check_on_ranks(lambda x: program(x.copy()), expected, numbered(6, 4))


def test_vectors_that_overlap_are_read_before_they_are_written():
    def run(x):
        x[::2] = x[:12]
        return x

    expected = numbered(24)
    expected[::2] = numbered(12)
    check_on_ranks(run, expected, numbered(24))


def test_a_broadcast_follows_its_base_and_takes_no_writes():
    def run(x):
        spread = np.broadcast_to(x[:1], (3, 4))
        x += 1
        with pytest.raises(ValueError, match="read-only"):
            spread[0] = 1
        return spread

    check_on_ranks(run, run(numbered(6, 4)), numbered(6, 4))


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
def test_a_remote_view_is_fetched_only_when_its_base_has_changed(ranks):
    def on_rank(mesh):
        x = spmd.distribute(numbered(6, 4), mesh)
        row = x[0]
        with spmd.log_collectives() as log:
            row + 1, row.sum(), row.local
            row += 1
        assert not log
        x += 1
        with spmd.log_collectives() as log:
            row.T, repr(row)
            with pytest.raises(spmd.CollectiveError, match=r"spmd\.resolve"):
                _ = row.local
            assert not log
            row + 1, row + 2
        assert len(log) == 1
        assert row.local.tolist() == [2, 3, 4, 5]

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
def test_a_small_write_to_a_large_view_sends_little(ranks):
    def on_rank(mesh):
        x = spmd.zeros((100, 100), mesh=mesh, placements=[Shard(1)])
        flat = x.ravel()[::-1]
        with spmd.log_collectives() as log:
            flat[150:153] = 1
        assert log.bytes < 1000
        assert np.flatnonzero(x.gather()).tolist() == [9847, 9848, 9849]

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
@pytest.mark.parametrize("is_exposed_first", [True, False])
def test_writes_through_local_reach_views(ranks, is_exposed_first):
    def on_rank(mesh):
        x = spmd.ones((8, 2), mesh=mesh)
        block = x.local if is_exposed_first else None
        row, flat = x[7], x[::-1]
        for value in (5, 6):
            (x.local if block is None else block)[...] = value
            assert [float(each.sum()) for each in (row, flat)] == [2 * value, 16 * value]

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
@pytest.mark.parametrize("then", ["a collective", "the end"])
def test_one_rank_may_look_at_the_block_of_a_base(ranks, then):
    def on_rank(mesh):
        x = spmd.ones((8, 2), mesh=mesh)
        row = x[0]
        if mesh.rank == 0:
            assert x.local.all()
        doubled = row * 2
        if then == "a collective":
            assert float((x + doubled).sum()) == 48
        assert doubled.local.tolist() == [2, 2]

    if then == "the end":
        spmd.simulate(lambda: on_rank(spmd.Mesh()), ranks)
    else:
        on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
@pytest.mark.parametrize("is_written_first", [True, False])
def test_one_rank_may_write_through_local(ranks, is_written_first):
    def on_rank(mesh):
        x = spmd.ones((8, 2), mesh=mesh)
        block = x.local if mesh.rank == 0 and is_written_first else None
        row = x[0]
        if mesh.rank == 0:
            (x.local if block is None else block)[0] = 5
        if not is_written_first:
            spmd.resolve(row)
        assert float(row.sum()) == 10

    on_mesh(ranks, on_rank)


def test_a_write_that_the_other_ranks_cannot_know_of_is_an_error():
    def on_rank():
        x = spmd.ones((8, 2))
        row = x[0]
        if x.mesh.rank == 0:
            x.local[0] = 5
        return float((x + row).sum())

    with pytest.raises(spmd.CollectiveError, match="only some ranks have written to its base"):
        spmd.simulate(on_rank, 2)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_the_reshape_of_a_temporary_is_an_ordinary_array(ranks):
    def on_rank(mesh):
        base = spmd.arange(35.0, mesh=mesh)
        x, reference = base.reshape(5, 7), weakref.ref(base)
        del base
        assert reference() is None
        x.local[...] += 1
        x += 1
        with spmd.log_collectives() as log:
            x += 1
        assert not log
        assert_same_bits(x.gather(), numbered(5, 7) + 3)

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
def test_messages_do_not_depend_on_when_a_rank_collects_garbage(ranks):
    def on_rank(mesh):
        cycle = [spmd.arange(35.0, mesh=mesh)]
        x = cycle[0].reshape(5, 7)
        if mesh.rank == 0:
            cycle.append(cycle)
        del cycle
        x += 1
        x *= 2
        assert_same_bits(x.gather(), 2 * numbered(5, 7) + 2)

    gc.disable()
    try:
        on_mesh(ranks, on_rank)
    finally:
        gc.enable()


ORDERED = [
    "x + y[0]",
    "np.add(x, y, order='F')",
    "np.where(x > 1, x, 0)",
    "x.astype(np.float32)",
    "x.astype(float, order='C', copy=False)",
    "np.copy(x)",
    "x.copy()",
    "x.copy('A')",
    "np.zeros_like(x)",
    "x.clip(1, 5)",
    "x.var(0)",
    "x.argmax(0)",
    "np.take(x, [1, 0], 1)",
    "np.diff(x)",
    "np.round(x)",
    "x @ x.mT",
]


@pytest.mark.parametrize("code", ORDERED)
@pytest.mark.parametrize("axes", [(2, 1, 0), (1, 2, 0), (0, 2, 1)])
def test_results_lie_in_numpys_order(code, axes):
    def views_and_copies(x):
        result = eval(code, {"np": np, "x": x.transpose(axes), "y": x.transpose(axes).copy()})
        # Only the order in which the axes lie gives a view.
        for mark, order in enumerate(permutations(range(result.ndim)), 1):
            result.transpose(order).reshape(-1)[0] = mark
        return result

    check_on_ranks(views_and_copies, views_and_copies(np.zeros((2, 3, 4))), np.zeros((2, 3, 4)))


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
@pytest.mark.parametrize("is_exposed", [False, True])
def test_the_fingerprint_of_a_row_that_is_out_of_date(ranks, is_exposed):
    def on_rank(mesh):
        x = spmd.distribute(numbered(6, 4), mesh)
        row = x[4]
        doubled = x.local if is_exposed else x
        doubled *= 2
        assert spmd.fingerprint(row) == spmd.fingerprint(2 * numbered(6, 4)[4])

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
@pytest.mark.parametrize(("length", "view"), [(8, "x[::-1][:3][::-1]"), (1, "x.ravel()[::-1]")])
def test_a_view_that_is_a_copy_on_only_some_ranks(ranks, length, view):
    def on_rank(mesh):
        x = spmd.distribute(numbered(length), mesh)
        part = eval(view, {"x": x})
        x.local[...] += 1
        assert_same_bits(part.gather(), eval(view, {"x": numbered(length) + 1}))

    on_mesh(ranks, on_rank)


@pytest.mark.parametrize("ranks", SEVERAL_RANKS)
def test_a_copy_of_a_broadcast_is_writable_where_its_block_is_empty(ranks):
    def on_rank(mesh):
        flat = np.broadcast_to(spmd.ones((ranks - 1, 1), mesh=mesh), (ranks - 1, 3)).flatten()
        flat[...] = 2
        assert float(flat.sum()) == 6 * (ranks - 1)

    on_mesh(ranks, on_rank)
