PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint bench

demo: .venv/.runtime
	$(BIN)/python examples/flights.py

test: .venv/.dev
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 -m slow

bench: .venv/.dev
	$(BIN)/python -m benchmarks.compare $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that nothing else picks its version.
.venv/.runtime: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(PIP) torch==2.13.0
	$(PIP) --editable ".[examples]"
	touch $@

.venv/.dev: .venv/.runtime
	$(PIP) --editable ".[dask,s3,text,examples]" --group dev
	touch $@
