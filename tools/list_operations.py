"""Rewrites the tables in docs/operations.md from the code."""

import re
from pathlib import Path

import numpy as np
from tabulate import tabulate

import spmd  # noqa: F401 (importing it registers the operations)
from spmd.collectives.entry import OPERATIONS
from spmd.kernels.math.ufuncs import is_same_on_any_device

PAGE = Path(__file__).parent.parent / "docs" / "operations.md"
MARK = "<!-- The rest is written by tools/list_operations.py. -->\n"


def quoted(names):
    return ", ".join(f"`{name}`" for name in sorted(names, key=str.lower))


def tables():
    groups = {}
    for name, guarantee, rule, waits in OPERATIONS:
        groups.setdefault((f"`{rule}`" if "->" in rule else rule, guarantee, "yes" if waits else ""), []).append(name)
    rows = sorted([quoted(names), *group] for group, names in groups.items())
    ufuncs = {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}
    lesser = [
        [
            title,
            quoted(
                each.__name__
                for each in ufuncs
                if any(loop[0] == code for loop in each.types) and not is_same_on_any_device(each, np.dtype(code))
            ),
        ]
        for title, code in (("real floats", "d"), ("complex numbers", "D"))
    ]
    return "\n\n".join(
        [
            "\n" + markdown(rows, ["Operations", "Rule", "Guarantee", "May wait for the GPU"]),
            'A ufunc is `"device"`, except for these, which are `"layout"`:',
            markdown(lesser, ["On", "Ufuncs"]) + "\n",
        ]
    )


def markdown(rows, headers):
    return re.sub(r"-{4,}", "---", re.sub(r" +", " ", tabulate(rows, headers, "github")))


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
