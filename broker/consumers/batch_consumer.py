"""Taking a queue's deliveries in batches, with a bound on their number and on their bytes."""

import asyncio

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from broker.amqp import internals
from broker.consumers.delivery import Delivery
from broker.database.wakeups import Wakeup

PREFETCH = 400
# Half, so that RabbitMQ fills the next batch while this one is stored.
BATCH = PREFETCH // 2
_BATCH_BYTES = 8 * 1024**2


class BatchConsumer:
    """One queue's deliveries. A batch is whatever came while the last was being stored."""

    def __init__(self, channel: Channel, queue: str) -> None:
        self.channel, self._queue, self.closed = channel, queue, False
        self._waiting: list[Delivery] = []
        self._wakeup = Wakeup()
        self._bytes = 0
        self._room = asyncio.Event()
        self._room.set()
        internals.read_only_while(channel, self._room)

    async def begin(self) -> None:
        """For the task that will `take`: a full lane holds up all else on its connection."""
        await self.channel.basic_qos(prefetch_count=PREFETCH)
        await self.channel.basic_consume(self._queue, self._deliver)

    async def _deliver(self, message: DeliveredMessage) -> None:
        self._waiting.append(Delivery(message))
        self._weigh(len(message.body))
        self._wakeup.notify()

    async def take(self, timeout: float | None) -> list[Delivery]:
        if not self._waiting:
            await self._wakeup.wait(timeout)
        batch, self._waiting = self._waiting[:BATCH], self._waiting[BATCH:]
        self._weigh(-sum(len(delivery.message.body) for delivery in batch))
        return batch

    def _weigh(self, change: int) -> None:
        self._bytes += change
        (self._room.set if self._bytes < _BATCH_BYTES or self.closed else self._room.clear)()

    def close(self) -> None:
        self.closed = True
        self._room.set()
        self._wakeup.notify()
