"""Taking queues' deliveries in batches, with a bound on the number and bytes of those in flight."""

import asyncio
import math
from collections import OrderedDict
from collections.abc import Sequence

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from broker.amqp import internals
from broker.consumers.delivery import Delivery
from broker.database.wakeups import Wakeup
from broker.round_robin import RoundRobinQueue

BATCH = 200
# A request waits for the batch before its own, so large requests make small batches.
BATCH_BYTES = 256 * 1024
# No more is read while so many bytes are unacknowledged.
_MAX_BYTES = 16 * 1024**2


class BatchConsumer:
    """Consumes queues on one channel. Batches keep their order, or with `take_turns` only each tenant's own.

    Too many bytes in flight pause the channel's whole connection, so each consumer needs a connection of its
    own.
    """

    def __init__(self, channel: Channel, *, take_turns: bool = False) -> None:
        self._channel, self.closed = channel, False
        self._waiting = RoundRobinQueue[Delivery]()
        self._only_line = None if take_turns else "all"
        # The size of each delivery by its tag, oldest first, whether it waits or has been taken.
        self._unacknowledged = OrderedDict[int, int]()
        # RabbitMQ closes the channel over a tag that a later, multiple acknowledgement has already covered.
        self._acknowledging = asyncio.Lock()
        self._wakeup = Wakeup()
        self._bytes = 0
        self._has_room = asyncio.Event()
        self._has_room.set()

    async def consume(self, queue: str, prefetch: int) -> None:
        """Add a queue, of which at most `prefetch` messages are then in hand."""
        await self._channel.basic_qos(prefetch_count=prefetch)
        await internals.consume(self._channel, queue, self._deliver, self._has_room)

    def _deliver(self, message: DeliveredMessage) -> None:
        delivery = Delivery(message)
        self._waiting.push(delivery, self._only_line)
        self._unacknowledged[delivery.tag] = len(message.body)
        self._count_bytes(len(message.body))
        self._wakeup.notify()

    async def take(self, timeout: float | None) -> list[Delivery]:
        if not self._waiting.lines:
            await self._wakeup.wait(timeout)
        batch: list[Delivery] = []
        size = 0
        while self._waiting.lines and len(batch) < BATCH and size < BATCH_BYTES:
            batch.append(delivery := self._waiting.pop())
            size += len(delivery.message.body)
        return batch

    async def acknowledge(self, deliveries: Sequence[Delivery]) -> None:
        """One frame acknowledges all of these that are older than every delivery that is still in hand."""
        tags = [delivery.tag for delivery in deliveries]
        self._count_bytes(-sum(map(self._unacknowledged.pop, tags)))
        oldest_left = next(iter(self._unacknowledged), math.inf)
        async with self._acknowledging:
            if older := [tag for tag in tags if tag < oldest_left]:
                await self._channel.basic_ack(max(older), multiple=True, wait=len(older) > 1)
            for tag in tags:
                if tag > oldest_left:
                    await self._channel.basic_ack(tag, wait=False)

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
