"""Where a test finds RabbitMQ, PostgreSQL and the clusters."""

import pytest

from sandbox import slurm_releases

# The defaults are slow so as to spare a real scheduler. Tests use short waits and a high rate limit instead.
QUICK = {"poll_interval": 2, "queries_per_minute": 600, "grace_period": 4}
_CLUSTERS = {"slurm": "slurm", "slurm-system": "system_slurm", "sge": "gridengine"}
# Any machine with sshd can be a host, so it borrows a login node.
_CLUSTERS["host"] = "slurm"


def conformance_sites():
    """Every scheduler, and the machine's own Slurm too where it is older than the one under test."""
    older = slurm_releases.system_version() < slurm_releases.version(slurm_releases.choose())
    return [
        "slurm",
        *([pytest.param("slurm-system", marks=pytest.mark.extended)] if older else []),
        "sge",
        "host",
    ]


class Servers:
    def __init__(self, box, login):
        self.box = box
        self.login = login

    @property
    def amqp_url(self):
        return self.box.rabbitmq.url

    def new_postgres_url(self):
        return self.box.postgres.create_database()

    def cluster(self, name):
        return getattr(self.box, _CLUSTERS[name])

    def account(self, name, suffix="", **options):
        """A login of this test process's own, so that its shims harm no other's tests."""
        return self.cluster(name).sshd.account(self.login + suffix, **options)

    def table(self, name, account=None, **settings):
        """A `[clusters.NAME]` table for "slurm", "slurm-system", "sge" or "host"."""
        account = account or self.account(name)
        table = self.cluster(name).cluster_config(account) | QUICK | settings
        if name == "host":
            machine = {"cpus": 8, "lock_directory": f"{account.home}/locks"} | settings.get("machine", {})
            table |= {"scheduler": "host", "machine": machine}
        return table
