"""Going through the queue of dead letters, for the operator's commands and for retention."""

import math
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from aio_pika.abc import AbstractConnection
from aiormq.abc import AbstractChannel, DeliveredMessage
from pamqp.commands import Basic

from broker.amqp import connection, topology
from broker.consumers import dead_letters
from broker.consumers.dead_letters import DeadLetter

# Dead letters are queued in the order of their timestamps, unless a sender has forged one. So retention does
# not stop at the first that is too young to remove, but only after this many.
_LOOK_AHEAD = 100
_CLOCK_SKEW = 60


class DeadLetterQueue:
    """Letters that are not acknowledged go back, in their order, when the connection closes."""

    def __init__(self, channel: AbstractChannel, names: topology.Names, login: str | None, size: int) -> None:
        self._channel, self._names, self._login = channel, names, login
        self.size = size  # It is read once, so that a replayed letter that fails again is not met twice.
        self.missing: set[str] = set()

    async def take(
        self, ids: Collection[str] = (), limit: int | None = None
    ) -> AsyncIterator[tuple[DeadLetter, DeliveredMessage]]:
        """The letters with these ids, or all."""
        self.missing = {id.lower() for id in ids}
        for _ in range(min(self.size, limit or self.size)):
            message = await self._channel.basic_get(self._names.dead)
            if isinstance(message.delivery, Basic.GetEmpty):
                return
            letter = dead_letters.read(message, self._login, self._names.requests)
            if not ids or letter.id in self.missing:
                self.missing.discard(letter.id)
                yield letter, message
                if ids and not self.missing:
                    return

    async def remove(self, message: DeliveredMessage) -> None:
        await self._channel.basic_ack(message.delivery_tag or 0)

    async def remove_all(self) -> int:
        return (await self._channel.queue_purge(self._names.dead)).message_count or 0

    async def replay(self, letter: DeadLetter, message: DeliveredMessage) -> None:
        """Send the request again. The dead letter is removed only once RabbitMQ has confirmed the copy."""
        await self._channel.basic_publish(
            message.body,
            exchange=self._names.requests,
            routing_key=letter.routing_key,
            properties=dead_letters.replay_properties(message, letter, self._login),
        )
        await self.remove(message)

    async def expire(self, before: float) -> tuple[int, float]:
        """Remove the letters from before that time. Returns their number, and the oldest time left."""
        removed, kept, oldest = 0, 0, math.inf
        async for letter, message in self.take():
            if letter.time is None or letter.time.timestamp() > time.time() + _CLOCK_SKEW:
                await self._date(letter, message)
                oldest = min(oldest, time.time())
            elif letter.time.timestamp() < before:
                await self.remove(message)
                removed += 1
            else:
                kept, oldest = kept + 1, min(oldest, letter.time.timestamp())
                if kept == _LOOK_AHEAD:
                    break
        return removed, oldest

    async def _date(self, letter: DeadLetter, message: DeliveredMessage) -> None:
        """Replace a letter whose timestamp would never let it expire with a copy that is dated now."""
        await self._channel.basic_publish(
            message.body,
            exchange=self._names.dead,
            properties=dead_letters.dated(message, letter, self._login),
            timeout=connection.TIMEOUT,
        )
        await self.remove(message)


@asynccontextmanager
async def opened(
    amqp: AbstractConnection, names: topology.Names, login: str | None
) -> AsyncIterator[DeadLetterQueue]:
    """Raises ChannelNotFoundEntity if no worker has declared the queue."""
    channel = await connection.open_channel(amqp)
    size = (await channel.queue_declare(names.dead, passive=True)).message_count or 0
    yield DeadLetterQueue(channel, names, login, size)
    await channel.queue_declare(names.dead, passive=True)  # The answer shows that the acks arrived.
