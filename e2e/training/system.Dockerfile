# Stands for a training image whose Python is the system's and externally managed, with old packages, and a pip
# constraint on NumPy. Where builds have no network, images.py gives it a mirror with Debian's compiler.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}
WORKDIR /app
RUN --mount=type=bind,target=/context \
    python3 "$(echo /context/old/pip-*.whl)/pip" install --quiet --no-index --no-compile --ignore-installed \
        --break-system-packages /context/old/*.whl \
    && python3 -m pip list --format=freeze | tee /packages-before.txt | grep ^numpy= >/constraints.txt \
    && touch "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')/EXTERNALLY-MANAGED" \
    && cp /context/*.py . \
    && if [ -d /context/mirror ]; then \
        cp -r /context/mirror /mirror && rm -f /etc/apt/sources.list.d/* \
        && echo 'deb [trusted=yes] file:/mirror ./' >/etc/apt/sources.list; \
    fi
ENV PIP_CONSTRAINT=/constraints.txt
