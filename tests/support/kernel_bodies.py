"""Random functions for `spmd.kernel` that NumPy can run on arrays."""

import linecache
import random

import numpy as np
from oracles import assert_same_bits, values

DTYPES = "?bBhiIlLffdd"
INTEGERS = [0, 1, 2, 3, -1, -2, 7, 10, 200, 300, -129, 2**31, 2**53 + 1, 2**63 - 1, 2**63, 2**64, -(2**63), 10**23]
FLOATS = [0.1, 0.5, -0.0, 1.5, 2.0, -1.0, 6.022, 1e-40, 1e300]
NUMPYS = [np.float32(0.1), np.float64(0.3), np.int8(-3), np.uint64(2**63 + 5), np.int64(7), np.True_]
OPERATORS = [*"++--***//%&|^<>", "//", "<<", ">>", "<=", "==", "!=", ">="]
# Only functions whose bits IEEE 754 fixes. Adding 0 hides which zero `maximum` takes.
FORMS = [
    "(-{})", "(~{})", "abs({})", "np.sqrt(abs({}))", "np.square({})", "np.floor({})", "np.float32({})",
    "np.float64({})", "np.logical_not({})", "({} ** 2)", "(np.maximum({}, {}) + 0)", "np.where({} > {}, {}, {})",
    "np.add({}, {})", "np.copysign({}, 2)",
]  # fmt: skip
PYTHONS_FORMS = [
    "10**23", "2**64", "10**E", "10**-3", "math.pow(10, -3)", "math.sqrt(2)", "2**n", "10**-n", "n * n", "n / 3",
    "n // 2", "(t > 0) + (n > 0)", "int(t * 7)", "round(t)", "max(n, t)", "min(2, n)", "(not n)", "(n and t)",
    "(1 << 70) >> 68", "(t if n > 1 else 3)", "0 < n < 3", "math.floor(t)", "t * t", "1.1**3",
]  # fmt: skip
# Python's `+=` writes to an array that another name may share, which a kernel's never does. So no name is bare.
STATEMENTS = [
    "{target} = {fresh}",
    "{target} = {fresh}",
    "v, w = {fresh}, {fresh}",
    "v {operator}= {value}",
    "if {test}:\n        {target} = {fresh}\n    else:\n        {target} = {fresh}",
    "if {test}:\n        {target} = {fresh}",
    "for i in range({turns}):\n        w = w {operator} {value} * {counted}",
    "for i in range({turns}):\n        if i == 1:\n            {jump}\n        v, w = w {operator} {counted}, {fresh}",
    "k = 1\n    while k < 20:\n        k *= 3\n        w = {value} {operator} w / k",
]


class Bodies:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pick = self.random.choice
        arrays = [values(seed + each, 24, pick(DTYPES), pick(["ordinary", "special"])) for each in range(2)]
        self.arguments = [*arrays, pick([0, 1, 2, 3, -2, 70]), pick([0.1, 2.5, -3.0, 0.5])]
        self.outer = {"E": pick([-2, 3, 25]), "BIG": pick(INTEGERS), "TYPED": pick(NUMPYS), "FLAG": pick([True, False])}

    def number(self):
        pick = self.random.choice
        return f"({pick(pick([INTEGERS[:8], INTEGERS, FLOATS, FLOATS, PYTHONS_FORMS, PYTHONS_FORMS, [*self.outer]]))})"

    def expression(self, names, depth, calls=True):
        choice = self.random.random()
        if not depth:
            return self.random.choice(names) if choice < 0.6 else self.number()
        parts = [self.expression(names, self.random.randrange(depth), calls) for _ in range(4)]
        if choice < 0.6:
            return f"({parts[0]} {self.random.choice(OPERATORS)} {parts[1]})"
        if choice < 0.7 and calls:
            return f"helper({parts[0]}, {parts[1]}, n, t)"
        return self.random.choice(FORMS).format(*parts)

    def statement(self):
        pick, names = self.random.choice, ["x", "y", "v", "w"]
        template = pick(STATEMENTS)
        while "{fresh}" in template:
            fresh = pick([f"{self.expression(names, 2)} * 1", f"{self.expression(names, 1)} + 1", self.number()])
            template = template.replace("{fresh}", fresh, 1)
        return "    " + template.format(
            target=pick("vw"),
            operator=pick("+-*/"),
            value=self.expression(names, 1),
            test=pick(["FLAG", "n", "n > 1 and t > 0", "t < 1", "not E > 0"]),
            turns=pick(["3", "n", "1, n + 2", "3, 0, -1", "0"]),
            counted=pick(["i", "2**i", "(i + 1)", "(i * i - 1)", "0.1"]),
            jump=pick(["break", "continue"]),
        )

    def defined(self, helper, statements, result):
        lines = ["def helper(x, y, n, t):", *helper, "def kernel(x, y, n, t):", "    v, w = x * 1, 0.1"]
        source = "\n".join(["import math", "import numpy as np", *lines, *statements, f"    return v, w, {result}", ""])
        filename, scope = f"<kernel body {hash(source)}>", dict(self.outer)
        linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
        exec(compile(source, filename, "exec"), scope)
        return scope["kernel"], source

    def by_numpy(self, *parts):
        """The results, unless NumPy raises or leaves a kernel's dtypes."""
        try:
            with np.errstate(all="ignore"):
                results = self.defined(*parts)[0](*self.arguments)
        except (ArithmeticError, TypeError, ValueError, MemoryError):
            return None
        return results if all(np.asarray(each).dtype.char in DTYPES + "HqQ" for each in results) else None


