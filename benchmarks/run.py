"""Runs the benchmarks and prints each ratio beside its target, as a Markdown table."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

from tabulate import tabulate

#: The rank counts on which each suite runs on the CPU. A GPU has one rank.
SUITES = {
    "sums": (1, 2),
    "small_calls": (1, 2),
    "reductions": (1, 2),
    "elements": (1,),
    "programs": (2,),
    "allreduce": (2, 3, 4),
    "overheads": (1,),
    "wide": (2,),
}


def duration(seconds):
    return (
        f"{seconds * 1e6:.3g} µs"
        if seconds < 0.9995e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 0.9995
        else f"{seconds:.3g} s"
    )


def table_row(row):
    target = f"+{duration(row['extra'])}" if row["extra"] else f"{row['limit']:.3g}"
    met = row["spmd"] <= row["limit"] * row["theirs"] + row["extra"]
    times = duration(row["spmd"]), row["peer"], duration(row["theirs"]), f"{row['spmd'] / row['theirs']:.2f}"
    return row["work"], row["ranks"], *times, target if met else f"{target}, **missed**"


def draw_chart(rows, path):
    from matplotlib.figure import Figure

    axes = Figure(figsize=(7, 3.2), layout="constrained").subplots()
    for peer in sorted({row["peer"] for row in rows}):
        ratios = sorted(row["spmd"] / row["theirs"] for row in rows if row["peer"] == peer)
        axes.plot([100 * (place + 0.5) / len(ratios) for place in range(len(ratios))], ratios, ".-", label=peer)
    axes.axhline(1, color="gray", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:.3g}")
    axes.set(xlabel="cases, from best to worst (%)", ylabel="spmd's time over the peer's")
    axes.legend()
    axes.figure.savefig(path, dpi=110)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
parser.add_argument("--ranks", type=int, nargs="+", help="instead of each suite's own")
parser.add_argument("--chart", type=Path, help="draw the wide suite's ratios into this image file")
parser.add_argument("--seed", default="0", help="for the inputs")
parser.add_argument("--only", default="", metavar="REGEX", help="time only the work that matches")
options = parser.parse_args()
if unknown := set(options.suites) - set(SUITES):
    parser.error(f"there is no suite {min(unknown)}")

environment = {"OMP_NUM_THREADS": "1", **os.environ, "BENCHMARK_SEED": options.seed, "BENCHMARK_ONLY": options.only}
failed = False
for suite in options.suites or SUITES:
    rows = []
    for ranks in options.ranks or (
        SUITES[suite] if options.device == "cpu" else [1] * (suite not in ("allreduce", "overheads"))
    ):
        command = [sys.executable, "-m", "spmd.launch", "run", "-n", str(ranks), "--device", options.device]
        job = subprocess.run(
            [*command, Path(__file__).with_name(f"{suite}.py")], env=environment, stdout=subprocess.PIPE, text=True
        )
        rows += [json.loads(line) for line in job.stdout.splitlines() if line.startswith("{")]
        failed |= job.returncode != 0
    if suite == "wide":
        rows.sort(key=lambda row: row["limit"] * row["theirs"] / row["spmd"])
        if options.chart:
            draw_chart([row for row in rows if row["is_typical"]], options.chart)
    columns = ["Work", "Ranks", "spmd", "Peer", "Its time", "Ratio", "Target"]
    print(tabulate(map(table_row, rows), columns, "github", disable_numparse=True), end="\n\n", flush=True)
    for peer in sorted({row["peer"] for row in rows if row["is_typical"]}):
        ratios = [row["spmd"] / row["theirs"] for row in rows if row["is_typical"] and row["peer"] == peer]
        print(
            f"Against {peer}, on {len(ratios)} ordinary inputs of 1e5 elements and up:",
            f"geometric mean {geometric_mean(ratios):.2f}\n",
        )
sys.exit(failed)
