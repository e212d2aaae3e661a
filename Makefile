PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: demo test lint benchmarks

demo: .venv/demo-ready
	$(BIN)/instep train digits --workers 3

test: .venv/dev-ready
	$(BIN)/pytest -q --numprocesses 2 --dist loadfile

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/dev-ready benchmarks/.peers benchmarks/.hivemind
	$(BIN)/python benchmarks/exactness.py
	$(BIN)/python benchmarks/recipes.py
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/faults.py
	$(BIN)/python benchmarks/soak.py
	$(BIN)/python benchmarks/server_speed.py
	$(BIN)/python benchmarks/server_accuracy.py
	$(BIN)/python benchmarks/server_tables.py
	$(BIN)/python benchmarks/clip_quality.py
	$(BIN)/python benchmarks/clip_memory.py
	$(BIN)/python benchmarks/clip_speed.py
	$(BIN)/python benchmarks/swarm_speed.py
	$(BIN)/python benchmarks/swarm_churn.py
	$(BIN)/python benchmarks/swarm_bandwidth.py

benchmarks/.peers: benchmarks/requirements.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ --requirement $<

benchmarks/.hivemind: benchmarks/requirements-hivemind.txt | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $@ --requirement $<

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[recipes]"
	touch $@

.venv/dev-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) ".[clip,recipes,ray,dev]"
	touch $@ .venv/demo-ready
