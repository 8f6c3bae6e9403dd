# The worker, and the command line. Mount the settings at /etc/hpc-broker/broker.toml.
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
# "[otel]" adds OpenTelemetry.
ARG EXTRAS=""
WORKDIR /src
COPY pyproject.toml README.md requirements-dev.txt ./
COPY broker broker
# The pins make the image's libraries those that the tests ran with.
RUN python3 -m venv /opt/hpc-broker \
    && /opt/hpc-broker/bin/pip install --no-cache-dir --constraint requirements-dev.txt ".${EXTRAS}" \
    && /opt/hpc-broker/bin/pip uninstall --yes pip setuptools

FROM ${PYTHON_IMAGE}
# `ssh -G` reads the ssh config for the worker.
RUN apt-get update && apt-get install --yes --no-install-recommends openssh-client && rm -rf /var/lib/apt/lists/*
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/hpc-broker broker
COPY --from=build /opt/hpc-broker /opt/hpc-broker
ENV PATH=/opt/hpc-broker/bin:$PATH HPC_BROKER_CONFIG=/etc/hpc-broker/broker.toml
USER 10001:10001
# With no database_url, the database is a SQLite file here.
WORKDIR /var/lib/hpc-broker
VOLUME /var/lib/hpc-broker
EXPOSE 8080 9464
ENTRYPOINT ["hpc-broker"]
CMD ["worker"]
