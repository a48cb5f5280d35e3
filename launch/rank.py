"""What `spmd run` starts on each rank."""

import runpy
import sys
from pathlib import Path

from ..collectives.world import group_for

if __name__ == "__main__":
    # Joining first lets the others notice a rank that ends before its script has made a mesh.
    group_for()
    sys.argv = [word.removeprefix("+") for word in sys.argv[1:]]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
