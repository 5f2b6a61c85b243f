PYTHON ?= python3
BIN := .venv/bin
# Installing compiles them.
KERNELS := $(wildcard validator/kernels/*.[ch])

.PHONY: demo test lint docs bench test-container

demo: .venv/.installed
	@$(BIN)/python examples/demo/show.py

test: .venv/.developer
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/quantvet explain --all > docs/rules.md

bench: .venv/.developer
	$(BIN)/python -m benchmarks.bench $(ROWS)

test-container:
	bash scripts/test-container.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.developer: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@ .venv/.installed
