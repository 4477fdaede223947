# Each target makes the virtual environment that it needs.
#
# PADDLE is what pip installs as Paddle. On Hopper, take Paddle 3 from Paddle's own index:
#   make run PADDLE=paddlepaddle-gpu PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
PADDLE ?= $(if $(HAS_GPU),paddlepaddle-gpu,paddlepaddle==3.3.1)
PADDLE_INDEX ?=
PYTHON ?= python3
# COMPARE=1 adds torch and transformers, which the checkpoint tests compare with.
COMPARE ?=
PYTEST_ARGS ?=
VERIFY_ARGS ?=

# One environment for each Paddle, because its wheels overwrite each other.
VENV := .venv/$(shell echo '$(PADDLE) $(PADDLE_INDEX) $(PYTHON)' | cksum | cut -d' ' -f1)
BIN := $(VENV)/bin
# PaddleFormers is large and holds other packages back, so it has an environment of its own.
FORMERS_VENV := .venv/paddleformers-$(shell echo '$(PYTHON)' | cksum | cut -d' ' -f1)
NATIVE_SOURCES = $(shell find custom_ops -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

.PHONY: run test test-install test-paddleformers verify-gpu lint format python clean

run: $(VENV)/has-test
	$(BIN)/paddle-moe bench granite-1b --op layer --tokens 512

test: $(VENV)/has-test $(if $(COMPARE),$(VENV)/has-compare)
	$(BIN)/python -m pytest $(PYTEST_ARGS)

test-install: $(VENV)/has-test
	$(BIN)/python -m pytest tests/install $(PYTEST_ARGS)

# Without PaddleFormers pytest would leave these tests out, so the import comes first.
test-paddleformers: $(FORMERS_VENV)/installed
	$(FORMERS_VENV)/bin/python -c 'import paddleformers'
	$(FORMERS_VENV)/bin/python -m pytest tests/paddleformers_integration $(PYTEST_ARGS)

verify-gpu: $(VENV)/has-verify
	$(BIN)/python tests/verify_gpu.py $(VERIFY_ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

format: $(VENV)/has-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Prints the environment's interpreter, last.
python: $(VENV)/has-test
	@echo $(abspath $(BIN))/python

clean:
	rm -rf .venv build

# Most modules of these large packages are never imported, so compiling them all wastes minutes.
$(VENV)/has-paddle:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(PADDLE)' $(if $(PADDLE_INDEX),--index-url $(PADDLE_INDEX))
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: $(VENV)/has-paddle pyproject.toml
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@

# Its trainer needs older pyarrow and datasets. Given those limits at once, pip finds no solution.
$(FORMERS_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(FORMERS_VENV)
	$(FORMERS_VENV)/bin/pip install --quiet --no-compile paddlepaddle==3.3.1 pytest hypothesis \
		--editable '.[paddleformers]'
	$(FORMERS_VENV)/bin/pip install --quiet --no-compile 'pyarrow<22' 'datasets<5'
	touch $@
