PYTHON ?= python3
BIN := .venv/bin
OLDEST := .venv-oldest

.PHONY: run test test-slow lint settings test-oldest test-cuda-stub

run: .venv/.run
	$(BIN)/fastmcl train ring

test: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --ignore tests/cuda_stub -m "not slow"

# Every kernel's ahead-of-time builds, the large models traced whole, two benchmarks, and most jobs of two ranks.
test-slow: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 --ignore tests/cuda_stub -m slow

# The GPU path on a stub card. It is skipped unless torch is a CUDA 13 build.
test-cuda-stub: .venv/.dev
	$(BIN)/pytest -n auto --maxprocesses 4 tests/cuda_stub

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=kernels $(BIN)/lint-imports --no-cache

# docs/settings.md, from the docstrings in fastmcl/config/.
settings: .venv/.run
	$(BIN)/python docs/make_settings.py

# The op and the engine under the oldest supported torch and triton.
test-oldest: $(OLDEST)/.test
	$(OLDEST)/bin/pytest -n auto --maxprocesses 4 tests/op tests/layers tests/training

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.run: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[download]'
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(OLDEST)/.test: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet torch==2.11.0 triton==3.6.0 torchvision==0.26.0 --editable '.[test]'
	touch $@
