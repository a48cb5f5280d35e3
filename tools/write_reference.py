"""Rewrites docs/reference.md from the docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import numpy as np
from public_names import items_of, public_entries, sections_of

PAGE = Path(__file__).parent.parent / "docs" / "reference.md"
WIDTH = 120
INTRODUCTION = """\
# Reference

<!-- Written by tools/write_reference.py. Change the docstrings, and run `make docs`. -->

Every public name, from the text that `help()` shows. The examples take `np` and `spmd` as imported, and run on one rank
unless they use `simulate`. [Operations](operations.md) lists each operation's rule and guarantee."""

#: Each topic has the names that these modules or packages define. The longest match counts.
TOPICS = {
    "Meshes and placements": ["spmd.core.mesh", "spmd.rules.placements"],
    "Making arrays": ["spmd.io.distribution", "spmd.ops.creation"],
    "The sharded array": ["spmd.core.array"],
    "Operations beyond NumPy": ["spmd"],
    "Your own functions": ["spmd.ops.local_map", "spmd.ops.user_kernels", "spmd.kernels.frontend"],
    "Random numbers": ["spmd.random", "spmd.kernels.random"],
    "Files and checkpoints": ["spmd.io"],
    "Looking at values": ["spmd.debug"],
    "Guarantees and GPU streams": ["spmd.core.guarantees", "spmd.core.streams", "spmd.kernels.backend"],
    "Ranks and collectives": ["spmd.collectives"],
    "Sharding rules": ["spmd.rules"],
}
STAND_INS = "NumPy functions"
STAND_INS_INTRODUCTION = """\
NumPy hands these calls to spmd when an operand is a sharded array. They take the arguments shown here, with NumPy's
meanings unless a note says otherwise. A default of `...` means that the argument is left out."""
LISTED_SECTIONS = ("Parameters", "Attributes", "Returns", "Yields", "Raises")


def topic_of(entry):
    module = (entry.owner or entry.value).__module__
    matches = [(len(each), topic) for topic in TOPICS for each in TOPICS[topic] if f"{module}.".startswith(f"{each}.")]
    _, topic = max(matches)
    # Indexing, ufuncs and conversions have no name in spmd.
    if topic == "Operations beyond NumPy" and not entry.is_in_a_namespace:
        return "The sharded array"
    return topic


def shown_default(value):
    """Not by `repr`, which for most objects depends on the versions of Python and NumPy."""
    if inspect.isclass(value):
        return f"np.{value.__name__}" if issubclass(value, np.generic) else value.__name__
    if value is None or type(value) in (bool, int, float, str, tuple):
        return repr(value).replace("'", '"')
    return "..."


class Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def signature(name, parameters):
    """Without annotations, which an editor shows better."""
    bare = []
    for each in parameters:
        default = each.empty if each.default is each.empty else Source(shown_default(each.default))
        bare.append(each.replace(annotation=each.empty, default=default))
    return f"{name}{inspect.Signature(bare)}"


def wrapped(text, indent=""):
    return textwrap.fill(text, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def as_markdown(title, text):
    """The blocks for one section of a docstring."""
    if not title:
        return [text]
    if title == "Examples":
        return [f"```pycon\n{text}\n```"]
    if title not in LISTED_SECTIONS:
        return [f"**{title}**", text]
    items = []
    for names, description in items_of(text):
        items.append(wrapped(f"- {quoted(names)}: {description}".removesuffix(": "), "  "))
    return [f"**{title}**", "\n".join(items)]


def in_full(entry):
    blocks = [f"{'####' if entry.owner else '###'} `{entry.name}`"]
    parameters = entry.parameters
    if parameters is not None and entry.name.replace(".", "").isidentifier() and entry.name != "ufunc":
        # The array that a method is called on may have another name than `self`.
        if entry.owner and inspect.isfunction(entry.value):
            parameters = list(inspect.signature(entry.value).parameters.values())[1:]
        blocks.append(f"```text\n{wrapped(signature(entry.name, parameters), '    ')}\n```")
    for title, text in sections_of(entry.doc).items():
        blocks += as_markdown(title, text)
    return blocks


def one_line(text):
    return " ".join(text.split())


def table(headers, rows):
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def numpy_name(function):
    if isinstance(function, tuple):
        ufunc, method = function
        return f"np.{ufunc.__name__}.{method}"
    is_in_linalg = getattr(np, function.__name__, None) is not function
    return f"np.linalg.{function.__name__}" if is_in_linalg else f"np.{function.__name__}"


def is_stand_in(entry):
    """An operation that is called by NumPy's name, and has none of its own in spmd."""
    stands_for = getattr(entry.spec, "stands_for", ())
    return bool(stands_for) and np.ufunc not in stands_for and not entry.name.startswith("spmd.")


def stand_in_row(entry):
    first, *others = map(numpy_name, entry.spec.stands_for)
    if entry.spec.method:
        others.insert(0, f"x.{entry.spec.method}")
    sections = sections_of(entry.doc)
    notes = [one_line(sections[""])]
    for names, description in items_of(sections.get("Parameters", "")):
        if not re.fullmatch(r"As in `[\w.]+`\.", description):
            notes.append(f"{quoted(names)}: {description}")
    return [f"`{signature(first, entry.parameters)}`", quoted(others), "<br>".join(notes)]


def stand_in_tables(entries):
    """One for each module of spmd/ops."""
    rows = {}
    for entry in {entry.spec: entry for entry in entries}.values():
        rows.setdefault(entry.value.__module__, []).append(stand_in_row(entry))
    blocks = []
    for module in sorted(rows):
        blocks.append(f"### {module.rpartition('.')[2].replace('_', ' ').capitalize()}")
        blocks.append(table(["Call", "Also", "What it does"], sorted(rows[module])))
    return blocks


def topic_blocks(entries):
    """A class's properties share a table, right under the class."""
    blocks = []
    for entry in entries:
        if entry.is_property:
            continue
        blocks += in_full(entry)
        properties = [each for each in entries if each.is_property and each.owner is entry.value]
        if properties:
            rows = [[f"`{each.name.partition('.')[2]}`", one_line(sections_of(each.doc)[""])] for each in properties]
            blocks.append(table(["Property", "What it is"], rows))
    return blocks


def link_to(heading):
    return f"[{heading}](#{heading.lower().replace(' ', '-')})"


def page():
    entries = public_entries()
    by_topic = {topic: [] for topic in TOPICS}
    for entry in entries:
        if not is_stand_in(entry):
            by_topic[topic_of(entry)].append(entry)
    contents = []
    for topic, members in by_topic.items():
        names = [entry.name.rpartition(".")[2] for entry in members if entry.name.startswith("spmd.")]
        contents.append([link_to(topic), quoted(names)])
    contents.append([link_to(STAND_INS), "`np.sum`, `np.reshape`, `np.matmul` and the others"])

    blocks = [INTRODUCTION, table(["Topic", "Names"], contents)]
    for topic, members in by_topic.items():
        blocks += [f"## {topic}", *topic_blocks(members)]
    blocks += [f"## {STAND_INS}", STAND_INS_INTRODUCTION, *stand_in_tables(filter(is_stand_in, entries))]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
