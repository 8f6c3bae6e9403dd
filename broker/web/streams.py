"""Responses that stay open: server-sent events, followed logs and downloads."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import aclosing
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

import msgspec
from aiohttp import web
from msgspec.structs import replace

from broker.api.calls import Caller
from broker.api.event_log import Entry
from broker.api.service import Api
from broker.messages.replies import Error, Log
from broker.messages.requests import Logs
from broker.messages.selection import Selection
from broker.messages.states import Code, Refusal
from broker.web import limits

Chunks = AsyncGenerator[bytes | memoryview]

# `X-Accel-Buffering` keeps nginx from holding events back until its buffer is full.
EVENT_STREAM = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
# Proxies close a connection that has been silent for long, commonly for a minute.
HEARTBEAT = 15
EVENT_ID = r"(?:([1-9][0-9]{0,5})-)?([0-9]{1,18})"
_LOG_INTERVAL = 1


async def respond(
    call: web.Request,
    headers: Mapping[str, str],
    chunks: Chunks,
    expires: float,
    check: Callable[[], Awaitable[None]] | None = None,
) -> web.StreamResponse:
    """The first chunk is awaited before the status is sent, so that a refusal still gets its own status.

    `check` is awaited before each later chunk, and ends the response by raising.
    """
    async with aclosing(chunks):
        first = await anext(chunks)
        response = web.StreamResponse(headers=headers)
        try:
            await response.prepare(call)
            await limits.write(response, first)
            async for chunk in chunks:
                if time.time() > expires:
                    break
                if check:
                    await check()
                await limits.write(response, chunk)
        except BaseException:
            # The status has been sent, so only a broken connection can show that the rest is missing.
            if call.transport:
                call.transport.abort()
            raise
    return response


class Position(NamedTuple):
    """Where a stream goes on: after an event's id, or from an offset in the log of an attempt."""

    number: int
    attempt: int = 1

    def __bytes__(self) -> bytes:
        return b"%d" % self.number if self.attempt == 1 else b"%d-%d" % (self.attempt, self.number)


def last_event_id(call: web.Request, query: Mapping[str, str]) -> Position | None:
    """A browser's EventSource cannot set the header on its first call, so the query string may have it."""
    if not (text := call.headers.get("Last-Event-ID") or query.get("last_event_id")):
        return None
    if not (found := re.fullmatch(EVENT_ID, text)):
        raise Refusal(Code.INVALID, "`Last-Event-ID` is not an id that this stream has sent")
    return Position(int(found[2]), int(found[1] or 1))


async def events(api: Api, caller: Caller, selection: Selection, after: int | None) -> Chunks:
    """A message with only an `id` moves the reader's position past events that it did not select."""
    async with api.events.subscribe(caller, selection, after) as subscription:
        yield b"retry: 1000\nid: %d\n\n" % subscription.position
        while True:
            found = await subscription.next(HEARTBEAT)
            yield found.rendered(_frames) if found else b"id: %d\n\n" % subscription.position


def _frames(entries: list[Entry]) -> bytes:
    return b"".join(b"id: %d\ndata: %b\n\n" % (entry.id, entry.body) for entry in entries)


async def followed_log(api: Api, caller: Caller, request: Logs, start: Position | None) -> Chunks:
    """Once the stream has begun, outages are waited out.

    A retry writes a new file. Unless the request names an attempt, what is left of each earlier file is sent
    first, and then the next from its start.
    """
    if start:
        request = replace(request, offset=start.number, lines=None)
    named, reading, sent_at = request.attempt, start.attempt if start else None, None
    while True:
        piece = await api.query(caller, request)
        if isinstance(piece, Error) and sent_at is None:
            raise Refusal(piece.code, piece.message)
        if isinstance(piece, Error) and piece.code != Code.UNAVAILABLE:
            yield b"data: %b\n\n" % msgspec.json.encode(piece)
            return
        more = False
        if isinstance(piece, Log):
            if reading and not request.attempt and piece.attempt > reading:
                request = replace(request, attempt=reading)
                continue
            reading = max(reading or 1, piece.attempt)
            request = replace(request, offset=piece.next_offset, lines=None)
            more = bool(piece.text) and piece.next_offset < piece.size
            # A requeue raises the attempt's number but keeps its log file, so asking for the next attempt may
            # return a file that has been sent already.
            repeat = request.attempt != named and piece.attempt < reading
            if request.attempt != named and (piece.end or repeat):
                request, reading, more = replace(request, attempt=None, offset=0), reading + 1, True
                piece = replace(piece, end=False, text="" if repeat else piece.text)
        if isinstance(piece, Log) and (piece.text or piece.end):
            position = bytes(Position(piece.next_offset, piece.attempt))
            yield b"id: %b\ndata: %b\n\n" % (position, msgspec.json.encode(piece))
            sent_at = time.monotonic()
            if piece.end:
                return
        elif sent_at is None or time.monotonic() - sent_at > HEARTBEAT:
            yield b":\n\n"
            sent_at = time.monotonic()
        if not more:
            await asyncio.sleep(_LOG_INTERVAL)


def download_headers(path: str, size: int) -> dict[str, str]:
    """A browser must save a job's file and never show it, or its scripts would run with the API's origin."""
    return {
        "Content-Type": "application/octet-stream",
        "Content-Length": str(size),
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(PurePosixPath(path).name, safe='')}",
    }
