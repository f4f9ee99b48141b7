PYTHON ?= python3
BIN := .venv/bin

.PHONY: setup demo test lint gpu gpu-figures

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 14) and "Lookalike needs Python 3.14 or newer: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'pip>=26.3'
	$(BIN)/python -m pip install --quiet --prefer-binary --editable . --group dev
	touch $@

demo: setup
	$(BIN)/lookalike demo

# The tests start hundreds of processes, and each would compile the source again where Python writes no bytecode.
test: setup
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two FAISS wheels overwrite each other's files, so both go before one comes back.
gpu: setup
	$(BIN)/python -m pip uninstall --quiet --yes faiss-cpu faiss-gpu
	$(BIN)/python -m pip install --quiet --only-binary :all: --group gpu

# It installs nothing, so that it also works on a bare GPU machine.
gpu-figures:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu --output build/gpu-figures.json $(ARGS)
