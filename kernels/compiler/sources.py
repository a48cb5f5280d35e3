"""The source code that kernels are compiled from."""

from __future__ import annotations

import ast
import linecache
from functools import cache
from pathlib import Path
from types import FunctionType

#: By the file's name. They are read on import, since the files may change while a job runs.
LIBRARY = {str(path): path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))}
_generated: dict[str, str] = {}


def add_source(filename: str, text: str) -> None:
    """For code that is in no file."""
    _generated[filename] = text
    # `cupyx.jit` looks here. An entry with no time stamp stays, unless a tool clears them all.
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)


@cache
def _definitions_in(filename: str) -> dict[int, ast.FunctionDef]:
    """By the line on which each begins."""
    text = LIBRARY.get(filename) or _generated.get(filename) or "".join(linecache.getlines(filename))
    definitions = {}
    waiting: list[ast.AST] = [ast.parse(text)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef):
            definitions[node.decorator_list[0].lineno if node.decorator_list else node.lineno] = node
        waiting += [child for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr)]
    return definitions


def definition_of(function: FunctionType) -> ast.FunctionDef:
    return _definitions_in(function.__code__.co_filename)[function.__code__.co_firstlineno]
