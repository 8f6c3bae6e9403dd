"""Finding a job's outputs in its working directory."""

from collections.abc import Collection, Sequence
from contextlib import suppress

import asyncssh
from asyncssh import SFTPAttrs
from asyncssh.constants import FILEXFER_TYPE_DIRECTORY, FILEXFER_TYPE_REGULAR, FILEXFER_TYPE_SYMLINK
from msgspec import Struct

from broker.staging import files
from broker.staging.files import Fault
from broker.staging.globs import Globs, Progress
from broker.staging.sftp.connection import Sftp, each

_FOLDERS_AT_ONCE = 16
MAX_REPORTED = 20


class Found(Struct, frozen=True, gc=False):
    """A file or an empty folder that a glob matched."""

    path: str  # This is relative to the working directory, and may pass through symbolic links.
    source: str  # This is the absolute path, with symbolic links resolved.
    size: int
    globs: tuple[int, ...]
    empty_folder: bool = False


class _Folder(Struct, frozen=True):
    path: str  # This is empty for the working directory, and otherwise ends in a slash.
    source: str
    progress: Progress
    above: tuple[str, ...] = ()  # The real paths of the parent folders reveal a link that loops back.


class Search:
    """Walks the working directory once for all globs, entering only folders in which something can match."""

    def __init__(self, sftp: Sftp, globs: Sequence[str]) -> None:
        self._sftp, self._globs = sftp, Globs(globs)
        self._top = ""
        # Links to folders count towards the limit on files too, because they can multiply the size of a walk.
        self._count = 0
        self._next: list[_Folder] = []
        self.found: list[Found] = []
        self.skipped: list[str] = []  # These matches cannot be stored. Each comes with its reason.
        self.missed: dict[int, str] = {}  # This holds the first skipped match of each glob, by glob number.
        self.unreadable: list[Fault] = []

    async def run(self, workdir: str) -> None:
        async with self._sftp.step("read", workdir):
            if not await self._sftp.light.isdir(workdir):
                raise Fault(f"the working directory {workdir} is gone")
            self._top = await self._sftp.light.realpath(workdir)
        self._next = [_Folder("", self._top, self._globs.start)]
        while level := self._next:
            self._next = []
            await each(level, self._visit, _FOLDERS_AT_ONCE)

    async def _visit(self, folder: _Folder) -> None:
        try:
            async with self._sftp.step("list", folder.path or "the working directory"):
                entries = await self._entries(folder)
                for name, attrs in entries:
                    await self._examine(folder, name, attrs)
                if folder.path and not entries and (whole := self._globs.whole(folder.progress)):
                    self._count_one()
                    numbers = tuple(self._globs.numbers(whole))
                    self.found.append(Found(folder.path, folder.source, 0, numbers, empty_folder=True))
        except Fault as fault:
            if fault.transient or self._count > files.MAX_FILES:
                raise
            self.unreadable = [*self.unreadable, fault][:MAX_REPORTED]

    async def _entries(self, folder: _Folder) -> list[tuple[str, SFTPAttrs]]:
        client, globs = self._sftp.light, self._globs
        if names := globs.names(folder.progress):
            # A network file system may remember that a name was missing. A listing bypasses that cache.
            with suppress(asyncssh.SFTPNoSuchFile):
                return [(name, await client.lstat(f"{folder.source}/{name}")) for name in names]
        return [
            (name, entry.attrs)
            async for entry in client.scandir(folder.source)
            if (name := entry.filename) not in (".", "..")
            and (folder.path or not name.startswith(files.STAGING_PREFIX))
            and (globs.matches(folder.progress, name) or globs.enter(folder.progress, name, link=False))
        ]

    async def _examine(self, folder: _Folder, name: str, attrs: SFTPAttrs) -> None:
        client, globs = self._sftp.light, self._globs
        path, source, above = folder.path + name, f"{folder.source}/{name}", (*folder.above, folder.source)
        link = attrs.type == FILEXFER_TYPE_SYMLINK
        matches = globs.matches(folder.progress, name)
        inside = globs.enter(folder.progress, name, link=link)
        # A folder that is taken whole includes the folders that it links to.
        whole = globs.whole(folder.progress)
        if link and (matches or inside):
            try:
                attrs = await client.stat(source)
                source = await client.realpath(source)
            except (asyncssh.SFTPNoSuchFile, asyncssh.SFTPPermissionDenied):
                return self.skip(path, "a link that leads nowhere", matches)
            is_folder = attrs.type == FILEXFER_TYPE_DIRECTORY
            if not files.within(source, self._top):
                affected = globs.numbers(inside | whole) if is_folder else matches
                return self.skip(path, "a link out of the working directory", affected)
            if is_folder and source in above:
                self.skip(path, "a link to a folder that holds it", globs.numbers(whole))
                inside -= whole
            elif is_folder:
                self._count_one()
                inside |= whole
        if attrs.type == FILEXFER_TYPE_DIRECTORY:
            if inside:
                self._next.append(_Folder(f"{path}/", source, inside, above))
        elif matches and attrs.type == FILEXFER_TYPE_REGULAR:
            self._count_one()
            self.found.append(Found(path, source, attrs.size or 0, tuple(matches)))
        else:
            self.skip(path, "not a regular file", matches)
        return None

    def _count_one(self) -> None:
        self._count += 1
        if self._count > files.MAX_FILES:
            raise Fault(f"the globs match over {files.MAX_FILES:,} files; pack them with tar")

    def skip(self, path: str, why: str, globs: Collection[int]) -> None:
        """Record that these globs match something that cannot be stored. With no globs, this does nothing."""
        remark = f"{files.printable(path)}: {why}"
        for number in globs:
            self.missed[number] = min(remark, self.missed.get(number, remark))
        if globs and len(self.skipped) < MAX_REPORTED and remark not in self.skipped:
            self.skipped.append(remark)
