"""The exchanges and queues of one namespace."""

import hashlib
import re

import aio_pika
from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractQueue
from aiormq.exceptions import ChannelNotFoundEntity, ChannelPreconditionFailed
from msgspec import Struct
from pamqp.common import FieldTable

# A lane is one of the request queues, and this gives the request types that go to each. They are kept apart
# so that a cancel never waits behind a burst of submits.
LANES = {
    "submit": ("submit",),
    "control": ("cancel", "hold", "release", "signal", "update", "rerun", "bulk", "drain", "pause", "resume"),
    "query": (
        "get",
        "list",
        "history",
        "usage",
        "logs",
        "fetch",
        "clusters",
        "nodes",
        "count",
        "tenants",
        "audit",
    ),
    "explain": ("explain",),  # It is the only query that can be large, since it may carry a script.
}
QUERY_LANES = ("query", "explain")

# Every lost connection counts as a delivery, and RabbitMQ 3.10 and 4 have no common way to say "no limit".
DELIVERY_LIMIT = 100_000
# RabbitMQ refuses to declare a queue again with other arguments, so these may not change between releases.
_QUORUM: FieldTable = {
    "x-queue-type": "quorum",
    "x-delivery-limit": DELIVERY_LIMIT,
    "x-overflow": "reject-publish",
}


class Names(Struct, frozen=True):
    namespace: str

    @property
    def requests(self) -> str:
        return f"{self.namespace}.requests"

    @property
    def events(self) -> str:
        return f"{self.namespace}.events"

    @property
    def dead(self) -> str:
        """The queue, and the exchange that feeds it."""
        return f"{self.namespace}.dead"

    @property
    def unrouted(self) -> str:
        return f"{self.namespace}.unrouted"

    @property
    def store(self) -> str:
        """The exchange that records which database the namespace belongs to."""
        return f"{self.namespace}.store"

    def queue(self, lane: str) -> str:
        return f"{self.namespace}.{lane}"

    @property
    def submits(self) -> str:
        """The exchange that passes each submit to its tenant's queue, or else to the common one."""
        return f"{self.namespace}.submits"

    def submit_queue(self, tenant: str) -> str:
        return f"{self.namespace}.submit:{tenant}"

    def site_queue(self, site: str, epoch: int) -> str:
        """No tenant's name has a colon, so this is never taken for a tenant's queue.

        A login's name may hold characters that a queue's may not. The digest keeps such sites apart.
        """
        readable, digest = re.sub(r"[^A-Za-z0-9@_-]", "_", site)[:48], hashlib.sha256(site.encode())
        return f"{self.namespace}.site:{readable}:{digest.hexdigest()[:16]}:{epoch}"

    def worker_queue(self, token: str) -> str:
        """Where a worker gets the replies of sites."""
        return f"{self.namespace}.worker:{token}"

    def tenant_prefix(self, tenant: str) -> str:
        """How the names of a tenant's own queues begin."""
        return f"{self.namespace}.{tenant}."


class OtherDatabase(Exception):
    """The namespace belongs to another database."""


async def declare(channel: AbstractChannel, names: Names) -> None:
    """Declare the namespace's exchanges, queues and bindings, apart from tenants' submit queues."""
    await channel.declare_exchange(names.events, aio_pika.ExchangeType.TOPIC, durable=True)
    dead = await channel.declare_exchange(names.dead, aio_pika.ExchangeType.FANOUT, durable=True)
    await (await channel.declare_queue(names.dead, durable=True, arguments=_QUORUM)).bind(dead)

    unrouted = await channel.declare_exchange(names.unrouted, aio_pika.ExchangeType.FANOUT, durable=True)
    requests = await channel.declare_exchange(
        names.requests,
        aio_pika.ExchangeType.TOPIC,
        durable=True,
        arguments={"alternate-exchange": names.unrouted},
    )
    queues = {lane: await _request_queue(channel, names, names.queue(lane)) for lane in LANES}
    # RabbitMQ passes to an exchange's alternate what none of its bindings match.
    common = await channel.declare_exchange(names.queue("submit"), aio_pika.ExchangeType.FANOUT, durable=True)
    await queues.pop("submit").bind(common)
    submits = await channel.declare_exchange(
        names.submits, durable=True, arguments={"alternate-exchange": common.name}
    )
    await submits.bind(requests, "*.submit")
    for lane, queue in queues.items():
        for kind in LANES[lane]:
            await queue.bind(requests, f"*.{kind}")
    # Requests with an unknown routing key reach a worker too, so that it can tell their senders.
    await queues["query"].bind(unrouted)


async def declare_submit_queue(channel: AbstractChannel, names: Names, tenant: str) -> None:
    """From now on, the tenant's submits go to a queue of its own."""
    queue = await _request_queue(channel, names, names.submit_queue(tenant))
    await queue.bind(names.submits, f"{tenant}.submit")


async def _request_queue(channel: AbstractChannel, names: Names, name: str) -> AbstractQueue:
    arguments = _QUORUM | {"x-dead-letter-exchange": names.dead, "x-dead-letter-strategy": "at-least-once"}
    return await channel.declare_queue(name, durable=True, arguments=arguments)


async def remove_old_bindings(channel: AbstractChannel, names: Names) -> None:
    """Remove the bindings that only the first release used.

    `check` must not call this, because it may run beside workers of that release, which still need them.
    """
    for lane, kind in (("query", "explain"), ("submit", "submit")):
        await (await channel.get_queue(names.queue(lane))).unbind(names.requests, f"*.{kind}")


async def claim(connection: AbstractConnection, names: Names, database_id: str) -> None:
    """Record that the namespace is this database's, or raise OtherDatabase.

    The id is an argument of an unused exchange: declaring it is an atomic, durable compare-and-set.
    """
    async with connection.channel() as channel:
        try:
            await channel.declare_exchange(
                names.store,
                durable=True,
                internal=True,
                arguments={"alternate-exchange": f"{names.store}.{database_id}"},
            )
        except ChannelPreconditionFailed:
            raise OtherDatabase(
                f"namespace {names.namespace!r} belongs to another database, and two databases could each "
                "run the same request. Point database_url at the database that the other workers use. If "
                "that database is really gone, stop every worker and run `hpc-broker store adopt`."
            ) from None


async def claimed(connection: AbstractConnection, names: Names) -> bool:
    """Whether the namespace belongs to any database."""
    async with connection.channel() as channel:
        try:
            await channel.declare_exchange(names.store, passive=True)
        except ChannelNotFoundEntity:
            return False
    return True


async def workers(connection: AbstractConnection, names: Names) -> int:
    """How many are consuming requests."""
    return await consumers(connection, names.queue("submit")) or 0


async def consumers(connection: AbstractConnection, name: str) -> int | None:
    """How many consume the queue, or None if there is no such queue."""
    async with connection.channel() as channel:
        try:
            queue = await channel.declare_queue(name, passive=True)
        except ChannelNotFoundEntity:
            return None
    return queue.declaration_result.consumer_count or 0


async def disown(connection: AbstractConnection, names: Names) -> None:
    """Forget which database the namespace belongs to."""
    async with connection.channel() as channel:
        await channel.exchange_delete(names.store)
