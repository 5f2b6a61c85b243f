PYTHON ?= python3
BIN := .venv/bin
# Installing compiles them.
KERNELS := $(wildcard validator/kernels/*.[ch])

TORCH := torch==2.13.0
CONDA_TOOL := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name) 2>/dev/null)))

.PHONY: demo test lint docs contract bench tools torch-version test-workflows test-container

demo: .venv/.installed
	@$(BIN)/python examples/demo/show.py

test: .venv/.developer
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: .venv/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/quantvet explain --all > docs/rules.md

contract: .venv/.developer
	$(BIN)/python -m tests.api.promised

bench: .venv/.developer
	$(BIN)/python -m benchmarks.bench $(ROWS)

test-workflows: .venv/.developer tools
	$(BIN)/python -m pytest tests/workflows/under_act.py

test-container:
	bash scripts/test-container.sh

# llama.cpp judges the GGUF tests, actionlint checks the workflows, and act runs them.
tools: .tools/bin/act

.tools/bin/act:
	$(if $(CONDA_TOOL),,$(error llama.cpp comes from conda-forge: install micromamba, mamba or conda))
	rm -rf .tools
	$(CONDA_TOOL) create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge \
		'llama.cpp=9222=cpu*' actionlint act

torch-version:
	@echo '$(TORCH)'

.venv/.torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)' 'transformers>=5,<6' accelerate peft sentencepiece
	@touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.developer: pyproject.toml $(KERNELS) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@touch $@ .venv/.installed
