# Stands for a team's training image: a Python with pip and their code, and no Stoker.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}
WORKDIR /app
COPY *.py ./
