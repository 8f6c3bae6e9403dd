"""A site's main SSH connection, and opening sessions on it within the limit that sshd sets."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

import asyncssh

from broker.backoff import Backoff
from broker.config import Cluster
from broker.ssh.authentication import Operator
from broker.ssh.login import Login, SshError

# sshd frees a session some time after we have closed it, and a refusal is retried for up to this long.
_FREEING_TIMEOUT = 30
# If sshd refuses a session while others are open, we have probably reached its limit. But if one has just
# been closed, sshd may not have freed it yet, so we first keep trying for this many seconds.
_FREEING_TIME = 1
# A limit that was learned is tested again after this long, in case a hung session had made it seem lower.
_LIMIT_LIFETIME = 300


class Session(Protocol):
    @property
    def usable(self) -> bool: ...


S = TypeVar("S", bound=Session)
Start = Callable[[asyncssh.SSHClientConnection], Awaitable[S]]


class NoRoom(Exception):
    """sshd allows no further session beside those that are open."""


class Connection:
    """It logs in when a session is wanted, unless only an operator can."""

    def __init__(self, cluster: Cluster) -> None:
        self.login = Login(cluster)
        self.interactive = cluster.interactive
        self._cluster = cluster
        self._connection: asyncssh.SSHClientConnection | None = None
        self._opening = asyncio.Lock()
        self._sessions: list[Session] = []
        self._limit, self._limit_expires = 0, 0.0

    @property
    def is_open(self) -> bool:
        return self._connection is not None and not self._connection.is_closed()

    @property
    def limit(self) -> float:
        """How many sessions sshd allows at once, as far as is known."""
        return self._limit if self.is_open and time.monotonic() < self._limit_expires else float("inf")

    async def log_in(self, operator: Operator) -> None:
        """Connect with an operator's help, unless there is a connection. Raises SshError."""
        if not self.is_open:
            self._use(await self.login.connect(operator))

    async def wait_closed(self) -> None:
        if self._connection:
            await self._connection.wait_closed()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def fail_over(self) -> None:
        """Leave a node that lets us in but gives us no shell, if there is another and nothing is at work."""
        if self._cluster.fallback_hosts and not self.interactive and self.is_open and not self._count():
            self.login.prefer_next_node()
            self.close()
            self._connection = None

    async def open(self, start: Start[S], make_room: Callable[[], None] | None = None) -> S:
        """Raises NoRoom or SshError. `make_room` closes another session, whose place the new one takes."""
        async with self._opening:
            if self._connection is None or self._connection.is_closed():
                self._use(await self.login.connect())
            connection, began, backoff = self._connection, time.monotonic(), Backoff(0.02, 1)
            assert connection
            if make_room:
                make_room()
            was_open = len(self._sessions)
            retry_for = _FREEING_TIMEOUT if make_room else _FREEING_TIME * (self._count() < was_open)
            while True:
                try:
                    async with asyncio.timeout(self._cluster.query_timeout):
                        self._sessions.append(session := await start(connection))
                    return session
                except asyncssh.ChannelOpenError as error:
                    waited = time.monotonic() - began
                    if connection.is_closed() or waited > _FREEING_TIMEOUT:
                        raise SshError(f"sshd opens no more sessions: {error.reason}") from None
                    if self._count() and waited >= retry_for:
                        self._limit, self._limit_expires = self._count(), time.monotonic() + _LIMIT_LIFETIME
                        raise NoRoom from None
                except (OSError, asyncssh.Error) as error:
                    if not self.interactive:
                        self.login.prefer_next_node()
                        connection.abort()
                    raise SshError(f"cannot open a session: {str(error) or 'timed out'}") from None
                await asyncio.sleep(backoff.next())

    def _use(self, connection: asyncssh.SSHClientConnection) -> None:
        self._connection, self._sessions, self._limit_expires = connection, [], 0.0

    def _count(self) -> int:
        self._sessions = [session for session in self._sessions if session.usable]
        return len(self._sessions)
