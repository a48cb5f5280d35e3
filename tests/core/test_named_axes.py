"""Wherever arrays come from, their placements may be a dict by the names of the mesh's axes."""

import numpy as np
import pytest
from layouts import on_device
from oracles import assert_same_bits

import spmd
from spmd import Replicate, Shard

BY_NAME, IN_ORDER = {"space": Shard(1)}, (Replicate(), Shard(1))
WHOLE = np.arange(24.0).reshape(4, 6)


def on_named_mesh(function):
    spmd.simulate(lambda: function(spmd.Mesh((2, 2), ["time", "space"])), 4)


def assert_placed(x, values=WHOLE):
    assert x.placements == IN_ORDER
    assert_same_bits(x.gather(), values)


DRAWS = {
    "normal": lambda rng, **where: rng.normal(size=(4, 6), **where),
    "sharded parameters": lambda rng, **where: rng.normal(spmd.distribute(WHOLE, where["mesh"]), **where),
    "integers": lambda rng, **where: rng.integers(9, size=(4, 6), **where),
    "poisson": lambda rng, **where: rng.poisson(size=(4, 6), **where),
    "choice": lambda rng, **where: rng.choice(9, (4, 6), **where),
    "choice without replacement": lambda rng, **where: rng.choice(30, (4, 6), replace=False, **where),
    "weighted choice": lambda rng, **where: rng.choice(2, (4, 6), p=[0.25, 0.75], **where),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw(name):
    def on_rank(mesh):
        expected = DRAWS[name](spmd.random.Generator(1), mesh=mesh).gather()
        assert_placed(DRAWS[name](spmd.random.Generator(1), mesh=mesh, placements=BY_NAME), expected)

    on_named_mesh(on_rank)


def test_arrays_from_memory():
    def on_rank(mesh):
        assert_placed(spmd.distribute(WHOLE, mesh, BY_NAME))
        assert_placed(spmd.distribute(WHOLE if mesh.rank == 1 else None, mesh, BY_NAME, root=1))
        assert_placed(spmd.from_local(on_device(np.hsplit(WHOLE, 2)[mesh.coords[1]]), mesh, BY_NAME))
        with pytest.raises(ValueError, match="no axis named 'depth'"):
            spmd.distribute(WHOLE, mesh, {"depth": Shard(0)})

    on_named_mesh(on_rank)


def test_a_loaded_array(tmp_path):
    np.save(tmp_path / "x.npy", WHOLE)
    on_named_mesh(lambda mesh: assert_placed(spmd.load(tmp_path / "x.npy", mesh, BY_NAME)))


def test_a_checkpoint_tells_the_names_of_axes_from_the_keys_of_its_state(tmp_path):
    def on_rank(mesh):
        path, x = tmp_path / "run.ckpt", spmd.distribute(WHOLE, mesh)
        spmd.save_checkpoint(path, {"space": x, "nested": {"x": x}})
        state = spmd.load_checkpoint(path, mesh, BY_NAME)
        assert_placed(state["space"])
        assert_placed(state["nested"]["x"])
        for by_key in ({"space": BY_NAME}, {"space": IN_ORDER}):
            state = spmd.load_checkpoint(path, mesh, by_key)
            assert_placed(state["space"])
            assert state["nested"]["x"].placements == x.placements
        for by_key in ({"nested": BY_NAME}, {"nested": {"x": BY_NAME}}):
            state = spmd.load_checkpoint(path, mesh, by_key)
            assert_placed(state["nested"]["x"])
            assert state["space"].placements == x.placements
        with pytest.raises(ValueError, match="no axis named 'depth'"):
            spmd.load_checkpoint(path, mesh, {"depth": Shard(0)})

    on_named_mesh(on_rank)
