PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test test-slow lint selftest

run: $(INSTALLED)
	$(BIN)/hwbench run --backend npu --mode sim

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

selftest: $(INSTALLED)
	$(BIN)/hwbench selftest --seeds 20

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
