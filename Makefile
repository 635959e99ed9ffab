PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
BUILT := $(VENV)/.built
CALLS ?= 1000000
SEED ?= 0

.PHONY: demo test test-all test-neuron lint soak bench hub publish

demo: hub
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/mistral_tp4.py
	$(BIN)/python examples/generate.py

test: $(BUILT)
	$(BIN)/pytest -m "not slow"

# The rest of the tests: those that are slow, or need much memory or many processes.
test-all: $(BUILT)
	$(BIN)/pytest -m slow

# On Trainium, in the Python environment that has the Neuron packages.
test-neuron:
	$(PYTHON) -m pip install -e . pytest
	$(PYTHON) -m pytest -m neuron --hardware

lint: $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(CXX) -std=c++17 -O3 -Wall -Wextra -Wpedantic -Werror -fPIC -shared -o /dev/null \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		all_reduce_hbm_cpu/*.cpp

soak: $(BUILT)
	$(BIN)/python tests/soak.py --calls $(CALLS) --seed $(SEED)

bench: $(BUILT)
	$(BIN)/pip install --quiet --no-build-isolation -e ".[bench]"
	$(BIN)/all-reduce-hbm bench $(ARGS)

hub: $(BUILT)
	$(BIN)/python scripts/build_hub.py

publish: hub
	$(BIN)/python scripts/publish.py "$(REPO)" $(if $(DRY_RUN),--dry-run)

$(INSTALLED): requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(BUILT): $(INSTALLED) pyproject.toml setup.py $(wildcard all_reduce_hbm_cpu/*)
	rm -f torch-ext/all_reduce_hbm/_core.abi3.so
	$(BIN)/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@
