"""RabbitMQ and PostgreSQL with several nodes, as they are run in production."""

import os

from sandbox import commands
from sandbox.postgres import Postgres
from sandbox.rabbitmq import RabbitMQ
from sandbox.server import Server, make_directory, write


class RabbitMQCluster(Server):
    """Three nodes, each of which can be stopped, killed and started by itself."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory)
        folders = [make_directory(self.dir / f"node{number}") for number in (1, 2, 3)]
        for folder in folders:
            write(folder / ".erlang.cookie", self._secret("cookie"), 0o400)
            write(folder / "password.secret", self._secret("password"), 0o600)
        conf = "cluster_formation.peer_discovery_backend = classic_config\n"
        for number, folder in enumerate(folders, 1):
            conf += f"cluster_formation.classic_config.nodes.{number} = {RabbitMQ(folder).node_name}\n"
        conf += "cluster_formation.discovery_retry_limit = 1\n"
        self.nodes = [RabbitMQ(folder, extra_conf=conf, epmd_port=self._port("epmd")) for folder in folders]

    def _start(self) -> None:
        self.nodes[0].start_epmd(self.daemons)
        # Nodes that first start at the same moment can each form a cluster of their own.
        self._once("formed", lambda: [node.start() for node in self.nodes])
        commands.together(*(node.start for node in self.nodes))
        count = "length(rabbit_nodes:all_running())"
        self.daemons.wait(lambda: self.nodes[0].evaluate(count) == str(len(self.nodes)), "epmd")

    def stop(self) -> None:
        commands.together(*(node.kill for node in self.nodes))
        super().stop()


class PostgresPair(Server):
    """A primary and a synchronous standby. They swap roles at each failover."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__(directory)
        # Without the kept WAL, a standby that was down during a checkpoint could not catch up.
        # Only processes are killed, never the machine, so nothing that has been written needs a sync.
        conf = "wal_keep_size = 1GB\nfsync = off"
        self.nodes = [Postgres(self.dir / name, extra_conf=conf) for name in ("a", "b")]
        self.primary, self.standby = self.nodes

    def fail_over(self) -> None:
        """Kill the primary, promote the standby, and make the old primary its standby."""
        if self.standby.pids:
            self._wait_for_standby()
        self.primary.kill()
        self.primary, self.standby = self.standby, self.primary
        self.primary.start()
        self._require_standby(False)
        self.primary.sql("SELECT pg_promote(wait_seconds => 100)")
        self._make_standby()

    def stop_standby(self) -> None:
        """The primary goes on alone, so the next failover loses every commit from now on."""
        self._wait_for_standby()
        self.standby.stop()
        self._require_standby(False)

    def _start(self) -> None:
        self.primary.start()
        self._make_standby()

    def stop(self) -> None:
        commands.together(*(node.stop for node in self.nodes))

    def _make_standby(self) -> None:
        self.standby.make_standby_of(self.primary)
        self.standby.start()
        self._require_standby(True)
        self._wait_for_standby()

    def _require_standby(self, required: bool) -> None:
        change = "ALTER SYSTEM SET synchronous_standby_names = :'names'; SELECT pg_reload_conf()"
        self.primary.sql(change, names="*" if required else "")

    def _wait_for_standby(self) -> None:
        """Wait until it has all that was committed before the primary began to wait for it."""
        query = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND flush_lsn >= :'position'"
        self.primary.daemons.wait(lambda: self.primary.sql(query, position="0/0"), "postgres")
        position = self.primary.sql("SELECT pg_current_wal_flush_lsn()")
        self.primary.daemons.wait(lambda: self.primary.sql(query, position=position), "postgres")
