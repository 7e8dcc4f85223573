PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
# uv does not read pip's settings, and a local folder of wheels can save a large download.
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
ifeq ($(UV_FIND_LINKS),)
unexport UV_FIND_LINKS
endif

.PHONY: demo test lint install dev

demo: install
	$(BIN)/sweepfit run quickstart

test: dev
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sweepfit
	$(BIN)/lint-imports --no-logo

# Always installs again: the editable install is a tree of links, and a new file needs its link.
install dev: $(BIN)/python
	@$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable . $(if $(filter dev,$@),--group dev)
	@$(BIN)/python -m compileall -q build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "sweepfit needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv
	$(UV) venv --quiet --python .tools/bin/python .venv
