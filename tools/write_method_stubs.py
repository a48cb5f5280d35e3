"""Rewrites spmd/core/methods.pyi, which shows type checkers and editors what spmd/ops installs on the array."""

import ast
import inspect
import re
import sys
from importlib.util import resolve_name
from pathlib import Path
from typing import get_overloads

from spmd import ShardedArray

STUB = Path(__file__).parent.parent / "spmd" / "core" / "methods.pyi"
HEADER = "# Written by tools/write_method_stubs.py.\n# ruff: noqa: E501, I001\n# fmt: off\n"
WIDTH = 120


def import_of(name, module):
    """The statement that gives the stub what `name` means in `module`, or None for a builtin."""
    if name not in vars(module):
        return None
    origin = module.__name__
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                if (alias.asname or alias.name) != name:
                    continue
                if isinstance(node, ast.Import):
                    return ast.unparse(ast.Import([alias]))
                origin = resolve_name("." * node.level + node.module, module.__package__)
    relative = re.sub(r"^spmd\.", "..", re.sub(r"^spmd\.core\.", ".", origin))
    return f"from {relative} import {name}"


def imports_for(function):
    module = sys.modules[function.__module__]
    trees = [ast.parse(annotation) for annotation in function.__annotations__.values()]
    names = {node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)}
    return {import_of(name, module) for name in names} - {None}


class Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def declaration(name, function, doc, decorator=None):
    signature = inspect.signature(function)
    first, *others = signature.parameters.values()
    if decorator == "property":
        others = []
    parameters = [first.replace(name="self", annotation=first.empty)]
    for each in others:
        is_literal = each.default is each.empty or isinstance(each.default, int | float | str | None)
        default = each.default if is_literal else Source("...")
        parameters.append(each.replace(annotation=Source(each.annotation), default=default))
    listed, result = str(inspect.Signature(parameters))[1:-1], signature.return_annotation
    lines = [f"    @{decorator}"] if decorator else []
    head = f"    def {name}({listed}) -> {result}:"
    if len(head) > WIDTH:
        head = f"    def {name}(\n        {listed}\n    ) -> {result}:"
    # Those of `object` give a bool.
    remark = "  # type: ignore[override]" if name in ("__eq__", "__ne__") else ""
    if not doc:
        return [*lines, f"{head} ...{remark}"]
    summary = " ".join(doc.partition("\n\n")[0].split())
    return [*lines, head + remark, f'        """{summary}"""']


def declarations():
    """The name, function, docstring and decorator of each `def` in the stub."""
    for name, value in sorted(vars(ShardedArray).items()):
        function = inspect.unwrap(value.fget if isinstance(value, property) else value)
        if not inspect.isfunction(function) or not function.__module__.startswith("spmd.ops."):
            continue
        if not isinstance(value, property):
            overloads = get_overloads(function)
            for variant in overloads or [function]:
                yield name, variant, value.__doc__, "overload" if overloads else None
        # The properties without a docstring only refuse.
        elif value.__doc__:
            yield name, function, value.__doc__, "property"
            if value.fset:
                yield name, value.fset, None, f"{name}.setter"


def stub():
    imports, body = set(), []
    for name, function, doc, decorator in declarations():
        imports |= imports_for(function)
        if decorator == "overload":
            imports.add("from typing import overload")
        body += declaration(name, function, doc, decorator)
    ordered = sorted(imports, key=lambda line: (line.startswith("from ."), line))
    return "\n".join([HEADER, *ordered, "", "class Methods:", *body, ""])


if __name__ == "__main__":
    STUB.write_text(stub())
