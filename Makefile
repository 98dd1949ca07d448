PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint gpu-check

demo: .venv/.installed
	$(BIN)/lenstap demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lenstap
	$(BIN)/lint-imports

# Offline. GPU_PYTHON=python3 uses a Python that has the dependencies already, and installs nothing.
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: CHECKED = $(or $(GPU_PYTHON),$(BIN)/python)
gpu-check: $(if $(GPU_PYTHON),,.venv/.dev)
	@$(CHECKED) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else \
		f"gpu-check needs a CUDA device, and torch {torch.__version__} finds none")'
	$(CHECKED) -m pytest -m cuda
	$(CHECKED) -m benchmarks.capture --device cuda --random-weights --steps 16 --repeats 3
	$(CHECKED) -m benchmarks.memory --device cuda --random-weights
	$(CHECKED) -m benchmarks.patching --device cuda --random-weights
	$(CHECKED) -m benchmarks.corpus --device cuda --random-weights --max-tokens 200000

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[dev]'
	touch $@
