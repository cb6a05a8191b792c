PYTHON ?= python3
BIN := .venv/bin
# Development pins torch; the package itself accepts a range.
TORCH := torch==2.16.0
# uv installs torch's 5 GB in a fifth of pip's time.
INSTALL := $(BIN)/uv pip install -q --python $(BIN)/python
EXTENSION := vscode-extension
NPM := npm --prefix $(EXTENSION) --silent
# Tests start many processes, and each would compile probe anew.
unexport PYTHONDONTWRITEBYTECODE
# Real editors for `make test-editor`.
EDITORS := .tools/editors
BENCHMARKS := statistics_speed footprint step_time rollouts commands distributed_step recording perturbation compare editor view daemon

.PHONY: demo test test-slow lint bench vsix lint-extension test-editor editor-tools

demo: .venv/.runtime
	$(BIN)/probe demo

test: lint
	$(BIN)/pytest -q -n 3 --dist worksteal

test-slow: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(INSTALL) -e '.[bench]' $(TORCH)
	$(INSTALL) --no-deps --python-version 3.14 mindstudio-probe==26.2.0
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $${missed:-0}

vsix: dist/probe.vsix

lint-extension: $(EXTENSION)/node_modules/.installed
	$(NPM) run lint

test-editor: .venv/.runtime editor-tools
	PATH="$(abspath $(BIN)):$$PATH" $(EDITORS)/bin/nvim --clean --headless -l tests/editor/neovim.lua
	PATH="$(abspath $(BIN)):$$PATH" $(NPM) test

editor-tools: lint-extension vsix $(EDITORS)/.installed

dist/probe.vsix: $(EXTENSION)/node_modules/.installed $(EXTENSION)/README.md $(wildcard $(EXTENSION)/src/*.ts)
	mkdir -p dist
	$(NPM) run package -- --out ../$@

$(EXTENSION)/node_modules/.installed: $(EXTENSION)/package.json $(EXTENSION)/package-lock.json
	npm --prefix $(EXTENSION) ci
	touch $@

# The .ignore keeps ruff out of the editors' files where there is no git checkout.
$(EDITORS)/.installed:
	mkdir -p .tools && echo '*' > .tools/.ignore
	micromamba create -q -y -p "$(abspath $(EDITORS))" --override-channels -c conda-forge code-server=4.114 nvim=0.12
	touch $@

.venv/.runtime: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv
	$(INSTALL) -e . $(TORCH)
	touch $@

.venv/.dev: .venv/.runtime
	$(INSTALL) -e '.[dev]' $(TORCH)
	touch $@
