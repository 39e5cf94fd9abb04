PYTHON ?= python3
VENV ?= .venv
PINS ?= constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint $(PINS) --editable

.PHONY: train test test-quick test-oldest test-newest lint benchmark gpu-check

train: $(VENV)/has-core
	$(BIN)/python trainer.py $(ARGS)

test: $(VENV)/has-test
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-quick:
	$(MAKE) test ARGS="-m 'not slow' $(ARGS)"

# The oldest Python with the lowest versions that pyproject.toml allows; the newest with any.
test-oldest:
	$(MAKE) test PYTHON=python3.11 VENV=.venv-oldest PINS=constraints-lowest.txt

test-newest:
	$(MAKE) test PYTHON=python3.14 VENV=.venv-newest PINS=/dev/null

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/has-benchmark
	$(BIN)/python -m benchmarks.speed $(ARGS)

# It installs nothing, so that it needs no network. It uses .venv if that is there.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-core: pyproject.toml $(PINS) | $(BIN)/python
	@echo "Installing briskrl and its dependencies into $(VENV)"
	$(INSTALL) .
	@touch $@

$(VENV)/has-%: $(VENV)/has-core
	$(INSTALL) '.[$*]'
	@touch $@
