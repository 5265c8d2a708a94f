# `make run` streams photographs; `make run DIR=path` your own. `make test` runs the quick tests,
# and `make test-long` the rest. `make test-ucx` repeats the transport's over UCX.
# `make e2e` tests the images and the chart on the Kubernetes cluster that KUBECONFIG names.
# `make race` measures Stoker beside its peers; RACE= has its flags. `make soak` runs trainers under random faults for 20 minutes.
# `make gpu-bundle` packs the GPU's tests and benchmarks for a machine with no network.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One process more than there are cores, since many tests wait. tests/support/suites.py has the suites.
JOBS ?= $(shell cores=$$(nproc); echo $$((cores < 6 ? cores + 1 : 6)))
# Other packages' plugins would cost each of those processes seconds.
PYTEST := $(BIN)/python -m pytest --disable-plugin-autoload -p xdist -p timeout -n $(JOBS) --dist worksteal
# The tests start a thousand interpreters, which may not be allowed to write bytecode.
COMPILE := $(BIN)/python -m compileall -q protocol worker trainer_client tests benchmarks

# DIR reaches the script through the environment and unexpanded, so that no file name is read as a command.
override DIR := $(value DIR)
export DIR

.PHONY: run test test-long test-ucx lint bench race soak clean

run: $(VENV)/.has-demo
	@$(BIN)/python examples/image_folder.py $${DIR:+-- "$$DIR"}

test: $(VENV)/.has-test
	@$(COMPILE)
	$(PYTEST) --suite core
	$(PYTEST) --suite frameworks

test-long: $(VENV)/.has-libraries $(VENV)/.has-race $(VENV)/.litdata $(VENV)/torchvision
	@$(COMPILE)
	$(PYTEST) --suite long

# The transport suite over UCX, on loopback.
test-ucx: $(VENV)/.has-test $(VENV)/.has-ucx
	@$(COMPILE)
	$(PYTEST) --ucx

include packaging.mk

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks

race: $(VENV)/.has-race $(VENV)/.litdata
	$(BIN)/python -m benchmarks.race $(RACE)

soak: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.soak

clean:
	rm -rf $(VENV) $(BUILT) .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache

# In a folder of its own, since PyPI's build does not import beside a CPU build of torch without the help that
# tests/libraries gives it, and the frameworks would try.
$(VENV)/torchvision: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps --target $@ torchvision==0.28.0

# Without what it asks for, since that includes torchvision.
$(VENV)/.litdata: | $(BIN)/pip
	$(BIN)/pip install --quiet --no-deps litdata==0.2.78
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
