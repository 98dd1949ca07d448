PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
OLDEST ?= .venv-oldest
SCRIPT := lenstap/report/templates/views.js

.PHONY: demo test test-oldest lint

demo: .venv/.installed
	$(BIN)/lenstap demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# By hand: it downloads another torch. PYTHON must be 3.11 or 3.12. TESTS picks some of the suite.
test-oldest: | $(OLDEST)/bin/python
	$(OLDEST)/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]' torchvision
	$(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lenstap
	$(BIN)/lint-imports
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint --rules-include=eqeqeq,no-eval,no-undef $(SCRIPT)
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno fmt --check --line-width 100 $(SCRIPT)

# Offline. GPU_PYTHON=python3 takes a Python that is set up already; docs/gpu.md has the rest.
GPU_PARTS := $(addprefix gpu-check-,main chats tests real capture memory patching circuits corpus large)
GPU_RUN = timeout 470 $(or $(GPU_PYTHON),$(BIN)/python)
# What an image with PyTorch, transformers, pytest and the usual scientific packages lacks.
GPU_LACKS ?= transformer-lens datasets dill multiprocess concept-erasure
GPU_PYTHON_VERSION ?= 3.12
BENCHMARK = $(GPU_RUN) $(if $(REHEARSAL),-m tests.stand_in) -m benchmarks.$1 \
	--random-weights $(if $(REHEARSAL),$3,$2)

.PHONY: gpu-check gpu-rehearsal gpu-ready gpu-wheels $(GPU_PARTS)
.NOTPARALLEL:

# A part that fails does not stop the others.
gpu-check:
	$(MAKE) --keep-going $(GPU_PARTS)

# The same parts, tiny and on the stand-in.
gpu-rehearsal:
	$(MAKE) gpu-check REHEARSAL=1

$(GPU_PARTS): export HF_HUB_OFFLINE = 1
$(GPU_PARTS): export PYTHONUNBUFFERED = 1
$(GPU_PARTS): export PYTHONPATH := $(CURDIR):$(CURDIR)/wheels/site$(PYTHONPATH:%=:%)
$(GPU_PARTS): gpu-ready

gpu-ready: $(if $(GPU_PYTHON),,.venv/.dev) $(if $(wildcard wheels/*.whl),wheels/site)
	@$(if $(REHEARSAL),,$(GPU_RUN) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() \
		else f"torch {torch.__version__} finds no GPU; make gpu-rehearsal needs none")')

# Each benchmark has its flags for a GPU, and then those for the rehearsal.
gpu-check-main:
	$(call BENCHMARK,main_job,,--tiny)
gpu-check-chats:
	$(call BENCHMARK,main_job --chats --only tables,--states 4,--tiny)
gpu-check-tests:
	$(GPU_RUN) -m pytest -m 'cuda and not cuda(real=True) and not pretrained'
gpu-check-real:
	$(GPU_RUN) -m pytest -m 'cuda(real=True) and not pretrained'
gpu-check-capture:
	$(call BENCHMARK,capture --device cuda --only disk peers forward training,\
		--steps 16 --repeats 3,--layers 2 --steps 1 --repeats 1 --scale 0.01)
gpu-check-memory:
	$(call BENCHMARK,memory --device cuda --only cost agreement,,--tiny --repeats 1)
gpu-check-patching:
	$(call BENCHMARK,patching --device cuda,,--layers 1)
gpu-check-circuits:
	$(call BENCHMARK,circuits edges --device cuda,,--layers 2)
gpu-check-corpus:
	$(call BENCHMARK,corpus --device cuda,--max-tokens 200000,--max-tokens 500)
gpu-check-large:
	$(call BENCHMARK,large_model,,--tiny)

gpu-wheels:
	rm -rf wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest wheels \
		--python-version $(GPU_PYTHON_VERSION) --constraint constraints-oldest.txt $(GPU_LACKS)

wheels/site: $(wildcard wheels/*.whl)
	$(GPU_RUN) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target $@ $^

$(BIN)/python $(OLDEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/.installed: setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.dev: .venv/.installed
	$(PIP) --editable '.[dev]'
	touch $@
