# `make demo` and `make test` need only Python 3.11 or newer. They set up $(VENV) themselves.

GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
# The GPU kernels need Python 3.12 or newer, so beside a GPU one of those comes first.
PYTHON ?= $(or $(if $(GPU),$(shell scripts/find-python 3.12 3.13 3.14)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
# JAX's CUDA libraries are several gigabytes, so they are installed only beside an NVIDIA GPU.
EXTRAS ?= dev$(GPU:yes=,cuda)
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
# Two workers share a GPU only if neither takes most of its memory up front.
PYTEST := XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/pytest -q -n 2

.PHONY: demo test test-slow lint

demo: $(VENV)/.installed
	$(BIN)/moejax generate $(MODEL) --quantize fp8-block --chat --max-new-tokens 128 \
		--prompt "In two sentences, why is the sky blue?"

test: $(VENV)/.installed
	$(PYTEST) --dist worksteal

# Real Granite against transformers, installs, benchmarks and long runs. Installs PyTorch.
test-slow: $(VENV)/.oracle
	$(PYTEST) --dist worksteal -m "slow and not heavy"
	$(PYTEST) --dist loadgroup -m heavy --optimize -rP --show-capture=stdout

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moejax needs Python 3.11 or newer; try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -e ".[$(EXTRAS)]" --quiet
	touch $@

$(VENV)/.oracle: $(VENV)/.installed
	$(BIN)/pip install -e ".[eval,oracle]" --quiet
	touch $@
