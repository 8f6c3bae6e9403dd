"""Publishes the outbox. A job's next event goes only once its last is confirmed."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby

import sqlalchemy as sa
import structlog
from aio_pika.abc import AbstractConnection
from aiormq.exceptions import DeliveryError

from broker import metrics
from broker.amqp import connection, journal, topology
from broker.amqp.internals import Publisher
from broker.config import Config
from broker.consumers import replay
from broker.database import outbox, serials, wakeups
from broker.database import replay as replay_rows
from broker.database.engine import Database
from broker.database.outbox import Outgoing
from broker.jobs import views

log = structlog.get_logger()

# The lease of the one worker that publishes.
LEASE = "_relay"
BATCH = 500
# After a nack: some subscriber's queue is full, or has just ended and is still bound.
RETRY_DELAY = 2
# A worker that starts reads back about this many seconds of the journal.
_CHECKPOINT_EVERY = 10


async def run(config: Config, database: Database, written: serials.Written, stop: asyncio.Event) -> None:
    """Once `stop` is set, publish what is waiting and return."""
    names = topology.Names(config.namespace)
    async with connection.connect(config.amqp_url, "hpc-broker relay") as amqp:
        await topology.declare(await amqp.channel(), names)
        written[LEASE] = (await database.write(serials.begin, LEASE, written.get(LEASE, 0))).value
        await replay.catch_up(config, database, amqp)
        channel = await connection.open_channel(amqp)
        with database.wakeups.listen(wakeups.OUTBOX) as wakeup:
            async with asyncio.TaskGroup() as group:
                helpers = [
                    group.create_task(connection.fail_on_close(channel)),
                    group.create_task(stop.wait()),
                ]
                helpers[1].add_done_callback(lambda _: wakeup.notify())
                await _relay(database, written, amqp, Publisher(channel, names.events), names, wakeup, stop)
                for helper in helpers:
                    helper.cancel()


async def _relay(
    database: Database,
    written: serials.Written,
    amqp: AbstractConnection,
    publisher: Publisher,
    names: topology.Names,
    wakeup: wakeups.Wakeup,
    stop: asyncio.Event,
) -> None:
    checkpoint_at = math.inf

    async def send(events: list[Outgoing]) -> _Batch:
        nonlocal checkpoint_at
        batch = _Batch(publisher, names)
        if events:
            await batch.publish(events)
            if batch.refused:
                log.warning(
                    "RabbitMQ refused events; is a subscriber's queue full?", count=len(batch.refused)
                )
            written[LEASE] = await database.write(_settle, written[LEASE], events, batch)
            checkpoint_at = min(checkpoint_at, time.monotonic() + _CHECKPOINT_EVERY)
            metrics.EVENTS_PUBLISHED.inc(len(batch.sent))
        return batch

    # Refused events get one batch now and then, so that no number of them can crowd out the rest.
    retry_at = 0.0  # at once, for what an earlier holder left
    while True:
        stopping = stop.is_set()
        if checkpoint_at <= time.monotonic():
            await database.write(replay_rows.checkpoint, await journal.mark(amqp, names), dict(written))
            checkpoint_at = math.inf
        events = await database.read(_checked, outbox.unsent, dict(written))
        if (await send(events)).refused:
            retry_at = min(retry_at, time.monotonic() + RETRY_DELAY)
        if retry_at <= time.monotonic():
            again = await send(await database.read(_checked, outbox.refused, dict(written)))
            if len(again.sent) > len(again.refused):
                continue  # there is room now
            retry_at = time.monotonic() + (RETRY_DELAY if again.refused else wakeups.BACKSTOP)
        if len(events) < BATCH:
            if stopping:
                return
            await wakeup.wait(min(retry_at - time.monotonic(), wakeups.BACKSTOP))


def _checked(
    db: sa.Connection, read: Callable[[sa.Connection, int], list[Outgoing]], written: serials.Written
) -> list[Outgoing]:
    """What a database writes after an unnoticed restore may contradict what has been announced."""
    if events := read(db, BATCH):
        serials.check(db, written)
    return events


def _settle(db: sa.Connection, written: int, events: list[Outgoing], batch: "_Batch") -> int:
    if not outbox.still_has(db, events):
        raise serials.WentBack("it lacks events that have just been published")
    outbox.settle(db, batch.sent, batch.refused, time.time())
    return serials.advance(db, LEASE, written)


class _Batch:
    def __init__(self, publisher: Publisher, names: topology.Names) -> None:
        self._publisher, self._names = publisher, names
        self.sent: list[int] = []
        self.refused: list[int] = []

    async def publish(self, events: Iterable[Outgoing]) -> None:
        streams = defaultdict(list)
        for event in events:
            streams[event.stream].append(event)
        await asyncio.gather(*map(self._stream, streams.values()))

    async def _stream(self, events: list[Outgoing]) -> None:
        """An array's tasks go side by side, but keep their order with the events of the array itself."""
        for of_tasks, run in groupby(events, key=lambda event: event.task is not None):
            if of_tasks:
                tasks = defaultdict(list)
                for event in run:
                    tasks[event.task].append(event)
                confirmed = all(await asyncio.gather(*map(self._in_order, tasks.values())))
            else:
                confirmed = await self._in_order(run)
            if not confirmed:
                return

    async def _in_order(self, events: Iterable[Outgoing]) -> bool:
        for event in events:
            try:
                await self._publisher.publish(event.routing_key, event.key, self._headers(event), event.body)
            except DeliveryError:
                self.refused.append(event.id)
                return False
            self.sent.append(event.id)
        return True

    def _headers(self, event: Outgoing) -> dict[str, str]:
        tenant = event.routing_key.partition(".")[0]
        headers = {
            "ce-specversion": "1.0",
            "ce-id": event.key,
            "ce-source": f"/{self._names.namespace}/{tenant}",
            "ce-type": event.type,
            "ce-time": views.moment(event.time).isoformat().replace("+00:00", "Z"),
        }
        if event.subject:
            headers["ce-subject"] = event.subject
        if event.request:
            headers[journal.REQUEST] = event.request
        if event.traceparent:
            headers["traceparent"] = headers["ce-traceparent"] = event.traceparent
        return headers
