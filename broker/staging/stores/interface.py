"""The interface that every kind of file store implements."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection

from msgspec import Struct

from broker.staging.files import Fault

PART_BYTES = 8 * 1024**2

# A file that is larger than PART_BYTES is passed as an iterator, so that it is never held in memory whole.
Content = bytes | AsyncIterator[bytes]


class Entry(Struct, frozen=True, gc=False):
    key: str
    size: int
    folder: bool = False


def scratch_key() -> str:
    return f".hpc-broker-check-{secrets.token_hex(8)}"


class FileStore(ABC):
    """A file store as one tenant sees it.

    Keys must be in the form that `files.normalize` gives. Every method may raise a Fault.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def escape(self, key: str) -> str:
        """Return the key with `%XX` for each byte that this store would refuse, change or hide."""

    @abstractmethod
    async def find(self, key: str) -> Entry | None:
        """Return the file with this key, if there is one."""

    @abstractmethod
    def under(self, folder: str) -> AsyncIterator[Entry]:
        """Yield every file and empty folder below `folder`. Raise a Fault rather than leave one out."""

    @abstractmethod
    async def write(self, key: str, content: Content, size: int) -> None:
        """Write a file, replacing any other. It appears under the key only once it is complete."""

    @abstractmethod
    async def create(self, key: str, content: Content, size: int, spare: str) -> bool:
        """Like `write`, but it replaces nothing, even in a race. `spare` may be used as a temporary key.

        Returns False if the key is taken, or if the store has no way to write without replacing.
        """

    @abstractmethod
    async def make_folder(self, key: str) -> None:
        """Make an empty folder that `under` will find."""

    @abstractmethod
    async def remove(self, key: str) -> None:
        """Remove a file. A missing key is not an error."""

    @abstractmethod
    async def make_durable(self, keys: Collection[str]) -> None:
        """Return once these files would survive a power cut."""

    @abstractmethod
    async def _read(self, key: str, start: int, end: int, size: int) -> tuple[memoryview, int, object]:
        """Read a range of a file whose expected size is `size`. Return the bytes, real size and version."""

    @abstractmethod
    async def _try_listing(self) -> None:
        """List the top of the store, but no more than it takes to see that this works."""

    async def read_range(self, entry: Entry, start: int, length: int) -> tuple[memoryview, int, object]:
        """Return up to `length` bytes, and the file's present size and version. The version may be None."""
        return await self._read(entry.key, start, min(start + length, entry.size), entry.size)

    async def read(self, entry: Entry, start: int, versions: set[object]) -> memoryview:
        """Read one part of a file.

        Pass the same `versions` set for every part, so that a file that changes between parts is detected.
        """
        end = min(start + PART_BYTES, entry.size)
        data, size, version = await self._read(entry.key, start, end, entry.size)
        versions.add(version)
        if (size, len(data), len(versions)) != (entry.size, end - start, 1):
            raise Fault(f"{self.name}:{entry.key} changed while it was being read", transient=True)
        return data

    async def probe(self) -> str | None:
        """List, then write, read and remove a small file. If the write fails, return the reason."""
        await self._try_listing()
        entry = Entry(scratch_key(), 5)
        try:
            await self.write(entry.key, b"check", entry.size)
        except Fault as fault:
            return str(fault)
        try:
            await self.read(entry, 0, set())
        finally:
            await self.remove(entry.key)
        return None
