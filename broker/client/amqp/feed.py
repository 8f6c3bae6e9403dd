"""Live events from a private queue, with a Gap wherever a lost connection may have dropped some."""

import asyncio
from contextlib import suppress

import msgspec
from aiormq.abc import DeliveredMessage

from broker.amqp.connection import FAULTS
from broker.client.amqp.connection import Connection, Inbox
from broker.client.retrying import pauses
from broker.client.selection import MAX_SELECTED_JOBS
from broker.client.transport import Gap
from broker.config import ALL_TENANTS
from broker.messages.events import NOBODY, Event
from broker.messages.selection import Selection

# What a slow reader has not taken stays in RabbitMQ, not in this process.
PREFETCH = 512

_EVENTS = msgspec.json.Decoder(Event)


class AmqpFeed:
    def __init__(self, connection: Connection, timeout: float) -> None:
        self._connection = connection
        self._timeout = timeout
        self._keys: set[str] = set()
        self._bound: set[str] = set()
        self._inbox: Inbox | None = None
        self._deliveries: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
        self._lock = asyncio.Lock()
        self._gap = False

    async def subscribe(self, selection: Selection) -> None:
        self._keys.update(_binding_keys(self._connection.tenant, selection))
        await self._subscribe(self._timeout)

    async def next(self) -> Event | Gap:
        while True:
            inbox = await self._subscribe(None)
            if self._gap:
                self._gap = False
                return Gap()
            deliveries = self._deliveries
            while message := await deliveries.get():
                tag = message.delivery_tag
                if tag and (deliveries.empty() or tag % (PREFETCH // 4) == 0):
                    with suppress(*FAULTS):
                        await inbox.channel.basic_ack(tag, multiple=True, wait=False)
                with suppress(ValueError, RecursionError):  # A later release may have added the type.
                    event: Event = _EVENTS.decode(message.body)
                    return event

    async def close(self) -> None:
        if self._inbox:
            await self._inbox.close()

    async def _subscribe(self, timeout: float | None) -> Inbox:
        inbox = self._inbox
        if inbox and not inbox.lost.done() and len(self._bound) == len(self._keys):
            return inbox
        fault, pause = None, pauses()
        try:
            async with asyncio.timeout(timeout):
                while True:
                    try:
                        async with self._lock:
                            with self._connection.lasting_faults():
                                return await self._declare()
                    except FAULTS as error:
                        fault = error
                        await asyncio.sleep(next(pause))
        except TimeoutError:
            raise self._connection.unreachable(fault) from None

    async def _declare(self) -> Inbox:
        if self._inbox is None or self._inbox.lost.done():
            if self._inbox:
                await self._inbox.close()
                self._gap = True
            deliveries: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
            inbox = await self._connection.inbox("events", deliveries.put_nowait, PREFETCH)
            inbox.lost.add_done_callback(lambda _: deliveries.put_nowait(None))
            self._inbox, self._deliveries, self._bound = inbox, deliveries, set()
        for key in self._keys - self._bound:
            await self._inbox.channel.queue_bind(self._inbox.queue, self._connection.names.events, key)
            self._bound.add(key)
        return self._inbox


def _binding_keys(tenant: str, selection: Selection) -> list[str]:
    """Return binding keys that bring every event that matches, and possibly more."""
    tenant = "*" if tenant == ALL_TENANTS else tenant
    jobs = selection.job_ids if 0 < len(selection.job_ids) <= MAX_SELECTED_JOBS else {"*"}
    states = selection.states if selection.states and "*" in jobs else {"*"}
    kinds = ("job", "task") if selection.tasks else ("job",)
    topics = [f"{kind}.{state}" for kind in kinds for state in states]
    keys = [f"{NOBODY}.#"] if selection.operators else []
    if not selection.states:
        topics.append("*")  # This adds usage and updates.
        keys.append(f"{tenant}.*")  # This adds refusals, and the events about the tenant itself.
    return keys + [f"{tenant}.{topic}.{selection.cluster or '*'}.{job}" for topic in topics for job in jobs]
