PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST_VENV ?= .venv-lowest
NEWEST_VENV ?= .venv-newest
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install install-dev install-lowest install-newest demo test test-all test-lowest test-newest test-gpu benchmark

install: $(VENV)/.installed

install-dev: $(VENV)/.installed-dev

$(VENV)/.installed-torch: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt torch
	touch $@

$(VENV)/.installed: $(VENV)/.installed-torch
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

# uv installs the many tools several times as fast. Unlike pip, it compiles them only if it is told to.
$(VENV)/.installed-dev: export UV_COMPILE_BYTECODE ?= true
$(VENV)/.installed-dev: $(VENV)/.installed-torch
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(VENV) -c constraints.txt -e '.[dev]'
	touch $(VENV)/.installed $@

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
	OMP_NUM_THREADS=1 $(1)/bin/pytest -q -n 2 --dist worksteal
endef

test: $(VENV)/.installed-dev
	$(call check,$(VENV))

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m exhaustive

$(LOWEST_VENV)/bin/uv $(NEWEST_VENV)/bin/uv: %/bin/uv:
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet uv

# Every requirement is pinned to its lower bound, so bounds that cannot be installed together fail here.
install-lowest: $(LOWEST_VENV)/bin/uv
	$(LOWEST_VENV)/bin/python .ci/lower_bounds.py > $(LOWEST_VENV)/lower-bounds.txt
	$< pip install --quiet --python $(LOWEST_VENV) -c $(LOWEST_VENV)/lower-bounds.txt -e '.[dev]'

install-newest: $(NEWEST_VENV)/bin/uv
	$< pip install --quiet --python $(NEWEST_VENV) --upgrade -e '.[dev]'

test-lowest: install-lowest
	$(call check,$(LOWEST_VENV))

test-newest: install-newest
	$(call check,$(NEWEST_VENV))

$(VENV)/.installed-cuda: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet -c constraints.txt -e '.[cuda]'
	touch $@

test-gpu: $(VENV)/.installed-cuda
	$(BIN)/python -m benchmarks.gpu

BENCHMARKS := reference 'reference --work questions' 'reference --work short' decoding jobs survival snapshots grouper rates \
	estimates sparse architectures long exactness steady predictions lengths ranks \
	'learning short' 'learning long' supervised objectives agents servers dpo

benchmark: $(VENV)/.installed-dev
	status=0; for one in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$one || status=1; done; exit $$status
