"""Turns the user's scalar function into one with explicit types, which Numba and `cupyx.jit` compile alike.

A variable has one type throughout: the common type of all that is assigned to it.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import textwrap
from collections.abc import Callable, Iterator
from functools import partial, reduce
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from .generating import generated
from .in_kernel import KernelFunction
from .philox import Key
from .scalars import BOOL, Expressions, Kind, Unsupported, Value, common_kind, stored

_OPERATORS: dict[type, np.ufunc] = {
    ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide, ast.FloorDiv: np.floor_divide,
    ast.Mod: np.remainder, ast.Pow: np.power, ast.LShift: np.left_shift, ast.RShift: np.right_shift,
    ast.BitAnd: np.bitwise_and, ast.BitOr: np.bitwise_or, ast.BitXor: np.bitwise_xor,
    ast.USub: np.negative, ast.UAdd: np.positive, ast.Invert: np.invert, ast.Not: np.logical_not,
    ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal,
    ast.Eq: np.equal, ast.NotEq: np.not_equal,
}  # fmt: skip
_MATH_NAMES = "exp log expm1 log1p sin cos tanh sqrt fabs copysign fmod isnan isinf isfinite floor ceil trunc"
_AS_UFUNCS: dict[Any, np.ufunc] = {getattr(math, name): getattr(np, name) for name in _MATH_NAMES.split()}
_AS_UFUNCS |= {abs: np.absolute, pow: np.power, math.pow: np.power, round: np.rint}
_GIVE_INTEGERS = (math.floor, math.ceil, math.trunc, round)
_INT64 = np.dtype(np.int64)


class KernelError(TypeError):
    """A kernel holds code that cannot be compiled."""


def global_index() -> int:
    """Inside a kernel: the element's position in the whole result, in C order."""
    raise TypeError("global_index() can be called only inside a function under `@spmd.kernel`")


class Translation(NamedTuple):
    #: It takes the element's global index, then the user's arguments.
    function: Callable[..., Any]
    result: Kind
    uses_index: bool
    #: How to look up each outer name that it read, and the value that was compiled in.
    reads: list[tuple[Callable[[], Any], Any]]


def _always_returns(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.While) and isinstance(last.test, ast.Constant) and last.test.value:
        return not any(isinstance(node, ast.Break) for node in ast.walk(last))
    return isinstance(last, ast.Return) or (
        isinstance(last, ast.If) and all(map(_always_returns, (last.body, last.orelse)))
    )


def translate(function: FunctionType, kinds: tuple[Kind, ...], callers: tuple = ()) -> Translation:
    try:
        lines, first_line = inspect.getsourcelines(function)
        (definition,) = ast.parse(textwrap.dedent("".join(lines))).body
    except (OSError, SyntaxError, ValueError):
        definition = None
    if not isinstance(definition, ast.FunctionDef) or function.__name__ == "<lambda>":
        raise KernelError(
            f"cannot read the source of {function.__name__}: write it with `def`, in a file or a notebook"
        )
    translator = _Translator(function, definition, (*callers, function))
    try:
        return translator.run(kinds)
    except Unsupported as error:
        place = f'File "{function.__code__.co_filename}", line {first_line + translator.line - 1}'
        raise KernelError(
            f"cannot compile {function.__name__}: {error}\n  {place}\n    {lines[translator.line - 1].strip()}"
        ) from None


