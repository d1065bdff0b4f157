PYTHON ?= python3
BIN := .venv/bin
QUICK := golden public_interface config client partitions server_optimisers weightings vector lanes

.PHONY: install run lint test quick reference gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

run: install
	$(BIN)/python run.py quickstart

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK:%=tests/test_%.py)

reference: install
	$(BIN)/python -m flwr_baselines.config.reference .

gpu-check: install
	$(BIN)/pip show --quiet pfl || $(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/python -m benchmarks.gpu_check
