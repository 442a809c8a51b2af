PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: run test test-slow lint selftest docs

run: $(INSTALLED)
	$(BIN)/hwbench run --backend npu --mode sim

test: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist worksteal -m 'not slow'

test-slow: $(INSTALLED)
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

selftest: $(INSTALLED)
	$(BIN)/python -c 'from hwbench.plugins import registry; print(*registry().ops)' \
		| OMP_NUM_THREADS=1 xargs -P 2 -n 1 $(BIN)/hwbench selftest --seeds 20 --op

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
