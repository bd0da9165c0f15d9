PYTHON ?= python3
BIN := .venv/bin
# It has no build for Python 3.15, which gets the latest torch.
TORCH := "torch==2.13.0; python_version < '3.15'"

.PHONY: demo test test-all lint bench gallery bench-training accuracy

demo: .venv/has-demo
	$(BIN)/python examples/demo.py

test: .venv/has-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist loadfile $(ARGS)

test-all:
	$(MAKE) test ARGS=--all

# See docs/platforms.md.
test-arm test-windows test-oldest test-newest: test-%:
	$(PYTHON) tools/platforms.py $* $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-dev
	$(BIN)/python -m benchmarks.steps --compiled
	$(BIN)/python -m benchmarks.flax_steps
	$(BIN)/python -m benchmarks.speed

gallery: .venv/has-dev
	$(BIN)/python tools/gallery.py

bench-training: .venv/has-demo
	$(BIN)/python -m benchmarks.training $(ARGS)

accuracy: .venv/has-dev
	$(BIN)/python -m benchmarks.accuracy

.PRECIOUS: .venv/has-%
.venv/has-%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --no-compile $(TORCH) --editable ".[$*]"
	touch $@
