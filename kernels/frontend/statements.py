"""Translates the statements of the user's function, following the types of its variables along every path."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from types import FunctionType

from .expressions import Expressions
from .sources import source_of
from .values import INT64, Item, KernelError, Type, Unsupported, Value, joined, numbers_in, only
from .writer import Context, Writer, variables_of, varying

#: What each variable holds at one point.
State = dict[str, Item]

_RETURN = "return result"
#: How many turns are rehearsed of a `for` loop that elements may leave.
_TURNS_REHEARSED = 1000


@dataclass
class _Loop:
    #: How many branches on elements enclose it.
    depth: int
    at_continue: list[State] = field(default_factory=list)
    at_break: list[State] = field(default_factory=list)
    #: Whether elements may differ in when they leave it, and in the turns that they skip.
    leaves_apart: bool = False
    skips_apart: bool = False


def _assigned_in(node: ast.AST) -> list[str]:
    names = (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
    return list(dict.fromkeys(names))


def _met(states: Sequence[State]) -> State:
    names = dict.fromkeys(name for state in states for name in state)
    return {name: joined(state[name] for state in states if name in state) for name in names}


def call_function(caller: Writer, function: FunctionType, arguments: Sequence[Item]) -> Item:
    """Translates `function` for these arguments, and writes its call."""
    context = caller.context
    if function in context.callers:
        raise Unsupported("a function cannot call itself")
    context.callers.append(function)
    context.reads.append((lambda: function.__code__, function.__code__))
    arguments = [caller.held(argument) for argument in arguments]
    parameters = [name for argument in arguments for name in variables_of(argument)]
    translator = _Function(function, context)
    try:
        with context.rehearsal.under("def helper():"):
            result = translator.translate(arguments)
    except Unsupported as error:
        raise KernelError(translator.refusal(str(error))) from None
    context.rehearsal.add("helper()")
    context.callers.pop()
    results = ", ".join(variables_of(result))
    lines = [line.replace(_RETURN, f"return {results}") for line in translator.writer.kernel.lines]
    compiled = translator.writer.function(parameters, lines)
    caller.kernel.add(f"{results} = {caller.scalars.call(compiled, 'position', *parameters)}")
    return caller.where_paths_meet(result, not translator.returns_apart)


class _Function:
    def __init__(self, function: FunctionType, context: Context) -> None:
        self._function, self._source, self._context = function, source_of(function), context
        self.writer = Writer(context, self.refusal)
        self._expressions = Expressions(function, self.writer, lambda *call: call_function(self.writer, *call))
        self._expressions.line = self._source.definition.lineno
        self._places: dict[str, str] = defaultdict(context.new_place)
        self._result_place, self._returned = context.new_place(), list[Item]()
        self._loops: list[_Loop] = []
        #: How many branches on elements enclose the statement at hand.
        self._depth = 0
        self.returns_apart = False

    def refusal(self, cause: str) -> str:
        name = self._source.definition.name
        return f"cannot compile {name}: {cause}\n  {self._source.place(self._expressions.line)}"

    def translate(self, arguments: Sequence[Item]) -> Item:
        code, definition = self._function.__code__, self._source.definition
        has_others = code.co_kwonlyargcount or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if has_others or code.co_argcount != len(arguments):
            raise Unsupported(f"it gets {len(arguments)} arguments, and needs a plain parameter for each")
        for name, argument in zip(code.co_varnames, arguments):
            self._set(name, argument)
        if self._block(definition.body) or not self._returned:
            self._expressions.line = definition.lineno
            raise Unsupported("it must end with a `return` on every path")
        self.writer.kernel.add(_RETURN)
        return joined(self._returned)

    def _set(self, name: str, item: Item) -> None:
        self._expressions.variables[name] = self.writer.store(self._places[name], item)

    def _assign(self, target: ast.expr, item: Item) -> None:
        if isinstance(target, ast.Name):
            self._set(target.id, item)
        elif isinstance(target, ast.Tuple) and isinstance(item, list) and len(target.elts) == len(item):
            for name, part in zip(target.elts, item):
                self._assign(name, part)
        else:
            raise Unsupported("only a name, or as many names as a tuple has values, can be assigned to")

    def _block(self, body: list[ast.stmt]) -> bool:
        """Like each method below that gives a bool, it says whether the next statement can be reached."""
        return all(self._statement(statement) for statement in body)

    def _statement(self, node: ast.stmt) -> bool:
        expressions = self._expressions
        expressions.line = node.lineno
        match node:
            case ast.Assign([ast.Name() as target], value) | ast.AnnAssign(ast.Name() as target, _, value) if value:
                item = expressions.value(value)
                self._assign(target, self.writer.held(item) if isinstance(item, list) else item)
            case ast.Assign(targets, value):
                item = self.writer.held(expressions.value(value))
                for each in targets:
                    self._assign(each, item)
            case ast.AugAssign(ast.Name() as target, op, value):
                self._assign(target, expressions.in_place(op, target, value))
            case ast.Return(value) if value:
                self._return(expressions.value(value))
                return False
            case ast.If():
                return self._if(node)
            case ast.While(_, _, []):
                return self._loop(node, None)
            case ast.For(ast.Name(), ast.Call(callee, arguments, []), _, []) if expressions.outer(callee) is range:
                return self._loop(node, self._range(arguments))
            case ast.Break() | ast.Continue():
                self._jump(isinstance(node, ast.Break))
                return False
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                raise Unsupported("statements can be assignments, `if`, `while`, `for` over a range, and `return`")
        return True

    def _return(self, item: Item) -> None:
        self._returned.append(self.writer.store(self._result_place, item))
        joined(self._returned)  # Refuses a result of another form on this line.
        self.writer.kernel.add(_RETURN)
        self.writer.rehearsal.add("return")
        for loop in self._loops:
            loop.leaves_apart |= self._depth > loop.depth
        self.returns_apart |= self._depth > 0 or bool(self._loops and not self._context.on_arrays)

    def _jump(self, leaves: bool) -> None:
        loop, word = self._loops[-1], "break" if leaves else "continue"
        is_apart = self._depth > loop.depth
        if leaves:
            loop.at_break.append(dict(self._expressions.variables))
            loop.leaves_apart |= is_apart
        else:
            loop.at_continue.append(dict(self._expressions.variables))
            loop.skips_apart |= is_apart
        self.writer.kernel.add(word)
        self.writer.rehearsal.add("return" if is_apart else word)

    def _go_on_from(self, states: Sequence[State], changed: Iterable[str], is_uniform: bool) -> bool:
        """Where paths meet, on which the variables named `changed` may have been assigned to."""
        variables = self._expressions.variables = _met(states)
        for name in changed:
            if name in variables:
                has_several_types = any(len(cases.values) > 1 for cases in numbers_in(variables[name]))
                variables[name] = self.writer.where_paths_meet(variables[name], is_uniform)
                if has_several_types and not self._context.on_arrays:
                    self._set(name, variables[name])
        return bool(states)

    def _if(self, node: ast.If) -> bool:
        test = self._expressions.test(self._expressions.value(node.test))
        if test.type.literal:
            return self._block(node.body if test.type.number else node.orelse)
        before, after, is_apart = self._expressions.variables, [], not test.type.is_uniform
        self._depth += is_apart
        for taken_if, body in ((True, node.body), (False, node.orelse)):
            self._expressions.variables = dict(before)
            with self.writer.branch(test, taken_if):
                if self._block(body):
                    after.append(self._expressions.variables)
        self._depth -= is_apart
        self._expressions.line = node.lineno
        return self._go_on_from(after, _assigned_in(node), not is_apart)

    def _range(self, arguments: list[ast.expr]) -> list[Value]:
        scalars = self.writer.scalars

        def as_end(value: Value) -> Value:
            if value.type.dtype.kind not in "biu" or len(arguments) > 3:
                raise Unsupported("range takes one to three integers")
            end = scalars.as_type(value, INT64, is_python=True)
            return Value(end.type._replace(dtype=INT64), scalars.cast(end, INT64), end.python)

        ends = [self.writer.each(as_end, self._expressions.value(each)).values[0] for each in arguments]
        if not ends:
            raise Unsupported("range takes one to three integers")
        if len(ends) == 3:
            scalars.require(bool, ends[2:], "the step of a range must not be zero")
        if not all(end.type.is_uniform for end in ends):
            self._context.need_scalars()
        return ends

    def _loop(self, node: ast.For | ast.While, ends: list[Value] | None) -> bool:
        """The body is translated again until the types at its start cover those at its end."""
        kernel, rehearsal, changed = self.writer.kernel, self.writer.rehearsal, _assigned_in(node)
        before = self._expressions.variables
        is_constant = ends is not None and all(end.type.literal for end in ends)
        if ends and is_constant and not range(*(end.type.number for end in ends)):
            return True
        start = {name: varying(item) if name in changed else item for name, item in before.items()}
        loop = _Loop(self._depth, leaves_apart=not all(end.type.is_uniform for end in ends or ()))
        marks = len(kernel.lines), len(rehearsal.lines), len(self._returned)
        while True:
            known = start, loop.leaves_apart, loop.skips_apart
            del kernel.lines[marks[0] :], rehearsal.lines[marks[1] :], self._returned[marks[2] :]
            self._turn(node, ends, loop, start, changed)
            self._expressions.line = node.lineno
            start = _met([start, *loop.at_continue])
            if (start, loop.leaves_apart, loop.skips_apart) == known:
                break
        after = list(loop.at_break)
        if ends:
            after += loop.at_continue if is_constant else [before, *loop.at_continue]
        return self._go_on_from(after, changed, not (loop.leaves_apart or loop.skips_apart))

    def _turn(
        self, node: ast.For | ast.While, ends: list[Value] | None, loop: _Loop, start: State, changed: list[str]
    ) -> None:
        counter, is_counted = f"turn_{self._context.new_place()}", bool(ends and all(e.type.is_uniform for e in ends))
        header = f"for {counter} in range({', '.join(end.code for end in ends)}):" if ends else "while True:"
        turns = f"range({', '.join(end.python for end in ends)})" if ends and is_counted else "count()"
        if loop.leaves_apart:
            turns = f"islice({turns}, {_TURNS_REHEARSED if is_counted else 1})"
        loop.at_break, loop.at_continue = [], []
        self._loops.append(loop)
        with self.writer.kernel.under(header), self.writer.rehearsal.under(f"for {counter} in {turns}:"):
            self._go_on_from([start], changed, not loop.skips_apart and (is_counted or not loop.leaves_apart))
            body = node.body
            if isinstance(node, ast.For):
                self._assign(node.target, only(Value(Type(INT64, True, is_counted), counter, counter)))
            else:
                leave = ast.If(node.test, [], [ast.copy_location(ast.Break(), node)])
                body = [ast.copy_location(leave, node), *body]
            if self._block(body):
                loop.at_continue.append(self._expressions.variables)
        self._loops.pop()
