PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled when first imported, and once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-oldest lint docs bench gpu

# The tests' S3 server and client are kept apart, since botocore holds other packages back.
S3 := 'moto[s3]' flask flask-cors s3fs

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --upgrade --target .venv/s3 $(S3)
	touch $@

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

# The lower bounds of pyproject.toml are installed in front of .venv, which supplies torch and the
# test tools. Packages there that need newer versions are not used, so pip need not warn of them.
.venv-oldest/.installed: .venv/.installed scripts/oldest.py
	$(BIN)/python -m venv --clear .venv-oldest
	$(BIN)/python -c 'import sys; print(*sys.path, sep="\n")' \
		> "$$(echo .venv-oldest/lib/*/site-packages)/venv.pth"
	$(BIN)/python scripts/oldest.py > .venv-oldest/pins.txt
	.venv-oldest/bin/pip install --quiet --no-compile --no-warn-conflicts -r .venv-oldest/pins.txt
	touch $@

# What depends most on the versions of Dask, NumPy, pandas, PyArrow, xarray and Zarr.
CORE_TESTS := $(addprefix tests/, \
	backends/cluster/test_lost_chunks.py backends/cluster/test_names.py backends/on_demand \
	catalog chunks/test_ragged.py compat/test_dask_internals.py compat/test_graph_internals.py \
	dataset/test_from_table.py dataset/test_padding.py embedding/test_saving.py graph grids \
	map_rows order/test_frozen.py sources test_released_interface.py writer)

test-oldest: .venv-oldest/.installed
	.venv-oldest/bin/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow' $(CORE_TESTS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

# annbatch and insitubatch need Python 3.12 or later, and this package reads CSR with annbatch's
# version of AnnData. They are skipped if neither PYTHON nor this one is that new.
NEWER_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python) python3.12)

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.13.0
	.venv-bench/bin/pip install --quiet --editable '.[peers]' torch==2.13.0
	.venv-bench/bin/pip install --quiet --no-deps litdata
	-.venv-bench/bin/pip show --quiet annbatch || { $(NEWER_PYTHON) -m venv .venv-annbatch && \
		.venv-annbatch/bin/pip install --quiet 'annbatch[zarrs]' insitubatch distributed pyarrow \
		torch==2.13.0; }
	touch $@

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks --json benchmarks/results/latest.json $(ARGS)

# This installs nothing, so that it runs on a machine with no network.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))

gpu:
	@$(GPU_PYTHON) -m benchmarks.gpu --check
	TESTS_WITH_GPUS=1 $(GPU_PYTHON) -m pytest -m gpu tests/gpu; status=$$?; \
		$(GPU_PYTHON) -m benchmarks.gpu && exit $$status
