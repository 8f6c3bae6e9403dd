"""Comparing the database with the journal in RabbitMQ, and replaying what a restore has taken from it."""

from contextlib import aclosing, suppress
from functools import partial

import msgspec
import structlog
from aio_pika.abc import AbstractConnection

from broker import metrics
from broker.amqp import journal, topology
from broker.config import Config
from broker.database import replay, restores
from broker.database.engine import Database
from broker.jobs import replaying, restoring
from broker.jobs.model import PLANNER
from broker.messages.events import JobState, TaskState

log = structlog.get_logger()

_EVENTS = msgspec.json.Decoder(JobState | TaskState)


async def catch_up(config: Config, database: Database, amqp: AbstractConnection) -> None:
    """Return once the database has every change of state that the journal holds."""
    await journal.declare(amqp, topology.Names(config.namespace))
    while not await _compare(config, database, amqp):
        pass


async def _compare(config: Config, database: Database, amqp: AbstractConnection) -> bool:
    names = topology.Names(config.namespace)
    recovery = await database.read(restores.state)
    end = await journal.mark(amqp, names)
    last = recovery.checkpoint and journal.Marker(*recovery.checkpoint)
    unbroken = last is not None and await journal.holds(amqp, names, last, end)
    async with aclosing(journal.read(amqp, names, last.offset if last and unbroken else 0, end)) as pages:
        async for entries in pages:
            if number := await database.write(replay.apply, _decoded(entries), partial(_site_of, config)):
                recovery.number = number
                metrics.RESTORES.inc()
                log.warning(restoring.NOTICED, cause="it lacks events that have been announced")
    return await database.write(replay.finish, recovery, end, unbroken)


def _decoded(entries: list[journal.Entry]) -> list[replay.Announced]:
    page = []
    for key, request, body in entries:
        with suppress(msgspec.DecodeError):  # Another program has published on the events exchange.
            if replaying.uid_in(key):
                page.append(replay.Announced(key, request, _EVENTS.decode(body)))
    return page


def _site_of(config: Config, tenant: str, cluster: str | None) -> str:
    return config.site(tenant, cluster).name if cluster in config.clusters else cluster or PLANNER
