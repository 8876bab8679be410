# Every target installs its dependencies. ARGS is forwarded, as in `make demo ARGS='steps=200'`.
PYTHON ?= python$(shell cat .python-version)
FAISS ?= $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && [ "$$(uname -m)" = x86_64 ] && echo gpu || echo cpu)
BIN := .venv/bin
INSTALLED := .venv/installed-$(FAISS)

.PHONY: install demo test test-faults check bench stage-outputs

install: $(INSTALLED)

# The two FAISS wheels overwrite each other, so both are uninstalled when FAISS changes.
$(INSTALLED): pyproject.toml constraints.txt
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) is required. Install it, or run make PYTHON=PATH."; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	test -e $@ || $(BIN)/pip uninstall --quiet --quiet --yes faiss-cpu faiss-gpu
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$(FAISS),s3,dev]'
	rm -f .venv/installed-*
	touch $@

demo: install
	$(BIN)/vpeg train $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-faults: install
	$(BIN)/pytest tests/faults $(ARGS)

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Run this after raising the revision of a StageVersion.
stage-outputs: install
	PYTHONPATH=tests $(BIN)/python -m support.stage_outputs

docs/settings.md: install $(shell find vpeg_dist -name '*.py')
	$(BIN)/python -c 'from vpeg_dist.cli.settings_reference import *; print(format_markdown_reference(), end="")' > $@
