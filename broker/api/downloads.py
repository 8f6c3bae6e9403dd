"""Answering `fetch`: a job's outputs in bounded pieces, read with the worker's own store credentials."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncGenerator, Mapping, Sequence

import sqlalchemy as sa
from more_itertools import chunked
from msgspec import Struct

from broker.api import queries
from broker.api.calls import Caller
from broker.api.turns import FairQueries, QueryTurns
from broker.database import outputs
from broker.messages.files import StoredFile
from broker.messages.replies import FilePiece, Files
from broker.messages.requests import MAX_FETCH_BYTES, Fetch
from broker.messages.states import Code, Refusal
from broker.staging import files
from broker.staging.files import Fault
from broker.staging.stores.interface import Entry, FileStore

_FILES_PER_REPLY = 500
_READS_AT_ONCE = 25


class _Position(Struct, frozen=True):
    """Where a download resumes. `version` shows whether a file was replaced between two of its pieces."""

    number: int = 0
    offset: int = 0
    version: str = ""

    @classmethod
    def parse(cls, cursor: str | None) -> "_Position":
        match (cursor or "0.0.").split("."):
            case [number, offset, version] if number.isdecimal() and offset.isdecimal():
                return cls(int(number), int(offset), version)
        raise Refusal(Code.INVALID, "`cursor` is not a `next_cursor` of this kind of request")

    def __str__(self) -> str:
        return f"{self.number}.{self.offset}.{self.version}"


class Downloads:
    """Only files that one of the caller's jobs has stored can be read. Each method may raise a Refusal."""

    def __init__(self, fair: FairQueries, stores: Mapping[str, FileStore]) -> None:
        self._fair, self.stores = fair, stores
        self._turns = QueryTurns(each=4, total=12, backlog=64)

    async def listing(self, caller: Caller, job_id: str, path: str | None = None) -> list[StoredFile]:
        """The job's outputs by path: all of them, or the file or folder at `path`."""
        return await self._fair.look_up(caller, _listing, caller.tenant, job_id, path)

    async def file(self, caller: Caller, job_id: str, path: str) -> StoredFile:
        first = (await self.listing(caller, job_id, path))[0]
        if first.path != files.normalize(path):
            raise Refusal(Code.NOT_FOUND, f"{path!r} is a folder; name a file in it, such as {first.path!r}")
        return first

    async def content(self, caller: Caller, file: StoredFile) -> AsyncGenerator[memoryview]:
        """The bytes of a file from `listing`, for a front end that can stream them."""
        version = ""
        for offset in range(0, file.size or 1, MAX_FETCH_BYTES):
            async with self._turns.turn(caller.tenant, "files"):
                data, version = await self._read(caller, file, offset, MAX_FETCH_BYTES, version)
            yield data

    async def fetch(self, caller: Caller, request: Fetch) -> Files:
        start = _Position.parse(request.cursor)
        listed = await self.listing(caller, request.job_id, request.path)
        if request.cursor and (
            start.number >= len(listed) or start.offset >= (listed[start.number].size or 1)
        ):
            raise Refusal(Code.INVALID, "`cursor` is past the end of these files")
        spans = _spans(listed, start, request.max_bytes)
        pieces, end = [], start
        async with self._turns.turn(caller.tenant, "files"):
            for some in chunked(spans, _READS_AT_ONCE):
                reads = (
                    self._read(caller, listed[number], offset, length, start.version if offset else "")
                    for number, offset, length in some
                )
                for (number, offset, length), (data, version) in zip(
                    some, await asyncio.gather(*reads), strict=True
                ):
                    file, text = listed[number], base64.b64encode(data).decode()
                    pieces.append(
                        FilePiece(path=file.path or file.key, size=file.size, offset=offset, base64=text)
                    )
                    whole = offset + length == file.size
                    end = _Position(number + 1) if whole else _Position(number, offset + length, version)
        return Files(
            count=len(listed),
            size=sum(file.size for file in listed),
            pieces=pieces,
            next_cursor=str(end) if end.number < len(listed) else None,
        )

    async def _read(
        self, caller: Caller, file: StoredFile, offset: int, length: int, expected: str
    ) -> tuple[memoryview, str]:
        store = self.stores.get(f"{caller.tenant}/{file.store}")
        if store is None:
            raise Refusal(Code.FORBIDDEN, f"the tenant no longer has the store {file.store}")
        try:
            data, size, found = await store.read_range(Entry(file.key, file.size), offset, length)
        except Fault as fault:
            raise Refusal(Code.UNAVAILABLE if fault.transient else Code.NOT_FOUND, str(fault)) from None
        version = hashlib.sha256(repr(found).encode()).hexdigest()[:16]
        if (size, len(data)) != (file.size, min(length, file.size - offset)) or expected not in ("", version):
            raise Refusal(Code.CONFLICT, f"{file.store}:{file.key} has been replaced since the job stored it")
        return data, version


def _spans(listed: Sequence[StoredFile], start: _Position, room: int) -> list[tuple[int, int, int]]:
    """The number, offset and length of each piece that fits into one reply."""
    spans, offset = [], start.offset
    for number in range(start.number, min(len(listed), start.number + _FILES_PER_REPLY)):
        if not room:
            break
        length = min(listed[number].size - offset, room)
        spans.append((number, offset, length))
        room, offset = room - length, 0
    return spans


def _listing(db: sa.Connection, tenant: str, job_id: str, path: str | None) -> list[StoredFile]:
    job, _ = queries.find(db, tenant, job_id)
    if not job.state.final:
        raise Refusal(Code.CONFLICT, f"job {job_id} is {job.state}; its outputs are stored when it ends")
    try:
        return files.select(outputs.of(db, job), job_id, path)
    except Fault as fault:
        raise Refusal(Code.NOT_FOUND, str(fault)) from None
