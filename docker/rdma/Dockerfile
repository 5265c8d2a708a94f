# Adds UCXX, and a UCX that has the RDMA modules, to an image that has Stoker. In a clone:
#   make rdma-libraries
#   docker build --build-arg STOKER_IMAGE=training:stoker --tag training:stoker-rdma docker/rdma
# With no network, run `make rdma-wheels` too, and add --build-arg PIP_NO_INDEX=1.
ARG STOKER_IMAGE=stoker:0.2.0
FROM ${STOKER_IMAGE}
ARG PIP_NO_INDEX=0
# Whom the image runs as in the end.
ARG RUN_AS=10001:10001
# With a CUDA 13 build of torch: "ucxx-cu13==0.52.*", and `make rdma-wheels UCX=ucx13`.
ARG UCXX="ucxx-cu12==0.52.*"
USER 0:0
COPY ucx /opt/ucx
# The UCX in UCXX's wheel has no RDMA modules.
ENV RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true LD_LIBRARY_PATH=/opt/ucx/lib${LD_LIBRARY_PATH:+:${LD_LIBRARY_PATH}}
# UCXX holds the version.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/rdma \
    PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-cache-dir --find-links=/rdma/wheels "${UCXX}" \
    && python3 /rdma/check.py
USER ${RUN_AS}
