"""The command line."""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from pathlib import Path

from tabulate import tabulate

from ..kernels.backend import config
from ..rules.grid import fitted_shape, parse_shape
from .check.baselines import load_baseline, save_baseline
from .check.checker import Checker
from .check.report import FAILED, SAME, Setup
from .info import findings
from .launcher import LauncherError, job_command, job_environment, script_arguments
from .traced_jobs import launch_traced


def _listing[Item](convert: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    def comma_separated_list(text: str) -> list[Item]:
        return [convert(word) for word in text.split(",")]

    return comma_separated_list


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(
        prog="spmd", description="The same bits on any number of ranks.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script on several ranks", description="Runs a script under MPI.")
    run.add_argument("-n", "--ranks", type=int, metavar="N", help="how many ranks; by default the mesh's, or 1")
    run.add_argument("--mesh", metavar="2x2", help="the shape of `spmd.Mesh()`; one axis may be -1")
    run.add_argument("--device", choices=["cpu", "cuda"], help="the device of `spmd.Mesh()`")
    run.add_argument("script", type=Path)
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    check = commands.add_parser(
        "check",
        help="compare a script's results on several layouts",
        description="Runs a script on several layouts and names the first operation that differs. Other arguments, "
        "and all after `--`, go to the script. Exit status: 0 same bits, 1 a divergence, 2 a failure.",
        allow_abbrev=False,
    )
    check.add_argument("script", type=Path)
    check.add_argument("--ranks", type=_listing(int), metavar="1,2,3,4", help="rank counts; these by default")
    check.add_argument("--meshes", type=_listing(parse_shape), default=[], metavar="2x2,1x4", help="further meshes")
    check.add_argument("--devices", type=_listing(str), default=[config.default_device()], metavar="cpu,cuda")
    check.add_argument("--threads", type=_listing(int), default=[None], metavar="1,2", help="threads for each rank")
    check.add_argument("--restart", action="store_true", help="also stop at the first checkpoint, and resume")
    check.add_argument("--save-baseline", type=Path, metavar="FILE", help="keep the results, if all runs agree")
    check.add_argument("--baseline", type=Path, metavar="FILE", help="also compare with results kept earlier")
    check.add_argument("--records-only", action="store_true", help="compare only `spmd.record`ed values and output")
    check.add_argument(
        "--ignore-output",
        type=_pattern,
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out printed lines that match this regular expression; may be repeated",
    )
    check.add_argument("--json", action="store_true", help="print the report as JSON")
    info = commands.add_parser("info", help="show the MPI library, its launcher, the GPUs and NCCL")
    return parser, {"run": run, "check": check, "info": info}


def _checked_script(options: argparse.Namespace) -> list[str]:
    if not options.script.is_file():
        raise ValueError(f"there is no script at {options.script}")
    return script_arguments([str(options.script), *options.arguments])


def _run(options: argparse.Namespace) -> int:
    shape = parse_shape(options.mesh or "-1")
    ranks = abs(prod(shape)) if options.ranks is None else options.ranks
    if ranks < 1:
        raise ValueError(f"a job needs at least one rank, not {ranks}")
    fitted_shape(shape, ranks)
    settings = job_environment(ranks, options.mesh, options.device)
    settings["SPMD_TERMINAL"] = "1" if os.isatty(2) else "0"
    command = job_command(ranks, _checked_script(options), settings)
    # The launcher replaces this process, so signals reach it and its exit status is the command's.
    os.execve(command[0], command, {**os.environ, **settings})


def _check(options: argparse.Namespace) -> int:
    arguments = _checked_script(options)
    default_ranks = [1] if options.meshes else [1, 2, 3, 4]
    meshes = [(ranks,) for ranks in options.ranks or default_ranks] + options.meshes
    if min(map(min, meshes)) < 1 or any(count is not None and count < 1 for count in options.threads):
        raise ValueError("rank counts, mesh lengths and thread counts must be at least 1")
    if unknown := set(options.devices) - {"cpu", "cuda"}:
        raise ValueError(f"unknown device {min(unknown)!r}: use cpu or cuda")
    if options.save_baseline and not options.save_baseline.parent.is_dir():
        raise ValueError(f"there is no folder {options.save_baseline.parent} for the baseline")
    setups = [
        Setup(mesh, device, threads) for device, threads, mesh in product(options.devices, options.threads, meshes)
    ]
    # As for Ctrl-C: the job is stopped, and checkpoints are put back.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    checker = Checker(
        partial(launch_traced, arguments),
        lambda label: print(f"running: {label}", file=sys.stderr, flush=True),
        options.records_only,
        options.ignore_output,
        has_output=True,
    )
    report = checker.check(
        list(dict.fromkeys(setups)), options.restart, options.baseline and load_baseline(options.baseline)
    )
    print(json.dumps(report.as_json(), indent=2) if options.json else report)
    if options.save_baseline and report.status == SAME:
        save_baseline(options.save_baseline, next(run.trace for run in report.runs if run.setups))
    return report.status


def _info(options: argparse.Namespace) -> int:
    rows, advice = findings()
    print(tabulate(rows, tablefmt="plain", disable_numparse=True), *(f"\nNote: {line}." for line in advice), sep="\n")
    return 0


def main(argv: Sequence[str] | None = None) -> None:
    parser, commands = _parsers()
    words = list(sys.argv[1:] if argv is None else argv)
    if words[:1] == ["check"]:
        end = words.index("--") if "--" in words else len(words)
        options, others = parser.parse_known_args(words[:end])
        options.arguments = others + words[end + 1 :]
    else:
        options = parser.parse_args(words)
    try:
        sys.exit({"run": _run, "check": _check, "info": _info}[options.command](options))
    except (ValueError, OSError, LauncherError) as error:
        commands[options.command].error(str(error))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except Exception:
        # Python's own status, 1, would read as a divergence.
        traceback.print_exc()
        sys.exit(FAILED)
