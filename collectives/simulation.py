"""A job of several ranks within one process."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue

from .errors import RankGoneError
from .group import Group
from .transports.threads import Inbox, ThreadTransport
from .world import simulated_world


def simulate[Result](fn: Callable[[], Result], ranks: int) -> list[Result]:
    """Runs `fn()` on `ranks` ranks in this process, with no MPI.

    If ranks fail, the first error that is not a mere consequence of another is raised.

    Parameters
    ----------
    fn
        What each rank runs, in a thread of its own. There, `Mesh()` and `Communicator()` span these ranks.
    ranks
        How many ranks to run.

    Returns
    -------
    list
        What `fn` has returned on each rank, in rank order.

    Examples
    --------
    >>> spmd.simulate(lambda: spmd.arange(5).local.tolist(), 2)
    [[0, 1, 2], [3, 4]]
    """
    if operator.index(ranks) < 1:
        raise ValueError(f"simulate needs at least one rank, not {ranks}")
    inboxes: list[Inbox] = [SimpleQueue() for _ in range(ranks)]
    results: dict[int, Result] = {}
    errors: dict[int, BaseException] = {}

    def run(rank: int) -> None:
        transport = ThreadTransport(rank, inboxes)
        simulated_world.set(Group(transport))
        try:
            results[rank] = fn()
        except BaseException as error:
            errors[rank] = error
        finally:
            transport.end()

    threads = [
        threading.Thread(target=copy_context().run, args=(run, rank), name=f"rank {rank}", daemon=True)
        for rank in range(ranks)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if errors:
        causes = [rank for rank in sorted(errors) if not isinstance(errors[rank], RankGoneError)]
        rank = causes[0] if causes else next(iter(errors))
        errors[rank].add_note(f"on simulated rank {rank} of {ranks}")
        raise errors[rank]
    return [results[rank] for rank in range(ranks)]
