PYTHON ?= python3
BIN := .venv/bin
# Development pins torch; the package itself accepts a range.
TORCH := torch==2.13.0

.PHONY: demo test test-slow lint bench

demo: .venv/.runtime
	$(BIN)/probe run examples/vae.py

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/pip install -q -e '.[bench]' $(TORCH)
	$(BIN)/python benchmarks/statistics_speed.py
	$(BIN)/python benchmarks/footprint.py
	$(BIN)/python benchmarks/step_time.py

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e .
	touch $@

.venv/.dev: .venv/.runtime
	$(BIN)/pip install -q -e '.[dev]' $(TORCH)
	touch $@
