PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
BUILT := $(VENV)/.built
# Intel's MPI and OpenMP have a folder of their own: its mpirun would overwrite Open MPI's.
INTEL := $(abspath $(VENV))/intel
CALLS ?= 1000000
SEED ?= 0
RANKS ?= 4
MODEL ?= mistralai/Mistral-7B-v0.3
CONDA ?= micromamba
OLDEST := .venv-oldest
NEWEST := .venv-newest
SERVING := .venv-serving
ENDS := tests/routes/neuron tests/routes/test_routes.py tests/routes/test_collectives.py \
	tests/routes/test_dtypes.py tests/core/test_compile.py tests/tp tests/project/test_docs.py \
	tests/project/test_torch_versions.py tests/integrations/test_transformers_styles.py

.PHONY: demo test test-all test-torch test-oldest test-newest check-neuron test-neuron \
	bench-neuron test-simulator test-serving test-vllm lint soak bench hub publish

demo: hub
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 examples/mistral_tp4.py
	$(BIN)/python examples/generate.py

test: $(BUILT)
	$(BIN)/pytest -m "not slow"

# The rest of the tests: those that are slow, or need much memory or many processes.
test-all: $(BUILT)
	[ "$$(uname -m)" != x86_64 ] || [ -f $(INTEL)/lib/libiomp5.so ] || \
		$(BIN)/pip install --quiet --no-deps --prefix $(INTEL) intel-openmp
	$(BIN)/pytest -m slow

# PyTorch's own distributed tests, with the backend in gloo's place.
test-torch: $(BUILT)
	$(BIN)/python tests/torch_suite.py $(ARGS)

# The routes, the stand-in, sharded models and the README, on the oldest torch and transformers.
test-oldest: export PYTHONPATH := $(abspath torch-ext)
test-oldest: $(BUILT) $(OLDEST)/.installed
	$(OLDEST)/bin/pytest -m "not slow" $(ENDS)
	$(OLDEST)/bin/pytest -m slow tests/project/test_docs.py

# The same and the backend, on the newest torch and Python, and PyTorch's own tests there.
test-newest: $(NEWEST)/.built
	$(NEWEST)/bin/pytest -m "not slow" tests/backend $(ENDS)
	$(NEWEST)/bin/pytest -m slow tests/project/test_docs.py
	$(NEWEST)/bin/python tests/torch_suite.py $(ARGS)

# The plugins, in vLLM's and SGLang's own code.
test-serving: $(SERVING)/.built
	$(SERVING)/bin/pytest tests/serving/test_plugins.py

# Whole servers, in the Python environment that has a CPU build of vLLM. It downloads a small model.
test-vllm:
	$(PYTHON) -m pip install --quiet pytest
	$(PYTHON) -m pip install --quiet --no-deps .
	$(PYTHON) -m pytest tests/serving/test_vllm_serve.py

# These four are for Trainium, in the Python environment that has the Neuron packages. They run
# the package from this checkout, so pip never gets the chance to replace that torch.
check-neuron:
	@PYTHONPATH=$(abspath torch-ext):$$PYTHONPATH $(PYTHON) -m all_reduce_hbm doctor --neuron --ranks $(RANKS)

test-neuron:
	$(PYTHON) -m pip install --quiet pytest
	PYTHONPATH=$(abspath torch-ext):$$PYTHONPATH $(PYTHON) -m pytest -m neuron --hardware \
		$$(grep -rl --include="test_*.py" mark.neuron tests)

bench-neuron:
	@$(PYTHON) scripts/build_hub.py >/dev/null
	$(PYTHON) -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $(RANKS) \
		examples/bench_neuron.py --model $(MODEL) $(ARGS)

# It needs AWS's packages, but no device.
test-simulator:
	@PYTHONPATH=$(abspath torch-ext):$$PYTHONPATH $(PYTHON) tests/simulator.py

lint: $(BUILT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(CXX) -std=c++17 -O3 -Wall -Wextra -Wpedantic -Werror -fPIC -shared -o /dev/null \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		-isystem "$$(echo $(VENV)/lib/*/site-packages/tvm_ffi/include)" all_reduce_hbm_cpu/*/*.cpp

soak: $(BUILT)
	$(BIN)/python tests/soak.py --calls $(CALLS) --seed $(SEED)

bench: $(BUILT)
	$(BIN)/pip install --quiet --no-build-isolation -e ".[bench]"
	[ "$$(uname -m)" != x86_64 ] || [ -f $(INTEL)/bin/mpiexec.hydra ] || \
		$(BIN)/pip install --quiet --no-deps --prefix $(INTEL) impi-rt
	I_MPI_ROOT=$(INTEL) $(BIN)/all-reduce-hbm bench $(ARGS)

hub: $(BUILT)
	$(BIN)/python scripts/build_hub.py

publish: hub
	$(BIN)/python scripts/publish.py "$(REPO)" $(if $(DRY_RUN),--dry-run)

$(INSTALLED): requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

$(OLDEST)/.installed: requirements-oldest.txt
	$(CONDA) create --yes --quiet --prefix $(abspath $(OLDEST)) --override-channels -c conda-forge \
		python=3.11 pip "pytorch=2.10.0=cpu*"
	$(OLDEST)/bin/pip install --quiet --no-compile -r $<
	touch $@

# A machine's pip may be configured to keep torch at an older release.
$(NEWEST)/.installed: requirements-newest.txt
	$(CONDA) create --yes --quiet --prefix $(abspath $(NEWEST)) --override-channels -c conda-forge \
		python=3.14 pip
	PIP_CONSTRAINT=/dev/null $(NEWEST)/bin/pip install --quiet --no-compile -r $<
	touch $@

# vLLM is built without its kernels and its Rust, and told its version, which would end in "+empty".
$(SERVING)/.installed: requirements-serving.txt
	$(PYTHON) -m venv $(SERVING)
	$(SERVING)/bin/pip install --quiet -r requirements-serving.txt
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=0.36.0 CARGO=false RUSTUP_AUTO_INSTALL=0 \
		$(SERVING)/bin/pip install --quiet --no-deps --no-build-isolation --no-compile \
		--no-binary vllm vllm==0.36.0 sglang==1.0.1
	touch $@

# The environments share one binary, and one that Python 3.13 or later built fails on an older one.
# So a build makes the others build again before their next use.
%/.built: %/.installed build.toml pyproject.toml setup.py $(wildcard all_reduce_hbm_cpu/*/*)
	rm -f torch-ext/all_reduce_hbm/_core.abi3.so $(BUILT) $(NEWEST)/.built $(SERVING)/.built
	$*/bin/pip install --quiet --no-build-isolation --no-deps -e .
	touch $@
