"""Runs field_stats.py on 1, 2, 3 and 4 MPI ranks and shows the results side by side."""

import re
import subprocess
import sys
from pathlib import Path

from tabulate import tabulate

SCRIPT = Path(__file__).with_name("field_stats.py")
COLUMNS = ["fingerprint", "summed anomaly, spmd", "summed anomaly, NumPy + Allreduce"]

rows = []
for ranks in (1, 2, 3, 4):
    command = [sys.executable, "-m", "spmd.launch", "run", "-n", str(ranks), str(SCRIPT), "--beside-numpy"]
    job = subprocess.run([*command, *sys.argv[1:]], stdout=subprocess.PIPE, text=True)
    if job.returncode:
        sys.exit(job.returncode)
    # Some MPI installations put colour codes into the output.
    lines = dict(re.findall(r"^(?:\x1b\[\d*m)*(.+?): (.*)", job.stdout, re.MULTILINE))
    rows.append([ranks, *(lines.pop(column) for column in COLUMNS)])
    if ranks == 1:
        print(tabulate(lines.items(), tablefmt="plain", disable_numparse=True), end="\n\n", flush=True)

print(tabulate(rows, ["ranks", *COLUMNS], disable_numparse=True))
fingerprints, plain_sums = {row[1] for row in rows}, {row[3] for row in rows}
print(f"\nDistinct results: {len(fingerprints)} with spmd, {len(plain_sums)} with NumPy + Allreduce.")
sys.exit(len(fingerprints) != 1)
