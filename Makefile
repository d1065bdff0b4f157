PYTHON ?= python3
BIN := .venv/bin
QUICK := test_golden.py test_public_interface.py partitions flwr_baselines/config \
	clients/test_client.py clients/test_vector.py strategies/test_server_optimisers.py \
	strategies/test_weightings.py

.PHONY: install run lint test quick slow reference docs gpu-check

install: .venv/.installed

.venv/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	@# The tests' oracle stays apart: its own `examples` and `benchmarks` would shadow ours.
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/oracles opacus opt-einsum
	touch $@

run: install
	$(BIN)/python run.py quickstart

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow"

slow: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m slow

quick: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(QUICK:%=tests/%)

reference: install
	$(BIN)/python -m flwr_baselines.config.catalogue
	$(BIN)/python -m flwr_baselines.config.reference .
	$(BIN)/python -m flwr_baselines.assembly.refusals.page .
	$(BIN)/python -m flwr_baselines.cli.page .

docs: install
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs --doctree-dir build/docs . site
	cp site/README.html site/index.html

gpu-check: install
	$(BIN)/pip show --quiet pfl || $(BIN)/pip install --quiet --editable ".[benchmark]"
	$(BIN)/python -m benchmarks.gpu_check
