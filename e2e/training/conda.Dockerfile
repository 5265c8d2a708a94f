# Stands for a training image on conda, with conda's own NumPy 1.26. images.py makes the environment.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}
COPY conda /opt/conda
ENV PATH=/opt/conda/bin:${PATH}
RUN python3 -m pip list --format=freeze >/packages-before.txt
