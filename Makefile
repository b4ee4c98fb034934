# Each target first makes a virtual environment, and compiles whatever has changed.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= -r requirements.txt
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Python then compiles only the modules that are used, and must keep them: the tests start many
# processes, and each would take seconds to compile torch again.
PIP := $(BIN)/pip install -q --no-compile
unexport PYTHONDONTWRITEBYTECODE
# Without huge pages, the tests' large float64 answers spend half their time in page faults.
test test-slow coverage: export THP_MEM_ALLOC_ENABLE ?= 1

# The build takes the visible GPU by itself. Without one, the tests read the machine code of two
# architectures, and the demo makes do with one unless the tests have built theirs.
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
TESTED := 8.0;9.0+PTX
ARCHITECTURES := $(TESTED)
demo: ARCHITECTURES := $(if $(wildcard $(VENV)/has-test),$(TESTED),8.0+PTX)
BUILD = TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),$(if $(GPU),,$(ARCHITECTURES)))"

.PHONY: demo test test-install test-slow coverage lint wheel kernels
.NOTPARALLEL:

demo: $(VENV)/has-bench kernels
	$(BIN)/python -m fused_ce
	$(BIN)/python -m examples.tiny_lm
	$(BIN)/python -m bench --suite quick

test: $(VENV)/has-test kernels
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 $(ARGS)

test-install: $(VENV)/has-test kernels
	$(BIN)/python -m pytest -q -n 2 -m install $(ARGS)

test-slow: $(VENV)/has-test kernels
	$(BIN)/python -m pytest -q -n 2 --dist=load -m slow $(ARGS)

coverage: $(VENV)/has-test kernels
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q -n auto --maxprocesses 4 $(ARGS)
	$(BIN)/coverage combine -q
	$(BIN)/coverage report

lint: $(VENV)/has-test $(VENV)/has-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

# For every GPU, whichever is visible here. torch brings its own libraries, so they stay out.
wheel: $(VENV)/has-torch
	$(PIP) auditwheel build patchelf
	rm -rf build/wheel build/lib.* dist/*.whl
	CUDA_VISIBLE_DEVICES= FUSED_CE_REQUIRE_CPU=1 FUSED_CE_REQUIRE_CUDA=1 \
		$(BIN)/python -m build --wheel --no-isolation --outdir build/wheel
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --exclude libtorch_cuda.so \
		--wheel-dir dist build/wheel/*.whl

kernels: $(VENV)/has-torch
	$(BUILD) $(BIN)/python setup.py -q build_ext --inplace

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-torch: Makefile requirements.txt $(VENV)/pyvenv.cfg
	$(PIP) $(TORCH) ninja "setuptools>=77"
	touch $@

$(VENV)/has-%: pyproject.toml $(VENV)/has-torch
	$(BUILD) $(PIP) --no-build-isolation -e ".[$*]"
	touch $@
