PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: setup demo test test-fast lint docs

setup: $(READY)

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -qq -c requirements-dev.txt torch
	$(BIN)/pip install -qq -r requirements-dev.txt -e ".[hf]"
	touch $@

demo: $(READY)
	$(BIN)/minimoment demo

# xdist would leave the files with few tests for last, and those are the slowest.
test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

test-fast: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	$(BIN)/mkdocs build

# Runs against other projects, each in an environment of its own. They are too slow for CI.
include $(wildcard integration/*.mk)
