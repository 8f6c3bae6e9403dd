"""Taking a queue's deliveries in batches, with a bound on the number and bytes of those in flight."""

import asyncio
from collections.abc import Sequence

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from broker.amqp import internals
from broker.consumers.delivery import Delivery
from broker.database.wakeups import Wakeup

BATCH = 200
_MAX_BYTES = 16 * 1024**2


class BatchConsumer:
    """Consumes one queue. Each batch is what has been delivered since the previous one was taken.

    Too many bytes in flight pause the channel's whole connection, so each consumer needs a connection of its
    own.
    """

    def __init__(self, channel: Channel, queue: str) -> None:
        self._channel, self._queue, self.closed = channel, queue, False
        self._waiting: list[Delivery] = []
        self._taken = 0  # How many deliveries are taken and not yet acknowledged.
        self._wakeup = Wakeup()
        self._bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()
        internals.read_only_while(channel, self._has_room)

    async def begin(self, prefetch: int) -> None:
        await self._channel.basic_qos(prefetch_count=prefetch)
        await self._channel.basic_consume(self._queue, self._deliver)

    async def _deliver(self, message: DeliveredMessage) -> None:
        self._waiting.append(Delivery(message))
        self._count_bytes(len(message.body))
        self._wakeup.notify()

    async def take(self, timeout: float | None) -> list[Delivery]:
        if not self._waiting:
            await self._wakeup.wait(timeout)
        batch, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
        self._taken += len(batch)
        return batch

    async def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        """If these are all that have been taken, one frame acknowledges them together."""
        together = len(deliveries) == self._taken > 1
        for delivery in deliveries[-1:] if together else deliveries:
            await self._channel.basic_ack(
                delivery.message.delivery_tag or 0, multiple=together, wait=together
            )
        self._taken -= len(deliveries)
        self._count_bytes(-sum(len(delivery.message.body) for delivery in deliveries))

    def _count_bytes(self, change: int) -> None:
        self._bytes += change
        if self._bytes < _MAX_BYTES or self.closed:
            self._has_room.set()
        else:
            self._has_room.clear()

    def close(self) -> None:
        self.closed = True
        self._has_room.set()
        self._wakeup.notify()
