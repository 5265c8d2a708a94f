# What is built for others to install, and the tests of that. Makefile includes it.
BUILD_INPUTS := pyproject.toml $(wildcard setup.py */stoker_*/*.[ch])
BUILT := build dist docker/wheels docker/rdma/ucx docker/rdma/wheels

.PHONY: e2e e2e-images e2e-tests wheels rdma-libraries rdma-wheels

e2e: e2e-images
	@$(MAKE) --no-print-directory e2e-tests

e2e-images: $(VENV)/.has-test
	$(BIN)/python e2e/images.py

e2e-tests: $(VENV)/.has-test
	$(BIN)/python -m pytest e2e --timeout 400

# For image builds that have no network.
wheels: | $(BIN)/pip
	rm -rf docker/wheels
	$(BIN)/pip download --quiet --prefer-binary --dest docker/wheels '.[k8s]' hatchling dumb-init==1.2.5.post1

# A UCX with the RDMA modules, for docker/rdma. Its compiler's libraries would hide the image's own.
rdma-libraries:
	rm -rf docker/rdma/ucx
	micromamba create -q -y -p $(CURDIR)/docker/rdma/ucx --relocate-prefix /opt/ucx -c conda-forge ucx=1.22
	cd docker/rdma/ucx/lib && rm -f libstdc++.* libgomp.* libgcc_s.* lib*san.* libatomic.* libquadmath.* libitm.*

rdma-wheels: | $(BIN)/pip
	rm -rf docker/rdma/wheels
	$(BIN)/pip download --quiet --prefer-binary --dest docker/rdma/wheels '.[ucx]'
