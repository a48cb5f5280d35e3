"""What `spmd run` and `spmd check` start on each rank."""

import runpy
import sys
from pathlib import Path

from ..collectives.world import group_for
from .check.tracer import orders_from_environment, trace_this_process


def main() -> None:
    # Joining first lets the others notice a rank that ends before its script has made a mesh.
    group_for()
    orders = orders_from_environment()
    sys.argv = [word.removeprefix("+") for word in sys.argv[1:]]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    tracer, code = orders and trace_this_process(orders), None
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        code = stop.code
    if code:
        # In a job of several ranks this is spmd's own `sys.exit`, which notes the status.
        sys.exit(code)
    if tracer:
        tracer.finish()


if __name__ == "__main__":
    main()
