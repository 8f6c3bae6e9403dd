"""Each site's last whole listing, and the states of each cluster's nodes as they were last announced."""

from collections.abc import Collection, Mapping, Sequence

import msgspec
import sqlalchemy as sa

from broker.database import leases, outbox, restrictions, sites, sql, tables
from broker.database.tables import inventories, jobs, node_states
from broker.jobs import views
from broker.messages.events import NodeChanged
from broker.messages.inventory import Node, NodeState
from broker.placement.cluster_view import SiteSnapshot
from broker.placement.inventory import InventoryListing, Summary, outages

LISTED = "listed"
# A node that no login has listed for this long is forgotten.
_NODE_MEMORY = 86400

_States = dict[str, tuple[NodeState, float]]  # Each node's state, and when it was last seen.


def wanted(site: str, thorough: bool) -> str:
    """The topic that asks a site for a newer listing."""
    return f"{'relist' if thorough else 'list'}:{site}"


def summaries(db: sa.Connection, names: Collection[str]) -> dict[str, Summary]:
    query = sa.select(inventories.c.site, inventories.c.summary).where(inventories.c.site.in_(names))
    found = {site: msgspec.msgpack.decode(data, type=Summary) for site, data in db.execute(query)}
    return {name: found.get(name) or Summary() for name in names}


def whole(db: sa.Connection, site: str) -> tuple[Summary, InventoryListing | None]:
    query = sa.select(inventories.c.summary, inventories.c.data).where(inventories.c.site == site)
    for summary, data in db.execute(query):
        listing = None if data is None else msgspec.msgpack.decode(data, type=InventoryListing)
        return msgspec.msgpack.decode(summary, type=Summary), listing
    return Summary(), None


def snapshots(
    db: sa.Connection, names: Collection[str], listed: Mapping[str, float | None]
) -> dict[str, SiteSnapshot]:
    """Return a snapshot of each of these sites.

    `listed` has the time of each inventory that the caller already has. Inventories are large, so those are
    left out.
    """
    statuses, restricted, found = sites.statuses(db), restrictions.read(db), {}
    paused = {tenant: restricted.paused(tenant) or "" for tenant in restricted.pauses}
    for name, summary in summaries(db, names).items():
        summary, listing = whole(db, name) if summary.time != listed.get(name) else (summary, None)
        status = statuses.get(name, sites.SiteStatus())
        found[name] = SiteSnapshot(
            summary=summary,
            # A site's name ends in its cluster's.
            down=restricted.drained(name.rpartition("@")[2]) or status.cause,
            held_back=status.held_back | paused,
            pools=status.pools,
            listing=listing,
        )
    return found


def put(
    db: sa.Connection, lease: leases.Lease, cluster: str, summary: Summary, listing: InventoryListing
) -> None:
    assert summary.time
    leases.fence(db, lease)
    encode = msgspec.msgpack.encode
    sql.upsert(db, inventories, [{"site": lease.name, "summary": encode(summary), "data": encode(listing)}])
    _announce(db, cluster, summary.time, listing.inventory.nodes)
    sql.wake(db, LISTED)


def put_failure(db: sa.Connection, lease: leases.Lease, summary: Summary) -> None:
    leases.fence(db, lease)
    row = {"summary": msgspec.msgpack.encode(summary)}
    insert = sql.insert(db, inventories).values(site=lease.name, **row)
    db.execute(insert.on_conflict_do_update(index_elements=[inventories.c.site], set_=row))
    sql.wake(db, LISTED)


def _announce(db: sa.Connection, cluster: str, time: float, nodes: Sequence[Node]) -> None:
    """Every login on a cluster sees a node go down, and only the first to do so announces it."""
    sql.lock(db, f"nodes {cluster}")
    data = db.execute(sa.select(node_states.c.data).where(node_states.c.cluster == cluster)).scalar()
    states = msgspec.msgpack.decode(data, type=_States) if data else {}
    states = {name: seen for name, seen in states.items() if seen[1] > time - _NODE_MEMORY} | {
        node.name: states[node.name] for node in nodes if node.name in states
    }
    newer = [node for node in nodes if states.get(node.name, ("", 0))[1] < time]
    events = (
        NodeChanged(
            cluster=cluster,
            node=node.name,
            time=views.moment(time),
            state=node.state,
            previous=previous,
            note=node.note,
        )
        for node, previous in outages({name: state for name, (state, _) in states.items()}, newer)
    )
    outbox.add(db, outbox.rows((None, event) for event in events))
    states |= {node.name: (node.state, time) for node in newer}
    sql.upsert(db, node_states, [{"cluster": cluster, "data": msgspec.msgpack.encode(states)}])


def open_jobs(db: sa.Connection, site: str) -> set[int]:
    return set(db.execute(sa.select(jobs.c.id).where(jobs.c.site == site, *tables.UNFINISHED)).scalars())


def job_counts(db: sa.Connection, tenant: str, states: Collection[str]) -> dict[str, dict[str, int]]:
    """How many of the tenant's jobs are in each of these states, by cluster."""
    query = (
        sa.select(jobs.c.cluster, jobs.c.state, sa.func.count())
        .where(jobs.c.tenant == tenant, jobs.c.state.in_(states))
        .group_by(jobs.c.cluster, jobs.c.state)
    )
    counts: dict[str, dict[str, int]] = {}
    for cluster, state, count in db.execute(query):
        counts.setdefault(cluster, {})[state] = count
    return counts
