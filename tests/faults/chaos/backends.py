"""The RabbitMQ and PostgreSQL of a chaos run, with one node each or several. All methods block.

After `stop_copying`, `go_back` puts the database back to that moment.
"""

import shutil
import subprocess
from contextlib import AbstractContextManager

from sandbox.clustered import PostgresPair, RabbitMQCluster
from sandbox.commands import together


class Single(AbstractContextManager):
    def __init__(self, box):
        self._box = box

    def start(self):
        self._box.start("rabbitmq", "postgres")
        self.primary = self._box.postgres
        self.rabbitmq_nodes, self.postgres_nodes = [self._box.rabbitmq], [self.primary]

    def __exit__(self, *_):
        """The sandbox stops its own servers."""

    def stop_copying(self):
        self.primary.stop()
        subprocess.run(["cp", "-a", self.primary.dir / "data", self.primary.dir / "replica"], check=True)
        self.primary.start()

    def go_back(self):
        self.primary.stop()
        shutil.rmtree(self.primary.dir / "data")
        (self.primary.dir / "replica").rename(self.primary.dir / "data")
        self.primary.start()


class Clustered(AbstractContextManager):
    def __init__(self, box):
        self.rabbitmq, self.postgres = RabbitMQCluster(box.dir / "nodes"), PostgresPair(box.dir / "pair")
        self.rabbitmq_nodes, self.postgres_nodes = self.rabbitmq.nodes, self.postgres.nodes
        self.stop_copying, self.go_back = self.postgres.stop_standby, self.postgres.fail_over

    @property
    def primary(self):
        return self.postgres.primary

    def start(self):
        together(self.rabbitmq.start, self.postgres.start)

    def __exit__(self, *_):
        together(self.rabbitmq.stop, self.postgres.stop)
