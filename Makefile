PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint benchmarks

demo: $(VENV)/.examples $(VENV)/.prices
	$(BIN)/python notebooks/quickstart.py

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.benchmarks $(VENV)/.prices
	$(BIN)/python -m benchmarks.dense
	$(BIN)/python -m benchmarks.pruning
	$(BIN)/python -m benchmarks.reconstruction

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only skfolio's data file is read. Its dependency cvxpy-base would overwrite cvxpy.
$(VENV)/.prices: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps skfolio
	touch $@

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
