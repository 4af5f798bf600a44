PYTHON ?= python3
VENV ?= .venv
PACKAGES ?= '.[dev]'
# TorchRec's own requirements name the CUDA build of FBGEMM, so it is installed without them. It fits torch 2.13.
TORCHREC ?= torchrec==1.8.0 fbgemm-gpu-cpu==1.8.0 tensordict==0.16.1 pyvers==0.2.3 pyre-extensions==0.0.32 \
	typing-inspect==0.9.0 mypy-extensions
# The plugin is tested under these too.
OLD_PYTESTS := 7.4.4 8.3.5
# That of the oldest torch. It has a folder of its own, since torch behaves differently once it can import Triton.
TRITON ?= 3.6.0
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
TEST_TOOLS := $(VENV)/.test-tools

.PHONY: demo test test-quick test-gpu test-torch lint corpus rounds bench docs install

demo: install
	$(BIN)/python -m rig +scenario=spmm_dp

test: $(TEST_TOOLS)
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The tests that start no rank.
test-quick: install
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

# Without a GPU every test marked `gpu` would be skipped, and that must not look like a pass.
test-gpu: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(f"test-gpu: torch {torch.__version__} finds no GPU.")'
	$(BIN)/python -m pytest tests/gpu -rfEs $(ARGS)

# make test-torch TORCH=2.11.0 [PYTHON=python3.13]: the tests against that torch, in an environment of its own.
test-torch:
	@test -n "$(TORCH)" || { echo "Name a version: make test-torch TORCH=2.11.0" >&2; exit 1; }
	$(MAKE) test VENV=.venv-$(TORCH)-$(notdir $(PYTHON)) PACKAGES="'.[test]' 'torch==$(TORCH)'" TORCHREC=

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

corpus: install
	$(BIN)/python corpus/score.py $(ARGS)

rounds: install
	$(BIN)/python -m corpus.score_rounds $(ARGS)

BENCHMARKS ?= watching device_operations fingerprint scenario judging merge plugin check
bench: install
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

docs: install
	$(BIN)/python -m rig.report.codes_page > docs/codes.md

install: $(INSTALLED)

# The marker is written last, so that an interrupted set-up starts again.
$(INSTALLED): pyproject.toml setup.py rig/sparse/kernel.c
	@test -x $(BIN)/pip || $(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "The rig needs Python 3.11 or newer. Name one: make PYTHON=python3.11" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable $(PACKAGES)
	touch $@

$(TEST_TOOLS): $(INSTALLED) Makefile
	$(if $(TORCHREC),$(BIN)/python -m pip install --quiet --no-deps $(TORCHREC))
	for version in $(OLD_PYTESTS); do \
		$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/pytest-$$version pytest==$$version || exit; \
	done
	$(if $(TRITON),rm -rf $(VENV)/triton-* && $(BIN)/python -m pip install --quiet --no-deps --no-compile \
		--target $(VENV)/triton-$(TRITON) "triton==$(TRITON); sys_platform == 'linux'")
	touch $@
