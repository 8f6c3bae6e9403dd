"""Consuming the request queues: store, reply, then acknowledge.

Any fault ends the connection, which hands the deliveries back untouched. Nothing is ever nacked.
"""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from aio_pika.abc import AbstractConnection

from broker.amqp import connection, topology
from broker.api import controls, queries, submits
from broker.api.recorder import Recorder, give_up
from broker.config import Config
from broker.consumers.batch_consumer import Lane
from broker.consumers.delivery import Envelope, Gate
from broker.consumers.direct_replies import DirectReplies
from broker.consumers.sender import Sender
from broker.database import controls as control_rows
from broker.database.engine import Database, StoreUnavailable
from broker.messages.requests import ControlBase
from broker.messages.states import Code, Refusal

# After this long on a live connection, an acknowledgement has taken effect.
_ACK_SETTLES = 5


class Intake:
    def __init__(
        self, config: Config, database: Database, vet: submits.Vet, handlers: Mapping[str, queries.Handler]
    ) -> None:
        self._config, self._database, self._handlers = config, database, handlers
        self._names, self._gate = topology.Names(config.namespace), Gate(config)
        self._recorder = Recorder(config, database, vet)
        self._link: AbstractConnection | None = None

    @property
    def consuming(self) -> bool:
        return self._link is not None

    async def depths(self) -> dict[str, int]:
        """How many messages wait in each of the broker's queues."""
        if self._link is None:
            return {}
        async with self._link.channel(publisher_confirms=False) as channel:
            names = {lane: self._names.queue(lane) for lane in topology.LANES} | {"dead": self._names.dead}
            return {
                lane: (await channel.declare_queue(name, passive=True)).declaration_result.message_count or 0
                for lane, name in names.items()
            }

    async def run(self, store_id: str, stop: asyncio.Event) -> None:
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
            await topology.claim(inbound, self._names, store_id)
            await topology.declare(await inbound.channel(), self._names)
            replies = await connection.open_channel(outbound, confirms=False)
            confirmed = await connection.open_channel(outbound)
            self._sender = Sender(self._names, replies, confirmed, direct, connection.login(url))
            lanes = {
                name: Lane(await connection.open_channel(inbound, confirms=False), self._names.queue(name))
                for name in topology.LANES
            }
            channels = [replies, confirmed, *(lane.channel for lane in lanes.values())]
            watchers = [group.create_task(connection.fail_on_close(channel)) for channel in channels]
            querying = group.create_task(self._answer_queries(lanes["query"]))
            recording = [group.create_task(self._record(lanes[name])) for name in ("submit", "control")]
            self._link = inbound
            try:
                await stop.wait()
            finally:
                self._link = None
                for lane in lanes.values():
                    lane.close()
            await asyncio.wait(recording)
            for task in (querying, *watchers):
                task.cancel()

    async def _record(self, lane: Lane) -> None:
        fingerprints: dict[controls.Key, float] = {}
        await lane.begin()
        while not lane.closed:
            if batch := await lane.take(_ACK_SETTLES if fingerprints else None):
                for envelope in batch:
                    self._gate.open(envelope)
                await self._recorder.record(batch)
                await self._sender.finish(batch)
                await lane.channel.basic_ack(batch[-1].message.delivery_tag or 0, multiple=True)
            now = time.monotonic()
            for envelope in batch:
                if isinstance(envelope.request, ControlBase) and envelope.request.request_id is None:
                    fingerprints[controls.fingerprint(envelope)] = now + _ACK_SETTLES
            if settled := [key for key, until in fingerprints.items() if until <= now]:
                await self._database.write(control_rows.forget, settled)
                fingerprints = {key: until for key, until in fingerprints.items() if until > now}

    async def _answer_queries(self, lane: Lane) -> None:
        """Each in a task of its own, since one that needs a cluster may take a while."""
        await lane.begin()
        async with asyncio.TaskGroup() as group:
            while not lane.closed:
                for envelope in await lane.take(None):
                    group.create_task(self._answer(envelope))

    async def _answer(self, envelope: Envelope) -> None:
        self._gate.open(envelope)
        if envelope.lane != "query":
            await self._recorder.record([envelope])  # its routing key was unknown
        elif envelope.request and envelope.reply_to:
            try:
                envelope.reply = await self._handler(envelope)
            except Refusal as refusal:
                envelope.refuse(refusal)
            except StoreUnavailable:
                raise
            except Exception:
                give_up(envelope)
        await self._sender.finish([envelope])
        await envelope.message.channel.basic_ack(envelope.message.delivery_tag or 0, wait=False)

    def _handler(self, envelope: Envelope) -> Any:
        if envelope.kind not in self._handlers:
            raise Refusal(Code.UNSUPPORTED, f"this worker does not answer {envelope.kind} requests")
        return self._handlers[envelope.kind](envelope.tenant, envelope.request)
