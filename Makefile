ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := Scripts
else
PYTHON ?= python3
BIN := bin
endif
CONDA ?= micromamba

MAIN := .venv/$(BIN)
PEERS := .venv-peers/$(BIN)
OLDEST := .venv-oldest/$(BIN)
INSTALL := -m pip install --quiet
PINNED := $(INSTALL) --constraint constraints.txt
# Two workers of one thread each. A file stays on one worker, with its fixtures.
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test lint check-pins test-integration test-slow test-oldest bench llama

test test-integration test-oldest: export OMP_NUM_THREADS := 1
test test-integration test-oldest: export MKL_NUM_THREADS := 1

demo: .venv/ready
	$(MAIN)/lmcredit demo

test: .venv/ready-dev
	$(MAIN)/python $(PYTEST)

lint: .venv/ready-dev
	$(MAIN)/ruff check .
	$(MAIN)/ruff format --check .
	$(MAIN)/lint-imports --no-cache
	$(MAIN)/mypy

check-pins: .venv/ready-dev
	$(MAIN)/python .ci/pins.py check

test-integration: .venv/ready-dev
	$(MAIN)/python $(PYTEST) -rfEs -m integration

test-slow: .venv-peers/ready
	$(PEERS)/python -m pytest -m "slow or peers"

# The only environment with the `verl` extra, which the pinned transformers is too new for.
test-oldest: .venv-oldest/ready
	$(OLDEST)/python $(PYTEST) -m "not slow and not peers"

bench: .venv-peers/ready
	$(PEERS)/python -m benchmarks $(ONLY)

# llama.cpp, for the tests of `Server` and the benchmark of `sample`. One on the PATH does as well.
llama: .venv-llama

.venv-llama:
	$(CONDA) create --yes --quiet --prefix ./$@ --override-channels --channel conda-forge "llama.cpp=9222=cpu*"

%/pyvenv.cfg:
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'lmcredit needs Python 3.11 or later: name one, as in make PYTHON=python3.11')"
	$(PYTHON) -m venv $*

.venv/ready: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(MAIN)/python $(PINNED) --editable .
	@echo done > $@

.venv/ready-dev: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(MAIN)/python $(PINNED) --editable ".[dev]"
	@echo done > .venv/ready
	@echo done > $@

.venv-peers/ready: pyproject.toml constraints.txt benchmarks/requirements.txt | .venv-peers/pyvenv.cfg
	$(PEERS)/python $(PINNED) --editable ".[test]" --requirement benchmarks/requirements.txt
	$(PEERS)/python $(PINNED) --no-deps verl==0.9.1 openrlhf==0.11.2 torchtune==0.6.1 stable-baselines3==2.9.2
# CleanRL asks for an older Python. Only its source is read.
	$(PEERS)/python $(PINNED) --no-deps --ignore-requires-python cleanrl==1.2.0
	@echo done > $@

.venv-oldest/ready: pyproject.toml | .venv-oldest/pyvenv.cfg
	$(OLDEST)/python .ci/pins.py floors > .venv-oldest/floors.txt
	$(OLDEST)/python $(INSTALL) --constraint .venv-oldest/floors.txt --editable ".[test,verl]"
	@echo done > $@
