"""Finding out whether a message is within RabbitMQ's `max_message_size`.

AMQP does not tell the limit, and a larger message closes its channel with everything else that is in flight.
So before a message that is larger than any so far, a dummy goes first, on a channel of its own.
"""

import asyncio
import re

from aio_pika.abc import AbstractConnection
from aiormq.exceptions import ChannelPreconditionFailed

from broker.amqp import connection

# The broker cannot work under a lower limit, so smaller messages are not checked.
_ASSUMED = 4096


class SizeLimit:
    def __init__(self, amqp: AbstractConnection) -> None:
        self._amqp = amqp
        self._lock = asyncio.Lock()
        self._fits = _ASSUMED
        self.bytes: int | None = None  # The limit is known only once a message has been too large.

    async def allows(self, size: int) -> bool:
        if size <= self._fits:
            return True
        async with self._lock:
            if size > self._fits and self.bytes is None:
                await self._probe(1 << (size - 1).bit_length())
        return size <= self._fits

    async def _probe(self, size: int) -> None:
        channel = await connection.open_channel(self._amqp)
        try:
            await channel.basic_publish(bytes(size))  # With no routing key, it reaches no queue.
        except ChannelPreconditionFailed as error:
            if not (found := re.search(r"max size (\d+)", str(error))):
                raise
            self._fits = self.bytes = int(found[1])
        else:
            self._fits = size
            await channel.close()
