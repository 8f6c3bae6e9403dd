"""A stream of events that misses none and repeats none: live ones, with `history` filling the gaps."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Self

import msgspec

from broker.client.errors import ClientError
from broker.client.retrying import until_answered
from broker.client.selection import Deduplicator
from broker.client.transport import Feed, Gap
from broker.messages.events import Event, JobState, OperatorEvent, TaskState
from broker.messages.replies import Events
from broker.messages.requests import History
from broker.messages.selection import Selection

# Events of different jobs are published only roughly in the order of their times.
OVERLAP = timedelta(minutes=2)
# Until an event has come, this machine's clock stands in for the broker's.
CLOCK_SKEW = timedelta(seconds=2)


def known_events(page: Events) -> Iterator[Event]:
    for fields in page.events:
        with suppress(msgspec.ValidationError):  # A later release may have added the type.
            yield msgspec.convert(fields, Event)


class EventStream:
    """Enter it with `async with`, then iterate. The subscription is in place once it has been entered."""

    def __init__(
        self,
        feed: Feed,
        history: Callable[[History], Awaitable[Events]],
        selection: Selection,
        since: datetime | None,
        one_tenant: bool = True,
    ) -> None:
        self._one_tenant = one_tenant  # A single job's history can be asked for only from its own tenant.
        self._feed = feed
        self._history = history
        self._selection = selection
        self._since = since
        self._start = self._latest = since or datetime.now(UTC)
        self._delivered = Deduplicator()
        self._ready: deque[Event] = deque()
        self._next_page: History | None = None  # The next page of history, while catching up.
        self._step: asyncio.Task[None] | None = None
        self._entered = False

    async def __aenter__(self) -> Self:
        if self._since is None:
            self._start = self._latest = datetime.now(UTC) - CLOCK_SKEW
        try:
            await self._feed.subscribe(self._selection)
            if self._since is not None:
                request = History(since=self._since)
                await self._take_page(request, await self._history(request))
        except BaseException:
            await self._feed.close()
            raise
        self._entered = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._entered = False
        if self._step:
            self._step.cancel()
            await asyncio.gather(self._step, return_exceptions=True)
        await self._feed.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        if not self._entered:
            raise ClientError("enter the stream first: `async with client.events() as events`")
        while not self._ready:
            # The step runs in a task of its own, so that a reader that times out loses no event.
            step = self._step = self._step or asyncio.create_task(self._advance())
            await asyncio.wait([step])
            self._step = None
            if step.cancelled():
                raise StopAsyncIteration
            step.result()
        return self._ready.popleft()

    async def _advance(self) -> None:
        if request := self._next_page:
            await self._take_page(request, await until_answered(partial(self._history, request)))
            return
        event = await self._feed.next()
        if isinstance(event, Gap):
            self._next_page = History(since=max(self._start, self._latest - OVERLAP))
        else:
            self._take(event)

    async def _take_page(self, request: History, page: Events) -> None:
        for event in known_events(page):
            # A page can pass over a change that was committed late, though a later page has the next one.
            if isinstance(event, JobState | TaskState) and self._skips(event):
                await self._take_job(event.job_id)
            self._take(event)
        self._next_page = (
            msgspec.structs.replace(request, cursor=page.next_cursor) if page.next_cursor else None
        )

    def _skips(self, event: JobState | TaskState) -> bool:
        return self._one_tenant and not self._selection.states and self._delivered.skips(event)

    async def _take_job(self, job_id: str) -> None:
        cursor = None
        while True:
            page = await until_answered(partial(self._history, History(job_id=job_id, cursor=cursor)))
            for event in known_events(page):
                if event.time >= self._start:
                    self._take(event)
            if not (cursor := page.next_cursor):
                return

    def _take(self, event: Event) -> None:
        if not isinstance(event, OperatorEvent):
            self._latest = max(self._latest, event.time)
            if self._since is None:
                self._start = min(self._start, event.time)
            elif event.time < self._since:
                return
        if self._selection.matches(event) and self._delivered.add(event):
            self._ready.append(event)
