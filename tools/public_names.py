"""Finds every public name of spmd, and takes its docstring apart. The reference and the tests of the help use this."""

import inspect
import re
from functools import cached_property
from types import UnionType
from typing import NamedTuple

import numpy as np

import spmd
from spmd.collectives.entry import OPERATIONS


class Entry(NamedTuple):
    #: Such as `spmd.zeros` or `Generator.normal`, or an operation's own name if no namespace of spmd has it.
    name: str
    #: A function, a class or a property.
    value: object
    #: The class of a method or property.
    owner: type | None = None

    @property
    def is_in_a_namespace(self):
        return bool(self.owner) or self.name.startswith("spmd.")

    @property
    def is_property(self):
        return isinstance(self.value, property | cached_property)

    @property
    def is_function(self):
        return not (self.is_property or inspect.isclass(self.value))

    @property
    def doc(self):
        """Not an inherited one, nor the one that Python makes up for a named tuple or a dataclass."""
        doc = inspect.cleandoc(self.value.__doc__ or "")
        return "" if inspect.isclass(self.value) and doc.startswith(f"{self.value.__name__}(") else doc

    @property
    def spec(self):
        """The operation that it is, if any."""
        return _SPECS.get(inspect.unwrap(self.value))

    @property
    def parameters(self):
        """Those that a user passes, or None if users do not call it."""
        if self.is_property or self.value is spmd.ShardedArray:
            return None
        is_error = inspect.isclass(self.value) and issubclass(self.value, Exception)
        if is_error and not inspect.isfunction(self.value.__init__):
            return None
        return [each for each in inspect.signature(self.value).parameters.values() if each.name != "self"]


_SPECS = {inspect.unwrap(spec.function): spec for spec in OPERATIONS}


def _exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
    return [name for name in own if not name.startswith("_") and callable(getattr(module, name))]


def _in_module(module):
    exported = {name: getattr(module, name) for name in _exported(module)}
    for name, value in exported.items():
        # A union of classes has no docstring of its own.
        if not (inspect.ismodule(value) or isinstance(value, UnionType)):
            yield Entry(f"{module.__name__}.{name}", value)
    for value in filter(inspect.ismodule, exported.values()):
        yield from _in_module(value)


def _in_class(kind):
    own_names = {name for base in kind.__mro__ if base.__module__.startswith("spmd.") for name in vars(base)}
    for name in sorted(own_names, key=str.lower):
        if name.startswith("_"):
            continue
        entry = Entry(f"{kind.__name__}.{name}", getattr(kind, name), kind)
        # A method of NumPy's that the array lacks is a property that refuses.
        is_refusal = kind is spmd.ShardedArray and entry.is_property and callable(getattr(np.ndarray, name, None))
        if not is_refusal and (entry.is_property or callable(entry.value)):
            yield entry


def public_entries():
    """Each class is followed by its members. Last come the operations that have no name in spmd."""
    entries = []
    for entry in _in_module(spmd):
        if not any(entry.value is known.value for known in entries):
            entries.append(entry)
            if inspect.isclass(entry.value):
                entries.extend(_in_class(entry.value))
    named = {entry.spec for entry in entries}
    return entries + [Entry(spec.name, spec.function) for spec in OPERATIONS if spec not in named]


def sections_of(doc):
    """The text under each heading of a docstring in NumPy's style. What comes before the first is under ""."""
    summary, *rest = re.split(r"^(\w[\w ]*)\n-{3,}\n", doc, flags=re.MULTILINE)
    return {"": summary.strip(), **{title: text.strip("\n") for title, text in zip(rest[::2], rest[1::2])}}


def items_of(section):
    """The names and the description of each item in a section such as `Parameters`."""
    items = []
    for head, description in re.findall(r"^(\S.*)\n?((?: .*\n?|\n)*)", section, flags=re.MULTILINE):
        items.append((head.partition(" : ")[0].split(", "), " ".join(description.split())))
    return items
