PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo docs test lint

demo: .venv/library
	$(BIN)/jaxshield demo

docs: .venv/library
	$(BIN)/python docs/reference.py

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/library: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests compare with PyTorch, Stable-Baselines3 and brax, which the library does not need.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[all]'
	$(BIN)/pip install --quiet --no-deps 'mobile-env>=2.1'
	touch $@
