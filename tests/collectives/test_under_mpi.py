"""Runs only when pytest itself is under MPI; `test_jobs.py` starts it there."""

import time
from threading import Thread

import numpy as np
import pytest
from layouts import REAL_RANKS

import spmd


@pytest.fixture
def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


@pytest.mark.mpi
def test_the_job_has_the_expected_ranks(world):
    mesh = spmd.Mesh()
    assert (world.size, mesh.size, mesh.rank) == (REAL_RANKS, REAL_RANKS, world.rank)
    if mesh.device == "cuda" and mesh.size > 1:
        assert mesh._group.nccl is not None


@pytest.mark.mpi(min_size=2)
def test_meshes_on_parts_of_the_job(world):
    half = world.Split(world.rank % 2, -world.rank)
    mesh = spmd.Mesh(comm=half)
    assert (mesh.rank, mesh.size) == (half.rank, half.size)
    half.Free()
    assert float(spmd.full(10, world.rank % 2 + 0.5, mesh=mesh).sum()) == 5 + 10 * (world.rank % 2)


@pytest.mark.mpi
def test_five_thousand_meshes(world):
    for _ in range(5000):
        mesh = spmd.Mesh(comm=world)
    assert int(spmd.arange(5, mesh=mesh).sum()) == 10


@pytest.mark.mpi(min_size=2)
def test_the_programs_own_messages_are_left_alone(world):
    box = np.zeros(1)
    request = world.Irecv(box)
    assert spmd.Communicator(world).allsum(1) == world.size
    world.Send(np.array([42.0]), (world.rank + 1) % world.size)
    request.Wait()
    assert box[0] == 42


@pytest.mark.mpi
@pytest.mark.skipif(REAL_RANKS != 2, reason="once is enough")
def test_a_message_past_two_gigabytes():
    comm, sent = spmd.Communicator(), np.zeros(2**31 + 1, np.uint8)
    marks = [0, 2**30, 2**31]
    sent[marks] = 1, 2, 3
    assert comm.broadcast(sent if comm.rank == 0 else None)[marks].tolist() == [1, 2, 3]


@pytest.mark.mpi
def test_a_duplicate_is_a_channel_of_its_own(world):
    duplicates, sums = {value: world.Dup() for value in (1, 1000)}, {}

    def work(value, delay):
        comm = spmd.Communicator(duplicates[value])
        time.sleep(delay)
        sums[value] = {int(comm.allsum(value)) for _ in range(20)}

    threads = [
        Thread(target=work, args=(value, (index + world.rank) % 2 / 10)) for index, value in enumerate(duplicates)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sums == {1: {world.size}, 1000: {1000 * world.size}}
    assert int((spmd.ones(5, mesh=spmd.Mesh(comm=duplicates[1])) + spmd.ones(5)).sum()) == 10


@pytest.mark.mpi
@pytest.mark.skipif(REAL_RANKS != 2, reason="once is enough")
def test_freed_communicators_give_their_channels_back(world):
    for _ in range(3000):
        duplicate = world.Dup()
        assert spmd.Communicator(duplicate).allsum(1) == world.size
        duplicate.Free()
