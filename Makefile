PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test test-gpu lint docs install

demo: install
	$(BIN)/python -m rig +scenario=spmm_dp

test: install
	$(BIN)/python -m pytest -n 2 $(ARGS)

# Without a GPU every test marked `gpu` would be skipped, and that must not look like a pass.
test-gpu: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"test-gpu: torch {torch.__version__} finds no GPU.")'
	$(BIN)/python -m pytest tests/gpu -rfEs $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

docs: install
	$(BIN)/python -m rig.report.codes_page > docs/codes.md

install: $(INSTALLED)

# The marker is written last, so that an interrupted set-up starts again.
$(INSTALLED): pyproject.toml
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The rig needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
