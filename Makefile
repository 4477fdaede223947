# Each target makes the virtual environment that it needs.
#
# PADDLE is what pip installs as Paddle. On Hopper, take Paddle 3 from Paddle's own index
# (on Blackwell, cu129 or later):
#   make run PADDLE=paddlepaddle-gpu PADDLE_INDEX=https://www.paddlepaddle.org.cn/packages/stable/cu126/
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
PADDLE ?= $(if $(HAS_GPU),paddlepaddle-gpu,paddlepaddle==3.3.1)
PADDLE_INDEX ?=
PYTHON ?= python3
# COMPARE=1 adds torch and transformers, which the checkpoint tests compare with.
COMPARE ?=
# Processes for the tests; 0 runs them in pytest's own. Some GPU tests need the card to themselves.
JOBS ?= $(if $(HAS_GPU),0,auto)
PYTEST_ARGS ?=
VERIFY_ARGS ?=

# One environment for each Paddle, because its wheels overwrite each other.
VENV := .venv/$(shell echo '$(PADDLE) $(PADDLE_INDEX) $(PYTHON)' | cksum | cut -d' ' -f1)
BIN := $(VENV)/bin
TEST_PACKAGES := $(VENV)/has-test $(if $(COMPARE),$(VENV)/has-compare)
# PaddleFormers is large and holds other packages back, so it has an environment of its own.
FORMERS_VENV := .venv/paddleformers-$(shell echo '$(PYTHON)' | cksum | cut -d' ' -f1)
OLDEST_VENV := .venv/oldest-$(shell echo '$(PYTHON)' | cksum | cut -d' ' -f1)
# Together these call every op and use every dependency.
OLDEST_TESTS = $(wildcard $(patsubst %,tests/*/test_%.py,chart checkpoints* direct_call \
	dispatched_fp8 error_messages faults given_routing grad_layers kernel_families layers* processes \
	properties quantized_weight static stored training *_example))
PYTEST = -m pytest --numprocesses $(JOBS) --maxprocesses 8 --dist loadgroup
NATIVE_SOURCES = $(shell find custom_ops -name '*.h' -o -name '*.cc' -o -name '*.cu' -o -name '*.cuh')

# Most modules of the large packages are never imported, so compiling them all wastes minutes.
# Python must then keep those that it compiles, or every process would compile Paddle again.
PIP_INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
uv_install = $(1)/bin/uv pip install --quiet --python $(1)
# Editable installs all write to the checkout, so they take turns.
IN_TURN = flock pyproject.toml

.PHONY: run test test-oldest test-install test-paddleformers verify-gpu lint format clean
.PHONY: python python-oldest

run: $(VENV)/has-test
	$(BIN)/paddle-moe bench granite-1b --op layer --tokens 512

test: $(TEST_PACKAGES)
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

test-oldest: $(OLDEST_VENV)/installed
	$(OLDEST_VENV)/bin/python $(PYTEST) $(OLDEST_TESTS) $(PYTEST_ARGS)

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
python: $(TEST_PACKAGES)
	@echo $(abspath $(BIN))/python

python-oldest: $(OLDEST_VENV)/installed
	@echo $(abspath $(OLDEST_VENV))/bin/python

clean:
	rm -rf .venv build

$(VENV)/has-paddle:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python $(PIP_INSTALL) '$(PADDLE)' $(if $(PADDLE_INDEX),--index-url $(PADDLE_INDEX))
	touch $@

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: $(VENV)/has-paddle pyproject.toml
	$(IN_TURN) $(BIN)/python $(PIP_INSTALL) --editable '.[$*]'
	touch $@

# Paddle 3.0.0, and the lower bound of everything that pyproject.toml names. pip cannot choose so.
$(OLDEST_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python $(PIP_INSTALL) uv
	$(IN_TURN) $(call uv_install,$(OLDEST_VENV)) --upgrade \
		--resolution lowest-direct paddlepaddle==3.0.0 --editable '.[test]'
	touch $@

# pip takes minutes over these packages. The trainer needs older pyarrow and datasets, and those
# limits come last, so that they change nothing else.
$(FORMERS_VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(FORMERS_VENV)
	$(FORMERS_VENV)/bin/python $(PIP_INSTALL) uv
	$(IN_TURN) $(call uv_install,$(FORMERS_VENV)) paddlepaddle==3.3.1 pytest hypothesis \
		--editable '.[paddleformers]'
	$(call uv_install,$(FORMERS_VENV)) 'pyarrow<22' 'datasets<5'
	touch $@
