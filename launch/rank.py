"""What `spmd run` and `spmd check` start on each rank."""

import runpy
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

from ..collectives.world import end_the_job, group_for
from .tracer import orders_from_environment, tracing

_SECONDS_FOR_OTHERS_TO_END = 3


def main() -> None:
    # Joining first lets the others notice a rank that ends before its script has made a mesh.
    group, orders = group_for(), orders_from_environment()
    sys.argv = [word.removeprefix("+") for word in sys.argv[1:]]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        with tracing(orders) if orders else nullcontext():
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code and group.size > 1:
            # The others may be in a wait that is not spmd's.
            cause = f"it called sys.exit({stop.code!r}), and other ranks went on\n"
            timer = threading.Timer(
                _SECONDS_FOR_OTHERS_TO_END, end_the_job, [cause, stop.code if isinstance(stop.code, int) else 1]
            )
            timer.daemon = True
            timer.start()
        raise


if __name__ == "__main__":
    main()
