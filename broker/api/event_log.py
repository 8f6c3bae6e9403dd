"""Following events from a position in the database, so that a reader can resume on any worker.

One loop reads new events for all of a worker's subscribers. A subscriber holds only its position, so a slow
one costs no memory: when it has fallen behind the recent pages, it reads from the database by itself.
"""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from broker.api.calls import Caller
from broker.api.turns import TIMEOUT, FairQueries
from broker.config import ALL_TENANTS
from broker.database import event_order, wakeups
from broker.database.engine import Database
from broker.messages.events import NOBODY, Event
from broker.messages.selection import Selection
from broker.messages.states import Code, Refusal

_PAGE = 1000
_RECENT_PAGES = 8
# Each read of new events wakes every subscriber, so the pause between reads grows with their number.
_PAUSE, _PAUSE_PER_SUBSCRIBER = 0.02, 0.0005
# A second worker on SQLite gets no wake-ups, and finds new events only by looking.
_POLL = 1
_EVENTS = msgspec.json.Decoder(Event)


class Entry(NamedTuple):
    id: int
    tenant: str
    body: bytes
    event: Event


class Found:
    """The entries of a page that match a selection. Subscribers with the same selection share it."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self._rendered: bytes | None = None

    def rendered(self, render: Callable[[list[Entry]], bytes]) -> bytes:
        if self._rendered is None:
            self._rendered = render(self.entries)
        return self._rendered


class _Page:
    """The events with ids above `after`, up to and including `upto`."""

    def __init__(self, after: int, upto: int, entries: list[Entry]) -> None:
        self.after, self.upto, self._entries = after, upto, entries
        self._found: dict[bytes, Found] = {}
        self._by_job: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._by_job[getattr(entry.event, "job_id", None)].append(entry)

    def find(self, key: bytes, tenant: str, selection: Selection) -> Found:
        if key not in self._found:
            candidates = self._entries
            if selection.job_ids and not selection.operators:
                candidates = sorted(entry for job in selection.job_ids for entry in self._by_job.get(job, ()))
            own = (one for one in candidates if tenant == ALL_TENANTS or one.tenant in (tenant, NOBODY))
            self._found[key] = Found([entry for entry in own if selection.matches(entry.event)])
        return self._found[key]


def _read_page(db: sa.Connection, tenant: str | None, after: int, upto: int) -> _Page:
    rows = event_order.between(db, tenant, after, upto, _PAGE)
    entries = []
    for number, owner, body in rows:
        with suppress(msgspec.ValidationError):  # A worker of a later release may have added the type.
            entries.append(Entry(number, owner, body, _EVENTS.decode(body)))
    return _Page(after, rows[-1][0] if len(rows) == _PAGE else upto, entries)


class EventLog:
    def __init__(self, database: Database, fair: FairQueries, has_tenants: Callable[[], bool]) -> None:
        self._database, self._fair, self._has_tenants = database, fair, has_tenants
        self._recent: deque[_Page] = deque(maxlen=_RECENT_PAGES)
        self._head: int | None = None  # No event up to this id can still appear. It is None while idle.
        self._subscribers = 0
        self._wakeup = wakeups.Wakeup()
        self._round_ended, self._head_moved = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        """Read new events for as long as anyone subscribes. Raises DatabaseUnavailable."""
        with self._database.wakeups.listen(wakeups.OUTBOX) as self._wakeup:
            while True:
                while not self._subscribers:
                    self._head = None
                    self._recent.clear()
                    await self._wakeup.wait(None)
                await self._read_new()
                self._round_ended.set()
                self._round_ended = asyncio.Event()
                await asyncio.sleep(_PAUSE + _PAUSE_PER_SUBSCRIBER * self._subscribers)
                await self._wakeup.wait(_POLL)

    async def _read_new(self) -> None:
        highest, writers = await self._database.read(event_order.highest)
        if highest == self._head:
            return
        while writers:
            await asyncio.sleep(_PAUSE / 2)
            writers &= await self._database.read(event_order.writers)
        if self._head is None or highest < self._head:
            self._head = highest
            self._recent.clear()
        while self._head < highest:
            page = await self._database.read(_read_page, None, self._head, highest)
            self._recent.append(page)
            self._head = page.upto
            self._head_moved.set()
            self._head_moved = asyncio.Event()

    @asynccontextmanager
    async def subscribe(
        self, caller: Caller, selection: Selection, after: int | None = None
    ) -> AsyncIterator["Subscription"]:
        """Follow the events after the id `after`, or else those from now on. Raises a Refusal."""
        if selection.operators and self._has_tenants() and not caller.operator:
            raise Refusal(Code.FORBIDDEN, "`operators`: only operators may follow clusters and nodes")
        self._subscribers += 1
        try:
            self._wakeup.notify()
            try:
                async with asyncio.timeout(TIMEOUT):
                    await self._round_ended.wait()
            except TimeoutError:
                raise Refusal(Code.UNAVAILABLE, "events cannot be read at present; try again") from None
            assert self._head is not None
            if after is not None and after > self._head:
                # An id from a database that has since been replaced would hide every new event below it.
                after = min(after, (await self._fair.look_up(caller, event_order.highest))[0])
            yield Subscription(self, caller, selection, self._head if after is None else after)
        finally:
            self._subscribers -= 1

    async def page_after(self, caller: Caller, selection: Selection, position: int) -> _Page:
        while self._head is None or self._head <= position:
            await self._head_moved.wait()
        for page in reversed(self._recent):
            if page.after == position:
                return page
        # The read stops where the pages in memory begin, so that the subscriber can use those next.
        upto = next((page.after for page in self._recent if page.after > position), self._head)
        tenant = None if selection.operators or caller.tenant == ALL_TENANTS else caller.tenant
        return await self._fair.scan(caller, "events", _read_page, tenant, position, upto)


class Subscription:
    def __init__(self, log: EventLog, caller: Caller, selection: Selection, position: int) -> None:
        self._log, self._caller, self._selection = log, caller, selection
        self._key = msgspec.json.encode([caller.tenant, selection], order="deterministic")
        self.position = position  # Every event up to this id has been returned, or did not match.

    async def next(self, timeout: float) -> Found | None:
        """The next events that match, or None if there were none in time. May raise a Refusal."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while True:
                    page = await self._log.page_after(self._caller, self._selection, self.position)
                    self.position = page.upto
                    if (found := page.find(self._key, self._caller.tenant, self._selection)).entries:
                        return found
        return None
