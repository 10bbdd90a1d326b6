PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test test-all test-gpu benchmark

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

test: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 -m exhaustive

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA GPU.')"
	$(BIN)/pytest -q -m cuda
	$(BIN)/python -m benchmarks.reference --device cuda

BENCHMARKS := reference 'reference --work questions' 'reference --work short' survival grouper rates estimates sparse \
	long exactness steady predictions lengths ranks 'learning short' 'learning long' supervised objectives

benchmark: $(VENV)/.installed-dev
	status=0; for one in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$one || status=1; done; exit $$status