def assert_numpys_results(got, expected):
    """A Python number has no dtype of its own, so it may take the one that other paths give."""
    for ours, theirs in zip(got, expected, strict=True):
        dtype = getattr(theirs, "dtype", None) or np.result_type(ours.dtype, theirs)
        with np.errstate(all="ignore"):
            assert_same_bits(ours, np.full(ours.shape, theirs, dtype))


def random_kernel(seed):
    """A function, its arguments, NumPy's results and a description."""
    bodies, statements = Bodies(seed), []
    helper = [f"    return {bodies.expression(['x', 'y'], 2, calls=False)} * 1"]
    while len(statements) < 4:
        if bodies.by_numpy(helper, longer := [*statements, bodies.statement()], "x"):
            statements = longer
    while not (expected := bodies.by_numpy(helper, statements, result := bodies.expression([*"xyvw"], 3))):
        pass
    function, source = bodies.defined(helper, statements, result)
    shown = [getattr(each, "dtype", each) for each in bodies.arguments]
    return function, bodies.arguments, expected, f"seed {seed}: {shown} {bodies.outer}\n{source}"


def random_branching_kernel(seed):
    """As `random_kernel`, in doubles, with paths that depend on the elements. Python runs it for each in turn."""
    bodies = Bodies(seed)
    pick, (x, y) = bodies.random.choice, values(seed, (2, 24), float)

    def number(names):
        return pick([pick(names), pick(names), "0.5", "(n + 0.25)", "t", "2.0**E"])

    def block(depth, names, in_loop, calls):
        lines = []
        for _ in range(pick([1, 2, 3])):
            value = f"{number(names)} {pick('+-*')} {number(names)}"
            test = pick([f"{number(names)} > {number(names)}", "n > 1", "x > 0 and not y < t", "FLAG or -1 < v < 1"])
            form, turn = pick(range(8 if depth else 3)), f"i{depth}"
            if form < 2:
                lines.append(f"{pick('vw')} {pick(['=', '+=', '-='])} {value}")
            elif form == 2:
                lines.append(f"v, w = helper(w, {value}, n, t)" if calls else "v, w = w, v")
            elif form < 5:
                lines += [f"if {test}:", *block(depth - 1, names, in_loop, calls)]
                lines += pick([[], ["else:", *block(depth - 1, names, in_loop, calls)]])
            elif form == 5:
                leaving = f"return v, {value}" + (", x" if calls else "")
                lines += [f"if {test}:", f"    {pick([leaving, 'break', 'continue']) if in_loop else leaving}"]
            else:
                counting = [f"for {turn} in range({pick(['3', 'n % 4', 'int(abs(x) * 2) % 3'])}):"]
                waiting = [f"{turn} = 0", f"while {turn} < 3 and ({pick([test, 'True'])}):", f"    {turn} += 1"]
                lines += [
                    *pick([counting, waiting]),
                    *block(depth - 1, [*names, f"({turn} * {turn} / 4)"], True, calls),
                ]
        return [f"    {line}" for line in lines]

    helper = ["    v, w = y, 1.5", *block(2, [*"xyvw"], False, False), "    return w, v"]
    function, source = bodies.defined(helper, block(3, [*"xyvw"], False, True), "y")
    n, t = bodies.arguments[2:]
    expected = np.array([function(*pair, n, t) for pair in zip(x, y)]).T
    return function, [x, y, n, t], expected, f"seed {seed}: {n}, {t} {bodies.outer}\n{source}"
