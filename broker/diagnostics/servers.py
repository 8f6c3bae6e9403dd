"""Checking the database, RabbitMQ and the file stores."""

import asyncio
import os
from collections.abc import Awaitable
from typing import Literal

from aio_pika.abc import AbstractConnection
from aiormq.exceptions import ChannelAccessRefused, ChannelPreconditionFailed
from yarl import URL

from broker.amqp import connection, topology
from broker.config import DEFAULT_TENANT, TENANT, Config, ConfigError, FileStore, amqp_nodes
from broker.database import reports, schema
from broker.database.engine import Database, DatabaseUnavailable, Postgres, Sqlite, open_database
from broker.diagnostics.findings import Report
from broker.staging.files import Fault
from broker.staging.stores.settings import open_all, open_store
from broker.staging.stores.sharing import Overlap

_LOCAL = (None, "localhost", "127.0.0.1", "::1")
_TIMEOUT = 30
# The database's id; None if no worker has set it up, and False if it could not be read.
DatabaseId = str | None | Literal[False]


async def check_database(report: Report, settings: Config) -> DatabaseId:
    """Leaves the database as it is: a newer schema would shut the running workers out."""
    database = open_database(settings.database_url)
    try:
        if isinstance(database, Sqlite) and not os.path.exists(database.path):
            return _new_file(report, database.path)
        return await _existing_database(report, database)
    except DatabaseUnavailable as error:
        remedy = "Check `database_url`, that the database exists, and that this login may write to it."
        report.fail("connection", str(error), remedy)
    except schema.Unusable as error:
        report.fail("schema", str(error), "No worker of this release will start on it.")
    finally:
        await database.close()
    return False


def _new_file(report: Report, path: str) -> DatabaseId:
    folder = os.path.dirname(os.path.abspath(path))
    if not os.access(folder, os.W_OK | os.X_OK):
        report.fail(
            "connection", f"cannot write in {folder}", "Make that directory, or change `database_url`."
        )
        return False
    report.ok("connection", f"the first worker will make {os.path.abspath(path)}")
    return None


async def _existing_database(report: Report, database: Database) -> DatabaseId:
    database_id, version = await database.write(schema.rehearse)
    report.ok("connection", f"{version} at {database.address}")
    if isinstance(database, Postgres) and database.url.remote and not database.url.verified:
        remedy = "Take `sslmode` out of `database_url`, and unset PGSSLMODE."
        report.warn("TLS", "the server's identity is not verified", remedy)
    if database_id is None:
        report.ok("schema", "empty; the first worker will set it up")
        return None
    counts = await database.read(reports.unfinished_by_site)
    report.ok("schema", f"database {database_id}, with {sum(counts.values()):,} unfinished jobs")
    return database_id


async def rabbitmq(report: Report, settings: Config, database_id: Awaitable[DatabaseId]) -> None:
    url, names = settings.amqp_url, topology.Names(settings.namespace)
    known_id = await database_id  # Under the time limit below, a slow database's check would be cancelled.
    try:
        async with asyncio.timeout(_TIMEOUT), connection.connect(url, "hpc-broker check") as amqp:
            assert amqp.transport
            version = amqp.transport.connection.server_properties.get("version")
            report.ok("connection", f"RabbitMQ {version!s} at {connection.address(url)}")
            if not all(map(_local_or_verified, amqp_nodes(url))):
                remedy = "Use amqps:// in `amqp_url`, with ?cafile=FILE for a private authority."
                report.warn("TLS", "the server's identity is not verified", remedy)
            await _queues(report, amqp, names)
            await _owner(report, amqp, names, known_id)
    except ChannelAccessRefused as error:
        report.fail("queues", str(error.args[-1]), "Apply what `hpc-broker permissions` prints.")
    except ChannelPreconditionFailed as error:
        report.fail(
            "queues", str(error.args[-1]), "Something else has that name: choose another `namespace`."
        )
    except connection.FAULTS as error:
        remedy = "Check `amqp_url` (or HPC_BROKER_AMQP_URL), and that RabbitMQ is running."
        report.fail("connection", connection.explain(url, error), remedy)


def _local_or_verified(node: str) -> bool:
    parts = URL(node)
    return parts.host in _LOCAL or (parts.scheme == "amqps" and parts.query.get("no_verify_ssl", "0") == "0")


async def _queues(report: Report, amqp: AbstractConnection, names: topology.Names) -> None:
    async with amqp.channel() as channel:
        await topology.declare(channel, names)
        dead = (await channel.declare_queue(names.dead, passive=True)).declaration_result.message_count
    workers = await topology.workers(amqp, names)
    report.ok("queues", f"namespace {names.namespace}; workers running: {workers}")
    if dead:
        report.warn("queues", f"dead letters: {dead:,}", "See `hpc-broker dead-letters list`.")


async def _owner(
    report: Report, amqp: AbstractConnection, names: topology.Names, database_id: DatabaseId
) -> None:
    if database_id is False or not await topology.claimed(amqp, names):
        return
    try:
        await topology.claim(amqp, names, database_id or "none")
    except topology.OtherDatabase:
        report.fail(
            "database",
            "the namespace belongs to another database, so no worker will start with these settings",
            "Point `database_url` at that database or, if it is gone for good, run `hpc-broker store adopt`.",
        )
    else:
        report.ok("database", "the namespace belongs to this database")


async def file_stores(report: Report, settings: Config) -> None:
    checks = []
    for name, table in settings.stores.items():
        if TENANT in table.template:
            tenants = settings.tenants_of(name)
            checks += [_file_store(report, f"{name} ({one})", name, table, one) for one in tenants]
        else:
            checks.append(_file_store(report, name, name, table, DEFAULT_TENANT))
    await asyncio.gather(*checks)
    try:
        open_all(settings)
    except Overlap as error:
        report.fail("tenants", str(error), "No worker will start with these settings.")
    except ConfigError:
        pass  # It has been reported for its store.


async def _file_store(report: Report, label: str, name: str, table: FileStore, tenant: str) -> None:
    remedy = f"Check the `url` and `options` of [stores.{name}]."
    try:
        async with asyncio.timeout(_TIMEOUT):
            read_only = await open_store(name, table, tenant).probe()
    except (ConfigError, Fault, TimeoutError) as error:
        report.fail(label, str(error) or f"no answer within {_TIMEOUT} s", remedy)
    else:
        if read_only:
            report.warn(label, read_only, "It will do for inputs, but not for outputs.")
        else:
            report.ok(label, "can be listed, written and read")
