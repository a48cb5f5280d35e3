PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL_IO := .parallel-io

.PHONY: demo test test-all test-parallel-io test-gpu test-wheel sanitize lint docs bench

demo: $(VENV)/has-demo
	$(BIN)/python examples/compare_ranks.py $(ARGS)
	@printf '\nspmd check passes a correct script:\n\n'
	$(BIN)/spmd check examples/cg.py --ranks 1,2,3
	@printf '\nand names the line in one that is not:\n\n'
	$(BIN)/spmd check examples/planted_fault.py --ranks 1,2,3; test $$? = 1

test: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

# What `make test` leaves out.
test-all: $(VENV)/has-test
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

# PyPI has no builds of h5py and netCDF4 for MPI. The time limit turns a hang into a failure.
test-parallel-io: $(PARALLEL_IO)/ready
	PARALLEL_IO=1 EXPECTED_RANKS=3 MPIEXEC_TIMEOUT=150 $(PARALLEL_IO)/bin/mpiexec -n 3 \
		$(PARALLEL_IO)/bin/python -m pytest -q -x -p no:cacheprovider tests/io/test_parallel_io.py $(ARGS)

test-gpu: $(VENV)/has-test $(VENV)/has-cuda
	$(BIN)/python -m pytest -n 8 --device=cuda $(ARGS)

sanitize: $(VENV)/has-test $(VENV)/has-cuda
	compute-sanitizer --error-exitcode 1 $(BIN)/python tests/support/sanitized.py

# The demo from a built wheel, in a clean environment outside the checkout.
test-wheel: $(BIN)/python
	set -e; outside=$$(mktemp -d); trap 'rm -rf "$$outside"' EXIT; rm -rf build; \
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir "$$outside" .; \
	cp -r examples "$$outside"; cd "$$outside"; $(abspath $(BIN))/python -m venv env; \
	env/bin/python -m pip install --quiet "$$(ls spmd-*.whl)[mpich,demo]"; \
	env/bin/spmd check examples/field_stats.py --ranks 1,2

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p spmd

docs: $(VENV)/has-test
	$(BIN)/python tools/write_method_stubs.py
	$(BIN)/python tools/list_operations.py
	$(BIN)/python tools/write_reference.py

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[mpich,$*]"
	touch $@

# The two builds for MPI install together only with an older Python.
$(PARALLEL_IO)/ready: pyproject.toml
	@command -v micromamba >/dev/null || { echo "test-parallel-io needs micromamba on PATH, to install HDF5 and netCDF for MPI"; exit 1; }
	rm -rf $(PARALLEL_IO)
	micromamba create --yes --quiet --prefix $(abspath $(PARALLEL_IO)) --override-channels --channel conda-forge \
		python=3.12 pip mpich mpi4py 'h5py=*=mpi_mpich*' 'netcdf4=*=mpi_mpich*'
	$(PARALLEL_IO)/bin/python -m pip install --quiet --ignore-requires-python --editable . pytest hypothesis zarr
	touch $@
