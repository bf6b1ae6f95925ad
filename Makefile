PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet -c constraints.txt
DEMO := out/demo
# An inherited timeout above 2**31 milliseconds overflows in the socket poll of the Hub client.
export HF_HUB_ETAG_TIMEOUT := 600

.PHONY: demo test check docs

.venv/compute: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) -e '.[compute]'
	touch $@

.venv/dev: .venv/compute
	$(PIP) -e '.[all,dev]'
	touch $@

demo: .venv/compute
	rm -rf $(DEMO)
	$(BIN)/patchkit compute recipes/harry-potter/recipe.json -o $(DEMO)/patch
	$(BIN)/patchkit apply $(DEMO)/patch -o $(DEMO)/model
	$(BIN)/python recipes/harry-potter/before_and_after.py $(DEMO)/model

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

docs: .venv/compute
	$(BIN)/python docs/generate.py

check: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy patchkit
	$(BIN)/lint-imports
