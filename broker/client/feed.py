"""Live events for some binding keys, with a mark wherever a lost connection may have left a gap."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from aiormq.abc import DeliveredMessage

from broker.amqp.connection import FAULTS
from broker.client.connection import Connection, Inbox, pauses
from broker.messages.events import Event

# What a slow reader has not taken stays in RabbitMQ, not in this process.
PREFETCH = 512

_EVENTS = msgspec.json.Decoder(Event)


class Gap:
    """Events may have been missed. The subscription is in place again."""


class Feed:
    def __init__(self, link: Connection, timeout: float) -> None:
        self._link = link
        self._timeout = timeout
        self._keys: set[str] = set()
        self._bound: set[str] = set()
        self._inbox: Inbox | None = None
        self._deliveries: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
        self._lock = asyncio.Lock()
        self._gap = False

    async def bind(self, keys: Iterable[str]) -> None:
        """Once this returns, each later event with one of these keys arrives, or a Gap does."""
        self._keys.update(keys)
        await self._subscribe(self._timeout)

    async def next(self) -> Event | Gap:
        """Waits through an outage of any length."""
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
                with suppress(ValueError, RecursionError):  # a type that a later release added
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
                            with self._link.lasting_faults():
                                return await self._declare()
                    except FAULTS as error:
                        fault = error
                        await asyncio.sleep(next(pause))
        except TimeoutError:
            raise self._link.unreachable(fault) from None

    async def _declare(self) -> Inbox:
        if self._inbox is None or self._inbox.lost.done():
            if self._inbox:
                await self._inbox.close()
                self._gap = True
            deliveries: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
            inbox = await self._link.inbox("events", deliveries.put_nowait, PREFETCH)
            inbox.lost.add_done_callback(lambda _: deliveries.put_nowait(None))
            self._inbox, self._deliveries, self._bound = inbox, deliveries, set()
        for key in self._keys - self._bound:
            await self._inbox.channel.queue_bind(self._inbox.queue, self._link.names.events, key)
            self._bound.add(key)
        return self._inbox
