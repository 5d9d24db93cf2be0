PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Work stealing keeps neighbouring tests in one process, where they share imports, kernels and groups of ranks.
PYTEST := $(BIN)/pytest -q -n logical --maxprocesses 4 --dist worksteal

.PHONY: demo bench test interpreted gpu quick lint wheel

demo: $(VENV)/.installed
	$(BIN)/surestep demo

bench: $(VENV)/.installed
	$(BIN)/surestep bench

test: lint interpreted
	$(PYTEST)

# Every test of a back end, on the GPU kernels under Triton's interpreter.
interpreted: $(VENV)/.installed-test
	TRITON_INTERPRET=1 SURESTEP_BACKEND=gpu $(PYTEST) -m backend

# On a machine with a GPU. It installs nothing, and uses $(PYTHON) as it is.
gpu:
	$(PYTHON) scripts/check_gpu.py

# Builds the wheel, installs it alone in a new environment, and runs the demo from there.
wheel:
	$(PYTHON) scripts/check_install.py

quick: $(VENV)/.installed-test
	$(PYTEST) -m "not slow" --ignore tests/integrations

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# mmcv 1.x has no wheel, and builds only with the pkg_resources of an older setuptools.
$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[test]" "setuptools<81" wheel
	$(BIN)/pip install --quiet --no-build-isolation mmcv==1.7.2
	touch $@ $(VENV)/.installed
