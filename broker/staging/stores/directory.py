"""A file store in a local directory.

obstore has a local store too, but it hides names such as `run#1` and symbolic links that lead nowhere.
"""

import asyncio
import errno
import os
import secrets
import stat
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

from broker.staging import files
from broker.staging.files import Fault
from broker.staging.stores.interface import Content, Entry, FileStore

T = TypeVar("T")
# A folder's key, and the real paths of the folders that led to it.
_Folder = tuple[str, tuple[str, ...]]

_THREADS = 8
_PERMANENT = (
    errno.EACCES, errno.EEXIST, errno.EILSEQ, errno.EINVAL, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG,
    errno.ENOENT, errno.ENOTDIR, errno.EPERM,
)  # fmt: skip
# These errors mean that the name is taken, or that the file system has no hard links.
_NOT_LINKED = (errno.EEXIST, errno.ENOSYS, errno.ENOTSUP, errno.EPERM)


class DirectoryStore(FileStore):
    def __init__(self, name: str, root: Path) -> None:
        super().__init__(name)
        self.root = Path(os.path.realpath(root))
        # Each store has its own threads, so that a mount that hangs does not block anything else.
        self._threads = ThreadPoolExecutor(_THREADS)

    def escape(self, key: str) -> str:
        return files.escaped(key)

    async def find(self, key: str) -> Entry | None:
        def look() -> Entry | None:
            with suppress(FileNotFoundError, NotADirectoryError):
                entry = self._entry(key, self._path(key).stat())
                return None if entry.folder else entry
            return None

        return await self._in_thread("read", key, look)

    async def under(self, folder: str) -> AsyncIterator[Entry]:
        left: list[_Folder] = [(folder, ())]
        while left:
            key, above = left.pop()
            real, entries = await self._in_thread("list", f"{key}/", self._list, key, above)
            if above and not entries:
                yield Entry(key, 0, folder=True)
            for entry in entries:
                if entry.folder:
                    left.append((entry.key, (*above, real)))
                else:
                    yield entry

    def _list(self, folder: str, above: tuple[str, ...]) -> tuple[str, list[Entry]]:
        path = Path(os.path.realpath(self._path(folder)))  # `Path.resolve` would raise on a link loop.
        if str(path) in above:
            raise Fault(f"{self.name}:{folder} is a symbolic link to a folder that holds it")
        if not above and not path.is_dir():
            return str(path), []
        entries = []
        with os.scandir(path) as listing:
            shown = (item for item in listing if not item.name.startswith(files.UNFINISHED))
            for item in islice(shown, files.MAX_FILES + 1):  # One more is enough for the caller to refuse.
                key = files.normalize(folder, item.name)
                if item.is_symlink() and not self._path(key).exists():
                    raise Fault(f"{self.name}:{key} is a symbolic link that leads nowhere")
                entries.append(self._entry(key, item.stat()))
        return str(path), entries

    def _entry(self, key: str, status: os.stat_result) -> Entry:
        if stat.S_ISDIR(status.st_mode):
            return Entry(key, 0, folder=True)
        if not stat.S_ISREG(status.st_mode):
            raise Fault(f"{self.name}:{key} is not a regular file")
        return Entry(key, status.st_size)

    async def _read(self, key: str, start: int, end: int, size: int) -> tuple[memoryview, int, object]:
        def read() -> tuple[memoryview, int, object]:
            with self._path(key).open("rb") as file:
                file.seek(start)
                data, status = file.read(end - start), os.fstat(file.fileno())
            # Tools such as `cp -p` change a file but set its mtime back, so the ctime counts too.
            return memoryview(data), status.st_size, (status.st_ino, status.st_mtime_ns, status.st_ctime_ns)

        return await self._in_thread("read", key, read)

    async def write(self, key: str, content: Content, size: int) -> None:
        await self._put(key, content, _replace)

    async def create(self, key: str, content: Content, size: int, spare: str) -> bool:
        return await self._put(key, content, _link)

    async def _put(self, key: str, content: Content, publish: Callable[[Path, Path], bool]) -> bool:
        target = self.root / key
        unfinished = target.with_name(files.UNFINISHED + secrets.token_hex(8))

        def begin() -> BinaryIO:
            path = self._path(key)
            with suppress(FileNotFoundError):
                return unfinished.open("xb")
            path.parent.mkdir(parents=True, exist_ok=True)
            return unfinished.open("xb")

        def finish(file: BinaryIO, last: bytes | None) -> bool:
            """Write the last piece and publish the file. If `last` is None, discard the file instead."""
            try:
                with file:
                    file.write(last or b"")
                return last is not None and publish(unfinished, target)
            finally:
                unfinished.unlink(missing_ok=True)

        if isinstance(content, bytes):
            return await self._in_thread("write", key, lambda: finish(begin(), content))
        file = await self._in_thread("write", key, begin)
        try:
            async for piece in content:
                await self._in_thread("write", key, file.write, piece)
        except BaseException:
            self._threads.submit(finish, file, None)
            raise
        return await self._in_thread("write", key, finish, file, b"")

    async def make_folder(self, key: str) -> None:
        await self._in_thread("write", f"{key}/", lambda: self._path(key).mkdir(parents=True, exist_ok=True))

    async def remove(self, key: str) -> None:
        await self._in_thread("remove", key, lambda: self._path(key).unlink(missing_ok=True))

    async def make_durable(self, keys: Collection[str]) -> None:
        def sync() -> None:
            for path in {path for key in keys for path in (Path(key), *Path(key).parents)}:
                descriptor = os.open(self.root / path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

        await self._in_thread("flush", "", sync)

    async def _try_listing(self) -> None:
        # A tenant's own folder does not exist until its first write.
        if await self._in_thread("list", "/", self.root.exists):
            await self._in_thread("list", "/", lambda: os.scandir(self.root).close())

    def _path(self, key: str) -> Path:
        if not files.within(os.path.realpath(self.root / key), str(self.root)):
            raise Fault(f"{self.name}:{key} leads out of the store by a symbolic link")
        return self.root / key

    async def _in_thread(self, action: str, key: str, work: Callable[..., T], *arguments: object) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)
        except OSError as error:
            message = f"cannot {action} {self.name}:{key}: {error.strerror}"
            raise Fault(message, transient=error.errno not in _PERMANENT) from None


def _replace(source: Path, target: Path) -> bool:
    source.replace(target)
    return True


def _link(source: Path, target: Path) -> bool:
    """Unlike a rename, a hard link never replaces a file."""
    try:
        target.hardlink_to(source)
    except OSError as error:
        if error.errno in _NOT_LINKED:
            return False
        raise
    return True
