"""The source of the code that a function really runs, which a decorator may hide and an editor may have changed."""

from __future__ import annotations

import ast
import dis
import linecache
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from .values import KernelError

#: For each file, the texts that it has had when a kernel was defined or compiled, oldest first.
_texts: dict[str, dict[str, None]] = {}
# These depend on the layout of the lines, and on what else was compiled at the same time.
_INCIDENTAL = frozenset(["NOP", "PUSH_NULL", "EXTENDED_ARG", "NOT_TAKEN"])


class Source(NamedTuple):
    definition: ast.FunctionDef
    filename: str
    text: str

    def place(self, line: int) -> str:
        shown = self.text.split("\n")[line - 1].strip()
        return f'File "{self.filename}", line {line}\n    {shown}'


def _files_of(function: FunctionType) -> list[str]:
    """A notebook's autoreload compiles new code under another name than its file's."""
    return [name for name in (function.__code__.co_filename, function.__globals__.get("__file__")) if name]


def _remember(function: FunctionType) -> None:
    for filename in _files_of(function):
        linecache.checkcache(filename)
        _texts.setdefault(filename, {})["".join(linecache.getlines(filename, function.__globals__))] = None


def remember_sources(function: FunctionType) -> None:
    """Keeps the text of the function's file and of its helpers' files, which may change before the first call."""
    waiting: list[tuple[object, tuple[str, ...]]] = [(function, ())]
    seen = set()
    while waiting:
        found, names = waiting.pop()
        if (id(found), names) in seen:
            continue
        seen.add((id(found), names))
        if isinstance(found, ModuleType | type):
            waiting += [(vars(found)[name], names) for name in names if name in vars(found)]
        elif isinstance(found, FunctionType):
            _remember(found)
            reached = [found.__globals__.get(name) for name in found.__code__.co_names]
            for cell in found.__closure__ or ():
                with suppress(ValueError):  # The variable has no value yet.
                    reached.append(cell.cell_contents)
            waiting += [(each, found.__code__.co_names) for each in reached]


def _behaviour(code: CodeType) -> list[object]:
    """Equal for two code objects only if they compute the same."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in _INCIDENTAL]
    offsets = [each.offset for each in kept]
    steps: list[object] = [code.co_varnames, code.co_argcount, code.co_kwonlyargcount]
    for each in kept:
        argument = bisect_left(offsets, each.argval) if each.opcode in dis.hasjrel else each.argval
        name = each.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        # A nested function is refused later, with its line.
        steps.append((name, None if isinstance(argument, CodeType) else repr(argument)))
    return steps


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield each
            yield from _nested_code(each)


@lru_cache(maxsize=16)
def _functions_in(text: str) -> list[tuple[CodeType, ast.FunctionDef]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            module = compile(tree, "<kernel source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return []
    definitions = {
        (node.name, node.decorator_list[0].lineno if node.decorator_list else node.lineno): node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef)
    }
    places = ((code, (code.co_name, code.co_firstlineno)) for code in _nested_code(module))
    return [(code, definitions[place]) for code, place in places if place in definitions]


def source_of(function: FunctionType) -> Source:
    _remember(function)
    code = function.__code__
    texts = [(filename, text) for filename in _files_of(function) for text in list(_texts[filename])]
    namesakes = [
        (other, Source(definition, filename, text))
        for filename, text in texts
        for other, definition in _functions_in(text)
        if other.co_name == code.co_name
    ]
    for other, source in sorted(namesakes, key=lambda each: each[0].co_firstlineno != code.co_firstlineno):
        if _behaviour(other) == _behaviour(code):
            return source
    if namesakes:
        raise KernelError(
            f"cannot compile {code.co_name}: {code.co_filename} has changed since it was imported, or a tool has "
            "rewritten the function. Start the program again, or reload that module"
        )
    raise KernelError(f"cannot read the source of {code.co_name}: write it with `def`, in a file or a notebook")
