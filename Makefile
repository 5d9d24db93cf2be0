PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo bench test quick lint

demo: $(VENV)/.installed
	$(BIN)/surestep demo

bench: $(VENV)/.installed
	$(BIN)/surestep bench

test: lint
	$(BIN)/pytest -q

quick: $(VENV)/.installed-test
	$(BIN)/pytest -q -m "not slow"

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test]"
	touch $@ $(VENV)/.installed
