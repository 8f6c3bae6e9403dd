"""Copying one output from the cluster to a store."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import chain, pairwise

from asyncssh import SFTPAttrs, SFTPClientFile

from broker.messages.files import StoredFile
from broker.staging.files import Fault, printable
from broker.staging.sftp.connection import Sftp
from broker.staging.sftp.outputs import Found
from broker.staging.stores.interface import PART_BYTES, Content, Entry, FileStore

_READ_BYTES = 4 * 1024**2
# Every SFTP server answers a read of this size in full.
_ONE_READ_BYTES = 32 * 1024


async def upload(
    sftp: Sftp, found: Found, store: FileStore, key: str, spare: str | None = None
) -> StoredFile:
    """Copy one file to `key`.

    If `spare` is given, a different file that is already at `key` is kept, and the output goes to `spare`.
    No other job may use the same spare key.
    """
    async with sftp.opened(found.source, found.path, found.size) as file:
        async with sftp.step("read", found.path):
            whole = await _read_whole(file, found.size)
            before = await file.stat() if whole is None else SFTPAttrs(size=len(whole))
            source = _Source(sftp, file, found.path, before, whole)
        stored = StoredFile(store=store.name, key=key, size=source.size, path=printable(found.path))
        try:
            if spare:
                if await _add(source, store, key, spare):
                    return stored
                stored.key, stored.instead_of = spare, key
            await store.write(stored.key, await source.content(), source.size)
        finally:
            await source.stop_reading()
    return stored


async def _read_whole(file: SFTPClientFile, listed_size: int) -> bytes | None:
    """Read a small file without asking for its size again. Returns None unless it is as it was listed."""
    if listed_size >= _ONE_READ_BYTES:
        return None
    # One byte more than the listed size is requested, to notice a file that has grown. With a block size set,
    # asyncssh would start a task and send a second request for that byte.
    block_size, file.read_len = file.read_len, 0
    data: bytes = await file.read(listed_size + 1, 0)
    file.read_len = block_size
    return data if len(data) == listed_size else None


class _Source:
    """An open file on the cluster, which can be read more than once."""

    def __init__(
        self, sftp: Sftp, file: SFTPClientFile, path: str, before: SFTPAttrs, whole: bytes | None
    ) -> None:
        self._sftp, self._file, self._path, self._before = sftp, file, path, before
        self.size, self._whole = before.size or 0, whole
        self._reads: set[asyncio.Task[bytes]] = set()
        self._stopped = False

    async def content(self) -> Content:
        if self._whole is not None:
            return self._whole
        pieces = self._pieces(_READ_BYTES)
        return pieces if self.size > PART_BYTES else b"".join([piece async for piece in pieces])

    async def equals(self, store: FileStore, entry: Entry) -> bool:
        if entry.size != self.size:
            return False
        offset, versions = 0, set[object]()
        async for piece in self._pieces(PART_BYTES):
            if piece != bytes(await store.read(entry, offset, versions)):
                return False
            offset += len(piece)
        return True

    async def _pieces(self, step: int) -> AsyncIterator[bytes]:
        """Yield the file's bytes. A short read raises, because a normal end would publish a partial file."""
        # The next piece is requested in advance, so the network is busy while this one arrives or is stored.
        reads = (self._start_read(at, min(step, self.size - at)) for at in range(0, self.size, step))
        for read, _ in pairwise(chain(reads, [None])):
            assert read
            data = await read
            self._reads.discard(read)
            yield data
        if self.size > _READ_BYTES:
            async with self._sftp.step("read", self._path):
                after = await self._file.stat()
            if (after.size, after.mtime) != (self._before.size, self._before.mtime):
                raise self._changed()

    def _start_read(self, offset: int, length: int) -> asyncio.Task[bytes]:
        if self._stopped:
            raise Fault(f"the transfer of {self._path} was stopped", transient=True)
        self._reads.add(task := asyncio.create_task(self._read(offset, length)))
        return task

    async def _read(self, offset: int, length: int) -> bytes:
        async with self._sftp.step("read", self._path):
            data: bytes = await self._file.read(length, offset)
        if len(data) != length:
            raise self._changed()
        return data

    def _changed(self) -> Fault:
        return Fault(f"{self._path} changed while it was being read", transient=True)

    async def stop_reading(self) -> None:
        """Cancel what was read ahead for a store that failed, or for a comparison that ended early."""
        self._stopped = True
        if self._reads:
            for task in self._reads:
                task.cancel()
            await asyncio.gather(*self._reads, return_exceptions=True)


async def _add(source: _Source, store: FileStore, key: str, spare: str) -> bool:
    """Put the file at `key` if that is free. Return whether the key now holds it.

    An existing object with the same bytes counts as success, because a worker that died while collecting this
    job may have written it.
    """
    try:
        entry = await store.find(key)
        if entry or not await store.create(key, await source.content(), source.size, spare):
            entry = entry or await store.find(key)
            if not (entry and await source.equals(store, entry)):
                return False
    except Fault as fault:
        if fault.transient:
            raise
        # The credentials may allow writing but not reading. The spare key needs only a write.
        return False
    if source.size > PART_BYTES:
        with suppress(Fault):  # If the removal fails, the second copy does no harm.
            await store.remove(spare)
    return True
