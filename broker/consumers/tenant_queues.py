"""Giving each tenant its own submit queue, so that its submits never wait behind another tenant's."""

from collections.abc import Awaitable, Callable

from aio_pika.abc import AbstractConnection

from broker.amqp import topology
from broker.amqp.connection import noticing_loss
from broker.config import ALL_TENANTS, Config
from broker.consumers.batch_consumer import BATCH, BatchConsumer
from broker.database import submit_queues
from broker.database.engine import Database

# A consumer stops reading while it has too many bytes in hand, so a flood of large submits delays the tenants
# that share it. Each needs a connection, and RabbitMQ services often limit those.
_CONSUMERS = 8
# One batch arrives while the one before is recorded.
_PREFETCH = 2 * BATCH


class TenantQueues:
    """The tenants' submit queues, for as long as the intake stays connected.

    `new_consumer` returns a consumer on a new connection, whose deliveries the intake then records.
    """

    def __init__(
        self,
        database: Database,
        amqp: AbstractConnection,
        new_consumer: Callable[[], Awaitable[BatchConsumer]],
    ) -> None:
        self._database, self._amqp, self._new_consumer = database, amqp, new_consumer
        self._consumers: list[BatchConsumer] = []
        self.names: list[str] = []

    async def start(self, config: Config) -> None:
        """A lone tenant needs no queue, but it may have an old one that a new database does not list."""
        lone, *others = config.tenant_names(ALL_TENANTS)
        with noticing_loss(self._amqp):
            queue = topology.Names(config.namespace).submit_queue(lone)
            if not others and await topology.consumers(self._amqp, queue) is not None:
                await self._database.write(submit_queues.add, [lone])
        await self.follow(config)

    async def follow(self, config: Config) -> None:
        """Consume the queue of each tenant that has one, or that should have one by these settings."""
        names, tenants = topology.Names(config.namespace), await self._database.read(submit_queues.tenants)
        if len(config.tenants) > 1 and (new := config.tenants.keys() - tenants):
            # They are stored first, so that no queue can exist that other workers do not learn of.
            await self._database.write(submit_queues.add, new)
            tenants |= new
        for tenant in sorted(tenants):
            if (queue := names.submit_queue(tenant)) not in self.names:
                with noticing_loss(self._amqp):
                    async with self._amqp.channel(publisher_confirms=False) as channel:
                        await topology.declare_submit_queue(channel, names, tenant)
                if len(self._consumers) < _CONSUMERS:
                    self._consumers.append(await self._new_consumer())
                await self._consumers[len(self.names) % _CONSUMERS].consume(queue, _PREFETCH)
                self.names.append(queue)
