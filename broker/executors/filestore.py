"""A named file store: S3, Google Cloud Storage, Azure Blob or a local directory."""

import asyncio
import errno
import os
import re
import secrets
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, LocalStore, S3Store

from broker.rules import files
from broker.rules.files import Fault

Backend = S3Store | GCSStore | AzureStore | LocalStore

PART_BYTES = 8 * 1024**2
# S3 takes 10,000 parts.
_MOST_PARTS = 9_000
_PARTS_AT_ONCE = 3
_LASTING = (
    FileNotFoundError,
    NotImplementedError,
    ValueError,
    exceptions.InvalidPathError,
    exceptions.NotFoundError,
    exceptions.NotSupportedError,
    exceptions.PermissionDeniedError,
    exceptions.UnauthenticatedError,
)
_LASTING_ERRNOS = (errno.EACCES, errno.EPERM, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EEXIST)
# The library has one class for most faults, so the rest is told by its words.
_LASTING_WORDS = re.compile(
    rf"status code: 4(?!08|09|29)\d\d|os error ({'|'.join(map(str, _LASTING_ERRNOS))})\)|are not supported"
)
_PASSING_WORDS = re.compile("<Code>(RequestTimeout|ExpiredToken|NoSuchUpload)<")


class Entry(Struct, frozen=True, gc=False):
    key: str
    size: int


def explain(error: Exception, hidden: Collection[str]) -> str:
    """The cause without addresses, credentials, or the server's answer, which may quote the request."""
    words, _, detail = str(error).partition("\n\nDebug source:")
    if status := re.search(r"status code: (\d+ [\w ]*)", words):
        code = re.search(r"<Code>(\w+)<", words)
        return f"the store answered {status[1].strip()}" + (f" ({code[1]})" if code else "")
    if "HTTP error" in words:
        cause = re.search(r'message: "([\w :]+)"|(TimedOut|InvalidCertificate|dns error)', detail)
        return f"no answer from the store ({cause[1] or cause[2] if cause else 'the connection failed'})"
    for text in sorted(hidden, key=len, reverse=True):
        words = words.replace(text, "...")
    return re.sub(r"\w+://\S+", "...", re.sub(r"^Generic \w+ error: ", "", words))[-300:]


class FileStore:
    """Keys are as `files.tidy` spells them. Every method raises a Fault."""

    def __init__(self, name: str, backend: Backend, hidden: Collection[str]) -> None:
        self.name, self._backend, self._hidden = name, backend, hidden
        self._root = backend.prefix if isinstance(backend, LocalStore) else None

    async def find(self, key: str) -> Entry | None:
        with self._doing("read", key):
            await self._confine(key)
            try:
                return Entry(key, (await self._backend.head_async(key))["size"])
            except (FileNotFoundError, exceptions.NotFoundError):
                return None

    async def under(self, folder: str) -> AsyncIterator[Entry]:
        with self._doing("list", f"{folder}/"):
            await self._confine(folder)
            async for page in self._backend.list(folder or None, chunk_size=1000):
                await self._confine(*(meta["path"] for meta in page))
                for meta in page:
                    if meta["path"] != folder:
                        yield Entry(meta["path"], meta["size"])

    async def read(self, entry: Entry, start: int, versions: set[str | None]) -> memoryview:
        """One part. All parts of a file share `versions`, so that none is of another version."""
        with self._doing("read", entry.key):
            end = min(start + PART_BYTES, entry.size)
            whole = end - start == entry.size
            result = await self._backend.get_async(
                entry.key, options={} if whole else {"range": (start, end)}
            )
            versions.add(result.meta["e_tag"])
            if result.meta["size"] == entry.size and len(versions) == 1:
                data = memoryview(await result.bytes_async())
                if len(data) == end - start:
                    return data
        raise Fault(f"{self.name}:{entry.key} changed while it was being read", passing=True)

    async def write(self, key: str, content: bytes | AsyncIterator[bytes], size: int) -> None:
        """Nothing shows under the key unless the content comes to its end."""
        with self._doing("write", key):
            await self._confine(key)
            await self._backend.put_async(
                key,
                content,
                use_multipart=not isinstance(content, bytes),
                chunk_size=max(PART_BYTES, size // _MOST_PARTS),
                max_concurrency=_PARTS_AT_ONCE,
            )

    async def make_durable(self, keys: Collection[str]) -> None:
        """An object store has done this by the time it answers. A local directory has to be asked."""
        if self._root:
            with self._doing("flush", ""):
                await asyncio.to_thread(_sync, self._root, keys)

    async def probe(self) -> str | None:
        """List, then write, read and remove a small file. For a store that takes no writes, returns why."""
        with self._doing("list", "/"):
            await anext(aiter(self._backend.list(chunk_size=1)), None)
        entry = Entry(f".hpc-broker-check-{secrets.token_hex(8)}", 5)
        try:
            await self.write(entry.key, b"check", entry.size)
        except Fault as fault:
            return str(fault)
        try:
            await self.read(entry, 0, set())
        finally:
            with self._doing("remove", entry.key):
                await self._backend.delete_async(entry.key)
        return None

    async def _confine(self, *keys: str) -> None:
        """The library follows a local directory's symbolic links wherever they lead."""
        if self._root and (key := await asyncio.to_thread(_first_outside, self._root, keys)) is not None:
            raise Fault(f"{self.name}:{key} leads out of the store by a symbolic link")

    @contextmanager
    def _doing(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            lasting = isinstance(error, _LASTING) or _LASTING_WORDS.search(str(error))
            raise Fault(
                f"cannot {action} {self.name}:{key}: {explain(error, self._hidden)}",
                passing=not lasting or bool(_PASSING_WORDS.search(str(error))),
            ) from None


def _first_outside(root: Path, keys: Collection[str]) -> str | None:
    top = os.path.realpath(root)
    return next((key for key in keys if not files.within(os.path.realpath(f"{top}/{key}"), top)), None)


def _sync(root: Path, keys: Collection[str]) -> None:
    for path in {path for key in keys for path in (Path(key), *Path(key).parents)}:
        descriptor = os.open(root / path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
