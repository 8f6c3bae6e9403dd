"""Comparing the database with the journal in RabbitMQ, and replaying what a restore has taken from it."""

from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

import msgspec
import sqlalchemy as sa
import structlog
from aio_pika.abc import AbstractConnection

from broker import metrics
from broker.amqp import journal, topology
from broker.config import Config
from broker.database import replay, restores, serials
from broker.database.engine import Database
from broker.jobs import replaying, restoring
from broker.jobs.model import PLANNER
from broker.messages.events import JobState, TaskState

log = structlog.get_logger()

_EVENTS = msgspec.json.Decoder(JobState | TaskState)
# The name of the serial that counts the steps of comparisons.
_SERIAL = "_journal"

T = TypeVar("T")


async def catch_up(config: Config, database: Database, amqp: AbstractConnection) -> None:
    """Return once the database has every change of state that the journal holds."""
    await journal.declare(amqp, topology.Names(config.namespace))
    while True:
        with suppress(serials.WentBack):  # What has been compared so far may be gone from the database.
            if await _compare(config, database, amqp):
                return


async def _compare(config: Config, database: Database, amqp: AbstractConnection) -> bool:
    names = topology.Names(config.namespace)
    await database.write(serials.begin, _SERIAL, 0)
    serial, recovery = await database.write(_counted, 0, restores.state)
    end = await journal.mark(amqp, names)
    last = recovery.checkpoint and journal.Marker(*recovery.checkpoint)
    unbroken = last is not None and await journal.holds(amqp, names, last, end)
    async with aclosing(journal.read(amqp, names, last.offset if last and unbroken else 0, end)) as pages:
        async for entries in pages:
            apply = partial(replay.apply, page=_decoded(entries), site_of=partial(_site_of, config))
            serial, number = await database.write(_counted, serial, apply)
            if number:
                recovery.number = number
                metrics.RESTORES.inc()
                log.warning(restoring.NOTICED, cause="it lacks events that have been announced")
    finish = partial(replay.finish, began=recovery, end=end, unbroken=unbroken)
    return (await database.write(_counted, serial, finish))[1]


def _counted(db: sa.Connection, serial: int, step: Callable[[sa.Connection], T]) -> tuple[int, T]:
    """Return the new serial and the step's result. Raises WentBack if the database lacks the step before."""
    restores.state(db, "update")  # Noticing a restore locks this row before the serials, and so must we.
    return serials.advance(db, _SERIAL, serial), step(db)


def _decoded(entries: list[journal.Entry]) -> list[replay.Announced]:
    page = []
    for key, request, body in entries:
        with suppress(msgspec.DecodeError):  # Another program has published on the events exchange.
            if replaying.uid_in(key):
                page.append(replay.Announced(key, request, _EVENTS.decode(body)))
    return page


def _site_of(config: Config, tenant: str, cluster: str | None) -> str:
    return config.site(tenant, cluster).name if cluster in config.clusters else cluster or PLANNER
