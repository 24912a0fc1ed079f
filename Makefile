PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# The tests start hundreds of processes, which would each compile the source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest

.PHONY: install demo test test-long lint check-install benchmark

install: $(VENV)/installed

demo: install
	$(BIN)/rgma demo

test: $(VENV)/installed-dev
	$(PYTEST) -m 'not long' --numprocesses 4 --dist worksteal

test-long: $(VENV)/installed-dev
	$(PYTEST) -m long --numprocesses 3

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-install: install
	.ci/check-install $(BIN)/python

benchmark: install
	$(INSTALL) --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "R-GMA needs Python 3.15 or later: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable '.[dev]'
	@touch $@
