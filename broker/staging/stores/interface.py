"""What staging and collecting ask of a named file store, whatever its kind."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection

from msgspec import Struct

from broker.staging.files import Fault

PART_BYTES = 8 * 1024**2

# A file of more than one part comes as an iterator.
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
        """The key with `%XX` for each byte that this store would refuse, change or hide."""

    @abstractmethod
    async def find(self, key: str) -> Entry | None:
        """The file with this key, if there is one."""

    @abstractmethod
    def under(self, folder: str) -> AsyncIterator[Entry]:
        """Every file and every empty folder below `folder`. It raises rather than leave one out."""

    @abstractmethod
    async def write(self, key: str, content: Content, size: int) -> None:
        """Nothing shows under the key unless the content comes to its end."""

    @abstractmethod
    async def create(self, key: str, content: Content, size: int, spare: str) -> bool:
        """Like `write`, but it replaces nothing, even in a race. The key `spare` may be used on the way.

        Returns False if the key is taken, or if the store cannot make that promise.
        """

    @abstractmethod
    async def make_folder(self, key: str) -> None:
        """Make an empty folder that `under` will find."""

    @abstractmethod
    async def remove(self, key: str) -> None:
        """It is no fault if the key is not there."""

    @abstractmethod
    async def make_durable(self, keys: Collection[str]) -> None:
        """Return once these files would outlast a power cut."""

    @abstractmethod
    async def _read(self, key: str, start: int, end: int, size: int) -> tuple[memoryview, int, object]:
        """A range of a file that should have this size. Returns the bytes, the true size and the version."""

    @abstractmethod
    async def _try_listing(self) -> None:
        """List the top of the store, but no more than it takes to see that this works."""

    async def read(self, entry: Entry, start: int, versions: set[object]) -> memoryview:
        """One part. All parts of a file share `versions`, so that none is of another version."""
        end = min(start + PART_BYTES, entry.size)
        data, size, version = await self._read(entry.key, start, end, entry.size)
        versions.add(version)
        if (size, len(data), len(versions)) != (entry.size, end - start, 1):
            raise Fault(f"{self.name}:{entry.key} changed while it was being read", transient=True)
        return data

    async def probe(self) -> str | None:
        """List, then write, read and remove a small file. For a store that takes no writes, returns why."""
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
