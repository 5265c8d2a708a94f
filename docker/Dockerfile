# A worker with only Stoker and NumPy. In a clone:
#   docker build --file docker/Dockerfile --tag stoker:0.2.0 .
# BASE_IMAGE needs python3 with venv, of the trainers' minor version.
# With no network, run `make wheels` first, and add --build-arg PIP_NO_INDEX=1.
ARG BASE_IMAGE=python:3.11-slim

# A compiler that this stage installs does not reach the image.
FROM ${BASE_IMAGE} AS build
WORKDIR /src
COPY . .
ARG PIP_NO_INDEX=0
ARG STOKER_REQUIRE_COMPILED=1
RUN python3 -m venv /opt/stoker \
    && /opt/stoker/bin/python docker/add_stoker.py wheel built \
    && /opt/stoker/bin/python docker/add_stoker.py install built

FROM ${BASE_IMAGE}
COPY --from=build /opt/stoker /opt/stoker
RUN useradd --uid 10001 --user-group --create-home --no-log-init stoker
ENV PATH=/opt/stoker/bin:${PATH}
USER 10001:10001
WORKDIR /home/stoker
EXPOSE 7070 7071 7072
# --single-child: SIGTERM is for the worker alone, which drains while its executors finish.
ENTRYPOINT ["dumb-init", "--single-child", "--", "stoker"]
CMD ["worker", "--listen=tcp://0.0.0.0:7070", "--data-port=7071", "--metrics-port=7072"]
