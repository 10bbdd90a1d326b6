PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST_VENV ?= .venv-lowest
NEWEST_VENV ?= .venv-newest
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install install-lowest install-newest demo test test-all test-lowest test-newest test-gpu benchmark

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@

runs/needles/eval.jsonl: | install
	$(BIN)/longstraw needles runs/needles --model_name $(DEMO_MODEL)

demo: install runs/needles/eval.jsonl
	$(BIN)/longstraw train examples/demo.yaml

# Runs every default check with the tools of the environment $(1).
define check
	$(1)/bin/ruff check .
	$(1)/bin/ruff format --check .
	$(1)/bin/mypy --num-workers 2
	$(1)/bin/lint-imports
	OMP_NUM_THREADS=1 $(1)/bin/pytest -q -n 2
endef

test: $(VENV)/.installed-dev
	$(call check,$(VENV))

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m exhaustive

# Installs into the environment $(1) by uv's resolution strategy $(2), since pip cannot choose the lowest versions.
# It resolves again each time, so that a new release or a changed bound is picked up.
define resolve
	test -x $(1)/bin/uv || { $(PYTHON) -m venv $(1) && $(1)/bin/pip install --quiet uv; }
	$(1)/bin/uv pip install --quiet --python $(1) --upgrade --resolution $(2) -r pyproject.toml --extra dev -e .
endef

install-lowest:
	$(call resolve,$(LOWEST_VENV),lowest-direct)

install-newest:
	$(call resolve,$(NEWEST_VENV),highest)

test-lowest: install-lowest
	$(call check,$(LOWEST_VENV))

test-newest: install-newest
	$(call check,$(NEWEST_VENV))

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA GPU.')"
	$(BIN)/pytest -q -m cuda
	$(BIN)/python -m benchmarks.reference --device cuda

BENCHMARKS := reference 'reference --work questions' 'reference --work short' survival grouper rates estimates sparse \
	long exactness steady predictions lengths ranks 'learning short' 'learning long' supervised objectives

benchmark: $(VENV)/.installed-dev
	status=0; for one in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$one || status=1; done; exit $$status
