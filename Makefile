# Every target but gpu-check and check-installs sets up .venv for itself. PYTHON is the interpreter that .venv is made from.
PYTHON ?= python3
OUT ?= runs/$@
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet $(INSTALL_FLAGS)
# Without an NVIDIA driver, take the version of torch that CI tests, and skip the CUDA extension.
ifeq ($(shell command -v nvidia-smi),)
TORCH ?= torch==2.13.0
export ATTNKERN_CUDA ?= 0
else
TORCH ?= torch>=2.11
endif
NATIVE := setup.py attnkern/_core/kinds.py $(wildcard csrc/*.* csrc/*/*.*)
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
CORE_TESTS := tests/test_functional.py tests/nn tests/blocks tests/backends/triton_kernels/test_launches.py \
	$(patsubst %,tests/backends/test_%.py,meaning eager plans operators edits_in_torch) \
	$(patsubst %,tests/hf/test_%.py,patch intervene masks drop_in) tests/probing/test_engine.py tests/probing/test_causal.py \
	tests/attribution/test_attribute.py tests/student/test_marian.py

.PHONY: demo test test-heavy test-oldest test-all lint docs bench gpu-compile gpu-static gpu-check check-installs check-arm clean

demo: .venv/installed
	$(BIN)/attnkern probe

test: .venv/dev
	$(PYTEST) -m 'not heavy' $(ARGS)

# Those that need a compiler, a browser, LaTeX, a pretrained model or other processes. tests/conftest.py picks them.
test-heavy: .venv/dev
	$(PYTEST) -m heavy $(ARGS)

# The Triton kernels' compilation and the core of the tests, on the oldest libraries that are supported.
# The newer huggingface_hub underneath declares a pytest plugin that the older one lacks.
test-oldest: OLDEST = PYTHONPATH="$(CURDIR)/.venv/oldest:$(CURDIR)/.venv/oldest-torch"
test-oldest: .venv/oldest/installed .venv/oldest-torch/installed
	$(OLDEST) $(BIN)/python -c 'import torch, transformers, triton; assert [x.__version__.split("+")[0] for x in (torch, triton, transformers)] == ["2.11.0", "3.6.0", "5.17.0"]'
	$(OLDEST) $(BIN)/python -m tools.gpu_compile --match sm_90
	$(OLDEST) $(BIN)/python -m tools.gpu_static --untimed --out build/gpu-static
	$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(PYTEST) -p xdist.plugin -m 'not slow' $(CORE_TESTS) $(ARGS)

test-all: test test-oldest test-heavy
	$(BIN)/python -m tools.gpu_compile --sample

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Writes build/site. A broken link or anchor is an error.
docs: .venv/dev
	PATH=$(BIN):$$PATH NO_MKDOCS_2_WARNING=1 mkdocs build

bench: OUT = bench/results
bench: .venv/oldest/installed
	$(BIN)/python -m bench --out $(OUT) --name headline --all-heads --work 32 128 1024 --modes multiply zero_out_max seven
	$(BIN)/python -m bench --out $(OUT) --compile $(ARGS)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m bench.peers --out $(OUT)
	$(BIN)/python -m bench.edits --out $(OUT) --memory
	$(BIN)/python -m bench.models --out $(OUT) --rounds 3
	$(BIN)/python -m bench.blocks --out $(OUT)
	$(INSTALL) --upgrade --no-deps --target .venv/lens --requirement bench/lens-requirements.txt
	PYTHONPATH=.venv/lens:.venv/oldest $(BIN)/python -m bench.scan --out $(OUT)
	$(BIN)/python -m bench.model_memory --out $(OUT)
	$(BIN)/python -m bench.training --out $(OUT)
	$(BIN)/python -m bench.probe --out $(OUT)
	$(BIN)/python -m bench.probe_causal --out $(OUT)

gpu-compile: .venv/dev
	$(BIN)/python -m tools.gpu_compile $(ARGS)

# On the oldest Triton that is supported, and on the installed one.
gpu-static: .venv/oldest/installed
	PYTHONPATH=.venv/oldest $(BIN)/python -m tools.gpu_static --out $(OUT) $(ARGS); oldest=$$?; \
	$(BIN)/python -m tools.gpu_static --out $(OUT) $(ARGS) && exit $$oldest

# Offline, with the Python and the packages that are already installed.
gpu-check:
	$(PYTHON) -m tools.gpu_check --out $(OUT) $(ARGS)

# The last commit, from a repaired wheel, an sdist and a git URL, and with no compiler. It makes its own environments.
check-installs:
	$(PYTHON) -m tools.check_installs --torch '$(TORCH)' $(ARGS)

# The CPU kernel's tests on Arm, emulated. It needs Debian's g++-aarch64-linux-gnu and qemu-user.
check-arm: .venv/dev
	$(BIN)/python -m tools.arm $(ARGS)

clean:
	rm -rf .venv build *.egg-info attnkern/backends/*.so

.venv/torch:
	$(PYTHON) -m venv .venv
	$(INSTALL) '$(TORCH)'
	touch $@

.venv/installed: .venv/torch pyproject.toml $(NATIVE)
	ATTNKERN_REQUIRE_KERNELS=1 $(INSTALL) --editable .
	touch $@

# Inseq goes in without its dependencies, which include CUDA 11 wheels that it does not need.
.venv/dev: .venv/torch pyproject.toml tests/inseq-requirements.txt $(NATIVE)
	ATTNKERN_REQUIRE_KERNELS=1 $(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps --requirement tests/inseq-requirements.txt
	touch .venv/installed $@

# To put in front of the others, with PYTHONPATH.
.venv/oldest/installed: .venv/dev
	$(INSTALL) --upgrade --no-warn-conflicts --target $(@D) triton==3.6.0 transformers==5.17.0
	touch $@

.venv/oldest-torch/installed: .venv/dev
	$(INSTALL) --upgrade --no-warn-conflicts --target $(@D) torch==2.11.0
	touch $@
