PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: install demo test test-gpu benchmark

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
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch sees no CUDA GPU.')"
	$(BIN)/pytest -q -m cuda
	$(BIN)/python -m benchmarks.reference --device cuda

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.reference
	$(BIN)/python -m benchmarks.reference --work questions
	$(BIN)/python -m benchmarks.reference --work short
	$(BIN)/python -m benchmarks.grouper
	$(BIN)/python -m benchmarks.rates
	$(BIN)/python -m benchmarks.estimates
	$(BIN)/python -m benchmarks.sparse
	$(BIN)/python -m benchmarks.long
	$(BIN)/python -m benchmarks.exactness
	$(BIN)/python -m benchmarks.steady
	$(BIN)/python -m benchmarks.predictions
	$(BIN)/python -m benchmarks.lengths
