"""Publishing the outbox. Tenants take turns, and a subscriber's queue can hold up only its own tenant."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack

import sqlalchemy as sa
import structlog
from aio_pika.abc import AbstractConnection

from broker import metrics
from broker.amqp import connection, journal, topology
from broker.config import Config
from broker.consumers import replay
from broker.consumers.event_publisher import Confirms, EventPublisher
from broker.consumers.refusals import RefusalPolicy
from broker.database import leases, outbox, serials, wakeups
from broker.database import replay as replay_rows
from broker.database.engine import Database
from broker.database.leases import Lease
from broker.database.outbox import Outgoing
from broker.database.wakeups import Wakeup
from broker.linger import Linger
from broker.page_size import PageSize

log = structlog.get_logger()

# The lease of the one worker that publishes.
LEASE = "_relay"
BATCH, _BATCH_BYTES = 500, 512 * 1024
# How many tenants publish a batch at once.
_TURNS = 4
# A batch that is unconfirmed for so many seconds lets another tenant publish, is logged as stalled, and
# finally makes the relay start again.
_TURN_TIMEOUT, _STALL_TIMEOUT, _CONFIRM_TIMEOUT = 0.5, 5, 600
# A worker that starts reads back about this many seconds of the journal.
_CHECKPOINT_EVERY = 10

_Read = Callable[[sa.Connection, str, int], list[Outgoing]]


async def run(
    config: Config, database: Database, written: serials.Written, lease: Lease, stop: asyncio.Event
) -> None:
    """Once `stop` is set, publish what is waiting and return."""
    async with connection.connect(config.amqp_url, "hpc-broker relay") as amqp, AsyncExitStack() as stack:
        channel = await connection.open_channel(amqp)
        await topology.declare(await amqp.channel(), topology.Names(config.namespace))
        written[LEASE] = (await database.write(serials.begin, LEASE, written.get(LEASE, 0))).value
        await replay.catch_up(config, database, amqp)
        relay = _Relay(config, database, written, lease, amqp, stack)
        async with asyncio.TaskGroup() as group:
            background = [
                group.create_task(connection.fail_on_close(channel)),
                group.create_task(relay.keep_checkpoints()),
            ]
            await relay.publish_until(stop)
            for task in background:
                task.cancel()


class _Relay:
    def __init__(
        self,
        config: Config,
        database: Database,
        written: serials.Written,
        lease: Lease,
        amqp: AbstractConnection,
        connections: AsyncExitStack,
    ) -> None:
        self._config, self._database, self._written, self._lease = config, database, written, lease
        self._amqp, self._connections, self._names = amqp, connections, topology.Names(config.namespace)
        self._turns = asyncio.Semaphore(_TURNS)
        # A queue that confirms nothing makes RabbitMQ stop reading the whole connection that publishes to
        # it. So each batch in flight has a connection to itself.
        self._idle_publishers: list[EventPublisher] = []
        self._in_flight: dict[str, list[Outgoing]] = {}  # Each tenant's batch that is not yet settled.
        self._settling = asyncio.Lock()
        self._published = asyncio.Event()
        self._stopping = False

    async def publish_until(self, stop: asyncio.Event) -> None:
        """Give each tenant that has events a task, and wake it when there may be more."""
        tenants: dict[str, Wakeup] = {}
        self._idle_publishers.append(await self._new_publisher())
        with self._database.wakeups.listen(wakeups.OUTBOX) as wakeup:
            async with asyncio.TaskGroup() as group:
                group.create_task(stop.wait()).add_done_callback(lambda _: wakeup.notify())
                while not self._stopping:
                    last_round = stop.is_set()
                    waiting = await self._database.read(outbox.tenants_waiting)
                    self._stopping = last_round
                    for tenant in set(waiting) - tenants.keys():
                        tenants[tenant] = Wakeup()
                        group.create_task(self._publish_for(tenant, tenants[tenant]))
                    for tenant in tenants if last_round else waiting:
                        tenants[tenant].notify()
                    if not last_round:
                        await wakeup.wait()

    async def _publish_for(self, tenant: str, wakeup: Wakeup) -> None:
        """Publish one tenant's events.

        Events that RabbitMQ has refused are retried only one batch at a time, so that they cannot crowd out
        new ones.
        """
        policy, linger = RefusalPolicy(self._config.subscriber_timeout), Linger()
        page = PageSize(BATCH, _BATCH_BYTES)
        while True:
            stopping = self._stopping
            if policy.take_retry(time.monotonic()):
                again = await self._send_batch(tenant, outbox.refused, policy, page)
                if len(again.sent) > len(again.refused):  # The queue has room now.
                    policy.retry_at = 0
            limit = page.rows
            fresh = await self._send_batch(tenant, outbox.unsent, policy, page)
            if fresh.refused or len(fresh.sent) == limit or policy.retry_at == 0:
                continue
            if policy.retry_at == math.inf:
                policy.caught_up()
            if stopping:
                return
            await linger.after(len(fresh.sent))
            await wakeup.wait(None if policy.retry_at == math.inf else policy.retry_at - time.monotonic())

    async def _send_batch(self, tenant: str, read: _Read, policy: RefusalPolicy, page: PageSize) -> Confirms:
        async with asyncio.TaskGroup() as group, self._turns:
            confirms = Confirms(skip_refused=policy.skips(time.monotonic()))
            written = dict(self._written)
            if events := await self._database.read(
                _read_checked, read, tenant, page.rows, written, self._lease
            ):
                page.learn(len(events), sum(len(event.body) for event in events))
                sending = group.create_task(self._publish_and_settle(tenant, events, confirms))
                await asyncio.wait([sending], timeout=_TURN_TIMEOUT)
        if confirms.refused:
            policy.refused(time.monotonic())
            metrics.EVENTS_REFUSED.labels(tenant).inc(len(confirms.refused))
            log.warning(
                "RabbitMQ refused events; is a subscriber's queue full?",
                tenant=tenant,
                count=len(confirms.refused),
            )
        if confirms.skipped:
            metrics.EVENTS_SKIPPED.labels(tenant).inc(confirms.skipped)
            if policy.skipped(time.monotonic()):
                log.warning("a subscriber's queue stays full, and now misses events", tenant=tenant)
        return confirms

    async def _publish_and_settle(self, tenant: str, events: list[Outgoing], confirms: Confirms) -> None:
        publisher = self._idle_publishers.pop() if self._idle_publishers else await self._new_publisher()
        self._in_flight[tenant] = events
        watching = asyncio.create_task(_report_stall(tenant, publisher.amqp))
        try:
            async with asyncio.timeout(_CONFIRM_TIMEOUT):
                await publisher.publish(events, confirms)
        finally:
            watching.cancel()
        self._idle_publishers.append(publisher)
        if confirms.skipped:
            # RabbitMQ does not say which queue refused an event. A subscriber may miss events but the journal
            # may not, so this writes a marker to the journal, which raises if that is the queue that refuses.
            await journal.mark(self._amqp, self._names)
        async with self._settling:
            self._written[LEASE] = await self._database.write(_settle, self._written[LEASE], events, confirms)
            del self._in_flight[tenant]
        self._published.set()
        metrics.EVENTS_PUBLISHED.inc(len(confirms.sent))

    async def _new_publisher(self) -> EventPublisher:
        opening = connection.connect(self._config.amqp_url, "hpc-broker events")
        amqp = await self._connections.enter_async_context(opening)
        return EventPublisher(amqp, await connection.open_channel(amqp), self._names)

    async def keep_checkpoints(self) -> None:
        while True:
            await self._published.wait()
            await asyncio.sleep(_CHECKPOINT_EVERY)
            self._published.clear()
            marker = await journal.mark(self._amqp, self._names)
            await self._database.write(_checkpoint, marker, dict(self._written), [*self._in_flight.values()])


async def _report_stall(tenant: str, amqp: AbstractConnection) -> None:
    """This is cancelled when the confirms have come."""
    await asyncio.sleep(_STALL_TIMEOUT)
    blocked = await connection.is_blocked(amqp)
    cause = connection.BLOCKED if blocked else "has a subscriber's quorum queue lost its majority?"
    log.warning("RabbitMQ does not confirm events", tenant=tenant, cause=cause)
    with metrics.EVENTS_STALLED.labels(tenant).track_inprogress():
        await asyncio.Future()


def _read_checked(
    db: sa.Connection, read: _Read, tenant: str, limit: int, written: serials.Written, lease: Lease
) -> list[Outgoing]:
    """Read a batch of events, and raise WentBack or LeaseLost if the database has been restored.

    Until the journal has been replayed, events that were written after a restore may contradict those that
    were published before. Noticing a restore raises the serials, so from then on only the lease's new epoch
    shows it. That is why the epoch is read last.
    """
    if events := read(db, tenant, limit):
        serials.check(db, written)
        # `leases.fence` would lock the row, and so turn the read of every batch into a write.
        if leases.epoch(db, lease.name) != lease.epoch:
            raise leases.LeaseLost(lease.name)
    return events


def _check_still_stored(db: sa.Connection, events: list[Outgoing]) -> None:
    if not outbox.still_has(db, events):
        raise serials.WentBack("it lacks events that have just been published")


def _settle(db: sa.Connection, written: int, events: list[Outgoing], confirms: Confirms) -> int:
    """Record which events were published and which refused, and return the relay's new serial."""
    _check_still_stored(db, events)
    outbox.settle(db, confirms.sent, confirms.refused, time.time())
    return serials.advance(db, LEASE, written)


def _checkpoint(
    db: sa.Connection, marker: journal.Marker, written: serials.Written, in_flight: Iterable[list[Outgoing]]
) -> None:
    """Record that the database has every event that the journal holds before the marker.

    Events in flight may be among those, and the serials cannot yet show that they were lost, so they are
    looked up.
    """
    for events in in_flight:
        _check_still_stored(db, events)
    replay_rows.checkpoint(db, marker, written)
