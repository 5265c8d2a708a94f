# `make run` streams photographs; `make run DIR=path` your own. `make test` runs the tests but for
# those that train, profile or benchmark, which `make test-long` runs. `make test-ucx` repeats the transport's over UCX.
# `make e2e` tests the images and the chart on the Kubernetes cluster that KUBECONFIG names.
# `make race` measures Stoker beside its peers. `make soak` runs trainers under random faults for 20 minutes.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile
LONG := tests/frameworks/test_frameworks.py tests/test_examples.py $(wildcard tests/test_profile*.py)
LONG += tests/test_benchmarks.py tests/test_race.py tests/test_soak.py

# DIR reaches the script through the environment and unexpanded, so that no file name is read as a command.
override DIR := $(value DIR)
export DIR

.PHONY: run test test-long test-ucx lint bench race soak clean

run: $(VENV)/.has-demo
	@$(BIN)/python examples/image_folder.py $${DIR:+-- "$$DIR"}

test: $(VENV)/.has-test
	@$(BIN)/python -m compileall -q protocol worker trainer_client # the tests start a thousand interpreters
	$(PYTEST) $(addprefix --ignore ,$(LONG))

test-long: $(VENV)/.has-frameworks $(VENV)/.has-race
	$(PYTEST) --dist load $(LONG)

# The transport suite over UCX, on loopback.
test-ucx: $(VENV)/.has-test $(VENV)/.has-ucx
	$(PYTEST) --ucx

include packaging.mk

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-test
	$(BIN)/python -m benchmarks

race: $(VENV)/.has-race
	$(BIN)/python -m benchmarks.race

soak: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.soak

clean:
	rm -rf $(VENV) $(BUILT) .mypy_cache .pytest_cache .ruff_cache .hypothesis .import_linter_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Stoker needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: $(BUILD_INPUTS) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@
