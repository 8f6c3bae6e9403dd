"""RabbitMQ and PostgreSQL from testcontainers, standing in for the sandbox's own.

They listen on fixed loopback ports and are found through their directory, so they can be stopped, started
again and shared between processes as the others can. The process that made a container removes it on exit.
"""

import atexit
import functools
import os
import subprocess
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from testcontainers.core.container import DockerContainer
from testcontainers.core.docker_client import DockerClient

from sandbox import box, ports, tls
from sandbox.commands import SandboxError
from sandbox.postgres import Postgres
from sandbox.rabbitmq import RabbitMQ
from sandbox.server import Server, render, write

_CERTIFICATES = ("ca.pem", "server.pem", "server.key")
_START_TIMEOUT = 180


@functools.cache
def _engine() -> Any:
    return DockerClient().client


class Contained(Server):
    name: ClassVar[str]
    _tls: bool

    @abstractmethod
    def _describe(self) -> DockerContainer: ...

    @abstractmethod
    def _ready(self) -> bool:
        """Check inside the container, because Docker accepts connections before the server is listening."""

    @property
    def pids(self) -> dict[str, int]:
        container = self._container()
        pid = container and container.attrs["State"]["Pid"]
        return {self.name: pid} if pid else {}

    def stop(self) -> None:
        if container := self._container():
            container.stop(timeout=20)

    def _start(self) -> None:
        if container := self._container():
            container.start()
        else:
            self._create()
        deadline = time.monotonic() + _START_TIMEOUT
        while not (self.pids and self._ready()):
            if not self.pids or time.monotonic() > deadline:
                log = self._container().logs(tail=20).decode(errors="replace")
                raise SandboxError(f"{self.name} did not get ready; its container's log ends:\n{log}")
            time.sleep(0.3)

    def _create(self) -> None:
        container = self._describe()
        if self._tls:
            self._once("certificates", lambda: tls.make_certificates(self.dir))
            for name in _CERTIFICATES:
                container.with_copy_into_container((self.dir / name).read_bytes(), f"/etc/{name}")
        atexit.register(container.stop)
        write(self.dir / "container", container.start().get_container_id())

    def _container(self) -> Any:
        record = self.dir / "container"
        return _engine().containers.get(record.read_text()) if record.exists() else None

    def _run(
        self, *argv: str, env: Mapping[str, str] | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        # Both images name their user after the server.
        code, streams = self._container().exec_run(argv, environment=env, user=self.name, demux=True)
        stdout, stderr = ((stream or b"").decode(errors="replace") for stream in streams)
        if check and code:
            raise SandboxError(f"{argv[0]} exited {code}:\n{stdout}{stderr}")
        return subprocess.CompletedProcess(argv, code, stdout, stderr)


def _on_loopback(container: DockerContainer, published: Mapping[int, int]) -> DockerContainer:
    # `with_bind_ports` has no way to name an address, and would publish on all of them.
    bindings: dict[str, Any] = {f"{inner}/tcp": (ports.HOST, outer) for inner, outer in published.items()}
    container.ports.update(bindings)
    return container


class ContainedRabbitMQ(Contained, RabbitMQ):
    name = "rabbitmq"

    def ctl(self, *args: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return self._run("rabbitmqctl", *args, check=check)

    def import_definitions(self, text: str) -> None:
        script = 'printf %s "$TEXT" >/tmp/import.json && rabbitmqctl import_definitions /tmp/import.json'
        self._run("sh", "-c", script, env={"TEXT": text})

    def evaluate(self, expression: str) -> str:
        return self.ctl("eval", f"{expression}.").stdout.strip()

    def _describe(self) -> DockerContainer:
        conf = render("rabbitmq.conf", port=5672, user=self.user, password=self.password)
        published = {5672: self.port}
        if self._tls:
            conf += render("rabbitmq-tls.conf", port=5671, dir="/etc")
            published[5671] = self.tls_port
        conf = conf.replace(f"{ports.HOST}:", "") + f"{self._extra_conf}\n"
        container = DockerContainer(os.environ.get("RABBITMQ_IMAGE") or "rabbitmq:4.2")
        container.with_copy_into_container(conf.encode(), "/etc/rabbitmq/rabbitmq.conf")
        return _on_loopback(container, published)

    def _ready(self) -> bool:
        last = 5671 if self._tls else 5672
        return not self._run("bash", "-c", f"</dev/tcp/127.0.0.1/{last}", check=False).returncode


class ContainedPostgres(Contained, Postgres):
    name = "postgres"

    def sql(self, statement: str, database: str = "postgres", **variables: str) -> str:
        settings = [f"--set={k}={v}" for k, v in {"ON_ERROR_STOP": "1", **variables}.items()]
        env = {"PGUSER": self.user, "PGPASSWORD": self.password, "PGDATABASE": database, "SQL": statement}
        # The SQL goes on standard input, because psql does not substitute variables under `-c`.
        script = 'printf %s "$SQL" | psql -XAtq -h 127.0.0.1 "$@"'
        return self._run("sh", "-c", script, "sh", *settings, env=env).stdout.strip()

    def _describe(self) -> DockerContainer:
        conf = render("postgresql.conf", port=5432, dir="/etc", ssl=self._tls)
        conf += (
            f"listen_addresses = '*'\nunix_socket_directories = '/var/run/postgresql'\n{self._extra_conf}\n"
        )
        # PostgreSQL takes only a key that others cannot read.
        guard = "chown postgres /etc/server.key && chmod 600 /etc/server.key && " if self._tls else ""
        start = f"{guard}exec docker-entrypoint.sh postgres -c config_file=/etc/sandbox.conf"
        container = DockerContainer(os.environ.get("POSTGRES_IMAGE") or "postgres:15")
        container.with_envs(POSTGRES_USER=self.user, POSTGRES_PASSWORD=self.password)
        container.with_copy_into_container(conf.encode(), "/etc/sandbox.conf").with_command(
            ["sh", "-c", start]
        )
        return _on_loopback(container, {5432: self.port})

    def _ready(self) -> bool:
        return not self._run("pg_isready", "-h", "127.0.0.1", "-U", self.user, check=False).returncode


def stand_in() -> None:
    """From now on, this process's sandboxes take these two servers from containers."""
    box.CLASSES.update(rabbitmq=ContainedRabbitMQ, postgres=ContainedPostgres)
