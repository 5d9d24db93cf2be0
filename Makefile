PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TRAINERS := $(VENV)/trainers
INTO_FOLDER = install --quiet --no-deps --upgrade --target $(@D)
# Work stealing keeps neighbouring tests in one process, where they share imports, kernels and groups of ranks.
PYTEST := $(BIN)/pytest -q -n logical --maxprocesses 4 --dist worksteal

.PHONY: demo bench test interpreted trainers gpu quick lint wheel

demo: $(VENV)/.installed
	$(BIN)/surestep demo

bench: $(VENV)/.installed
	$(BIN)/surestep bench

test: lint interpreted trainers
	$(PYTEST)

# Every test of a back end, on the GPU kernels under Triton's interpreter.
interpreted: $(VENV)/.installed-test
	TRITON_INTERPRET=1 SURESTEP_BACKEND=gpu $(PYTEST) -m backend

# The trainers whose requirements conflict with the others'. Each gets a folder, which only its test imports from.
trainers: $(TRAINERS)/fairseq/.installed $(TRAINERS)/mmyolo/.installed

# On a machine with a GPU. It installs nothing, and uses $(PYTHON) as it is.
gpu:
	$(PYTHON) scripts/check_gpu.py

# Builds the wheel, installs it alone in a new environment, and runs the demo from there.
wheel:
	$(PYTHON) scripts/check_install.py

quick: $(VENV)/.installed-test
	$(PYTEST) -m "not slow" --ignore tests/integrations

# import-linter needs Python 3.11.
lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	test ! -e $(BIN)/lint-imports || $(BIN)/lint-imports --no-cache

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

# fairseq's last wheel is for Python 3.8, and the test uses none of its compiled parts. pip 24.1 and later
# refuse the metadata of the omegaconf that it needs.
$(TRAINERS)/fairseq/.installed: | $(BIN)/pip
	$(BIN)/pip $(INTO_FOLDER) --no-compile "pip==24.0" bitarray colorama lxml portalocker sacrebleu tabulate
	$(BIN)/pip $(INTO_FOLDER) --no-compile --python-version 3.8 --platform manylinux1_x86_64 fairseq==0.12.2
	PYTHONPATH=$(@D) $(BIN)/python -m pip $(INTO_FOLDER) antlr4-python3-runtime==4.8 hydra-core==1.0.7 omegaconf==2.0.6
	touch $@

$(TRAINERS)/mmyolo/.installed: | $(BIN)/pip
	$(BIN)/pip $(INTO_FOLDER) --no-compile mmyolo==0.6.0 mmdet==3.3.0 mmcv-lite==2.0.1 \
		prettytable pycocotools shapely six terminaltables
	touch $@
