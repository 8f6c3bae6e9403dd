"""Live events from a stream of server-sent events. It resumes from its position, so it has no gaps."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

import aiohttp
import msgspec

from broker.client.errors import ClientError
from broker.client.http.connection import FAULTS, Connection
from broker.client.retrying import pauses
from broker.messages.events import Event
from broker.messages.replies import Error
from broker.messages.selection import Selection
from broker.messages.states import Code, Refusal

# What a slow reader has not taken stays in the broker's database, not in this process.
_BUFFERED = 512
# More ids than this could make the URL too long for a proxy.
_MAX_IDS = 16
_EVENTS = msgspec.json.Decoder(Event)


class HttpFeed:
    def __init__(self, connection: Connection, on_close: Callable[["HttpFeed"], None]) -> None:
        self._connection, self._on_close = connection, on_close
        self._selection: Selection | None = None
        self._position: str | None = None
        self._events: asyncio.Queue[Event | None] = asyncio.Queue(_BUFFERED)
        self._reading: asyncio.Task[None] | None = None
        self._settled = asyncio.Event()  # This is set once there is a position, or a failure.
        self._failure: Exception | None = None
        self._fault: Exception | None = None
        self._closed = False

    async def subscribe(self, selection: Selection) -> None:
        """Widen the selection by reopening the stream at its position, so that no event is missed."""
        if self._closed:
            raise ClientError("the client is closed")
        wider = _covering(self._selection or selection, selection)
        if wider != self._selection or self._failure:
            self._selection, self._failure = wider, None
            if self._position is None:
                self._settled.clear()
            if self._reading:
                self._reading.cancel()
            self._reading = asyncio.create_task(self._read(wider))
        try:
            async with asyncio.timeout(self._connection.timeout):
                await self._settled.wait()
        except TimeoutError:
            raise self._connection.unreachable(self._fault) from None
        if self._failure:
            raise self._failure

    async def next(self) -> Event:
        while True:
            if self._failure and self._events.empty():
                raise self._failure
            if event := await self._events.get():
                return event

    async def close(self) -> None:
        self._closed = True
        self._on_close(self)
        self._fail(ClientError("the client is closed"))
        if self._reading:
            self._reading.cancel()
            await asyncio.gather(self._reading, return_exceptions=True)

    def _fail(self, failure: Exception) -> None:
        self._failure = failure
        self._settled.set()
        if self._events.empty():
            self._events.put_nowait(None)

    async def _read(self, selection: Selection) -> None:
        pause = pauses()
        while True:
            try:
                async with self._connection.events(_filters(selection), self._position) as response:
                    if response.content_type == "text/event-stream":
                        pause = pauses()
                        await self._take(response.content)
                    else:
                        reply = await self._connection.read(response, msgspec.json.Decoder(Error))
                        if reply.code != Code.UNAVAILABLE:
                            raise Refusal(reply.code, reply.message)
                        self._fault = ClientError(reply.message)
            except FAULTS as fault:
                self._fault = fault
            except Exception as failure:  # Whoever reads the feed gets it.
                return self._fail(failure)
            await asyncio.sleep(next(pause))

    async def _take(self, content: aiohttp.StreamReader) -> None:
        rest = b""
        async for chunk in content.iter_any():
            *frames, rest = (rest + chunk).split(b"\n\n")
            for frame in frames:
                fields = dict(line.partition(b": ")[::2] for line in frame.split(b"\n"))
                if data := fields.get(b"data"):
                    with suppress(ValueError, RecursionError):  # A later release may have added the type.
                        await self._events.put(_EVENTS.decode(data))
                if position := fields.get(b"id"):
                    self._position = position.decode()
                    self._settled.set()


def _covering(first: Selection, second: Selection) -> Selection:
    """A selection that matches all that either one does. Labels are left to the client's own filter."""
    same_jobs = first.job_ids == second.job_ids and len(first.job_ids) <= _MAX_IDS
    return Selection(
        job_ids=first.job_ids if same_jobs else frozenset(),
        states=first.states | second.states if first.states and second.states else frozenset(),
        cluster=first.cluster if first.cluster == second.cluster else None,
        tasks=first.tasks or second.tasks,
        operators=first.operators or second.operators,
    )


def _filters(selection: Selection) -> list[tuple[str, str]]:
    return [
        *(("job_ids", job_id) for job_id in selection.job_ids),
        *(("states", state.value) for state in selection.states),
        *([("cluster", selection.cluster)] if selection.cluster else []),
        ("tasks", str(selection.tasks).lower()),
        ("operators", str(selection.operators).lower()),
    ]
