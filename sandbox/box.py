"""All the servers of one directory, each started when it is first wanted."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Self, cast

from sandbox import commands
from sandbox.cluster import Cluster
from sandbox.commands import SandboxError
from sandbox.gridengine import GridEngine
from sandbox.postgres import Postgres
from sandbox.rabbitmq import RabbitMQ
from sandbox.s3 import S3
from sandbox.server import Server, make_directory, write
from sandbox.slurm import Slurm
from sandbox.strict import StrictCentre

CLASSES: dict[str, type[Server]] = {
    "rabbitmq": RabbitMQ,
    "postgres": Postgres,
    "slurm": Slurm,
    "slurm-system": Slurm,
    "strict": StrictCentre,
    "gridengine": GridEngine,
    "s3": S3,
}
_DEFAULTS: dict[str, dict[str, object]] = {
    "rabbitmq": {"tls": True},
    "postgres": {"tls": True},
    "slurm-system": {"release": "system"},
}
_CLUSTER_NAMES = {"slurm": "slurm", "slurm-system": "slurm-system", "strict": "strict", "gridengine": "sge"}
COMPONENTS = tuple(CLASSES)
_USUAL = tuple(name for name in COMPONENTS if name not in ("slurm-system", "strict"))


class Sandbox:
    """Leaving a `with` block stops the servers, unless the sandbox is detached or attached.

    `options` holds constructor arguments by component, for those that have not been set up yet.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        detached: bool = False,
        options: Mapping[str, Mapping[str, object]] | None = None,
    ) -> None:
        self.dir = make_directory(Path(directory).resolve())
        self._detached = detached
        self._options = options or {}
        self._started: dict[str, Server] = {}

    @classmethod
    def attach(cls, directory: str | os.PathLike[str]) -> Self:
        """Share a sandbox that another process started, and leave it running afterwards."""
        if not any(Path(directory, name, "options.json").exists() for name in COMPONENTS):
            raise SandboxError(f"{directory} holds no sandbox: see `python -m sandbox up`")
        return cls(directory, detached=True)

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, options: Mapping[str, Mapping[str, object]] | None = None) -> Iterator[Self]:
        """A sandbox in a short path that its users can enter, removed afterwards."""
        directory = Path(tempfile.mkdtemp(prefix="sandbox-"))
        directory.chmod(0o755)
        try:
            with cls(directory, options=options) as box:
                yield box
        finally:
            shutil.rmtree(directory)

    @property
    def rabbitmq(self) -> RabbitMQ:
        return cast("RabbitMQ", self._running("rabbitmq"))

    @property
    def postgres(self) -> Postgres:
        return cast("Postgres", self._running("postgres"))

    @property
    def slurm(self) -> Slurm:
        return cast("Slurm", self._running("slurm"))

    @property
    def system_slurm(self) -> Slurm:
        """A second cluster, on the machine's own Slurm."""
        return cast("Slurm", self._running("slurm-system"))

    @property
    def strict(self) -> StrictCentre:
        return cast("StrictCentre", self._running("strict"))

    @property
    def gridengine(self) -> GridEngine:
        return cast("GridEngine", self._running("gridengine"))

    @property
    def s3(self) -> S3:
        return cast("S3", self._running("s3"))

    def start(self, *components: str) -> Self:
        """Start these components, or the usual ones, in parallel. If one fails, undo this call's starts."""
        servers = {name: self._server(name) for name in components or _USUAL}
        new = [server for server in servers.values() if not server.pids]
        if self._detached:
            for server in new:
                server.detach()

        def undo() -> None:
            commands.together(*(server.stop for server in new))

        try:
            commands.together(*(server.start for server in servers.values()), abort=undo)
        except BaseException:
            # The abort may have missed servers that were still being launched, so stop them again.
            undo()
            raise
        self._started |= servers
        return self

    def stop(self) -> None:
        """Stop every server in the directory, whoever started it."""
        commands.together(*(server.stop for server in self._known().values()))
        self._started.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._detached:
            self.stop()

    def write_config(self) -> Path:
        """Write a broker.toml for the servers that are running."""
        known = self._known()
        for server in known.values():
            server.await_start()
        running = {name: server for name, server in known.items() if server.pids}
        settings = {"database_url": f"sqlite:///{self.dir}/broker.db"}
        if isinstance(postgres := running.get("postgres"), Postgres):
            settings["database_url"] = postgres.url
        if isinstance(rabbitmq := running.get("rabbitmq"), RabbitMQ):
            settings["amqp_url"] = rabbitmq.url
        text = _pairs(settings)
        for component, name in _CLUSTER_NAMES.items():
            if isinstance(cluster := running.get(component), Cluster):
                text += f"\n[clusters.{name}]\n{_pairs(cluster.cluster_config())}"
        return write(self.dir / "broker.toml", text, 0o600)

    def _known(self) -> dict[str, Server]:
        names = [name for name in COMPONENTS if (self.dir / name / "options.json").exists()]
        return {name: self._server(name) for name in names}

    def _running(self, name: str) -> Server:
        if name not in self._started:
            server = self._server(name)
            if self._detached and server.pids:
                # Do not restart a shared server, because another process may have stopped it on purpose.
                server.await_start()
                self._started[name] = server
            else:
                self.start(name)
        return self._started[name]

    def _server(self, name: str) -> Server:
        if name not in CLASSES:
            raise SandboxError(f"unknown component {name!r}: choose from {', '.join(COMPONENTS)}")
        if name in self._started:
            return self._started[name]
        if (self.dir / name / "options.json").exists():
            return CLASSES[name].attach(self.dir / name)
        options = {**_DEFAULTS.get(name, {}), **self._options.get(name, {})}
        return CLASSES[name](self.dir / name, **options)


def _pairs(table: Mapping[str, object]) -> str:
    # Strings and integers are written the same way in JSON and in TOML.
    return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())
