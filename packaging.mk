# What is built for others to install, and the tests of that. Makefile includes it.
BUILD_INPUTS := pyproject.toml $(wildcard setup.py) $(shell find protocol worker -name '*.[ch]')
BUILT := build dist docker/wheels docker/rdma/ucx docker/rdma/wheels
CONDA_CREATE := micromamba create -q -y -c conda-forge -p

.PHONY: dist test-dist short-environments test-conda test-lowest e2e e2e-images e2e-tests wheels rdma-libraries rdma-wheels
.PHONY: gpu-bundle test-gpu-bundle

# The sdist, a wheel for this Python that is built from it, and the chart. cibuildwheel builds portable wheels.
dist: $(VENV)/.has-dist
	rm -rf dist
	STOKER_REQUIRE_COMPILED=1 $(BIN)/python -m build
	rm -rf stoker.egg-info
	helm package charts/stoker --destination dist

test-dist: dist $(VENV)/.has-lint
	cd dist && version=$$($(abspath $(BIN))/stoker --version | sed -n 1p) && \
	  ls stoker-$$version.tar.gz stoker-$$version-cp3*.whl stoker-$$version.tgz
	test "$$($(BIN)/cibuildwheel --print-build-identifiers | grep -cE '^cp31[1-4]-manylinux_(x86_64|aarch64)$$')" = 8

# The short suite: what depends on how Python was built, and some use of each dependency.
tests_named = $(foreach name,$1,$(or $(shell find tests -name test_$(name).py),$(error no test_$(name).py)))
SHORT = $(call tests_named,inline launchers profile_command state_format streams kubernetes security shipping)
SHORT += $(call tests_named,top trainer_metrics channel compiled frames wire_bytes job_digest seed_paths)
SHORT += $(call tests_named,steps tables stores)
SHORT_TORCH = $(call tests_named,torch dataloader_collation dataloader_state to_torch)
CONDA_PYTHON ?= 3.14
CONDA := build/conda-$(CONDA_PYTHON)
LOWEST := build/lowest
SOURCES := $(shell find protocol worker trainer_client -name '*.py')
INSTALL := -m pip install --quiet --no-compile --root-user-action ignore

# These environments write bytecode as they need it, which is far less than all.
test-conda test-lowest: export PYTHONDONTWRITEBYTECODE =

# $(call main_job,ENVIRONMENT,what `stoker --version` must say of the loops)
main_job = $1/bin/stoker --version | grep '^loops $2' && $1/bin/python examples/image_folder.py --repeat 20
short_tests = $1/bin/python -m pytest --numprocesses $(JOBS) --dist loadfile

short-environments: $(CONDA)/.has-stoker $(LOWEST)/.has-stoker

test-conda: $(CONDA)/.has-stoker
	$(call main_job,$(CONDA),compiled)
	$(call short_tests,$(CONDA)) $(SHORT)

# Its loops were built against NumPy 1.26, so under NumPy 2 Stoker has to do without them.
test-lowest: $(LOWEST)/.has-stoker
	$(call main_job,$(LOWEST),compiled)
	export PYTHONPATH=$(CURDIR)/$(LOWEST)/numpy2; { $(call main_job,$(LOWEST),not compiled); } 2>$(LOWEST)/numpy2.log
	$(call short_tests,$(LOWEST)) $(SHORT)
	$(call short_tests,$(LOWEST)) $(SHORT_TORCH)

$(CONDA)/.made: $(BUILD_INPUTS)
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) --no-pyc python=$(CONDA_PYTHON) pip
	@touch $@

$(CONDA)/.has-stoker: $(CONDA)/.made $(SOURCES)
	$(@D)/bin/python $(INSTALL) '.[test-short]'
	@touch $@

build/lower-bounds.txt: pyproject.toml
	mkdir -p build
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+"' $< | tr -d '"' | sed 's/>=/==/' | sort -u >$@

# torch is conda-forge's, since PyPI's would bring 3 GB of CUDA.
$(LOWEST)/.made: build/lower-bounds.txt
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) --no-pyc python=3.11 pip nomkl $$(sed -n 's/^torch/pytorch/p; /^numpy/p' $<)
	$(@D)/bin/python $(INSTALL) --no-deps --target $(@D)/numpy2 'numpy>=2'
	@touch $@

$(LOWEST)/.has-stoker: build/lower-bounds.txt $(LOWEST)/.made $(BUILD_INPUTS) $(SOURCES)
	$(@D)/bin/python $(INSTALL) --constraint $< --build-constraint $< '.[test-short]'
	@touch $@

# For a machine with a GPU and no network: see benchmarks/bundle/README.md.
BUNDLE := build/gpu-bundle
BUNDLE_PYTHON ?= 3.12
BUNDLE_BUILDER := build/bundle-builder-$(BUNDLE_PYTHON)
STOCK := build/stock-$(BUNDLE_PYTHON)

gpu-bundle: $(BUNDLE_BUILDER)/.made
	rm -rf $(BUNDLE)
	$(BUNDLE_BUILDER)/bin/python benchmarks/bundle/pack.py $(BUNDLE)

# On a copy, with none of this shell's variables, and with no network but loopback.
test-gpu-bundle: gpu-bundle $(STOCK)/.made
	rm -rf $(BUNDLE)-test
	cp -r $(BUNDLE) $(BUNDLE)-test
	unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh \
	  env -i PATH=/usr/bin:/bin PYTHONNOUSERSITE=1 OMP_NUM_THREADS=1 \
	  $(STOCK)/bin/python $(BUNDLE)-test $(BUNDLE)-test/results --cpu

$(BUNDLE_BUILDER)/.made:
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) --no-pyc python=$(BUNDLE_PYTHON) pip
	@touch $@

$(STOCK)/.made: benchmarks/bundle/stock.txt
	rm -rf $(@D)
	$(CONDA_CREATE) $(CURDIR)/$(@D) --no-pyc python=$(BUNDLE_PYTHON) pip nomkl pytorch=2.10 'numpy>=2'
	$(@D)/bin/python $(INSTALL) --requirement $<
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
	$(CONDA_CREATE) $(CURDIR)/docker/rdma/ucx --relocate-prefix /opt/ucx ucx=1.22
	cd docker/rdma/ucx/lib && rm -f libstdc++.* libgomp.* libgcc_s.* lib*san.* libatomic.* libquadmath.* libitm.*

UCX ?= ucx
rdma-wheels: | $(BIN)/pip
	rm -rf docker/rdma/wheels
	$(BIN)/pip download --quiet --prefer-binary --dest docker/rdma/wheels '.[$(UCX)]'
