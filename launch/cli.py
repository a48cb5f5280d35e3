"""The command line."""

from __future__ import annotations

import argparse
import os
from collections.abc import Sequence
from math import prod
from pathlib import Path

from ..rules.grid import fitted_shape, parse_shape
from .launcher import LauncherError, job_command, job_environment


def _parsers() -> tuple[argparse.ArgumentParser, argparse.ArgumentParser]:
    parser = argparse.ArgumentParser(prog="spmd", description="The same bits on any number of ranks.")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script on several ranks", description="Runs a script under MPI.")
    run.add_argument("-n", "--ranks", type=int, metavar="N", help="how many ranks; by default the mesh's, or 1")
    run.add_argument("--mesh", metavar="2x2", help="the shape of `spmd.Mesh()`; one axis may be -1")
    run.add_argument("--device", choices=["cpu", "cuda"], help="the device of `spmd.Mesh()`")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    return parser, run


def main(argv: Sequence[str] | None = None) -> None:
    parser, run = _parsers()
    options = parser.parse_args(argv)
    try:
        shape = parse_shape(options.mesh or "-1")
        ranks = abs(prod(shape)) if options.ranks is None else options.ranks
        if ranks < 1:
            raise ValueError(f"a job needs at least one rank, not {ranks}")
        fitted_shape(shape, ranks)
        if not options.script.is_file():
            raise ValueError(f"there is no script at {options.script}")
        settings = job_environment(ranks, options.mesh, options.device)
        command = job_command(ranks, [str(options.script), *options.arguments], settings)
    except (ValueError, LauncherError) as error:
        run.error(str(error))
    # The launcher replaces this process, so signals reach it and its exit status is the command's.
    os.execve(command[0], command, {**os.environ, **settings})
