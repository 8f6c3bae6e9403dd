"""The operator's commands that run a worker, look after its database, or set RabbitMQ up for it."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Literal

import uvloop
from aio_pika.abc import AbstractConnection
from cyclopts import App, Parameter

from broker import config, tracing
from broker.amqp import connection, internals, journal, permits, topology
from broker.cli.arguments import options
from broker.cli.render import output
from broker.config import Config, ConfigError
from broker.consumers import replay
from broker.database import copy, giving_up, schema
from broker.database.engine import Database, DatabaseUnavailable, Sqlite, open_database
from broker.jobs import homes
from broker.messages.states import Code, Refusal
from broker.worker import log_format, main, memory

store = App(name="store", help="Manage the database.")


def worker(*, log_level: Literal["debug", "info", "warning", "error"] = "info") -> None:
    """Run a worker until SIGTERM or Ctrl-C.

    Parameters
    ----------
    log_level
        The lowest level that is logged.
    """
    settings = options.settings()
    if not settings.clusters:
        raise ConfigError(
            "clusters: there are none; add a [clusters.NAME] table to broker.toml, or pass --config"
        )
    log_format.configure(log_level)
    memory.configure()
    with tracing.exporting():
        uvloop.run(main.run(settings, config.location(options.shared.get().config)))


@store.command(name="copy")
async def copy_store(target: Annotated[str, Parameter(env_var="HPC_BROKER_TARGET_URL")], /) -> None:
    """Move the SQLite database into an empty PostgreSQL database, live jobs included. Stop the worker first.

    Parameters
    ----------
    target
        A postgresql:// URL. To keep its password out of `ps`, set the variable instead.
    """
    config.check_database_url("TARGET", target)
    async with opened_database(options.settings().database_url) as old, opened_database(target) as new:
        if not isinstance(old, Sqlite) or isinstance(new, Sqlite):
            raise options.UsageError("this copies from SQLite, in `database_url`, to a postgresql:// URL")
        counts = await copy.copy(old, new)
    output.say(f"Copied {counts['jobs']:,} jobs and {counts['events']:,} events to {new.address}.")
    output.say("Set `database_url` to it and start the workers. No worker will start on the old file.")


@store.command
async def adopt() -> None:
    """Give the namespace to the database in `database_url`, when its old database is gone for good.

    Jobs that only the old database knew are no longer followed. Repeating their requests runs them again.
    """
    settings = options.settings()
    names = topology.Names(settings.namespace)
    async with rabbitmq(settings) as amqp, opened_database(settings.database_url) as database:
        database_id = await database.write(schema.migrate)
        try:
            await topology.claim(amqp, names, database_id)
        except topology.OtherDatabase:
            if workers := await topology.workers(amqp, names):
                raise Refusal(
                    Code.CONFLICT,
                    f"the old database is not gone: {workers} of its workers are running. Stop them, or "
                    "point `database_url` at their database",
                ) from None
            # The new database would take the old events for a sign of a restore.
            await journal.delete(amqp, names)
            await topology.disown(amqp, names)
            await topology.claim(amqp, names, database_id)
    output.say(f"Namespace {names.namespace} belongs to {database.address}.")


async def give_up(site: str, /, *, yes: bool = False) -> None:
    """End the jobs of a site that is gone for good, and free their tenants' slots. Workers may be running.

    Jobs that the site may have end `lost`, and nothing is removed from its scheduler. Those that were never
    submitted are placed again, or `rejected` if they name the cluster.

    Parameters
    ----------
    site
        A cluster's name, or USER@CLUSTER for a tenant's own login, as `check` and the workers name it.
    yes
        Do it. Without this, only say which jobs it would concern.
    """
    settings = options.settings()
    async with rabbitmq(settings) as amqp, opened_database(settings.database_url) as database:
        database_id = await database.write(schema.migrate)
        await topology.claim(amqp, topology.Names(settings.namespace), database_id)
        await replay.catch_up(settings, database, amqp)  # A job that has ended must not get a second end.
        jobs = await database.read(giving_up.affected, settings, site)
        if not jobs and site not in (one.name for one in settings.sites()):
            raise Refusal(
                Code.NOT_FOUND, f"there is no site {site!r} in the settings, and no job waits for one"
            )
        if not yes:
            raise Refusal(
                Code.CONFLICT, f"this would give up {site} and {homes.named(jobs)}; add --yes to do it"
            )
        jobs = await database.write(giving_up.give_up, settings, site, _local_user())
    counts = Counter(job.state.value if job.state.final else "to be placed again" for job in jobs)
    output.say(
        f"Gave up {site}: {', '.join(f'{n:,} {end}' for end, n in counts.items()) or 'it had no jobs'}."
    )


def _local_user() -> str:
    """A container's user may have no name."""
    return f"{os.environ.get('USER') or os.getuid()}@{socket.gethostname()}"


def permissions(*, producer: tuple[str, ...] = (), json: options.Json = False) -> None:
    """Print the rabbitmqctl commands that keep each login to its own tenants' requests, queues and events.

    With --json, print the same for `rabbitmqctl import_definitions`. The logins must exist.

    Parameters
    ----------
    producer
        A RabbitMQ login of the tenant `default`, where the settings have no tenants. Once for each.
    """
    settings = options.settings()
    if producer and settings.tenants:
        raise options.UsageError("--producer: the settings have tenants, so list the login in `amqp_users`")
    users = {name: tenant.amqp_users for name, tenant in settings.tenants.items()}
    users = users or {config.DEFAULT_TENANT: list(producer)}
    own, vhost = connection.named_login(settings.amqp_url), connection.vhost(settings.amqp_url)
    if any(own in logins for logins in users.values()):
        output.note(f"{own!r} is the workers' login and can act for every tenant; give producers their own.")
    resources, topics = permits.needed(
        topology.Names(settings.namespace), vhost, own, users, settings.operators.amqp_users
    )
    if json:
        output.print_json({"permissions": resources, "topic_permissions": topics})
        return
    for command, *words in (
        *(("set_permissions", one.user, one.configure, one.write, one.read) for one in resources),
        *(("set_topic_permissions", one.user, one.exchange, one.write, one.read) for one in topics),
    ):
        output.write(f"{shlex.join(['rabbitmqctl', command, '-p', vhost, '--', *words])}\n".encode())


@asynccontextmanager
async def rabbitmq(settings: Config) -> AsyncIterator[AbstractConnection]:
    """A connection whose faults end the command with a message."""
    log_format.quieten_libraries()
    internals.tolerate_undecodable_properties()
    try:
        async with connection.connect(settings.amqp_url, "hpc-broker operator") as amqp:
            yield amqp
    except connection.FAULTS as error:
        # This is a closed standard output, and no fault of RabbitMQ's.
        if isinstance(error, BrokenPipeError):
            raise
        raise Refusal(Code.UNAVAILABLE, f"RabbitMQ: {connection.explain(settings.amqp_url, error)}") from None


@asynccontextmanager
async def opened_database(url: str) -> AsyncIterator[Database]:
    database = open_database(url)
    try:
        with _database_faults():
            yield database
    finally:
        await database.close()


@contextmanager
def _database_faults() -> Iterator[None]:
    try:
        yield
    except DatabaseUnavailable as error:
        raise Refusal(Code.UNAVAILABLE, str(error)) from None
    except (schema.Unusable, copy.CannotCopy, topology.OtherDatabase) as error:
        raise Refusal(Code.CONFLICT, str(error)) from None
