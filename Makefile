PYTHON ?= python3
BIN := .venv/bin

# Modules are compiled when first imported, and once: the tests start hundreds of processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint docs bench

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	touch $@

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m slow

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/mkdocs build --strict

# annbatch and insitubatch need Python 3.12 or later. They are skipped if neither PYTHON nor this
# one is that new.
NEWER_PYTHON ?= $(firstword $(wildcard $(HOME)/.pyenv/versions/3.1[2-9]*/bin/python) python3.12)

.venv-bench/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet torch==2.13.0
	.venv-bench/bin/pip install --quiet --editable '.[peers]' torch==2.13.0
	.venv-bench/bin/pip install --quiet --no-deps litdata
	-.venv-bench/bin/pip show --quiet annbatch || { $(NEWER_PYTHON) -m venv .venv-annbatch && \
		.venv-annbatch/bin/pip install --quiet 'annbatch[zarrs]' insitubatch distributed; }
	touch $@

bench: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks --json benchmarks/results/latest.json $(ARGS)
