"""Keeps the database and the dead letters bounded."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial

import structlog
from aiormq.exceptions import ChannelNotFoundEntity

from broker.amqp import connection, topology
from broker.config import Config
from broker.consumers import expiry
from broker.database import audit, retention
from broker.database.engine import Database
from broker.worker.supervision import pause, retry

log = structlog.get_logger()

LEASE = "_janitor"
_DAY = 86400


async def run(config: Config, database: Database, stop: asyncio.Event) -> None:
    async with asyncio.TaskGroup() as group:
        # Expiry is retried by itself, so that an outage of RabbitMQ does not stop the trimming of the
        # database.
        letters = group.create_task(retry("dead letters", partial(_expire_letters, config, stop), stop))
        await _trim_database(config, database, stop)
        letters.cancel()


async def _trim_database(config: Config, database: Database, stop: asyncio.Event) -> None:
    keep, keep_audit = config.retention_days * _DAY, config.audit_retention_days * _DAY
    while not stop.is_set():
        await database.write(retention.drop_strays, time.time(), config.arrival_window)
        while await database.write(retention.trim, time.time() - keep) and not stop.is_set():
            await asyncio.sleep(0.1)  # SQLite has one writer, and jobs come first.
        while await database.write(audit.trim, time.time() - keep_audit) and not stop.is_set():
            await asyncio.sleep(0.02)
        await pause(min(60, keep / 2, keep_audit / 2, config.arrival_window / 2), stop)


async def _expire_letters(config: Config, stop: asyncio.Event) -> None:
    """Remove dead letters that are older than `retention_days`.

    RabbitMQ's own expiry will not do, because a queue's arguments are fixed and a policy needs an
    administrator.
    """
    url, names, keep = config.amqp_url, topology.Names(config.namespace), config.retention_days * _DAY
    while not stop.is_set():
        oldest = math.inf
        with suppress(ChannelNotFoundEntity):  # The first worker is still declaring the queue.
            async with (
                connection.connect(url, "hpc-broker retention") as amqp,
                expiry.opened(amqp, names, connection.login(url)) as queue,
            ):
                removed, oldest = await queue.expire(time.time() - keep)
            if removed:
                log.info("dead letters expired", count=removed)
        # The queue is read rarely, because each read counts towards the delivery limit of its messages.
        due = max(oldest + keep - time.time(), min(keep / 10, 3600))
        await pause(min(due, keep / 2, _DAY), stop)
