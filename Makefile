# Each target first makes a virtual environment and builds the kernels, if either is out of date.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch>=2.10
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# The libraries are built in the checkout, so it is set up for one environment at a time.
BUILT := build/built-for-$(notdir $(VENV))

.PHONY: demo test test-install lint

demo: $(BUILT)
	$(BIN)/python -m examples.tiny_lm
	$(BIN)/python -m bench --suite quick

test: $(BUILT)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

test-install: $(BUILT)
	$(BIN)/python -m pytest -q -m install $(ARGS)

lint: $(BUILT)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(BUILT): setup.py pyproject.toml $(shell find csrc -type f) $(VENV)/pyvenv.cfg
	rm -f build/built-for-*
	$(BIN)/pip install -q "$(TORCH)" "setuptools>=77"
	$(BIN)/pip install -q --no-build-isolation -e ".[test,lint]"
	$(BIN)/python -m fused_ce
	mkdir -p build && touch $@
