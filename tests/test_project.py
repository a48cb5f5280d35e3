"""The docs, and the structure of the source tree."""

import ast
import os
import re
import shlex
import subprocess
import sys
import tomllib
from fnmatch import fnmatchcase
from importlib.util import resolve_name
from pathlib import Path

import pytest
from jobs import ROOT, finished, spmd_run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if re.search(r"```python( cuda)?\n", page.read_text())]


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch, request):
    language = "python cuda" if request.config.getoption("--device") == "cuda" else "python"
    blocks = re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    if not blocks:
        pytest.skip("its code is for the other device")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    job = spmd_run("-n", 2, "page.py")
    assert job.returncode == 0, job.stderr


def patched(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if not line.startswith("+"))
        new = "".join(line[1:] for line in lines if not line.startswith("-"))
        assert text.count(old) == 1, hunk
        text = text.replace(old, new)
    return text


@pytest.mark.slow
def test_the_tutorial_shows_what_its_commands_print(tmp_path, monkeypatch):
    """A `python` block is a whole file, a `diff` block changes it, and a `console` block has commands and output."""
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "tutorial.md").read_text()
    for language, name, body in re.findall(r"```(\w+)(?: file=(\S+))?\n(.*?)```", page, re.DOTALL):
        if language == "python":
            Path(name).write_text(body)
        elif language == "diff":
            Path(name).write_text(patched(Path(name).read_text(), body))
        else:
            for command in body.split("$ spmd ")[1:]:
                arguments, _, shown = command.partition("\n")
                job = finished([sys.executable, "-m", "spmd.launch", *shlex.split(arguments)], SPMD_DEVICE="cpu")
                assert job.stdout == shown, (arguments, job.stderr)


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()


#: The parts of each package. A part imports only those before it.
ORDER = {
    "spmd": "kernels rules collectives core engine ops random debug io __init__ launch",
    "spmd.kernels": "backend compiler floats loops math reduce linalg random frontend __init__",
    "spmd.collectives": "errors transports group algorithms mpi_groups world ending simulation entry communicator "
    "__init__",
    "spmd.collectives.transports": "base waiting process name_service mpi nccl threads __init__",
    "spmd.launch": "launcher info check traced_jobs rank pytest_plugin cli __main__ __init__",
}


def source_files():
    """By module name, through the links in `spmd/`. A package's own module ends in `__init__`."""
    found = {}
    for folder, _, names in os.walk(ROOT / "spmd", followlinks=True):
        for path in (Path(folder, name) for name in sorted(names) if name.endswith((".py", ".pyi"))):
            found[".".join(path.relative_to(ROOT).with_suffix("").parts)] = path
    return found


SOURCES = source_files()
TREES = {module: ast.parse(path.read_text()) for module, path in SOURCES.items()}


def is_in(name, package):
    return f"{name}.".startswith(f"{package}.")


def imported_names(module):
    """In full, wherever the import stands: also in a function or under `TYPE_CHECKING`."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


def own_imports(module):
    """The modules of spmd that it imports."""
    for name in imported_names(module):
        if is_in(name, "spmd"):
            origin = name.rpartition(".")[0]
            candidates = (name, f"{name}.__init__", origin, f"{origin}.__init__")
            yield next(each for each in candidates if each in SOURCES)


def part_of(package, module):
    return module.removeprefix(f"{package}.").partition(".")[0]


@pytest.mark.parametrize("package", ORDER)
def test_imports_point_one_way(package):
    order, modules = ORDER[package].split(), [module for module in SOURCES if is_in(module, package)]
    assert {part_of(package, module) for module in modules} == set(order)
    wrong = [
        f"{module} imports {imported}"
        for module in modules
        for imported in own_imports(module)
        if is_in(imported, package) and order.index(part_of(package, imported)) > order.index(part_of(package, module))
    ]
    assert not wrong, "\n".join(wrong)


def test_the_rules_need_only_the_standard_library():
    for module in SOURCES:
        if is_in(module, "spmd.rules"):
            for name in imported_names(module):
                assert is_in(name, "spmd.rules") or name.partition(".")[0] in sys.stdlib_module_names, (module, name)


def lines_that_match(pattern, modules):
    return [
        f"{module}:{number}: {line.strip()}"
        for module in modules
        for number, line in enumerate(SOURCES[module].read_text().splitlines(), 1)
        if re.search(pattern, line)
    ]


def test_operations_know_no_group_and_no_device():
    modules = [module for module in SOURCES if is_in(module, "spmd.ops")]
    wrong = [
        f"{module} imports {imported}"
        for module in modules
        for imported in own_imports(module)
        if is_in(imported, "spmd.collectives")
    ]
    wrong += lines_that_match(r"\b(is_gpu|on_gpu)\b|xp is (not )?np\b|\.device [=!]=", modules)
    assert not wrong, "\n".join(wrong)


def dotted_names(module):
    """What it imports, and each chain of attributes such as `cupy.cuda.Device`."""
    yield from imported_names(module)
    yield from (ast.unparse(node) for node in ast.walk(TREES[module]) if isinstance(node, ast.Attribute))


def test_only_the_compiler_uses_private_names_of_numba_and_cupy():
    private = re.compile(r"numba\.(core|np|cpython)\b|(numba|cupy|cupyx|cupy_backends)(\.\w+)*\._(?!_)")
    wrong = [
        f"{module} uses {name}"
        for module in SOURCES
        if not is_in(module, "spmd.kernels.compiler")
        for name in dotted_names(module)
        if private.match(name)
    ]
    assert not wrong, "\n".join(wrong)


def test_only_one_module_reads_the_users_settings():
    """Others may set such a variable for a job that they start, or keep one of their own under a constant."""
    others = [module for module in SOURCES if module != "spmd.kernels.backend.config"]
    wrong = lines_that_match(r'(environ(\.get\(|\.pop\(|\[)|getenv\()f?"SPMD_|"SPMD_\w+" (not )?in \S*environ', others)
    assert not wrong, "\n".join(wrong)


def test_a_wheel_would_hold_every_folder():
    finding = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]["find"]
    for package in {module.rpartition(".")[0] for module in SOURCES}:
        assert f"{package}.__init__" in SOURCES
        assert any(fnmatchcase(package, pattern) for pattern in finding["include"]), package
        assert not any(fnmatchcase(package, pattern) for pattern in finding.get("exclude", [])), package
    linked = {path.resolve() for path in SOURCES.values()}
    for folder in ("kernels", "rules", "collectives", "launch"):
        assert {path.resolve() for path in (ROOT / folder).rglob("*.py")} <= linked, folder


def test_python_started_in_the_checkout_imports_every_package():
    packages = [module.removesuffix(".__init__") for module in SOURCES if module.endswith(".__init__")]
    program = f"import importlib\nfor name in {packages}: print(importlib.import_module(name).__file__)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    job = subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    found = [Path(line).resolve() for line in job.stdout.splitlines()]
    assert found == [SOURCES[f"{package}.__init__"].resolve() for package in packages]
