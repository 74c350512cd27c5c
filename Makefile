PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
ROUNDS ?= 1
CONSTRAINTS ?= constraints.txt
SELECTED ?= not extended
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint $(CONSTRAINTS)
PYTEST := $(BIN)/python -m pytest --numprocesses 2 --dist loadscope

.PHONY: demo install test test-extended lint benchmark lowest-versions arm64 windows

demo: install  ## Train on MNIST, or without a network on the built-in sample, then prove that the run repeats
	$(BIN)/mnistlab data fetch mnist && data=mnist || data=mnist-mini; $(BIN)/mnistlab train cnn $$data -m 1 -b 64
	$(BIN)/mnistlab verify-repro

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(INSTALL) --editable '.[dev,onnx]'
	touch $@

test: install
	$(BIN)/python -m compileall -q mnistlab  # hundreds of processes import it
	$(PYTEST) -m '$(SELECTED)'

$(VENV)/.extended: $(VENV)/.installed
	$(INSTALL) --editable '.[benchmarks,test-extended]'
	touch $@

test-extended: $(VENV)/.extended  ## The slow tests, and those that need timm, Lightning, Transformers and others
	$(PYTEST) -m extended -o norecursedirs='.*' --no-loadscope-reorder

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

benchmark: $(VENV)/.extended
	$(BIN)/python -m benchmarks

lowest-versions: install  ## The tests with the lowest versions that are allowed
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct --no-deps \
		--extra onnx --extra slurm --output-file $(VENV)/lowest.txt pyproject.toml
	$(MAKE) test SELECTED= VENV=$(VENV)-lowest CONSTRAINTS=$(VENV)/lowest.txt

arm64: install  ## The reference receipts on an emulated ARM64 CPU
	PATH=$(abspath $(BIN)):$$PATH tests/portability/arm64.sh $(abspath $(VENV))-arm64

windows: install  ## The everyday commands on the Windows builds, under Wine, and their records on Linux
	PATH=$(abspath $(BIN)):$$PATH tests/portability/windows.sh $(abspath $(VENV))-windows $(ROUNDS)
