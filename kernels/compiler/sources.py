"""The source code that kernels are compiled from."""

from __future__ import annotations

import ast
import linecache
from functools import cache
from pathlib import Path
from types import FunctionType

#: By the file's name. They are read on import, since the files may change while a job runs.
LIBRARY = {str(path): path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))}


@cache
def _definitions_in(filename: str) -> dict[int, ast.FunctionDef]:
    """By the line on which each begins."""
    definitions = {}
    waiting: list[ast.AST] = [ast.parse(LIBRARY.get(filename) or "".join(linecache.getlines(filename)))]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.FunctionDef):
            definitions[min(each.lineno for each in [node, *node.decorator_list])] = node
        waiting += getattr(node, "body", []) + getattr(node, "orelse", [])
    return definitions


def definition_of(function: FunctionType) -> ast.FunctionDef:
    return _definitions_in(function.__code__.co_filename)[function.__code__.co_firstlineno]
