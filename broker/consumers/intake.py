"""Consuming the request queues: record, reply, then acknowledge.

Any fault ends the connections, which hands the deliveries back untouched. Nothing is ever nacked.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial

from aio_pika.abc import AbstractConnection
from more_itertools import split_when

from broker.amqp import connection, topology
from broker.api import reporting
from broker.api.calls import Command, is_costly
from broker.api.service import Api
from broker.config import Config
from broker.consumers.batch_consumer import BatchConsumer
from broker.consumers.delivery import Authenticator, Delivery
from broker.consumers.direct_replies import DirectReplies
from broker.consumers.pacing import Pacing
from broker.consumers.replies import Replies
from broker.consumers.tenant_queues import TenantQueues
from broker.consumers.unusable import UnusableRequests
from broker.database.engine import Database, DatabaseUnavailable
from broker.database.wakeups import Wakeup
from broker.messages.requests import Query
from broker.steps import Turns

# After this long on a live connection, an acknowledgement has taken effect.
_ACK_SETTLES = 5
# How many requests of one queue a worker has in hand. The API lets fewer than this many slow queries of one
# tenant and kind wait, so they cannot block the queries of others.
_PREFETCH = 1000


class Intake:
    def __init__(self, config: Config, database: Database, api: Api) -> None:
        self._config, self._database, self._api = config, database, api
        self._names, self._authenticator = topology.Names(config.namespace), Authenticator(config)
        self._amqp: AbstractConnection | None = None
        self._reconfigured, self._pacing = Wakeup(), Pacing()

    def reconfigure(self, config: Config) -> None:
        """Check later senders against these settings. Raises a ConfigError."""
        self._config, self._authenticator = config, Authenticator(config)
        self._reconfigured.notify()

    @property
    def consuming(self) -> bool:
        return self._amqp is not None

    async def depths(self) -> dict[str, int]:
        """How many messages wait in each lane, and among the dead letters."""
        if self._amqp is None:
            return {}
        queues = {self._names.queue(lane): lane for lane in topology.LANES} | {self._names.dead: "dead"}
        queues |= dict.fromkeys(self._tenant_queues.names, "submit")
        depths = dict.fromkeys(queues.values(), 0)
        async with self._amqp.channel(publisher_confirms=False) as channel:
            for name, lane in queues.items():
                queue = await channel.declare_queue(name, passive=True)
                depths[lane] += queue.declaration_result.message_count or 0
        return depths

    async def run(self, database_id: str, stop: asyncio.Event) -> None:
        """Consume until `stop` is set and the batches in flight are done."""
        await self._database.ping()
        url = self._config.amqp_url
        async with AsyncExitStack() as stack:

            async def connect(purpose: str) -> AbstractConnection:
                return await stack.enter_async_context(connection.connect(url, f"hpc-broker {purpose}"))

            # Under an alarm RabbitMQ reads nothing from a connection that has published, not even its
            # acknowledgements. So the consumers' connections publish nothing.
            least_busy, outbound = await connect("control"), await connect("replies")
            await topology.claim(least_busy, self._names, database_id)
            async with least_busy.channel() as declaring:
                await topology.declare(declaring, self._names)
                await topology.remove_old_bindings(declaring, self._names)
            unconfirmed = await connection.open_channel(outbound, confirms=False)
            confirmed = await connection.open_channel(outbound)
            direct = await stack.enter_async_context(aclosing(DirectReplies(url)))
            self._replies = Replies(outbound, unconfirmed, direct)
            self._unusable = UnusableRequests(self._names, confirmed, self._replies, connection.login(url))
            consumers: list[BatchConsumer] = []
            recording: list[asyncio.Task[None]] = []

            async def new_consumer(lane: str) -> BatchConsumer:
                amqp = least_busy if lane == "control" else await connect(lane)
                channel = await connection.open_channel(amqp, confirms=False)
                # Control requests keep their order across tenants, because an operator's may be about any.
                consumers.append(consumer := BatchConsumer(channel, take_turns=lane == "submit"))
                background.append(group.create_task(connection.fail_on_close(channel)))
                if lane in topology.QUERY_LANES:
                    background.append(group.create_task(self._answer_queries(consumer)))
                else:
                    recording.append(group.create_task(self._record_commands(consumer)))
                return consumer

            async with asyncio.TaskGroup() as group:
                background = [group.create_task(self._replies.run())]
                for channel in (unconfirmed, confirmed):
                    background.append(group.create_task(connection.fail_on_close(channel)))
                for lane in topology.LANES:
                    await (await new_consumer(lane)).consume(self._names.queue(lane), _PREFETCH)
                self._tenant_queues = TenantQueues(
                    self._database, least_busy, partial(new_consumer, "submit")
                )
                await self._tenant_queues.start(self._config)
                following = group.create_task(self._follow_tenants())
                self._amqp = least_busy
                try:
                    await stop.wait()
                finally:
                    self._amqp = None
                    following.cancel()
                    for consumer in consumers:
                        consumer.close()
                await asyncio.wait(recording)
                for task in background:
                    task.cancel()

    async def _follow_tenants(self) -> None:
        """This also looks now and then, because a worker with other settings may have made a queue."""
        while True:
            await self._reconfigured.wait()
            with suppress(DatabaseUnavailable):  # The renewal of leases reports an outage.
                await self._tenant_queues.follow(self._config)

    async def _record_commands(self, consumer: BatchConsumer) -> None:
        delivery_keys: dict[tuple[str, str], float] = {}  # Each comes with the time when it can be forgotten.
        async with asyncio.TaskGroup() as group:
            while not consumer.closed:
                commands = await self._record_batch(consumer, group, _ACK_SETTLES if delivery_keys else None)
                now = time.monotonic()
                for command in commands:
                    if command.delivery_key:
                        delivery_keys[command.caller.tenant, command.delivery_key] = now + _ACK_SETTLES
                if settled := [key for key, until in delivery_keys.items() if until <= now]:
                    await self._api.forget_deliveries(settled)
                    delivery_keys = {key: until for key, until in delivery_keys.items() if until > now}

    async def _record_batch(
        self, consumer: BatchConsumer, group: asyncio.TaskGroup, timeout: float | None
    ) -> list[Command]:
        batch = await consumer.take(timeout)
        turns, began = Turns(), time.monotonic()
        for delivery in batch:
            self._authenticator.open(delivery)
            await turns.pause()
        commands = []
        for part in split_when(batch, lambda one, next_: is_costly(one.request) or is_costly(next_.request)):
            commands += await self._execute(part)
            for delivery in part:
                if delivery.dead:  # A dead letter needs RabbitMQ's confirm, which the rest must not wait for.
                    group.create_task(self._finish_unusable(consumer, delivery))
            await self._finish(consumer, [delivery for delivery in part if not delivery.dead])
        if pause := self._pacing.pause_after(commands, began, time.monotonic()):
            await asyncio.sleep(pause)
        return commands

    async def _execute(self, batch: Sequence[Delivery]) -> list[Command]:
        commands = {delivery: command for delivery in batch if (command := delivery.command())}
        replies = await self._api.execute(list(commands.values()))
        for delivery, reply in zip(commands, replies, strict=True):
            delivery.set_reply(reply)
        return list(commands.values())

    async def _answer_queries(self, consumer: BatchConsumer) -> None:
        """Each query gets a task of its own. The API decides which of them run first."""
        async with asyncio.TaskGroup() as group:
            while not consumer.closed:
                batch = await consumer.take(None)
                while batch:  # This leaves no reference behind that would keep a large body in memory.
                    group.create_task(self._answer(consumer, batch.pop(0)))

    async def _answer(self, consumer: BatchConsumer, delivery: Delivery) -> None:
        self._authenticator.open(delivery)
        if not isinstance(delivery.request, Query):
            await self._execute([delivery])  # Requests with an unknown routing key come to this queue too.
        elif delivery.reply_to:
            delivery.set_reply(await self._api.query(delivery.caller, delivery.request))
        if delivery.dead:
            await self._finish_unusable(consumer, delivery)
        else:
            await self._finish(consumer, [delivery])

    async def _finish(self, consumer: BatchConsumer, deliveries: Sequence[Delivery]) -> None:
        await self._replies.send(deliveries)
        await consumer.acknowledge(deliveries)
        for delivery in deliveries:
            _report(delivery)

    async def _finish_unusable(self, consumer: BatchConsumer, delivery: Delivery) -> None:
        await self._unusable.dispose_of(delivery)
        await consumer.acknowledge([delivery])
        _report(delivery)


def _report(delivery: Delivery) -> None:
    reporting.report(
        delivery.kind if delivery.lane else "unknown",
        delivery.tenant,
        getattr(delivery.request, "job_id", None),
        delivery.reply,
        delivery.received,
        delivery.traceparent if delivery.trusted else None,
        known_tenant=delivery.trusted,
        log_refusal=delivery.dead or delivery.lane not in topology.QUERY_LANES,
    )
