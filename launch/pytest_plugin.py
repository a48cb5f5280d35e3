"""A marker that runs a test on many layouts and compares them, and a `mesh` fixture."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial

import pytest

from ..collectives import CollectiveError, simulate
from ..collectives.errors import RankGoneError
from ..collectives.transports.process import end_the_job
from ..collectives.world import group_for
from ..core.mesh import Mesh, group_of
from ..kernels.backend import config
from .check.checker import Checker
from .check.report import DIVERGED, Setup
from .check.tracer import Orders, orders_from_environment, tracing
from .traced_jobs import launch_traced


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "spmd(ranks=(1, 2, 3, 4), meshes=(), devices=None, mpi=False, records_only=False): runs the test on each of "
        "these layouts, in this process or on real MPI ranks, and fails it if their bits differ",
    )


@pytest.fixture
def mesh() -> Mesh:
    """Under the `spmd` marker, each layout's mesh in turn. Otherwise that of the whole job."""
    return Mesh()


def _call(item: pytest.Function, orders: Orders) -> None:
    arguments = {name: item.funcargs[name] for name in inspect.signature(item.obj).parameters if name in item.funcargs}
    with tracing(orders):
        item.obj(**{name: Mesh() if isinstance(value, Mesh) else value for name, value in arguments.items()})


def _in_process(item: pytest.Function, errors: list[BaseException], setup: Setup, orders: Orders) -> str | None:
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPMD_MESH", setup.mesh_text)
        patch.setenv("SPMD_DEVICE", setup.device)
        try:
            simulate(partial(_call, item, orders), setup.ranks)
        except (Exception, pytest.fail.Exception) as error:
            errors.append(error)
            return str(error) or type(error).__name__
    return None


def _on_real_ranks(item: pytest.Function) -> Callable[[Setup, Orders], str | None]:
    if group_for().size > 1:
        pytest.skip("it starts MPI jobs of its own, which pytest under mpiexec cannot")
    test = "::".join([str(item.path), *item.nodeid.split("::")[1:]])
    return partial(launch_traced, ["-m", "pytest", "-qs", "-p", "no:cacheprovider", "-o", "addopts=", test])


def _as_one_of_the_ranks(item: pytest.Function, orders: Orders) -> None:
    try:
        _call(item, orders)
    except (Exception, pytest.fail.Exception):
        if group_for().size > 1:
            end_the_job(traceback.format_exc())
        raise


def _setups(
    ranks: int | Iterable[int] = (1, 2, 3, 4),
    meshes: Iterable[Sequence[int]] = (),
    devices: Sequence[str] | None = None,
    mpi: bool = False,
) -> list[Setup]:
    if isinstance(ranks, int):
        ranks = [ranks]
    shapes = [(count,) for count in ranks] + [tuple(shape) for shape in meshes]
    return [Setup(shape, device) for device in devices or [config.default_device()] for shape in shapes]


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not (marker := pyfuncitem.get_closest_marker("spmd")):
        return None
    if orders := orders_from_environment():
        _as_one_of_the_ranks(pyfuncitem, orders)
        return True
    errors: list[BaseException] = []
    launch = _on_real_ranks(pyfuncitem) if marker.kwargs.get("mpi") else partial(_in_process, pyfuncitem, errors)
    layouts = {name: value for name, value in marker.kwargs.items() if name != "records_only"}
    checker = Checker(launch, records_only=marker.kwargs.get("records_only", False))
    report = checker.check(_setups(*marker.args, **layouts))
    if errors and report.status != DIVERGED:
        errors[0].add_note(str(report).partition("\n\n")[0])
        raise errors[0]
    if report.status == DIVERGED or any(run.failure for run in report.runs):
        pytest.fail(str(report), pytrace=False)
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """When pytest itself runs on several ranks, they leave a test with a mesh together, and fail together."""
    used = getattr(item, "funcargs", {}).get("mesh")
    if not isinstance(used, Mesh) or used.size == 1 or item.get_closest_marker("spmd"):
        return (yield)
    try:
        result = yield
    except BaseException as error:
        _failures(used, item, "".join(traceback.format_exception_only(error)))
        raise
    if failures := _failures(used, item, None):
        pytest.fail("".join(failures), pytrace=False)
    return result


def _failures(mesh: Mesh, item: pytest.Item, own: str | None) -> list[str]:
    group = group_of(mesh)
    while True:
        # A rank that is still in one of the test's collectives gets an error from this, and then comes here too.
        try:
            everyone = group.share(f"the end of {item.nodeid}", own)
            group.start_afresh()
            return [f"on rank {rank}: {text}" for rank, text in enumerate(everyone) if text]
        except CollectiveError as error:
            if isinstance(error, RankGoneError):
                raise
