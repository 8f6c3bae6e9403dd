# The demo cluster: the sandbox's three Slurm nodes behind an sshd. Not for real work.
ARG DEBIAN_IMAGE=debian:bookworm-slim

FROM ${DEBIAN_IMAGE}
# The packages make keys as they install. Each container makes its own instead.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        gcc libc6-dev munge openssh-server python3 slurm-client slurmctld slurmd \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* /etc/munge/munge.key
WORKDIR /opt/demo
COPY sandbox sandbox
ENV SLURM_CONF=/srv/cluster/slurm.conf
EXPOSE 22
CMD ["python3", "-m", "sandbox.containers_cluster"]
