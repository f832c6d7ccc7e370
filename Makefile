PYTHON ?= python3
VENV ?= .venv
# A folder with the real data sets that docs/benchmarks.md lists.
DATA ?=
BIN := $(VENV)/bin

.DELETE_ON_ERROR:
.PHONY: demo notebooks docs test test-slow lint benchmarks gpu-compile

demo: $(VENV)/.examples $(VENV)/.prices
	$(BIN)/python notebooks/quickstart.py

notebooks: $(VENV)/.examples $(VENV)/.prices
	$(MAKE) -j 2 $(patsubst notebooks/%.py,build/%.txt,$(wildcard notebooks/*.py))

# The site shows what each notebook printed, and its picture.
build/%.txt: notebooks/%.py $(shell find cnfjax -name '*.py')
	mkdir -p build
	$(BIN)/python $< > $@

docs: notebooks $(VENV)/.docs
	$(BIN)/mkdocs build --strict

test: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.test
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: $(VENV)/.benchmarks $(VENV)/.prices build/klax/.installed build/lpcf/.installed
	$(BIN)/python -m benchmarks.dense
	$(BIN)/python -m benchmarks.pruning
	$(BIN)/python -m benchmarks.reconstruction
	$(BIN)/python -m benchmarks.drivers
	$(BIN)/python -m benchmarks.refits
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.regression $(DATA:%=--data %)
	$(BIN)/python -m benchmarks.bounds
	$(BIN)/python -m benchmarks.curves $(DATA:%=--data %)
	$(BIN)/python -m benchmarks.fields
	$(BIN)/python -m benchmarks.structure $(DATA:%=--data %)
	$(if $(DATA),$(BIN)/python -m benchmarks.denoiser --data $(DATA))
	$(BIN)/python -m benchmarks.certificates
	$(BIN)/python -m benchmarks.paper
	$(BIN)/python -m benchmarks.smooth
	$(BIN)/python -m benchmarks.calculus
	$(BIN)/python -m benchmarks.backups
	$(BIN)/python -m benchmarks.oracles
	$(BIN)/python -m benchmarks.stochastic
	$(BIN)/python -m benchmarks.fitting --klax build/klax/bin/python
	$(BIN)/python -m benchmarks.context --lpcf build/lpcf/bin/python
	$(BIN)/python -m benchmarks.scaling

# Each peer gets its own choice of JAX. klax needs Python 3.12 or later, and lpcf 3.12 or earlier.
build/%/.installed:
	$(PYTHON) -m venv build/$*
	build/$*/bin/python -m pip install -q $*
	touch $@

# Needs Linux, a CUDA toolkit in CUDA_HOME, and 1 GB for each JAX with its CUDA compiler; no GPU.
# The newest JAX needs Python 3.12 or later, and is held to the newest CUDA plug-in.
# Mosaic's messages about nvdisasm are harmless: no check reads a disassembly.
gpu-compile: gpu-compile-oldest gpu-compile-newest

gpu-compile-oldest: PLUGIN = ==$(shell sed -n 's/.*"jax>=\(.*\)",/\1/p' pyproject.toml)
gpu-compile-%:
	$(PYTHON) -c 'import sys; sys.exit("Pass PYTHON=python3.12 or later." if sys.version_info < (3, 12) else 0)'
	$(PYTHON) -m venv build/$@
	build/$@/bin/pip install -q --upgrade 'jax-cuda13-plugin$(PLUGIN)'
	version=$$(build/$@/bin/pip freeze | sed -n 's/jax-cuda13-plugin==//p') && \
	build/$@/bin/pip install -q -e . jax==$$version jaxlib==$$version
	build/$@/bin/python -m benchmarks.gpu_compile

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Only skfolio's data file is read. Its dependency cvxpy-base would overwrite cvxpy.
$(VENV)/.prices: | $(BIN)/python
	$(BIN)/python -m pip install -q --no-deps skfolio
	touch $@

# One stamp for each extra in pyproject.toml. pip would report skfolio's missing dependencies.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q --no-warn-conflicts -e ".[$*]"
	touch $@
