"""The examples, and what they print."""

from jobs import ROOT, script

FINGERPRINTS = {
    "heat": "49b73db0d6d3db16",
    "cg": "205ac5992516775a",
    "kmeans": "3fe5f187ccfe7dbe",
    "train": "297596703bae8da4",
    "mpi4py_dropin": "70dcb43b590d83b2",
    "monte_carlo": "0fa0e585fcde3e7b",
}


def example(name):
    return ROOT / "examples" / f"{name}.py"


def one_after_another(folder, names):
    """One job for all of them, since starting ranks takes longer than they do."""
    paths = [str(example(name)) for name in names]
    return script(folder, f"import runpy\nfor path in {paths}:\n    runpy.run_path(path, run_name='__main__')")
