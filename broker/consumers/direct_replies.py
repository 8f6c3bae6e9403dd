"""Replies to RabbitMQ's direct reply-to addresses.

RabbitMQ 3.10 closes the whole connection over a malformed one. So the first reply to an address goes alone,
on a connection that nothing else depends on.
"""

import asyncio
from contextlib import AsyncExitStack

from aiormq.abc import AbstractChannel
from pamqp.commands import Basic

from broker.amqp import connection

_PREFIX = "amq.rabbitmq.reply-to"
_REMEMBERED = 10_000


def is_direct(address: str) -> bool:
    return address.startswith(_PREFIX)


class DirectReplies:
    def __init__(self, url: str) -> None:
        self._url = url
        self._known_good: set[str] = set()
        self._lock = asyncio.Lock()
        self._resources = AsyncExitStack()
        self._channel: AbstractChannel | None = None

    def is_new(self, address: str) -> bool:
        return is_direct(address) and address not in self._known_good

    async def send_first(self, address: str, body: bytes, properties: Basic.Properties) -> None:
        async with self._lock:
            try:
                if self._channel is None or self._channel.is_closed:
                    await self.aclose()
                    amqp = await self._resources.enter_async_context(
                        connection.connect(self._url, "hpc-broker direct replies")
                    )
                    self._channel = await connection.open_channel(amqp)
                await self._channel.basic_publish(body, routing_key=address, properties=properties)
            except connection.FAULTS:
                self._channel = None
                return
        if len(self._known_good) >= _REMEMBERED:
            self._known_good.clear()
        self._known_good.add(address)

    async def aclose(self) -> None:
        await self._resources.aclose()
