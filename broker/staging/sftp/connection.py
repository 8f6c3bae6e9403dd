"""Using a site's SFTP session for transfers, with time limits and with errors that users can read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

import asyncssh
from asyncssh import SFTPAttrs, SFTPClientFile

from broker.ssh.pool import ShellPool
from broker.ssh.sftp import IDLE, SftpSession, SharedSftp
from broker.staging.files import Fault

T = TypeVar("T")

# A file up to this size takes one or two requests, so it shares the channel of listings and renames.
LIGHT_BYTES = 512 * 1024
# This is the time limit of one operation. The largest operation moves one part of a file.
_STEP_TIMEOUT = 300
_PERMANENT = (asyncssh.SFTPPermissionDenied, asyncssh.SFTPOpUnsupported, asyncssh.SFTPBadMessage)
_GONE = (asyncssh.SFTPConnectionLost, asyncssh.SFTPNoConnection)


async def each(items: Collection[T], work: Callable[[T], Awaitable[None]], at_once: int) -> None:
    """Do the work for each item, several at once. The first exception stops the rest and is raised as is."""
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
    """An SFTP session whose operations have a time limit and raise a Fault."""

    def __init__(self, session: SftpSession) -> None:
        self.light, self._session = session.light, session

    @property
    def usable(self) -> bool:
        return self._session.usable

    @asynccontextmanager
    async def step(self, action: str, path: str) -> AsyncIterator[None]:
        """Put a time limit on what is done inside, and turn its errors into a Fault."""
        try:
            if not self.usable:
                raise ConnectionError("the connection was lost")
            async with asyncio.timeout(_STEP_TIMEOUT):
                yield
        except (asyncssh.Error, OSError) as error:
            if isinstance(error, _GONE) or not isinstance(error, asyncssh.SFTPError):
                self._session.close()
            cause = str(error) or "no answer in time"
            if cause == "Failure":  # This is all that OpenSSH says for most errors.
                cause = "the file system refused; is it full, or the quota used up?"
            message = f"cannot {action} {path} on the cluster: {cause}"
            raise Fault(message, transient=not isinstance(error, _PERMANENT)) from None

    @asynccontextmanager
    async def opened(
        self, path: str, name: str, size: int, create: SFTPAttrs | None = None
    ) -> AsyncIterator[SFTPClientFile]:
        """Open a file of about this size, to read or as a new one. Messages call it `name`."""
        client = self.light if size <= LIGHT_BYTES else self._session.bulk
        action = "write" if create else "read"
        async with self.step(action, name):
            file = await client.open(path, "xb" if create else "rb", create or SFTPAttrs())
        try:
            yield file
        except BaseException:
            with suppress(Fault):
                async with self.step(action, name):
                    await file.close()
            raise
        async with self.step(action, name):  # A network file system may report a failed write only now.
            await file.close()


class TransferConnection:
    """Lends the site's SFTP session to transfers."""

    def __init__(self, shells: ShellPool, idle: float = IDLE) -> None:
        self._shared = SharedSftp(shells, idle)

    @asynccontextmanager
    async def use(self) -> AsyncIterator[Sftp]:
        """Raises SshError."""
        async with self._shared.use() as session:
            yield Sftp(session)

    def abort(self) -> None:
        self._shared.close()
