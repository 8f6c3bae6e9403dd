"""Draining clusters and pausing tenants, and answering `tenants`."""

import time
from collections import Counter

import sqlalchemy as sa

from broker.api import clusters, queries
from broker.api.calls import Command, Recorded, error
from broker.api.controls import claim
from broker.api.turns import FairQueries
from broker.config import ALL_TENANTS, Config
from broker.database import budgets, inventories, outbox, restrictions, sql
from broker.jobs import views
from broker.messages.events import ClusterDrained, Event, TenantPaused
from broker.messages.operations import Restriction, TenantInfo
from broker.messages.replies import Clusters, Tenants
from broker.messages.requests import Drain, Maintenance, Resume
from broker.messages.states import UNFINISHED_STATES, Code, Refusal


def handlers(config: Config, fair: FairQueries) -> dict[str, queries.Handler]:
    return {"tenants": lambda caller, _: fair.scan(caller, "tenants", _tenants, config, caller.tenant)}


def _tenants(db: sa.Connection, config: Config, wanted: str) -> Tenants:
    pauses, found = restrictions.read(db).pauses, []
    for name in sorted(config.tenant_names(wanted)):
        tenant = config.tenant(name)
        counts = inventories.job_counts(db, name, UNFINISHED_STATES).values()
        info = TenantInfo(tenant=name, jobs=dict(sum(map(Counter, counts), Counter[str]())))
        info.pause = pauses.get(name)
        if tenant and tenant.budget:
            info.budget = budgets.status(db, name, tenant.budget, time.time())
        found.append(info)
    return Tenants(tenants=found)


def record(db: sa.Connection, config: Config, command: Command, request: Maintenance) -> Recorded:
    """The reply shows the cluster or the tenant as it now stands."""
    cluster, tenant = getattr(request, "cluster", None), getattr(request, "tenant", None)
    sql.lock(db, "restrictions")
    restricted = restrictions.read(db)
    before = restricted.drains.get(cluster) if cluster else restricted.pauses.get(tenant or "")
    known = config.clusters if cluster else config.tenant_names(ALL_TENANTS)
    # What has left the settings can still be resumed, or it would be restricted if it ever came back.
    if (cluster or tenant) not in known and not (before and isinstance(request, Resume)):
        missing = f"cluster {cluster!r}" if cluster else f"tenant {tenant!r}"
        return Recorded(error(Refusal(Code.NOT_FOUND, f"there is no {missing}; there is {', '.join(known)}")))
    if not _is_repeat(db, command, request, f"cluster {cluster}" if cluster else f"tenant {tenant}"):
        _change(db, request, cluster, tenant or "", before)
    if tenant:
        return Recorded(_tenants(db, config, tenant))
    listed = clusters.overview(db, config, ALL_TENANTS).clusters
    return Recorded(Clusters(clusters=[info for info in listed if info.cluster == cluster]))


def _is_repeat(db: sa.Connection, command: Command, request: Maintenance, subject: str) -> bool:
    *_, repeat = claim(db, command, request.request_id and f"{request.type} {subject} {request.request_id}")
    return repeat


def _change(
    db: sa.Connection, request: Maintenance, cluster: str | None, tenant: str, before: Restriction | None
) -> None:
    now, after = views.moment(time.time()), None
    if not isinstance(request, Resume):
        move = isinstance(request, Drain) and request.move
        after = Restriction(since=before.since if before else now, reason=request.reason, move=move)
    if after == before:
        return
    event: Event
    reason = after.reason if after else None
    if cluster:
        restrictions.put(db, "cluster", cluster, after)
        event = ClusterDrained(cluster=cluster, time=now, drained=bool(after), reason=reason)
    else:
        restrictions.put(db, "tenant", tenant, after)
        event = TenantPaused(tenant=tenant, time=now, paused=bool(after), reason=reason)
    outbox.add(db, outbox.rows([(None, event)]))
