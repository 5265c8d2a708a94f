# What is built for others to install, and the tests of that. Makefile includes it.
BUILD_INPUTS := pyproject.toml $(wildcard setup.py */stoker_*/*.[ch])
BUILT := build dist docker/wheels docker/rdma/ucx docker/rdma/wheels

CONDA_CREATE := micromamba create -q -y -c conda-forge -p

.PHONY: dist test-conda test-lowest e2e e2e-images e2e-tests wheels rdma-libraries rdma-wheels

# The sdist, a wheel for this Python that is built from it, and the chart. cibuildwheel builds portable wheels.
dist: $(VENV)/.has-dist
	rm -rf dist
	STOKER_REQUIRE_COMPILED=1 $(BIN)/python -m build
	helm package charts/stoker --destination dist

# What is repeated in other environments: some tests of each thing that a dependency or a build of Python does.
SHORT := tests/test_same_bytes.py tests/test_state_format.py tests/unit/test_compiled.py
CONDA_PYTHON ?= 3.14
ELSEWHERE = build/$*/bin/python

build/conda/.ready: $(BUILD_INPUTS)
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=$(CONDA_PYTHON) pip
	$(@D)/bin/pip install --quiet '.[test-short]'
	@touch $@

# Each `>=` of pyproject.toml becomes `==`, for the build too. PyPI's torch would bring 3 GB of CUDA.
build/lowest/.ready: $(BUILD_INPUTS)
	rm -rf $(@D)
	mkdir -p build
	grep -oE '"[A-Za-z_-]+>=[0-9.]+"' pyproject.toml | tr -d '"' | sed 's/>=/==/' | sort -u > $(@D).txt
	$(CONDA_CREATE) $(CURDIR)/$(@D) python=3.11 pip nomkl $$(sed -n 's/^torch/pytorch/p; /^numpy/p' $(@D).txt)
	PIP_CONSTRAINT=$(CURDIR)/$(@D).txt PIP_BUILD_CONSTRAINT=$(CURDIR)/$(@D).txt $(@D)/bin/pip install --quiet '.[test-short]'
	@touch $@

e2e: e2e-images
	@$(MAKE) --no-print-directory e2e-tests

e2e-images: $(VENV)/.has-test
	$(BIN)/python e2e/images.py

e2e-tests: $(VENV)/.has-test
	$(BIN)/python -m pytest e2e --timeout 400

# For image builds that have no network.
wheels: | $(BIN)/pip
	$(BIN)/python docker/add_stoker.py offline

# A UCX with the RDMA modules, for docker/rdma. Its compiler's libraries would hide the image's own.
rdma-libraries:
	rm -rf docker/rdma/ucx
	micromamba create -q -y -p $(CURDIR)/docker/rdma/ucx --relocate-prefix /opt/ucx -c conda-forge ucx=1.22
	cd docker/rdma/ucx/lib && rm -f libstdc++.* libgomp.* libgcc_s.* lib*san.* libatomic.* libquadmath.* libitm.*

UCX ?= ucx
rdma-wheels: | $(BIN)/pip
	rm -rf docker/rdma/wheels
	$(BIN)/pip download --quiet --prefer-binary --dest docker/rdma/wheels '.[$(UCX)]'
