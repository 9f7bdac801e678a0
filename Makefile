PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-all lint census fuzz soak quality bench sanitize servers install-check gpu-check

# Unless PYTHON is given, the venv gets the release in .python-version if that is on the PATH, and python3 otherwise.
PINNED_PYTHON := python$(shell cat .python-version)
ifeq ($(origin PYTHON),file)
VENV_PYTHON = $(shell $(PINNED_PYTHON) -c "" 2>/dev/null && echo $(PINNED_PYTHON) || echo $(PYTHON))
else
VENV_PYTHON = $(PYTHON)
endif

$(BIN)/python:
	$(VENV_PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# uv compiles no bytecode, so the first import has to cache it. Otherwise each process compiles PyTorch's source.
unexport PYTHONDONTWRITEBYTECODE
export UV_HTTP_TIMEOUT ?= 300
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --reinstall-package s2fast
SOURCES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*)

# TORCH=torch==2.11.0 picks a PyTorch release.
$(VENV)/.product: $(SOURCES) | $(BIN)/uv
	$(INSTALL) $(TORCH) --editable .
	touch $@

$(VENV)/.installed: $(SOURCES) | $(BIN)/uv
	$(INSTALL) $(TORCH) --editable ".[dev]"
	touch $@ $(VENV)/.product

install: $(VENV)/.installed

demo: $(VENV)/.product
	$(BIN)/s2fast demo

PARALLEL_PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: $(VENV)/.installed
	$(PARALLEL_PYTEST) -m "not exhaustive"

test-all: $(VENV)/.installed
	$(PARALLEL_PYTEST)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

census: $(VENV)/.installed
	$(BIN)/python -m tests.census

fuzz: $(VENV)/.installed
	LOOP_DRAW_COUNT=2000 OMP_NUM_THREADS=1 $(BIN)/pytest --capture=no tests/pipelines/test_generated_loops.py

soak: $(VENV)/.installed
	$(BIN)/python -m tests.soak

# Needs Debian's dataset-fashion-mnist.
quality: $(VENV)/.installed
	$(BIN)/python -m benchmarks.quality

bench: $(VENV)/.installed
	$(BIN)/pytest benchmarks

# The kernels' tests under AddressSanitizer and UBSan, with the AVX-512 BF16 code on emulated instructions too.
sanitize: $(VENV)/.installed
	isas=$$($(BIN)/python -c "from s2fast import _C; print(*_C.get_supported_kernels(), 'emulated512', sep=';')") && \
	$(BIN)/cmake -S . -B build/checked -DS2_CHECKED=ON -DS2_ISAS="$$isas" \
		-DPython_EXECUTABLE=$(abspath $(BIN)/python) >/dev/null
	$(BIN)/cmake --build build/checked --parallel 2 >/dev/null
	S2FAST_TEST_EXTENSION=$$(ls build/checked/_C*.so) ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/pytest --capture=sys tests/ops -k "avx or portable or emulated"

servers: $(VENV)/.installed | $(BIN)/uv
	bash .ci/check-servers $(BIN)

LATEST_PYTHON ?= python3.15

install-check: $(VENV)/.installed | $(BIN)/uv
	bash .ci/install-check $(BIN)/python $(LATEST_PYTHON)

# Installs nothing, so that it works offline: docs/gpu-check.md lists the variables, and what $(PYTHON) must have.
OUT ?= outputs/gpu-check
EXTENSION := s2fast/_C$(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('EXT_SUFFIX'))")

$(EXTENSION): CMakeLists.txt $(wildcard csrc/*)
	$(PYTHON) setup.py --quiet build_ext --inplace >/dev/null
	test -f $@ && touch $@

# The speed stage runs no CPU kernel on a GPU, so it does not need the extension.
gpu-check: $(if $(REHEARSE)$(filter tests,$(or $(STAGES),tests)),$(EXTENSION))
	$(PYTHON) -m tests.gpu $(STAGES) --out "$(OUT)" $(if $(REHEARSE),--rehearse) $(if $(CASES),--cases $(CASES)) \
		$(if $(TESTS),--tests "$(TESTS)") $(if $(TIMEOUT),--timeout $(TIMEOUT)) $(if $(WORKERS),--workers $(WORKERS))
