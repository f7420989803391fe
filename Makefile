PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach program,micromamba mamba conda,$(shell command -v $(program) 2>/dev/null)))
# The real servers that the tests run against, from conda-forge.
TOOLS := seaweedfs
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: setup quickstart test test-fast lint format generated tools

setup: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: setup
	$(BIN)/rlhf run quickstart --root runs

test: setup tools
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m 'not slow'

# mypy does not follow setup.cfg's mapping of folders to packages, so it reads them through a link.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy && ln -sfn .. .mypy/kfp_rlhf
	cd .mypy && ../$(BIN)/mypy --config-file ../pyproject.toml --explicit-package-bases \
		-p kfp_rlhf.trainer -p kfp_rlhf.components -p kfp_rlhf.pipelines
	$(BIN)/mypy examples

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The files that are made from the source and committed. A test holds that they are fresh.
generated: setup
	$(BIN)/python -m kfp_rlhf.pipelines.generated

tools: .tools/installed

.tools/installed: Makefile
ifeq ($(CONDA),)
	@echo "Neither micromamba nor conda is installed, so the tests that need $(TOOLS) will be skipped."
else
	$(CONDA) $(if $(wildcard .tools/conda-meta),install,create) --quiet --yes --prefix $(CURDIR)/.tools \
		--override-channels --channel conda-forge $(TOOLS)
	touch $@
endif
