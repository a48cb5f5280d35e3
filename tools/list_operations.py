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


def lesser_ufuncs(code):
    """The names of those whose bits depend on the device, for the dtype with this code."""
    ufuncs = {each for each in vars(np).values() if isinstance(each, np.ufunc) and not each.signature}
    for ufunc in ufuncs:
        if any(loop[0] == code for loop in ufunc.types) and not is_same_on_any_device(ufunc, np.dtype(code)):
            yield ufunc.__name__


def tables():
    groups = {}
    for spec in OPERATIONS:
        # A spec has its rule and guarantee from the primitive that it runs, if it has one.
        rule = f"`{spec.rule}`" if "->" in spec.rule else spec.rule
        groups.setdefault((rule, spec.guarantee, "yes" if spec.waits else ""), []).append(spec.name)
    rows = sorted([quoted(names), *group] for group, names in groups.items())
    lesser = [["real floats", quoted(lesser_ufuncs("d"))], ["complex numbers", quoted(lesser_ufuncs("D"))]]
    return "\n\n".join(
        [
            "\n" + markdown(rows, ["Operations", "Rule", "Guarantee", "May wait for the GPU"]),
            'A ufunc is `"device"`, except for these, which are `"layout"`:',
            markdown(lesser, ["On", "Ufuncs"]) + "\n",
        ]
    )


def markdown(rows, headers):
    return re.sub(r"-{4,}", "---", re.sub(r" +", " ", tabulate(rows, headers, "github")))


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(page())
