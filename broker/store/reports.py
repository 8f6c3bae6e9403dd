"""Lists and sums over many jobs."""

from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from broker.messages.replies import UsageRow
from broker.messages.requests import List, SumUsage
from broker.rules.tracked import Tracked
from broker.store import jobs as job_rows
from broker.store import tables
from broker.store.tables import costs, jobs, labels

Position = tuple[float, int]  # a job's time of acceptance, and its key


def _labelled(job: sa.ColumnElement[int], wanted: Mapping[str, str]) -> list[sa.Exists]:
    other = labels.alias()
    return [
        sa.exists().where(other.c.job == job, other.c.key == key, other.c.value == value)
        for key, value in wanted.items()
    ]


def page(db: sa.Connection, tenant: str, request: List, before: Position | None) -> list[Tracked]:
    """One more job than the limit, if there is one. Each page starts in an index, however deep it lies."""
    query, rest = job_rows.ROWS, dict(request.labels)
    time, pk = jobs.c.accepted, jobs.c.id
    if rest:
        key, value = rest.popitem()
        query = query.join(labels, labels.c.job == jobs.c.id).where(*_labelled(jobs.c.id, rest))
        query = query.where(labels.c.tenant == tenant, labels.c.key == key, labels.c.value == value)
        time, pk = labels.c.accepted, labels.c.job
    else:
        query = query.where(jobs.c.tenant == tenant)
    if request.cluster:
        query = query.where(jobs.c.cluster == request.cluster)
    if request.since:
        query = query.where(time >= request.since.timestamp())
    if request.until:
        query = query.where(time < request.until.timestamp())
    if before:
        query = query.where(
            sa.tuple_(time, pk) < sa.tuple_(sa.literal(before[0]), sa.literal(before[1], tables.Id))
        )
    query = query.order_by(time.desc(), pk.desc()).limit(request.limit + 1)
    # An index gives one state's jobs in order, but not several states'.
    queries = [query.where(jobs.c.state == state.value) for state in set(request.states)] or [query]
    found = {job.pk: job for one in queries for job in job_rows.select(db, one)}
    return sorted(found.values(), key=lambda job: (job.accepted_at, job.pk), reverse=True)[
        : request.limit + 1
    ]


def unfinished(db: sa.Connection, tenant: str, wanted: Mapping[str, str]) -> list[Tracked]:
    """The tenant's unfinished jobs that have all these labels, newest first."""
    query = job_rows.ROWS.where(sa.text(tables.OPEN), jobs.c.tenant == tenant, jobs.c.ended.is_(None))
    return job_rows.select(db, query.where(*_labelled(jobs.c.id, wanted)).order_by(jobs.c.id.desc()))


def open_counts(db: sa.Connection) -> list[tuple[str, str | None, str, str, int]]:
    """How many unfinished jobs there are of each tenant, cluster, state and phase."""
    keys = (jobs.c.tenant, jobs.c.cluster, jobs.c.state, jobs.c.phase)
    query = sa.select(*keys, sa.func.count()).where(sa.text(tables.OPEN), jobs.c.ended.is_(None))
    return [
        (tenant, cluster, state, phase, n)
        for tenant, cluster, state, phase, n in db.execute(query.group_by(*keys))
    ]


def unfinished_by_site(db: sa.Connection) -> dict[str, int]:
    query = sa.select(jobs.c.site, sa.func.count()).where(sa.text(tables.OPEN), jobs.c.ended.is_(None))
    return {site: count for site, count in db.execute(query.group_by(jobs.c.site))}


def usage(db: sa.Connection, tenant: str, request: SumUsage, limit: int) -> list[UsageRow]:
    source: sa.FromClause = costs
    groups: list[sa.ColumnElement[Any]] = []
    for name in request.group_by:
        if name.startswith("label:"):
            label = labels.alias()
            source = source.outerjoin(
                label, (label.c.job == costs.c.job) & (label.c.key == name.removeprefix("label:"))
            )
            groups.append(label.c.value)
        else:
            groups.append(costs.c[name])
    figures = ("core_seconds", "gpu_seconds", "cpu_used", "cpu_given", "memory_used", "memory_given")
    query = sa.select(
        sa.func.count(), *(sa.func.sum(costs.c[name]) for name in figures), *groups
    ).select_from(source)
    query = query.where(costs.c.tenant == tenant, *_labelled(costs.c.job, request.labels))
    if request.cluster:
        query = query.where(costs.c.cluster == request.cluster)
    if request.account:
        query = query.where(costs.c.account == request.account)
    if request.since:
        query = query.where(costs.c.ended >= request.since.timestamp())
    if request.until:
        query = query.where(costs.c.ended < request.until.timestamp())
    query = query.group_by(*groups).order_by(*(group.nulls_last() for group in groups)).limit(limit)
    return [_usage_row(request.group_by, row) for row in db.execute(query) if row[0]]


def _usage_row(names: Sequence[str], row: Sequence[Any]) -> UsageRow:
    count, core, gpu, cpu_used, cpu_given, memory_used, memory_given, *values = row
    return UsageRow(
        group=dict(zip(names, values, strict=True)),
        jobs=count,
        core_hours=core and core / 3600,
        gpu_hours=gpu and gpu / 3600,
        cpu_efficiency=cpu_used / cpu_given if cpu_given else None,
        memory_efficiency=memory_used / memory_given if memory_given else None,
    )
