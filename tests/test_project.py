"""The docs, the direction of imports, and an installed wheel."""

import ast
import re
import runpy
import sys

import pytest
from jobs import ROOT, spmd_run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch, request):
    on_gpu = request.config.getoption("--device") == "cuda"
    blocks = re.findall(rf"```python{' cuda' * on_gpu}\n(.*?)```", page.read_text(), re.DOTALL)
    if not blocks:
        pytest.skip("its code is for the other device")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.py").write_text("\n".join(blocks))
    job = spmd_run("-n", 2, "page.py")
    assert job.returncode == 0, job.stderr


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / path).exists(), (page, path)
            assert not anchor or f"# {anchor.replace('-', ' ')}\n" in (page.parent / path).read_text().lower()


def test_the_table_of_operations_is_current():
    tool = runpy.run_path(ROOT / "tools" / "list_operations.py")
    assert tool["PAGE"].read_text().endswith(tool["tables"]())


@pytest.mark.parametrize(
    ("folder", "below"),
    [("kernels", ""), ("rules", ""), ("collectives", "kernels"), ("spmd", "kernels rules collectives")],
)
def test_imports_point_down(folder, below):
    folders = {"kernels", "rules", "collectives", "launch"}
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom | ast.Import):
                first, level = (
                    (getattr(node, "module", None) or node.names[0].name).split(".")[0],
                    getattr(node, "level", 0),
                )
                if level == 2 or (folder == "spmd" and level and first in folders):
                    assert first in below.split(), (path, first)
                elif not level:
                    assert first != "spmd" and (folder != "rules" or first in sys.stdlib_module_names), (path, first)
