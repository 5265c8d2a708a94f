# Adds Stoker to your training image, so that one image serves the trainers and their workers. In a clone:
#   docker build --file docker/training.Dockerfile --build-arg TRAINING_IMAGE=training:latest --tag training:stoker .
# The image's python3 needs pip. It may be a venv's, conda's or the system's.
# With no network, run `make wheels` first, and add --build-arg PIP_NO_INDEX=1.
# If your image's USER cannot write to site-packages, put `USER root` before the last RUN, and your own after it.
ARG TRAINING_IMAGE

# A compiler that this stage installs does not reach the image.
FROM ${TRAINING_IMAGE} AS build
# hadolint ignore=DL3002
USER 0:0
ARG PIP_NO_INDEX=0
ARG STOKER_REQUIRE_COMPILED=1
WORKDIR /stoker
COPY . .
RUN python3 docker/add_stoker.py wheel built && chmod -R a+rX .

FROM ${TRAINING_IMAGE}
ARG PIP_NO_INDEX=0
ARG STOKER_REQUIRE_COMPILED=1
RUN --mount=type=bind,from=build,source=/stoker,target=/stoker \
    python3 /stoker/docker/add_stoker.py install built
