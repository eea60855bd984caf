PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/pip --quiet --disable-pip-version-check
PAGE_BIN := $(VENV)/page/node_modules/.bin
NATIVE := $(shell find sources stream -name '*.[ch]')
CUDA_VENV := .venv-cuda
# The tests compile a simulated libcupti against the headers of each of these CUPTI releases.
CUPTI_RELEASES := 12.1.105 12.9.79 13.1.115 13.5.76
NVIDIA := $(CUPTI_RELEASES:%=$(VENV)/nvidia/%) $(VENV)/nvidia/common

.PHONY: demo test test-cuda test-gpu gpu-kit wheel lint bench soak fuzz nvidia clean

demo: $(VENV)/installed
	$(BIN)/kinestream demo

# Tests spend much of their time waiting for a child, so three keep two cores busy.
test: $(VENV)/dev $(NVIDIA)
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

# PyTorch's CUDA build, on the simulated GPU. The wheel and the GPU kit are tested with it.
test-cuda: $(VENV)/dev $(NVIDIA) $(CUDA_VENV)/installed
	$(MAKE) gpu-kit KIT_PYTHON=$$($(CUDA_VENV)/bin/python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
	$(BIN)/pytest -m cuda -n 2 --dist worksteal $(ARGS)

# Installs nothing, so it needs no network. GPU_PYTHON must have a CUDA build of PyTorch.
TEST_PYTHON ?= $(BIN)/python
GPU_PYTHON ?= python3
test-gpu:
	GPU_PYTHON=$(GPU_PYTHON) $(TEST_PYTHON) -m pytest -m gpu -s --timeout 300 $(ARGS)

# All that test-gpu needs on a machine with this Python, PyTorch and pyarrow, but no network.
KIT_PYTHON ?= 3.12
gpu-kit: wheel | $(BIN)/python
	$(BIN)/python tests/gpu/build_kit.py $(KIT_PYTHON) dist/*.whl dist

# Zig's compiler links against an old glibc on any machine, so this needs no container.
GLIBC := 2.28
PLATFORM := manylinux_$(subst .,_,$(GLIBC))_$(shell uname -m)
ZIG := $(CURDIR)/$(VENV)/wheel/bin/python -m ziglang cc -target $(shell uname -m)-linux-gnu.$(GLIBC)
wheel: $(VENV)/wheel
	rm -rf build/wheel dist
	CC='$(ZIG)' LDSHARED='$(ZIG) -shared -s' CFLAGS=-DNDEBUG $</bin/python -m build --outdir build/wheel
	PATH=$(CURDIR)/$</bin:$$PATH auditwheel repair --only-plat --plat $(PLATFORM) -w dist build/wheel/*.whl

lint: $(VENV)/dev $(VENV)/page
	$(PAGE_BIN)/prettier --print-width 100 --check sinks/websocket/page
	mkdir -p build && $(BIN)/python -m tests.page_types > build/messages.d.ts
	$(PAGE_BIN)/tsc
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/kinestream
	ln -sr api/* stream sources sinks tools build/typed/kinestream
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml -p kinestream

bench: $(VENV)/dev $(NVIDIA)
	$(BIN)/python -m kinestream.tools.bench $$($(BIN)/python -m tests.standin) $(ARGS)

soak: $(VENV)/dev $(NVIDIA) $(CUDA_VENV)/installed
	$(BIN)/python -m kinestream.tools.bench.soak $$($(BIN)/python -m tests.standin) $(ARGS)
	ATTACHMENTS=20 $(BIN)/pytest tests/tools/run/test_attach.py -k again_and_again
	ENGINE_SEEDS=200 $(BIN)/pytest -n 2 tests/stream/recording
	FAULT_SEEDS=60 $(BIN)/pytest -n 2 tests/tools/run/test_unfinished.py -k random_troubles
	PREDICTIONS=1 $(BIN)/pytest -s -m "cuda or not cuda" -k "each_planted_cause or their_fix_gives"

# The parsers' property tests, with far more and with random examples.
fuzz: $(VENV)/dev
	$(BIN)/python -m tests.fuzz $(ARGS)

nvidia: $(NVIDIA)

clean:
	rm -rf $(VENV) $(CUDA_VENV) build dist *.egg-info sources/collector/native/*.so stream/columns/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(PIP) install --editable .
	touch $@

# Compiling all of PyTorch takes longer than compiling what the tests import of it.
$(VENV)/dev: pyproject.toml $(NATIVE) | $(BIN)/python
	$(PIP) install --no-compile --editable '.[dev]'
	touch $@ $(VENV)/installed

# NCCL's and cuBLAS's headers need CCCL's, and the GPU kit expects pyarrow.
$(CUDA_VENV)/installed:
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/pip --quiet --disable-pip-version-check install --no-compile \
		torch==2.14.1 numpy pyarrow 'nvidia-cuda-cccl==13.0.*'
	touch $@

$(VENV)/wheel: | $(BIN)/python
	$(PYTHON) -m venv $@
	$@/bin/pip --quiet --disable-pip-version-check install auditwheel build patchelf 'ziglang==0.14.*'

# Only to check the page, which is served as it is written.
$(VENV)/page: | $(BIN)/python
	npm install --silent --no-audit --no-fund --prefix $@ prettier@3.6.2 typescript@5.9.2

$(VENV)/nvidia/12.%: | $(BIN)/python
	$(PIP) install --no-deps --target $@ nvidia-cuda-cupti-cu12==12.$* nvidia-cuda-runtime-cu12==12.$*

$(VENV)/nvidia/13.%: | $(BIN)/python
	$(PIP) install --no-deps --target $@ nvidia-cuda-cupti==13.$* 'nvidia-cuda-runtime==13.$(basename $*).*'

$(VENV)/nvidia/common: | $(BIN)/python
	$(PIP) install --no-deps --target $@ 'nvidia-cuda-crt==13.*' 'nvidia-nvtx==13.*' \
		'nvidia-nvml-dev==13.*' cupti-python==13.4.0
