"""Consuming the request queues: store, reply, then acknowledge.

Any fault ends the connection, which hands the deliveries back untouched. Nothing is ever nacked.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import aclosing

from aio_pika.abc import AbstractConnection

from broker.amqp import connection, topology
from broker.api.calls import Command
from broker.api.service import Api
from broker.config import Config
from broker.consumers.batch_consumer import BatchConsumer
from broker.consumers.delivery import Authenticator, Delivery
from broker.consumers.direct_replies import DirectReplies
from broker.consumers.sender import Sender
from broker.database.engine import Database
from broker.messages.requests import Query

# After this long on a live connection, an acknowledgement has taken effect.
_ACK_SETTLES = 5


class Intake:
    def __init__(self, config: Config, database: Database, api: Api) -> None:
        self._config, self._database, self._api = config, database, api
        self._names, self._authenticator = topology.Names(config.namespace), Authenticator(config)
        self._amqp: AbstractConnection | None = None

    @property
    def consuming(self) -> bool:
        return self._amqp is not None

    async def depths(self) -> dict[str, int]:
        """How many messages wait in each of the broker's queues."""
        if self._amqp is None:
            return {}
        async with self._amqp.channel(publisher_confirms=False) as channel:
            names = {lane: self._names.queue(lane) for lane in topology.LANES} | {"dead": self._names.dead}
            return {
                lane: (await channel.declare_queue(name, passive=True)).declaration_result.message_count or 0
                for lane, name in names.items()
            }

    async def run(self, database_id: str, stop: asyncio.Event) -> None:
        """Consume until `stop` is set and the batches in hand are done."""
        await self._database.ping()
        url = self._config.amqp_url
        # RabbitMQ blocks a publishing connection when it is short of memory, acknowledgements and all.
        async with (
            connection.connect(url, "hpc-broker intake") as inbound,
            connection.connect(url, "hpc-broker replies") as outbound,
            aclosing(DirectReplies(url)) as direct,
            asyncio.TaskGroup() as group,
        ):
            await topology.claim(inbound, self._names, database_id)
            await topology.declare(await inbound.channel(), self._names)
            replies = await connection.open_channel(outbound, confirms=False)
            confirmed = await connection.open_channel(outbound)
            self._sender = Sender(self._names, replies, confirmed, direct, connection.login(url))
            lanes = {
                name: BatchConsumer(
                    await connection.open_channel(inbound, confirms=False), self._names.queue(name)
                )
                for name in topology.LANES
            }
            channels = [replies, confirmed, *(lane.channel for lane in lanes.values())]
            watchers = [group.create_task(connection.fail_on_close(channel)) for channel in channels]
            querying = group.create_task(self._answer_queries(lanes["query"]))
            recording = [group.create_task(self._record(lanes[name])) for name in ("submit", "control")]
            self._amqp = inbound
            try:
                await stop.wait()
            finally:
                self._amqp = None
                for lane in lanes.values():
                    lane.close()
            await asyncio.wait(recording)
            for task in (querying, *watchers):
                task.cancel()

    async def _record(self, lane: BatchConsumer) -> None:
        delivery_keys: dict[tuple[str, str], float] = {}  # each with the time when it can be forgotten
        await lane.begin()
        while not lane.closed:
            commands: list[Command] = []
            if batch := await lane.take(_ACK_SETTLES if delivery_keys else None):
                for delivery in batch:
                    self._authenticator.open(delivery)
                commands = await self._execute(batch)
                await self._sender.finish(batch)
                await lane.channel.basic_ack(batch[-1].message.delivery_tag or 0, multiple=True)
            now = time.monotonic()
            for command in commands:
                if command.delivery_key:
                    delivery_keys[command.caller.tenant, command.delivery_key] = now + _ACK_SETTLES
            if settled := [key for key, until in delivery_keys.items() if until <= now]:
                await self._api.forget_deliveries(settled)
                delivery_keys = {key: until for key, until in delivery_keys.items() if until > now}

    async def _execute(self, batch: Sequence[Delivery]) -> list[Command]:
        commands = {delivery: command for delivery in batch if (command := delivery.command())}
        replies = await self._api.execute(list(commands.values()))
        for delivery, reply in zip(commands, replies, strict=True):
            delivery.set_reply(reply)
        return list(commands.values())

    async def _answer_queries(self, lane: BatchConsumer) -> None:
        """Each query gets a task of its own, since one that needs a cluster may take a while."""
        await lane.begin()
        async with asyncio.TaskGroup() as group:
            while not lane.closed:
                for delivery in await lane.take(None):
                    group.create_task(self._answer(delivery))

    async def _answer(self, delivery: Delivery) -> None:
        self._authenticator.open(delivery)
        if not isinstance(delivery.request, Query):
            await self._execute([delivery])  # Requests with an unknown routing key come to this queue too.
        elif delivery.reply_to:
            delivery.set_reply(await self._api.query(delivery.caller, delivery.request))
        await self._sender.finish([delivery])
        await delivery.message.channel.basic_ack(delivery.message.delivery_tag or 0, wait=False)
