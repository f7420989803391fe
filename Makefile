PYTHON ?= python3
BIN := .venv/bin
CONDA := $(firstword $(foreach program,micromamba mamba conda,$(shell command -v $(program) 2>/dev/null)))
# The real servers that the tests run against, from conda-forge.
TOOLS := seaweedfs minio-server etcd kubernetes-server kustomize 'llama.cpp=*=cpu*' nodejs=24
# Microsoft's emulator of Azure Blob Storage, which conda-forge lacks.
AZURITE := azurite@3.37.0
# And those that only `make cluster` needs.
CLUSTER_TOOLS := kubernetes-node kubernetes-client coredns
CLUSTER ?= .cluster
PYTEST := $(BIN)/pytest --numprocesses 2 --dist worksteal

ENGINE ?= $(if $(shell command -v docker 2>/dev/null),docker,buildah)
DEVICE ?= cuda
VERSION := $(shell sed -n 's/^version = //p' setup.cfg)
TRAINER_IMAGE ?= kfp-rlhf-trainer:$(VERSION)
LAUNCHER_IMAGE ?= kfp-rlhf-launcher:$(VERSION)

.PHONY: setup quickstart test test-fast test-oldest chaos test-gpu lint format generated bench gpu-proof peers tools images check-images
.PHONY: cluster cluster-down test-cluster

setup: .venv/installed

.venv/installed: constraints.txt
.venv-oldest/installed: constraints-oldest.txt
.venv/installed .venv-oldest/installed: setup.cfg images/requirements/colossalai.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint $(filter constraints%,$^) --editable '.[dev]'
	$(@D)/bin/pip install --quiet --no-deps --upgrade --target $(@D)/opt/colossalai --requirement images/requirements/colossalai.txt
	touch $@

quickstart: setup
	$(BIN)/rlhf run quickstart --root artifacts-quickstart

test: setup tools .bench/trl-1.20.0/trl
	$(PYTEST)

test-fast: setup
	$(PYTEST) -m 'not slow'

test-oldest: .venv-oldest/installed .bench/trl-1.20.0/trl
	$(subst $(BIN),.venv-oldest/bin,$(PYTEST)) -m 'not slow' tests/trainer

test-gpu: setup
	$(BIN)/pytest -m gpu

# Kills the smoke pipeline 50 times. CHAOS_FLAGS goes to the script, as in CHAOS_FLAGS='--kills 3'.
chaos: setup
	$(BIN)/python -m tests.chaos $(CHAOS_FLAGS)

# mypy and import-linter do not follow setup.cfg's mapping of folders to packages, so they read them through a link.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .mypy && ln -sfn .. .mypy/kfp_rlhf
	cd .mypy && ../$(BIN)/lint-imports --no-cache --no-logo ../pyproject.toml
	cd .mypy && ../$(BIN)/mypy --config-file ../pyproject.toml --explicit-package-bases \
		-p kfp_rlhf.trainer -p kfp_rlhf.components -p kfp_rlhf.pipelines

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# The files that are made from the source and committed. A test holds that they are fresh.
generated: setup
	$(BIN)/python -m kfp_rlhf.pipelines.generated
	$(BIN)/python images/lock.py

bench: setup peers
	$(BIN)/python benchmarks/against_trl.py $(BENCH_FLAGS)

# It installs nothing, so it runs where there is no network. Without .venv it takes PYTHON, such as a GPU image's own.
gpu-proof:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) benchmarks/gpu_proof.py $(PROOF_FLAGS)

# Only TRL's own files, so that both sides have the same torch. 1.12.0 is the last release that has PPO.
peers: .bench/trl-1.20.0/trl .bench/trl-1.12.0/trl

.bench/trl-%/trl:
	$(PYTHON) -m pip install --quiet --no-deps --target $(@D) trl==$*

# BUILD_FLAGS goes to the engine, as in BUILD_FLAGS='--build-arg PIP_INDEX_URL=...'.
images: export BUILDAH_LAYERS := true
images:
	$(ENGINE) build $(BUILD_FLAGS) --file images/launcher.Dockerfile --tag $(LAUNCHER_IMAGE) .
	$(ENGINE) build $(BUILD_FLAGS) --file Dockerfile --build-arg DEVICE=$(DEVICE) --tag $(TRAINER_IMAGE) .

# Runs the images that `make images` built. It needs a container engine, so it is no part of `make test`.
check-images:
	images/check.sh $(ENGINE) $(TRAINER_IMAGE) $(LAUNCHER_IMAGE)

# Starts a cluster unless it runs, and loads the images that `make images` built. See tests/README.md.
cluster: setup .tools/cluster-installed
	$(BIN)/python -m tests.local_cluster up $(CLUSTER) --engine $(ENGINE) $(LAUNCHER_IMAGE) $(TRAINER_IMAGE)

cluster-down: setup
	$(BIN)/python -m tests.local_cluster down $(CLUSTER)

# On the cluster that the E2E_* variables name, or else on that of `make cluster`. E2E_FLAGS goes to pytest.
# A long traceback would show the arguments of the call that makes a Secret.
test-cluster: setup
	$(if $(E2E_KUBECONFIG),,. $(abspath $(CLUSTER))/env &&) \
		E2E_TRAINER_IMAGE=$(TRAINER_IMAGE) E2E_LAUNCHER_IMAGE=$(LAUNCHER_IMAGE) \
		$(BIN)/pytest --verbose --tb=short --confcutdir tests/e2e tests/e2e $(E2E_FLAGS)

tools: .tools/installed

.tools/cluster-installed: .tools/installed
	$(or $(CONDA),$(error The cluster needs micromamba or conda)) install --quiet --yes --prefix $(CURDIR)/.tools \
		--override-channels --channel conda-forge $(CLUSTER_TOOLS)
	touch $@

.tools/installed: Makefile
ifeq ($(CONDA),)
	@echo "Neither micromamba nor conda is installed, so the tests that need $(TOOLS) will be skipped."
else
	$(CONDA) $(if $(wildcard .tools/conda-meta),install,create) --quiet --yes --prefix $(CURDIR)/.tools \
		--override-channels --channel conda-forge $(TOOLS)
	PATH="$(CURDIR)/.tools/bin:$$PATH" npm install --silent --global --prefix $(CURDIR)/.tools --ignore-scripts --no-audit --no-fund $(AZURITE)
	touch $@
endif
