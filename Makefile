VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal
VERSION := $(strip $(shell cat .python-version))
CHECK_VERSION = -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")'
export PIP_DISABLE_PIP_VERSION_CHECK = 1

.PHONY: demo lint test test-fast reference peers

demo: $(VENV)/.installed
	$(BIN)/medswarm demo

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

test: lint
	$(BIN)/mypy
	$(PYTEST)

test-fast: lint
	$(PYTEST) -m 'not slow'

reference: $(VENV)/.installed
	$(BIN)/python scripts/write_reference.py

# Benchmark peers pin old libraries and some are GPL, so they get an environment of their own.
# MONAI and EvoTorch need an older torch, under which the benchmarks then time medswarm too.
peers: $(VENV)/.python-$(VERSION)
	$(BIN)/python -m venv --clear .peers
	.peers/bin/pip install -q -e . 'torch==2.14.*' onnxruntime py-cpuinfo ray
	.peers/bin/pip install -q --no-deps -r benchmarks/peers.txt

$(VENV)/.python-$(VERSION):
	@for python in $(PYTHON) python$(VERSION) python3 python \
	    "$$(uv python find --system $(VERSION) 2>/dev/null)"; do \
	    if "$$python" $(CHECK_VERSION) 2>/dev/null; then exec "$$python" -m venv --clear $(VENV); fi; \
	done; \
	echo "medswarm needs Python $(VERSION): get it from python.org or with 'uv python install $(VERSION)'." >&2; \
	exit 1
	@touch $@

$(VENV)/.installed: pyproject.toml $(VENV)/.python-$(VERSION)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml $(VENV)/.python-$(VERSION)
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@ $(VENV)/.installed