class _Translator(Expressions):
    def __init__(self, function: FunctionType, definition: ast.FunctionDef, callers: tuple) -> None:
        super().__init__()
        self._function, self._definition, self._callers, self.line = function, definition, callers, definition.lineno
        #: By name, and under "return" the result's.
        self._kinds: dict[str, Kind] = {}
        self._reads: list[tuple[Callable[[], Any], Any]] = []
        self._uses_index, self._temporaries = False, 0

    def run(self, kinds: tuple[Kind, ...]) -> Translation:
        names = self._function.__code__.co_varnames[: self._function.__code__.co_argcount]
        if len(names) != len(kinds) or len(inspect.signature(self._function).parameters) != len(names):
            raise Unsupported(f"it gets {len(kinds)} arguments, and needs a plain parameter for each")
        if not _always_returns(self._definition.body):
            raise Unsupported("it must end with a `return` on every path")
        while True:
            before, self._temporaries = repr(self._kinds), 0
            body = [self._store(name, Value(f"given{index}", kinds[index])) for index, name in enumerate(names)]
            body += self._block(self._definition.body)
            if repr(self._kinds) == before:
                break
        result = self._kinds["return"]
        start = [
            f"{self._name(name)} = {self._zero(kind)}"
            for name, kind in self._kinds.items()
            if name not in (*names, "return")
        ]
        header = f"def user_kernel({', '.join(['position', *(f'given{index}' for index in range(len(names)))])}):"
        source = "\n    ".join([header, *start, *body, f"return {self._zero(result)}"]) + "\n"
        return Translation(generated(source, **self.scope), result, self._uses_index, self._reads)

    def _zero(self, kind: Kind) -> str:
        if kind is Key or isinstance(kind, tuple):
            return f"({', '.join(map(self._zero, [int] * len(Key._fields) if kind is Key else kind))},)"
        return self.constant(stored(kind).type(0)).code

    def _name(self, name: str) -> str:
        """The user's names might be C's keywords."""
        return f"local{list(self._kinds).index(name)}"

    def _widened(self, name: str, value: Value) -> str:
        self._kinds[name] = common_kind(self._kinds.get(name, value.kind), value.kind)
        return self.cast(value, self._kinds[name])

    def _store(self, name: str, value: Value) -> str:
        code = self._widened(name, value)
        return f"{self._name(name)} = {code}"

    def _temporary(self) -> str:
        self._temporaries += 1
        return f"temporary{self._temporaries}"

    def _assign(self, targets: list[ast.expr], value: Value) -> Iterator[str]:
        held = self._temporary()
        yield f"{held} = {value.code}"
        for target in targets:
            if isinstance(target, ast.Name):
                yield self._store(target.id, Value(held, value.kind))
            elif (
                isinstance(target, ast.Tuple) and isinstance(value.kind, tuple) and len(target.elts) == len(value.kind)
            ):
                for index, (part, kind) in enumerate(zip(target.elts, value.kind)):
                    yield from self._assign([part], Value(f"{held}[{index}]", kind))
            else:
                raise Unsupported("only a name, or as many names as a tuple has values, can be assigned to")

    def _block(self, body: list[ast.stmt]) -> list[str]:
        return [line for statement in body for line in self._statement(statement)] or ["pass"]

    def _nested(self, header: str, lines: list[str]) -> list[str]:
        return [header, *(f"    {line}" for line in lines)]

    def _statement(self, node: ast.stmt) -> Iterator[str]:
        self.line = node.lineno
        match node:
            case ast.Assign(targets, value):
                yield from self._assign(targets, self._value(value))
            case ast.AnnAssign(target, _, value) if value:
                yield from self._assign([target], self._value(value))
            case ast.AugAssign(target, op, value):
                yield from self._assign([target], self._binary(op, target, value))
            case ast.Return(value) if value:
                yield f"return {self._widened('return', self._value(value))}"
            case ast.If(test, body, otherwise):
                yield from self._nested(f"if {self.truth(self._value(test))}:", self._block(body))
                yield from self._nested("else:", self._block(otherwise))
            case ast.While(test, body, []):
                yield from self._nested(f"while {self.truth(self._value(test))}:", self._block(body))
            case ast.For(ast.Name() as target, ast.Call(callee, arguments, []), body, []) if (
                self._outer(callee) is range
            ):
                ends, counter = [self._value(argument) for argument in arguments], self._temporary()
                if not 1 <= len(ends) <= 3 or any(stored(end.kind).kind not in "iu" for end in ends):
                    raise Unsupported("range takes one to three integers")
                header = f"for {counter} in range({', '.join(self.cast(end, int) for end in ends)}):"
                yield from self._nested(header, [*self._assign([target], Value(counter, int)), *self._block(body)])
            case ast.Break() | ast.Continue():
                yield ast.unparse(node)
            case ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case _:
                raise Unsupported("statements can be assignments, `if`, `while`, `for` over a range, and `return`")

    def _look_up(self, path: list[str]) -> Any:
        function, name = self._function, path[0]
        if name in function.__code__.co_freevars:
            found = (function.__closure__ or ())[function.__code__.co_freevars.index(name)].cell_contents
        else:
            found = function.__globals__[name] if name in function.__globals__ else getattr(builtins, name)
        return reduce(getattr, path[1:], found)

    def _outer(self, node: ast.expr) -> Any:
        """What a name from outside the function, or an attribute of one, stands for."""
        path = ast.unparse(node).split(".")
        if not all(map(str.isidentifier, path)) or path[0] in self._function.__code__.co_varnames:
            raise Unsupported(f"`{ast.unparse(node)}` has no value here")
        try:
            self._reads.append((look_up := partial(self._look_up, path), look_up()))
        except (AttributeError, ValueError):
            raise Unsupported(f"`{'.'.join(path)}` is not defined") from None
        return self._reads[-1][1]

    def _binary(self, op: ast.operator, left: ast.expr, right: ast.expr) -> Value:
        base = self._value(left)
        # As `**` on arrays does.
        if (
            isinstance(op, ast.Pow)
            and stored(base.kind).kind == "f"
            and (exponent := ast.unparse(right)) in ("2", "0.5", "-1")
        ):
            ones = [self.constant(1)] * (exponent == "-1")
            return self.ufunc({"2": np.square, "0.5": np.sqrt, "-1": np.divide}[exponent], *ones, base)
        if isinstance(op, ast.Pow) and base.kind is int and isinstance(right, ast.UnaryOp):
            base = Value(self.cast(base, float), float)
        return self._operate(op, base, self._value(right))

    def _operate(self, op: ast.AST, *values: Value) -> Value:
        if type(op) not in _OPERATORS:
            raise Unsupported("this operator is not supported")
        return self.ufunc(_OPERATORS[type(op)], *values)

    def _choice(self, test: Value, first: Value, second: Value) -> Value:
        kind = common_kind(first.kind, second.kind)
        stored(kind)
        return Value(f"({self.cast(first, kind)} if {self.truth(test)} else {self.cast(second, kind)})", kind)

    def _value(self, node: ast.expr) -> Value:
        self.line = node.lineno
        match node:
            case ast.Name(name) if name in self._kinds:
                return Value(self._name(name), self._kinds[name])
            case ast.Constant() | ast.Name() | ast.Attribute():
                number = node.value if isinstance(node, ast.Constant) else self._outer(node)
                if not isinstance(number, int | float | np.generic):
                    raise Unsupported(f"`{ast.unparse(node)}` is not a real number; pass arrays and keys as arguments")
                return self.constant(number)
            case ast.BinOp(left, op, right):
                return self._binary(op, left, right)
            case ast.UnaryOp(unary, operand):
                return self._operate(unary, self._value(operand))
            case ast.BoolOp(logical, operands):
                is_and = isinstance(logical, ast.And)
                return reduce(lambda a, b: self._choice(a, *((b, a) if is_and else (a, b))), map(self._value, operands))
            case ast.Compare(left, ops, others):
                values = list(map(self._value, [left, *others]))
                return Value(
                    f"({' & '.join(self._operate(*each).code for each in zip(ops, values, values[1:]))})", BOOL
                )
            case ast.IfExp(test, first, second):
                return self._choice(*map(self._value, (test, first, second)))
            case ast.Tuple(parts) if len(parts) > 1:
                codes, kinds = zip(*map(self._value, parts))
                return Value(f"({', '.join(codes)})", kinds)
            case ast.Subscript(whole, ast.Constant(int(index))):
                code, kinds = self._value(whole)
                if isinstance(kinds, tuple) and index < len(kinds):
                    return Value(f"{code}[{index}]", kinds[index])
            case ast.Call(callee, arguments, []):
                return self._call(self._outer(callee), ast.unparse(callee), list(map(self._value, arguments)))
        raise Unsupported(f"`{ast.unparse(node)}` is not arithmetic on scalars")

    def _call(self, callee: Any, name: str, values: list[Value]) -> Value:
        if callee is global_index and not values:
            self._uses_index = True
            return Value("position", _INT64)
        if isinstance(callee, KernelFunction):
            if (
                len(values) != 3
                or values[0].kind is not Key
                or any(stored(each.kind).kind not in "iu" for each in values[1:])
            ):
                raise Unsupported(f"{name} takes a key, an index and a draw number")
            return Value(
                self.call(callee.function, values[0].code, *(self.cast(each, int) for each in values[1:])),
                callee.result,
            )
        if isinstance(callee, np.ufunc) or callee in _AS_UFUNCS:
            result = self.ufunc(_AS_UFUNCS.get(callee, callee), *values)
            return Value(self.cast(result, int), int) if callee in _GIVE_INTEGERS else result
        if callee in (min, max) and len(values) > 1:
            return reduce(partial(self.ufunc, np.minimum if callee is min else np.maximum), values)
        if callee is np.where and len(values) == 3:
            return self._choice(*values)
        if isinstance(callee, type) and issubclass(callee, int | float | np.generic) and len(values) == 1:
            kind = callee if callee in (int, float) else stored(np.dtype(callee))
            return Value(self.cast(values[0], kind), kind)
        callee = getattr(callee, "scalar_function", callee)
        if not isinstance(callee, FunctionType) or callee in self._callers or callee.__module__.startswith("numpy"):
            raise Unsupported(f"`{name}` cannot be called in a kernel like this, nor can a function call itself")
        inner = translate(callee, tuple(value.kind for value in values), self._callers)
        self._uses_index |= inner.uses_index
        self._reads += inner.reads
        return Value(self.call(inner.function, "position", *(value.code for value in values)), inner.result)
