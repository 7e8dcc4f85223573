PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraint requirements-dev.lock
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
# uv does not read pip's settings, and a local folder of wheels can save a large download.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
ifeq ($(UV_FIND_LINKS),)
unexport UV_FIND_LINKS
endif

.PHONY: demo check test lint install dev lock

demo: install
	$(BIN)/sweepfit run quickstart

check: lint
	$(PYTEST) -m "not slow" -q $(ARGS)

test: dev
	$(PYTEST) $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sweepfit
	$(BIN)/lint-imports --no-logo

install: .venv/installed
dev: .venv/installed-dev

# Keeps the versions that are locked. `make lock ARGS=--upgrade` moves them.
lock: | $(BIN)/python
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock" \
		pyproject.toml --group dev --output-file requirements-dev.lock $(ARGS)

.venv/installed: pyproject.toml requirements-dev.lock | $(BIN)/python
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --group dev
	@touch $@

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sweepfit needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
	$(UV) venv --quiet --python .tools/bin/python .venv
