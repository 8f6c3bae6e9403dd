"""Logging in to a site, without getting its account banned."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import asyncssh

from broker.backoff import Backoff
from broker.config import Cluster
from broker.ssh import hops

CONNECT_TIMEOUT = 20


class SshError(Exception):
    """The site cannot be reached, or a command's outcome is unknown."""


class Login:
    """Opens a site's connections. After a failure it fails at once, until it is time to try again."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = asyncio.Lock()
        # Ban lists commonly allow five failures in ten minutes. This makes four.
        self._refusals = Backoff(60, 900)
        self._outages = Backoff(0.5, 15)
        self._failure: str | None = None
        self._retry_at = 0.0
        self._last_login = 0.0
        self._files: list[Path] = []
        self._versions: list[int | None] = []

    async def connect(self) -> asyncssh.SSHClientConnection:
        async with self._lock:
            # A renewed key or certificate is worth a try at once.
            if (
                self._failure
                and time.monotonic() < self._retry_at
                and self._versions == self._file_versions()
            ):
                raise SshError(self._failure)
            # Even connections that die as soon as they are made do not make a stream of logins.
            await asyncio.sleep(self._last_login + 1 - time.monotonic())
            try:
                async with asyncio.timeout(CONNECT_TIMEOUT):
                    route = await hops.route(self._cluster.host, await asyncio.to_thread(self._options))
                    self._watch([*self._files, *(file for hop in route for file in hop.files)])
                    connection = await hops.connect(route)
            except hops.Refused as refusal:
                raise self._failed(str(refusal), self._refusals) from None
            except (OSError, ValueError, asyncssh.Error) as error:
                cause = f"cannot connect to {self._cluster.host}: {str(error) or 'timed out'}"
                raise self._failed(cause, self._outages) from None
            self._failure, self._last_login = None, time.monotonic()
            self._refusals.reset()
            self._outages.reset()
            return connection

    def _failed(self, cause: str, backoff: Backoff) -> SshError:
        self._failure, self._retry_at = cause, time.monotonic() + backoff.next()
        return SshError(cause)

    def _options(self) -> dict[str, Any]:
        """Read afresh for each login. What the cluster's table leaves out comes from the ssh config."""
        cluster = self._cluster
        key, known_hosts, config = (
            path and str(Path(path).expanduser())
            for path in (cluster.key, cluster.known_hosts, cluster.ssh_config)
        )
        self._watch(
            [key, key and f"{key}-cert.pub", known_hosts, config, *Path("~/.ssh").expanduser().glob("*")]
        )
        given = {
            "port": cluster.port,
            "username": cluster.user,
            "client_keys": key and [key],
            "known_hosts": known_hosts,
            "config": config and [config],
        }
        options: dict[str, Any] = {name: value for name, value in given.items() if value}
        if key:
            options["agent_path"] = None  # each of an agent's other keys would count as a failed attempt
        return options

    def _watch(self, files: list[Any]) -> None:
        self._files = [Path(file).expanduser() for file in files if file]
        self._versions = self._file_versions()

    def _file_versions(self) -> list[int | None]:
        versions: list[int | None] = [None] * len(self._files)
        for position, file in enumerate(self._files):
            with suppress(OSError):
                versions[position] = file.stat().st_mtime_ns
        return versions
