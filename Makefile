PYTHON ?= python3
# Test processes.
JOBS ?= 2
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest -q -n $(JOBS)

.PHONY: run run-rocm test test-slow test-all selftest record lint docs

# The compiler needs a Python from 3.9 to 3.11 and a download. Without it, results say so.
run: $(INSTALLED)
	@HWBENCH_ASCEND_TOOLCHAIN="$${HWBENCH_ASCEND_TOOLCHAIN:-.venv/ascend}" $(BIN)/hwbench install-ascend \
		|| echo "Going on without the Ascend compiler: kernels are simulated, but not compiler-checked."
	$(BIN)/hwbench run --backend npu --mode sim

run-rocm: $(INSTALLED)
	$(BIN)/hwbench run --backend rocm --mode sim

test: $(INSTALLED)
	$(PYTEST) -m 'not slow' --dist worksteal

test-slow: $(INSTALLED)
	$(PYTEST) -m slow

test-all: lint
	$(PYTEST) --in-full

selftest: $(INSTALLED)
	$(PYTEST) --record tests/test_selftest.py

record: $(INSTALLED)
	$(PYTEST) --record -m recorded

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
