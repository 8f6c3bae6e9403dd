"""Where a test finds RabbitMQ, PostgreSQL and the clusters."""

# Short waits and a large budget, so that tests do not sit out a real site's manners.
QUICK = {"poll_interval": 2, "queries_per_minute": 600, "grace_period": 4}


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
        return {"slurm": lambda: self.box.slurm, "sge": lambda: self.box.gridengine}[name]()

    def account(self, name, suffix="", **options):
        """A login of this test process's own, so that its shims harm no other's tests."""
        return self.cluster(name).sshd.account(self.login + suffix, **options)

    def table(self, name, account=None, **settings):
        """A `[clusters.NAME]` table for "slurm" or "sge"."""
        return self.cluster(name).cluster_config(account or self.account(name)) | QUICK | settings
