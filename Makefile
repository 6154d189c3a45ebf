PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint docs data bench xla

demo: .venv/demo-ready
	-$(BIN)/crosstrain check examples/demo/train.py
	$(BIN)/crosstrain run --virtual --target cuda examples/demo/train.py

# A rehearsal discards the bytecode that it compiles, and the tests start hundreds.
test test-all: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest -q -n 2 --dist worksteal $(SELECTION)

test: SELECTION := -m "not slow"

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/demo-ready
	$(BIN)/python tools/rule_reference.py > docs/rules.md

data: .venv/test-ready
	$(BIN)/python examples/fetch_data.py

bench: .venv/test-ready
	for name in speed memory collate batch_norm; do $(BIN)/python benchmarks/$$name.py || exit; done

# torch_xla needs its own version of torch.
xla:
	$(PYTHON) -m venv .venv/xla
	.venv/xla/bin/pip install -q torch==2.9.0 torch_xla==2.9.0 scikit-learn -e .
	.venv/xla/bin/python tools/xla/compare.py

# torch comes first, so that no other package chooses its version.
.venv/demo-ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q scikit-learn -e .
	touch $@

.venv/test-ready: .venv/demo-ready requirements-dev.txt
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@
