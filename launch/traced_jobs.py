"""Starts the jobs that the checker compares, for the command line and for the pytest plugin."""

from __future__ import annotations

import json
from collections.abc import Sequence

from .check.report import Setup
from .check.tracer import ORDERS_VARIABLE, Orders
from .launcher import job_environment, run_job


def launch_traced(arguments: Sequence[str], setup: Setup, orders: Orders) -> str | None:
    settings = job_environment(setup.ranks, setup.mesh_text, setup.device, setup.threads)
    return run_job(setup.ranks, arguments, settings | {ORDERS_VARIABLE: json.dumps(orders)})
