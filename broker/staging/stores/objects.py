"""A file store in S3, Google Cloud Storage or Azure Blob."""

import asyncio
import re
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from more_itertools import chunked
from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from broker.staging import files
from broker.staging.files import Fault
from broker.staging.stores.interface import PART_BYTES, Content, Entry, FileStore, scratch_key

Backend = S3Store | GCSStore | AzureStore

# S3 allows at most 10,000 parts in an upload.
_MAX_PARTS = 9_000
_PARTS_AT_ONCE = 3
_LOOKUPS_AT_ONCE = 32
# This is the most that S3 copies in one request.
_MAX_COPY_BYTES = 5 * 1024**3
# Some servers, such as SeaweedFS, turn a backslash into a slash. The XML of a listing cannot hold the others.
_UNSUPPORTED = "\\\ufffe\uffff"
_PERMANENT = (
    FileNotFoundError,
    NotImplementedError,
    ValueError,
    exceptions.InvalidPathError,
    exceptions.NotFoundError,
    exceptions.NotSupportedError,
    exceptions.PermissionDeniedError,
    exceptions.UnauthenticatedError,
)
# obstore raises one exception class for most errors, so these are told apart by their messages.
_PERMANENT_TEXT = re.compile(r"status code: (4(?!08|09|29)\d\d|501)|are not supported")
_TRANSIENT_TEXT = re.compile("<Code>(RequestTimeout|ExpiredToken|NoSuchUpload)<")


def explain(error: Exception, hidden: Collection[str]) -> str:
    """Describe an error without addresses, credentials, or the response body, which may quote the request."""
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


class ObjectStore(FileStore):
    def __init__(self, name: str, backend: Backend, hidden: Collection[str]) -> None:
        super().__init__(name)
        self.backend, self._hidden = backend, hidden
        self._refuses: dict[str, bool] = {}
        self._probing = asyncio.Lock()

    def escape(self, key: str) -> str:
        return files.escaped(key, _UNSUPPORTED)

    async def find(self, key: str) -> Entry | None:
        with self._operation("read", key):
            try:
                return Entry(key, (await self.backend.head_async(key))["size"])
            except (FileNotFoundError, exceptions.NotFoundError):
                return None

    async def under(self, folder: str) -> AsyncIterator[Entry]:
        with self._operation("list", f"{folder}/"):
            async for page in self.backend.list(folder or None, chunk_size=1000):
                empty = []
                for meta in page:
                    if meta["path"] == folder:
                        continue
                    if meta["size"]:
                        yield Entry(meta["path"], meta["size"])
                    else:
                        empty.append(meta["path"])
                for some in chunked(empty, _LOOKUPS_AT_ONCE):
                    for entry in await asyncio.gather(*map(self._file_or_folder, some)):
                        if entry.key != folder:
                            yield entry

    async def _file_or_folder(self, key: str) -> Entry:
        """Decide whether an empty object in a listing is a file or a folder.

        Web consoles create a folder as an empty object whose key ends in a slash, which obstore drops.
        """
        parent, _, name = key.rpartition("/")
        if name == files.EMPTY_FOLDER:
            return Entry(parent, 0, folder=True)
        if entry := await self.find(key):
            return entry
        if "\ufffd" in key:  # A listing shows this in place of a character that XML cannot hold.
            raise Fault(f"{self.name}:{key} has a character in its name that the store cannot list")
        return Entry(key, 0, folder=True)

    async def _read(self, key: str, start: int, end: int, size: int) -> tuple[memoryview, int, object]:
        with self._operation("read", key):
            whole = end - start == size
            result = await self.backend.get_async(key, options={} if whole else {"range": (start, end)})
            meta = result.meta
            data = await result.bytes_async() if meta["size"] == size else b""
            return memoryview(data), meta["size"], meta["e_tag"]

    async def write(self, key: str, content: Content, size: int) -> None:
        with self._operation("write", key):
            await self.backend.put_async(
                key,
                content,
                use_multipart=not isinstance(content, bytes),
                chunk_size=max(PART_BYTES, size // _MAX_PARTS),
                max_concurrency=_PARTS_AT_ONCE,
            )

    async def create(self, key: str, content: Content, size: int, spare: str) -> bool:
        if isinstance(content, bytes):
            return await self._refuses_to_replace("put") and await self._put_new(key, content)
        # obstore cannot make a multipart upload conditional, so upload to `spare` and copy conditionally.
        if size > _MAX_COPY_BYTES or not await self._refuses_to_replace("copy"):
            return False
        await self.write(spare, content, size)
        try:
            return await self._copy_new(spare, key)
        except Fault:  # A large copy may time out every time, so it is not retried.
            return False

    async def _put_new(self, key: str, content: bytes) -> bool:
        with (
            self._operation("write", key),
            suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError),
        ):
            await self.backend.put_async(key, content, mode="create")
            return True
        return False

    async def _copy_new(self, source: str, key: str) -> bool:
        with (
            self._operation("write", key),
            suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError),
        ):
            await self.backend.copy_async(source, key, overwrite=False)
            return True
        return False

    async def _refuses_to_replace(self, how: Literal["put", "copy"]) -> bool:
        """A server that speaks S3 may ignore the condition on a write, so try it once on scratch files."""
        async with self._probing:
            if how not in self._refuses:
                source, taken = scratch_key(), scratch_key()
                try:
                    for key in (source, taken):
                        await self.write(key, b"check", 5)
                    attempt = (
                        self._put_new(taken, b"check") if how == "put" else self._copy_new(source, taken)
                    )
                    self._refuses[how] = not await attempt
                except Fault as fault:
                    if fault.transient:
                        raise
                    self._refuses[how] = False
                finally:
                    with suppress(Fault):  # The credentials may not allow deleting.
                        await self.remove(source)
                        await self.remove(taken)
            return self._refuses[how]

    async def make_folder(self, key: str) -> None:
        """The library cannot write a key that ends in a slash, so an empty object in the folder marks it."""
        await self.write(f"{key}/{files.EMPTY_FOLDER}", b"", 0)

    async def remove(self, key: str) -> None:
        with self._operation("remove", key), suppress(FileNotFoundError, exceptions.NotFoundError):
            await self.backend.delete_async(key)

    async def make_durable(self, keys: Collection[str]) -> None:
        """Do nothing, because an object is already durable when the store acknowledges the write."""

    async def _try_listing(self) -> None:
        with self._operation("list", "/"):
            await anext(aiter(self.backend.list(chunk_size=1)), None)

    @contextmanager
    def _operation(self, action: str, key: str) -> Iterator[None]:
        if ".." in re.split(r"[/\\]", key):
            raise Fault(f"{self.name}:{key} holds `..` beside a backslash, which could lead out of the store")
        try:
            yield
        except (exceptions.BaseError, OSError, ValueError, NotImplementedError) as error:
            permanent = isinstance(error, _PERMANENT) or _PERMANENT_TEXT.search(str(error))
            raise Fault(
                f"cannot {action} {self.name}:{key}: {explain(error, self._hidden)}",
                transient=not permanent or bool(_TRANSIENT_TEXT.search(str(error))),
            ) from None
