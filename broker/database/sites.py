"""How each site is doing, as its lease holder last said."""

import msgspec
import sqlalchemy as sa

from broker.database import leases, outbox, sql, wakeups
from broker.database.tables import sites
from broker.jobs.pools.scaling import Failures
from broker.messages.events import ClusterHealth
from broker.messages.inventory import Health, PoolInfo


class SiteStatus(msgspec.Struct, frozen=True, omit_defaults=True):
    health: Health = "unknown"
    cause: str | None = None
    source: str | None = None  # Which part failed: `ssh`, `settings`, `spool`, `poll` or `submit`.
    since: float | None = None
    warning: str | None = None  # What is amiss although work goes on.
    held_back: dict[str, str] = {}  # Why each tenant's jobs wait here although the site is up.
    pools: dict[str, PoolInfo] = {}
    failing_pools: dict[str, Failures] = {}


def statuses(db: sa.Connection) -> dict[str, SiteStatus]:
    return {
        name: msgspec.msgpack.decode(data, type=SiteStatus) for name, data in db.execute(sa.select(sites))
    }


def report(db: sa.Connection, lease: leases.Lease, status: SiteStatus, event: ClusterHealth | None) -> None:
    leases.fence(db, lease)
    sql.upsert(db, sites, [{"name": lease.name, "data": msgspec.msgpack.encode(status)}])
    if event:
        outbox.add(db, outbox.rows([(None, event)]))
        sql.wake(db, wakeups.HEALTH)
