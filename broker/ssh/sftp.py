"""A site's SFTP session, which is open only while there are files to move."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self

import asyncssh
from asyncssh import SFTPClient
from asyncssh.channel import SSHChannel
from asyncssh.sftp import MIN_SFTP_VERSION, start_sftp_client

from broker.backoff import Backoff
from broker.ssh.login import Pause, SshError
from broker.ssh.pool import ShellPool

IDLE = 60
_START_TIMEOUT = 60
# The server may send this many bytes in each round trip, which is what limits a download over a long way.
_WINDOW = 2 * 1024**2
_BULK_WINDOW = 8 * 1024**2


class SftpUnavailable(SshError):
    @classmethod
    def because(cls, error: Exception) -> Self:
        return cls(
            f"SFTP does not start on the login node ({str(error) or 'timed out'}); "
            "it must be enabled, and the login's start-up files must print nothing"
        )


class _Channel(NamedTuple):
    client: SFTPClient
    channel: SSHChannel[bytes]


class SftpSession:
    """It has two channels where it can, so that small requests do not queue behind parts of a large file."""

    def __init__(self, light: _Channel, bulk: _Channel, close: Callable[[], None]) -> None:
        self.light, self.bulk = light.client, bulk.client
        self._channel, self._close = light.channel, close
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.giving_way = asyncio.Event()

    @property
    def usable(self) -> bool:
        return not self.closed.done() and not self._channel.is_closing()

    def give_way(self) -> None:
        self.giving_way.set()

    def close(self) -> None:
        if not self.closed.done():
            self._close()
            self.closed.set_result(None)


class SharedSftp:
    """Opens one session for all transfers, and closes it when it is idle.

    The session has a connection of its own, so that files do not delay commands. On an `interactive` site
    that would take a second login, so there it uses the connection of the shells.
    """

    def __init__(self, shells: ShellPool, idle: float = IDLE) -> None:
        self._shells, self._idle = shells, idle
        self._session: SftpSession | None = None
        self._connecting = asyncio.Lock()
        self._users = 0
        self._closer: asyncio.Task[None] | None = None
        self._failures, self._pause = Backoff(2, 60), Pause()

    @asynccontextmanager
    async def use(self) -> AsyncIterator[SftpSession]:
        """Raises SshError."""
        if self._session and self._session.giving_way.is_set():
            await asyncio.shield(self._session.closed)
        self._users += 1
        if self._closer:
            self._closer.cancel()
        try:
            async with self._connecting:
                if self._session is None or not self._session.usable:
                    self.close()
                    self._session = await self._open()
            yield self._session
        finally:
            self._users -= 1
            if self._session and self._session.usable and not self._users:
                self._closer = asyncio.create_task(self._close_when_idle(self._session))
            elif not self._users:
                self.close()

    def close(self) -> None:
        if self._closer:
            self._closer.cancel()
        if self._session:
            self._session.close()

    async def _close_when_idle(self, session: SftpSession) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(session.giving_way.wait(), self._idle)
        session.close()

    async def _open(self) -> SftpSession:
        self._pause.raise_if_active()
        try:
            if self._shells.connection.interactive:
                session = await self._shells.open_guest(_start_beside_shells)
            else:
                session = await _start_alone(await self._shells.connection.login.connect())
        except SftpUnavailable as error:
            raise self._pause.begin(error, self._failures.next()) from None
        self._failures.reset()
        return session


async def _start_beside_shells(connection: asyncssh.SSHClientConnection) -> SftpSession:
    only = await _start_channel(connection)  # A second channel might take the last place from the shells.
    return SftpSession(only, only, only.channel.abort)


async def _start_alone(connection: asyncssh.SSHClientConnection) -> SftpSession:
    try:
        async with asyncio.timeout(_START_TIMEOUT):
            light = bulk = await _start_channel(connection)
            with suppress(asyncssh.ChannelOpenError):  # sshd may allow only one session.
                bulk = await _start_channel(connection, _BULK_WINDOW)
    except BaseException as error:
        connection.abort()
        if isinstance(error, asyncssh.Error | OSError):
            raise SftpUnavailable.because(error) from None
        raise

    def close() -> None:
        connection.close()  # This says goodbye, so that sshd logs no error.
        connection.abort()

    return SftpSession(light, bulk, close)


async def _start_channel(connection: asyncssh.SSHClientConnection, window: int = _WINDOW) -> _Channel:
    """This is `start_sftp_client`, except that it keeps the channel, which may have to be closed by force."""
    try:
        writer, reader, _ = await connection.open_session(subsystem="sftp", encoding=None, window=window)
    except asyncssh.ChannelOpenError as error:
        if error.code == asyncssh.OPEN_REQUEST_SESSION_FAILED:
            raise SftpUnavailable.because(error) from None
        raise
    loop = asyncio.get_running_loop()
    try:
        client = await start_sftp_client(
            connection, loop, "replace", reader, writer, "utf-8", "surrogateescape", MIN_SFTP_VERSION
        )
    except BaseException as error:
        writer.channel.abort()
        if isinstance(error, asyncssh.Error | OSError):
            raise SftpUnavailable.because(error) from None
        raise
    return _Channel(client, writer.channel)
