"""Lists and counts of many jobs."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa
from msgspec.structs import replace

from broker.database import jobs as job_rows
from broker.database import sql, tables
from broker.database.tables import jobs, labels
from broker.jobs.model import INTERNAL, JobRecord
from broker.messages.requests import List
from broker.messages.states import FINAL_STATES

Position = tuple[float, int]  # The time of a job's acceptance or end, and its primary key.
_Scan = sa.Select[float, int]
_STRIDE = 200
_EPOCH = datetime.fromtimestamp(0, UTC)


def has_labels(job: sa.ColumnElement[int], wanted: Mapping[str, str]) -> list[sa.Exists]:
    other = labels.alias()
    return [
        sa.exists().where(other.c.job == job, other.c.key == key, other.c.value == value)
        for key, value in wanted.items()
    ]


def position(job: JobRecord, request: List) -> Position:
    """Where the job stands in the order that the request asks for."""
    return job.time if request.by_end else job.accepted_at, job.pk


def page(db: sa.Connection, tenant: str, request: List, before: Position | None) -> list[JobRecord]:
    """Return a page of jobs, with one more than the limit if another page follows.

    Each page starts with an index seek, so a late page is as quick as the first.
    """
    has_id = request.job_ids is not None or request.native_id
    search = _by_id if has_id else _by_end if request.by_end else _by_acceptance
    found = search(db, tenant, request, before)
    return sorted(found, key=lambda job: position(job, request), reverse=True)[: request.limit + 1]


def _by_id(db: sa.Connection, tenant: str, request: List, before: Position | None) -> list[JobRecord]:
    """An id selects few jobs, so they are all read and the other filters are applied here."""
    if request.job_ids is None:
        numbered = jobs.c.native_number == job_rows.native_number(request.native_id)
        candidates = job_rows.select(db, job_rows.ROWS.where(jobs.c.tenant == tenant, numbered))
    else:
        candidates = list(job_rows.find(db, {(tenant, job_id) for job_id in request.job_ids}).values())

    def within(time: float, since: datetime | None, until: datetime | None) -> bool:
        return seconds(since, -math.inf) <= time < seconds(until, math.inf)

    return [
        job
        for job in candidates
        if _fits(job, request)
        and within(job.accepted_at, request.since, request.until)
        and (
            not request.by_end
            or (job.state.final and within(job.time, request.ended_since, request.ended_until))
        )
        and (before is None or position(job, request) < before)
    ]


def _by_acceptance(db: sa.Connection, tenant: str, request: List, before: Position | None) -> list[JobRecord]:
    """Find a page of jobs in the order of their acceptance.

    No index serves two filters, and the database cannot tell which filter is the most selective. So the same
    number of rows is read from each filter's index. The filter whose rows reach furthest back is the most
    selective, and its jobs are tested against the others.
    """
    before = _start(before, request.until)
    filters, wanted = _filters(tenant, request), request.limit + 1
    stride = wanted if len(filters) == 1 else max(wanted, _STRIDE)
    found: list[JobRecord] = []
    while len(found) < wanted:
        stretches = [_stretch(db, scans, request.since, before, stride) for scans in filters]
        rarest = min(stretches, key=lambda stretch: (len(stretch), stretch[-1:]))
        found += [job for job in job_rows.by_pk(db, [pk for _, pk in rarest]) if _fits(job, request)]
        if len(rarest) < stride:
            break
        before = rarest[-1]
    return found


def _by_end(db: sa.Connection, tenant: str, request: List, before: Position | None) -> list[JobRecord]:
    """Only the index of ends is in the right order, and walking it is slow if another filter is rare. So the
    other filters' indexes are read at the same pace, and one that runs out first has given every candidate.
    """
    before, wanted = _start(before, request.ended_until), request.limit + 1
    ends = sa.select(jobs.c.ended, jobs.c.id).where(jobs.c.tenant == tenant, jobs.c.ended.is_not(None))
    states = FINAL_STATES & set(request.states or FINAL_STATES)
    scans = [ends.where(jobs.c.state == state.value) for state in states]
    narrowed = request.labels or request.cluster or request.name is not None or request.since or request.until
    others = _filters(tenant, replace(request, states=[])) if narrowed else []
    stride = max(wanted, _STRIDE) if narrowed else wanted
    read: list[list[Position]] = [[] for _ in others]
    found: list[Position] = []
    depth = 0
    while True:
        stretch = _stretch(db, scans, request.ended_since, before, stride)
        found += _fitting_ends(db, request, stretch) if narrowed else stretch
        if len(found) >= wanted or len(stretch) < stride:
            break
        before, depth = stretch[-1], depth + stride
        for other, seen in zip(others, read, strict=True):
            start = seen[-1] if seen else _start(None, request.until)
            seen.extend(_stretch(db, other, request.since, start, stride))
        if len(rarest := min(read, key=len)) < depth:
            found += [end for end in _fitting_ends(db, request, rarest) if end < before]
            break
        stride *= 2
    return job_rows.by_pk(db, [pk for _, pk in sorted(found, reverse=True)[:wanted]])


def _fitting_ends(db: sa.Connection, request: List, candidates: Sequence[Position]) -> list[Position]:
    """Return the end time and key of each candidate that passes the filters.

    The query selects by primary key alone, so that the database cannot choose a slow plan.
    """
    columns = (jobs.c.id, jobs.c.ended, jobs.c.accepted, jobs.c.state, jobs.c.cluster)
    named = (
        sa.true() if request.name is None else sa.func.coalesce(jobs.c.name, jobs.c.job_id) == request.name
    )
    query = sa.select(*columns, sa.and_(named, *has_labels(jobs.c.id, request.labels)))
    since, until = seconds(request.since, -math.inf), seconds(request.until, math.inf)
    ended_since = seconds(request.ended_since, -math.inf)
    return [
        (ended, pk)
        for some in sql.chunks([pk for _, pk in candidates])
        for pk, ended, accepted, state, cluster, labelled in db.execute(query.where(jobs.c.id.in_(some)))
        if ended is not None
        and ended >= ended_since
        and since <= accepted < until
        and (not request.states or state in request.states)
        and request.cluster in (None, cluster)
        and labelled
    ]


def seconds(time: datetime | None, default: float = 0) -> float:
    """Return the earliest stored time that rounds to `time`. Replies round times to microseconds.

    Without this, a job could be missing from a list that starts at the very time which its status gives.
    """
    if time is None:
        return default
    edge = ((time - _EPOCH) // timedelta(microseconds=1) - 0.5) / 1e6
    return edge if timedelta(seconds=edge) >= time - _EPOCH else math.nextafter(edge, math.inf)


def _start(before: Position | None, until: datetime | None) -> Position | None:
    if until is None:
        return before
    bound = seconds(until), 0
    return min(before or bound, bound)


def _filters(tenant: str, request: List) -> list[list[_Scan]]:
    """For each filter, the parts of an index that hold its jobs: one for each state."""
    everything = sa.select(jobs.c.accepted, jobs.c.id).where(jobs.c.tenant == tenant)
    labelled = sa.select(labels.c.accepted, labels.c.job).where(labels.c.tenant == tenant)
    filters = [[labelled.where(labels.c.key == k, labels.c.value == v)] for k, v in request.labels.items()]
    if request.states:
        filters.append([everything.where(jobs.c.state == state.value) for state in set(request.states)])
    if request.cluster:
        filters.append([everything.where(jobs.c.cluster == request.cluster)])
    if request.name is not None:
        unnamed = everything.where(jobs.c.job_id == request.name, jobs.c.name.is_(None))
        filters.append([everything.where(jobs.c.name == request.name), unnamed])
    return filters or [[everything]]


def _stretch(
    db: sa.Connection, scans: list[_Scan], since: datetime | None, before: Position | None, count: int
) -> list[Position]:
    parts: list[Any] = []
    for scan in scans:
        time, pk = scan.selected_columns
        if since:
            scan = scan.where(time >= seconds(since))
        if before:
            scan = scan.where(
                sa.tuple_(time, pk) < sa.tuple_(sa.literal(before[0]), sa.literal(before[1], tables.Id))
            )
        parts.append(scan.order_by(time.desc(), pk.desc()).limit(count))
    if len(parts) > 1 and sql.on_postgres(db):
        # Each statement has its own snapshot there, so a job whose state changes could be missed by both.
        parts = [sa.union_all(*parts)]
    return sorted(((at, key) for part in parts for at, key in db.execute(part)), reverse=True)[:count]


def _fits(job: JobRecord, request: List) -> bool:
    return (
        (not request.states or job.state in request.states)
        and request.cluster in (None, job.cluster)
        and request.name in (None, job.name or job.job_id)
        and (
            not request.native_id
            or request.native_id in (job.shown_id(job), job_rows.native_number(job.shown_id(job)))
        )
        and request.labels.items() <= job.labels.items()
    )


def unfinished(db: sa.Connection, tenant: str, wanted: Mapping[str, str], limit: int) -> Sequence[int]:
    """The primary keys of the tenant's unfinished jobs that have all these labels, newest first."""
    query = sa.select(jobs.c.id).where(*tables.UNFINISHED, jobs.c.tenant == tenant)
    query = query.where(*has_labels(jobs.c.id, wanted)).order_by(jobs.c.id.desc()).limit(limit)
    return db.execute(query).scalars().all()


def open_counts(db: sa.Connection) -> list[tuple[str, str | None, str, str, int]]:
    """How many unfinished jobs there are of each tenant, cluster, state and phase."""
    keys = (jobs.c.tenant, jobs.c.cluster, jobs.c.state, jobs.c.phase)
    query = sa.select(*keys, sa.func.count()).where(*tables.UNFINISHED)
    query = query.where(jobs.c.tenant != INTERNAL)
    return [
        (tenant, cluster, state, phase, n)
        for tenant, cluster, state, phase, n in db.execute(query.group_by(*keys))
    ]


def unfinished_by_site(db: sa.Connection) -> dict[str, int]:
    query = sa.select(jobs.c.site, sa.func.count()).where(*tables.UNFINISHED)
    return dict(db.execute(query.group_by(jobs.c.site)).all())
