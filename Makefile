PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/demo-ready
	-$(BIN)/crosstrain check examples/demo/train.py
	$(BIN)/crosstrain run --virtual --target cuda examples/demo/train.py

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch comes first, so that no other package chooses its version.
.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q scikit-learn -e .
	touch $@

.venv/test-ready: .venv/demo-ready requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
