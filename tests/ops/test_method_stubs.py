"""The stub that shows the array's methods to type checkers."""

import runpy

from jobs import ROOT


def test_the_stub_is_current():
    tool = runpy.run_path(ROOT / "tools" / "write_method_stubs.py")
    assert tool["STUB"].read_text() == tool["stub"](), "run tools/write_method_stubs.py"
