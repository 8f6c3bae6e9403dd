"""A site's second SSH connection, which carries files and nothing else, and only while there are some."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import asyncssh
from asyncssh import SFTPAttrs, SFTPClient, SFTPClientFile

from broker.backoff import Backoff
from broker.ssh.login import Login
from broker.staging.files import Fault

T = TypeVar("T")

IDLE = 60
# Up to this size a file is one request or two, and shares the channel of listings and renames.
LIGHT_BYTES = 512 * 1024
# For one step, of which the largest moves one part.
_STALL = 300
_START_PATIENCE = 60
_LASTING = (asyncssh.SFTPPermissionDenied, asyncssh.SFTPOpUnsupported, asyncssh.SFTPBadMessage)
_GONE = (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection)


async def each(items: Collection[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """The first exception stops the rest, and is raised as it is."""
    remaining = iter(items)

    async def drain() -> None:
        for item in remaining:
            await work(item)

    tasks = [asyncio.create_task(drain()) for _ in range(min(at_once, len(items)))]
    try:
        await asyncio.gather(*tasks)
    except Exception:
        for task in tasks:
            task.cancel()
        raise
    finally:
        await asyncio.gather(*tasks, return_exceptions=True)


class Sftp:
    """Two channels, so that small requests do not queue behind the parts of a large file."""

    def __init__(self, connection: asyncssh.SSHClientConnection, light: SFTPClient, bulk: SFTPClient) -> None:
        self.light, self._bulk, self._connection = light, bulk, connection
        self._broken = False

    @property
    def usable(self) -> bool:
        return not self._broken and not self._connection.is_closed()

    def abort(self) -> None:
        self._broken = True
        self._connection.abort()

    def close(self) -> None:
        self._broken = True
        self._connection.close()

    @asynccontextmanager
    async def step(self, action: str, path: str) -> AsyncIterator[None]:
        """Puts a time limit on what is done inside, and turns its errors into a Fault."""
        try:
            if not self.usable:
                raise ConnectionError("the connection was lost")
            async with asyncio.timeout(_STALL):
                yield
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, _GONE) or not isinstance(error, asyncssh.SFTPError):
                self.abort()
            cause = str(error) or "no answer in time"
            if cause == "Failure":  # all that OpenSSH says for most errors
                cause = "the file system refused; is it full, or the quota used up?"
            message = f"cannot {action} {path} on the cluster: {cause}"
            raise Fault(message, transient=not isinstance(error, _LASTING)) from None

    @asynccontextmanager
    async def opened(
        self, path: str, name: str, size: int, create: SFTPAttrs | None = None
    ) -> AsyncIterator[SFTPClientFile]:
        """Open a file of about this size, to read or as a new one. Messages call it `name`."""
        client, action = self.light if size <= LIGHT_BYTES else self._bulk, "write" if create else "read"
        async with self.step(action, name):
            file = await client.open(path, "xb" if create else "rb", create or SFTPAttrs())
        try:
            yield file
        except BaseException:
            with suppress(Fault):
                async with self.step(action, name):
                    await file.close()
            raise
        async with self.step(action, name):  # a network file system may report a failed write only now
            await file.close()


class TransferConnection:
    def __init__(self, login: Login, idle: float = IDLE) -> None:
        self._login, self._idle = login, idle
        self._sftp: Sftp | None = None
        self._connecting = asyncio.Lock()
        self._users = 0
        self._closer: asyncio.TimerHandle | None = None
        self._failures = Backoff(2, 60)
        self._failure: tuple[float, str] = (0, "")

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Sftp]:
        """Raises LinkError or a Fault."""
        self._users += 1
        if self._closer:
            self._closer.cancel()
        try:
            async with self._connecting:
                if self._sftp is None or not self._sftp.usable:
                    self._sftp = await self._connect()
            yield self._sftp
        finally:
            self._users -= 1
            if self._sftp and not self._users:
                self._closer = asyncio.get_running_loop().call_later(self._idle, self._sftp.close)

    def abort(self) -> None:
        if self._sftp:
            self._sftp.abort()

    async def _connect(self) -> Sftp:
        retry_at, failure = self._failure
        if time.monotonic() < retry_at:
            raise Fault(failure, transient=True)
        connection = await self._login.connect()
        try:
            async with asyncio.timeout(_START_PATIENCE):
                light = bulk = await connection.start_sftp_client(path_errors="surrogateescape")
                with suppress(asyncssh.ChannelOpenError):  # sshd may allow only one session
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
            raise Fault(failure, transient=True) from None
        self._failures.reset()
        return Sftp(connection, light, bulk)
