PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

# The newest CUDA that the driver supports; empty where there is no GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\)\..*/\1/p')
GPUS := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU')

ifeq ($(CUDA),12)
# PyPI's torch is built for CUDA 13.
PACKAGES := torch==2.11.0+cu128 --extra-index-url https://download.pytorch.org/whl/cu128
EXTRA := cuda12
else
# With no GPU too: the tests compile the CUDA kernels with NVRTC.
PACKAGES := torch==2.13.0 'nvidia-cuda-nvrtc==13.0.*'
EXTRA := cuda13
endif

# A rank needs a GPU of its own.
RANKS ?= $(if $(filter 1,$(GPUS)),1,2)

WORKERS ?= -n 2 --dist worksteal

.PHONY: demo test test-all test-cuda-build lint

demo: $(VENV)/installed
	mpirun -n $(RANKS) python -m shardfuse demo

test: lint
	python -m pytest -q $(WORKERS)

# In three runs, as a worker grows by several GB, and the jobs of the first need that memory.
# They share their kernels.
test-all: lint
	kernels=$$(mktemp -d) && trap 'rm -rf "$$kernels"' EXIT && \
	export SHARDFUSE_CACHE_DIR="$${SHARDFUSE_CACHE_DIR:-$$kernels}" && \
	python -m pytest -q $(WORKERS) -m "" tests/test_*.py && \
	python -m pytest -q $(WORKERS) -m "" tests/frontend && \
	python -m pytest -q $(WORKERS) -m "" --ignore-glob 'tests/test_*.py' --ignore tests/frontend

# It needs no GPU, but several GB for an environment of its own.
CUDA_BUILD ?= .venv-cuda
test-cuda-build:
	$(MAKE) VENV=$(CUDA_BUILD) PACKAGES=torch==2.14.1 EXTRA=cuda13 $(CUDA_BUILD)/installed
	$(CUDA_BUILD)/bin/python -m tests.cuda_build -q

lint: $(VENV)/installed
	ruff check .
	ruff format --check .
	mypy
	lint-imports

$(VENV)/installed: pyproject.toml constraints.txt Makefile
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -q -c constraints.txt $(PACKAGES) -e '.[dev,mpich,$(EXTRA)]'
	touch $@
