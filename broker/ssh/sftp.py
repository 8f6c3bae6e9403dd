"""A site's SFTP session, which is open only while there are files to move."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import asyncssh
from asyncssh import SFTPClient

from broker.backoff import Backoff
from broker.ssh.login import SshError
from broker.ssh.pool import ShellPool

IDLE = 60
_START_TIMEOUT = 60


class SftpSession:
    """It has two channels where it can, so that small requests do not queue behind parts of a large file."""

    def __init__(self, connection: asyncssh.SSHClientConnection, light: SFTPClient, bulk: SFTPClient) -> None:
        self.light, self.bulk, self._connection = light, bulk, connection
        self._closed = False

    @property
    def usable(self) -> bool:
        return not self._closed and not self._connection.is_closed()

    def abort(self) -> None:
        self._closed = True
        self._connection.abort()

    def close(self) -> None:
        self._closed = True
        self._connection.close()


class SharedSftp:
    """Opens one session for all transfers, on a connection of its own, and closes it when it is idle."""

    def __init__(self, shells: ShellPool, idle: float = IDLE) -> None:
        self._shells, self._idle = shells, idle
        self._session: SftpSession | None = None
        self._connecting = asyncio.Lock()
        self._users = 0
        self._closer: asyncio.TimerHandle | None = None
        self._failures = Backoff(2, 60)
        self._failure: tuple[float, str] = (0, "")

    @asynccontextmanager
    async def use(self) -> AsyncIterator[SftpSession]:
        """Raises SshError."""
        self._users += 1
        if self._closer:
            self._closer.cancel()
        try:
            async with self._connecting:
                if self._session is None or not self._session.usable:
                    self._session = await self._connect()
            yield self._session
        finally:
            self._users -= 1
            if self._session and not self._users:
                self._closer = asyncio.get_running_loop().call_later(self._idle, self._session.close)

    def abort(self) -> None:
        if self._session:
            self._session.abort()

    async def _connect(self) -> SftpSession:
        retry_at, failure = self._failure
        if time.monotonic() < retry_at:
            raise SshError(failure)
        connection = await self._shells.login.connect()
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                light = bulk = await connection.start_sftp_client(path_errors="surrogateescape")
                with suppress(asyncssh.ChannelOpenError):  # sshd may allow only one session.
                    bulk = await connection.start_sftp_client(path_errors="surrogateescape")
        except BaseException as error:
            connection.abort()
            if not isinstance(error, asyncssh.Error | OSError):
                raise
            failure = (
                f"SFTP does not start on the login node ({str(error) or 'timed out'}); "
                "it must be enabled, and the login's start-up files must print nothing"
            )
            self._failure = time.monotonic() + self._failures.next(), failure
            raise SshError(failure) from None
        self._failures.reset()
        return SftpSession(connection, light, bulk)
