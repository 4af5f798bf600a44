PYTHON ?= python3
VENV ?= .venv
PACKAGES ?= '.[dev]'
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-gpu test-torch lint corpus bench docs install

demo: install
	$(BIN)/python -m rig +scenario=spmm_dp

test: install
	$(BIN)/python -m pytest -n 2 $(ARGS)

# Without a GPU every test marked `gpu` would be skipped, and that must not look like a pass.
test-gpu: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"test-gpu: torch {torch.__version__} finds no GPU.")'
	$(BIN)/python -m pytest tests/gpu -rfEs $(ARGS)

# make test-torch TORCH=2.11.0 [PYTHON=python3.13]: the tests against that torch, in an environment of its own.
test-torch:
	@test -n "$(TORCH)" || { echo "Name a version: make test-torch TORCH=2.11.0" >&2; exit 1; }
	$(MAKE) test VENV=.venv-$(TORCH)-$(notdir $(PYTHON)) PACKAGES="'.[test]' 'torch==$(TORCH)'"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

corpus: install
	$(BIN)/python corpus/score.py $(ARGS)

BENCHMARKS ?= watching fingerprint scenario judging merge plugin
bench: install
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

docs: install
	$(BIN)/python -m rig.report.codes_page > docs/codes.md

install: $(INSTALLED)

# The marker is written last, so that an interrupted set-up starts again.
$(INSTALLED): pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The rig needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable $(PACKAGES)
	touch $@
