"""Logging in to one of a site's login nodes, without getting its account banned."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Iterable
from pathlib import Path

import asyncssh

from broker.backoff import Backoff
from broker.config import Cluster
from broker.ssh import hops, keys, programs, route
from broker.ssh.authentication import Operator


class SshError(Exception):
    """The site cannot be reached, or a command's outcome is unknown."""


class LoginNeeded(SshError):
    """The site is `interactive`, and has no connection."""


class Pause:
    """The time after a failure in which it is reported again, without another attempt."""

    def __init__(self) -> None:
        self.error = SshError()
        self._until = 0.0

    @property
    def active(self) -> bool:
        return time.monotonic() < self._until

    def begin(self, error: SshError, seconds: float) -> SshError:
        self.error, self._until = error, time.monotonic() + seconds
        return error

    def end(self) -> None:
        self._until = 0.0

    def raise_if_active(self) -> None:
        if self.active:
            raise type(self.error)(str(self.error))  # Raising one object again would grow its traceback.


class _Node:
    def __init__(self, host: str, longest_pause: float) -> None:
        self.host, self.pause = host, Pause()
        self.outages, self.unknown_keys = Backoff(0.5, longest_pause), Backoff(60, 900)


class Login:
    """Opens a site's connections. After a failure it fails at once, until it is time to try again."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._lock = asyncio.Lock()
        # `before_login` may call a service of the site's, which should not be pressed during an outage.
        longest_pause = 60 if cluster.before_login else 15
        # The node that worked last stays in front.
        self._nodes = deque(_Node(host, longest_pause) for host in cluster.hosts)
        self._pause = Pause()  # This one holds for all nodes, because they share the account.
        # Sites commonly ban a client after five failed logins in ten minutes. These delays allow only four.
        self._refusals = Backoff(60, 900)
        self._program_failures = Backoff(2, 300)
        self._last_login = 0.0
        self._watched: dict[str, int | None] = {}

    async def connect(self, operator: Operator | None = None) -> asyncssh.SSHClientConnection:
        """Raises SshError. With an operator to answer the server's prompts, no pause is waited out."""
        if self._cluster.interactive and not operator:
            raise LoginNeeded("an operator must log in, with `hpc-broker login`")
        async with self._lock:
            # A renewed key or certificate is worth a try at once.
            if operator or self._watched != _versions(self._watched):
                self._watched = {}
                for pause in (self._pause, *(node.pause for node in self._nodes)):
                    pause.end()
            self._pause.raise_if_active()
            for _ in range(len(self._nodes)):
                if not self._nodes[0].pause.active and (connection := await self._try_first_node(operator)):
                    return connection
                self.prefer_next_node()
            raise SshError("; ".join(sorted(str(node.pause.error) for node in self._nodes)))

    def prefer_next_node(self) -> None:
        self._nodes.rotate(-1)

    async def _try_first_node(self, operator: Operator | None) -> asyncssh.SSHClientConnection | None:
        """Return None if another node may be tried now, and raise SshError if none may."""
        node = self._nodes[0]
        # Logins are at least a second apart, so that connections which die at once cannot flood the node.
        await asyncio.sleep(self._last_login + 1 - time.monotonic())
        await self._run_before_login(node.host)
        try:
            self._watch([])
            found = await route.find(self._cluster, node.host)
            self._watch(found)
            connection = await hops.connect(found, operator)
        except hops.Refused as refusal:
            self.prefer_next_node()  # This one may be closed for maintenance.
            raise self._pause.begin(SshError(str(refusal)), self._refusals.next()) from None
        except hops.Untrusted as error:
            node.pause.begin(SshError(str(error)), node.unknown_keys.next())
            return None
        except (hops.Unreachable, OSError, ValueError) as error:
            node.pause.begin(SshError(f"cannot connect to {node.host}: {error}"), node.outages.next())
            return None
        self._last_login = time.monotonic()
        for backoff in (self._refusals, node.outages, node.unknown_keys):
            backoff.reset()
        return connection

    async def _run_before_login(self, host: str) -> None:
        cluster = self._cluster
        if not cluster.before_login:
            return
        program, *arguments = cluster.before_login
        env = {
            "HPC_BROKER_LOGIN_HOST": host,
            "HPC_BROKER_LOGIN_USER": cluster.user or "",
            "HPC_BROKER_LOGIN_KEY": os.path.expanduser(cluster.key or ""),
        }
        try:
            await programs.run([os.path.expanduser(program), *arguments], cluster.before_login_timeout, env)
        except programs.ProgramFailed as error:
            failure = SshError(f"`before_login` failed: {error}")
            raise self._pause.begin(failure, self._program_failures.next()) from None
        finally:
            # Files that the program has just changed must not end a pause.
            self._watched = _versions(self._watched)
        self._program_failures.reset()

    def _watch(self, found: list[route.Hop]) -> None:
        """Remember the state of the files in which a change could let a failed login through."""
        cluster = self._cluster
        files = [cluster.ssh_config or route.USER_CONFIG]
        for hop in found:
            files += [*hop.known_hosts, *filter(None, [hop.revoked])]
        # Keys are not watched if `before_login` is set. When several sites renew the same key file, each
        # renewal would make the others try again at once, and none would ever wait.
        if not cluster.before_login:
            files += [file for hop in found for file in keys.files(hop)]
            files += map(str, Path(os.path.expanduser("~/.ssh")).glob("*"))
        self._watched |= _versions(map(os.path.expanduser, files))


def _versions(files: Iterable[str]) -> dict[str, int | None]:
    return {file: _version(file) for file in files}


def _version(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return None
