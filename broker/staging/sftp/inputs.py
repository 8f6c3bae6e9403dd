"""Writing inputs into a working directory, so that no file is ever seen half written.

Each transfer writes into a temporary folder of its own, and renames finished files out of it. It begins by
removing the folders of earlier transfers. A worker that has lost its lease and wakes up later then has
nothing to rename, and cannot overwrite a file under a running job.
"""

import asyncio
import posixpath
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from itertools import count
from typing import cast

import asyncssh
from asyncssh import SFTPAttrs
from asyncssh.constants import FILEXFER_TYPE_DIRECTORY

from broker.staging import files
from broker.staging.files import Fault
from broker.staging.sftp.connection import Sftp, each
from broker.staging.stores.interface import PART_BYTES

# Given an offset, returns the part that starts there.
Source = Callable[[int], Awaitable[bytes | memoryview]]

_PARTS_AT_ONCE = 3
_FOLDERS_AT_ONCE = 16
_CLEANUP_TIMEOUT = 10
_PRIVATE = 0o700


class InputWriter:
    def __init__(self, sftp: Sftp, workdir: str, own: str, *, private: bool) -> None:
        self._sftp, self._workdir, self._own = sftp, workdir, own
        self._mode = _PRIVATE if private else 0o777  # The server applies the login's umask.
        self._numbers = count()

    async def make_folders(self, levels: list[list[str]]) -> None:
        for level in levels:
            await each(level, self._make_folder, _FOLDERS_AT_ONCE)

    async def _make_folder(self, path: str) -> None:
        client, target = self._sftp.light, f"{self._workdir}/{path}"
        async with self._sftp.step("make the folder", path):
            try:
                await client.mkdir(target, SFTPAttrs(permissions=self._mode))
            except asyncssh.SFTPError:
                if not await client.lexists(target):
                    raise
                if not await client.isdir(target):
                    raise Fault(
                        f"{path} is needed as a folder, but is something else on the cluster"
                    ) from None
                if not files.within(await client.realpath(target), await client.realpath(self._workdir)):
                    raise Fault(f"{path} leads out of the working directory by a symbolic link") from None

    def target(self, path: str) -> str:
        return f"{self._workdir}/{path}"

    def unfinished(self) -> str:
        """Return a new temporary name, for a file that `finish` will put in place."""
        return f"{self._own}/{next(self._numbers)}"

    def mode_word(self, *, executable: bool) -> str:
        """The argument of `chmod` that gives a file the mode that `put` would. A bare `=` obeys the umask."""
        return ("a=,u=rw" if self._mode == _PRIVATE else "a=,=rw") + "x" * executable

    async def put(self, path: str, size: int, source: Source, *, executable: bool) -> None:
        """Write one file. A symbolic link at `path` is replaced, not followed."""
        sftp, unfinished = self._sftp, self.unfinished()
        mode = SFTPAttrs(permissions=self._mode if executable else self._mode & 0o666)
        async with sftp.opened(unfinished, path, size, mode) as file:

            async def copy(offset: int) -> None:
                data = await source(offset)
                async with sftp.step("write", path):
                    await file.write(cast("bytes", data), offset)

            await each(range(0, size, PART_BYTES), copy, _PARTS_AT_ONCE)
        await self.finish(unfinished, path)

    async def finish(self, unfinished: str, path: str) -> None:
        sftp, target = self._sftp, self.target(path)
        async with sftp.step("write", path):
            try:
                await sftp.light.posix_rename(unfinished, target)
            except asyncssh.SFTPFailure:
                if (await sftp.light.lstat(target)).type == FILEXFER_TYPE_DIRECTORY:
                    raise Fault(f"{path} is an input file, but a folder on the cluster") from None
                raise


@asynccontextmanager
async def input_writer(
    sftp: Sftp, workdir: str, uid: str, check_lease: Callable[[], Awaitable[None]], default: str | None = None
) -> AsyncIterator[InputWriter]:
    """Create the temporary folder for one transfer, and remove it afterwards.

    `default` is the job's default working directory. It and the inputs in it are made private to the login.
    """
    client, shared = sftp.light, f"{workdir}/{files.STAGING_PREFIX}{uid}"
    own = f"{shared}/{secrets.token_hex(8)}"
    try:
        async with sftp.step("write in", workdir):
            if default and files.within(workdir, default):
                for folder in (posixpath.dirname(default), default):  # The parent is the tenant's folder.
                    await _make_private(client, folder)
            earlier = [] if await _make(client, shared) else await client.listdir(shared)
            await client.mkdir(own)
        # The lease is checked after the listing. A former holder that creates its folder too late to be
        # listed will fail its own check, and a later holder will find our folder in its listing.
        await check_lease()
        for name in set(earlier) - {".", ".."}:
            async with sftp.step("clear unfinished inputs from", workdir):
                with suppress(asyncssh.SFTPNoSuchFile):
                    await client.rename(f"{shared}/{name}", retired := f"{shared}/{secrets.token_hex(8)}")
                    await client.rmtree(retired, ignore_errors=True)
        yield InputWriter(sftp, workdir, own, private=workdir == default)
    finally:
        with suppress(Fault, TimeoutError):
            async with asyncio.timeout(_CLEANUP_TIMEOUT), sftp.step("tidy", workdir):
                try:
                    await client.rmdir(own)
                except asyncssh.SFTPFailure:
                    await client.rmtree(own)
                await client.rmdir(shared)


async def _make_private(client: asyncssh.SFTPClient, folder: str) -> None:
    if not await _make(client, folder, _PRIVATE):
        mode = (await client.stat(folder)).permissions or 0
        if mode & 0o077:
            # The set-group-ID bit stays, since sites count quotas by the group that it passes on.
            await client.chmod(folder, mode & 0o7700)


async def _make(client: asyncssh.SFTPClient, folder: str, mode: int = 0o777, *, parents: bool = True) -> bool:
    """Make a folder with this mode, and those above it with the usual one. Return False if it existed."""
    try:
        await client.mkdir(folder, SFTPAttrs(permissions=mode))
    except asyncssh.SFTPNoSuchFile:
        if not parents:
            raise Fault(f"{posixpath.dirname(folder)} takes no folders on the cluster") from None
        await _make(client, posixpath.dirname(folder))
        return await _make(client, folder, mode, parents=False)
    except asyncssh.SFTPFailure:
        if not await client.lexists(folder):
            raise
        if not await client.isdir(folder):
            raise Fault(f"{folder} is not a folder on the cluster") from None
        return False
    return True
