"""Finding a job's outputs in its working directory, and reading them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

import asyncssh
from asyncssh import SFTPAttrs, SFTPClientFile
from asyncssh.constants import FILEXFER_TYPE_DIRECTORY, FILEXFER_TYPE_REGULAR, FILEXFER_TYPE_SYMLINK
from msgspec import Struct

from broker.executors.filestore import PART_BYTES, FileStore
from broker.executors.sftp import Sftp, each
from broker.rules import files
from broker.rules.files import Fault
from broker.rules.globs import Globs, Progress

_FOLDERS_AT_ONCE = 16
_READ_BYTES = 4 * 1024**2
MOST_REMARKS = 20


class Found(Struct, frozen=True, gc=False):
    path: str  # as the globs matched it
    source: str  # absolute, with no link in it
    size: int
    globs: tuple[int, ...]


class _Folder(Struct, frozen=True):
    path: str  # empty, or ending in a slash
    source: str
    progress: Progress


class Search:
    """One walk for all globs. It enters only folders in which something can match."""

    def __init__(self, sftp: Sftp, globs: Sequence[str]) -> None:
        self._sftp, self._globs = sftp, Globs(globs)
        self._top = ""
        self._next: list[_Folder] = []
        self.found: list[Found] = []
        self.skipped: list[str] = []  # what matched and is no file of the job's
        self.unreadable: list[Fault] = []

    async def run(self, workdir: str) -> None:
        async with self._sftp.step("read", workdir):
            if not await self._sftp.light.isdir(workdir):
                raise Fault(files.printable(f"the working directory {workdir} is gone"))
            self._top = await self._sftp.light.realpath(workdir)
        self._next = [_Folder("", self._top, self._globs.start)]
        while level := self._next:
            self._next = []
            await each(level, self._visit, _FOLDERS_AT_ONCE)

    async def _visit(self, folder: _Folder) -> None:
        try:
            async with self._sftp.step("list", folder.path or "the working directory"):
                for name, attrs in await self._entries(folder):
                    await self._weigh(folder, name, attrs)
        except Fault as fault:
            if fault.passing or len(self.found) > files.MAX_FILES:
                raise
            self.unreadable = [*self.unreadable, fault][:MOST_REMARKS]

    async def _entries(self, folder: _Folder) -> list[tuple[str, SFTPAttrs]]:
        client, globs = self._sftp.light, self._globs
        if names := globs.names(folder.progress):
            # A network file system may remember that a name was missing. Listing the folder asks afresh.
            with suppress(asyncssh.SFTPNoSuchFile):
                return [(name, await client.lstat(f"{folder.source}/{name}")) for name in names]
        return [
            (name, entry.attrs)
            async for entry in client.scandir(folder.source)
            if (name := entry.filename) not in (".", "..")
            and not name.startswith(files.LANDING)
            and (globs.taking(folder.progress, name) or globs.enter(folder.progress, name, link=False))
        ]

    async def _weigh(self, folder: _Folder, name: str, attrs: SFTPAttrs) -> None:
        client, path, source = self._sftp.light, folder.path + name, f"{folder.source}/{name}"
        link = attrs.type == FILEXFER_TYPE_SYMLINK
        taking = self._globs.taking(folder.progress, name)
        inside = self._globs.enter(folder.progress, name, link=link)
        if link and (taking or inside):
            try:
                source = await client.realpath(source)
                if not files.within(source, self._top):
                    return self._skip(path, "a link out of the working directory")
                attrs = await client.lstat(source)
            except (asyncssh.SFTPNoSuchFile, asyncssh.SFTPPermissionDenied):
                return self._skip(path, "a link that leads nowhere")
        if attrs.type == FILEXFER_TYPE_DIRECTORY:
            if inside:
                self._next.append(_Folder(f"{path}/", source, inside))
        elif taking and attrs.type == FILEXFER_TYPE_REGULAR:
            self.found.append(Found(path, source, attrs.size or 0, tuple(taking)))
            if len(self.found) > files.MAX_FILES:
                raise Fault(f"the globs match over {files.MAX_FILES:,} files; pack them with tar")
        elif taking:
            self._skip(path, "not a regular file")
        return None

    def _skip(self, path: str, why: str) -> None:
        if len(self.skipped) < MOST_REMARKS:
            self.skipped.append(f"{files.printable(path)}: {why}")


async def upload(sftp: Sftp, found: Found, store: FileStore, key: str) -> int:
    """Returns the size stored."""
    async with sftp.opened(found.source, found.path, found.size) as file:
        async with sftp.step("read", found.path):
            before = await file.stat()
        size = before.size or 0
        pieces = _pieces(sftp, file, found.path, before)
        await store.write(key, pieces if size > PART_BYTES else b"".join([p async for p in pieces]), size)
    return size


async def _pieces(sftp: Sftp, file: SFTPClientFile, path: str, before: SFTPAttrs) -> AsyncIterator[bytes]:
    """Raises rather than end early, since its end is what makes an upload visible."""
    size, changed = before.size or 0, f"{files.printable(path)} changed while it was being read"
    for offset in range(0, size, _READ_BYTES):
        length = min(_READ_BYTES, size - offset)
        async with sftp.step("read", path):
            data: bytes = await file.read(length, offset)
        if len(data) != length:
            raise Fault(changed, passing=True)
        yield data
    if size > _READ_BYTES:
        async with sftp.step("read", path):
            after = await file.stat()
        if (after.size, after.mtime) != (before.size, before.mtime):
            raise Fault(changed, passing=True)
