# Adds Stoker to your training image, so that one image serves the trainers and their workers. In a clone:
#   docker build --file docker/training.Dockerfile --build-arg TRAINING_IMAGE=training:latest --tag training:stoker .
# With no network, run `make wheels` first, and add --build-arg PIP_NO_INDEX=1.
# If your image's USER cannot write to site-packages, put `USER root` before the RUN, and your own after it.
ARG TRAINING_IMAGE
FROM ${TRAINING_IMAGE}
ARG PIP_NO_INDEX=0
RUN --mount=type=bind,target=/stoker \
    python3 -m pip install --no-cache-dir --no-user --find-links=/stoker/docker/wheels "/stoker[k8s]" dumb-init==1.2.5.post1
