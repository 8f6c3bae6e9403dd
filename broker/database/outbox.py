"""Events: written with the change that they announce, published later, then kept as history."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from broker.database import jobs, sql, tables, wakeups
from broker.database.tables import events
from broker.jobs.model import JobRecord
from broker.messages.events import NOBODY, Event, JobState, Refused, TaskState, routing_key


class Outgoing(msgspec.Struct):
    id: int
    stream: str
    task: int | None
    type: str
    key: str
    routing_key: str
    subject: str | None
    traceparent: str | None
    time: float
    body: bytes
    request: str | None


def rows(announced: Iterable[tuple[JobRecord | None, Event]]) -> list[dict[str, Any]]:
    return [_row(job, event) for job, event in announced]


def _row(job: JobRecord | None, event: Event) -> dict[str, Any]:
    route = routing_key(event)
    task = event.index if isinstance(event, TaskState) else None
    if job and isinstance(event, JobState | TaskState):
        key, pk = f"{job.uid}-{event.seq}" if task is None else f"{job.uid}.{task}-{event.seq}", job.pk
    else:
        key, pk = secrets.token_hex(12), None
    if job and isinstance(event, TaskState) and job.labels and event.labels == job.labels:
        event = replace(event, labels={})  # `bodies` puts them back.
    return {
        "tenant": getattr(event, "tenant", NOBODY),
        "job": pk,
        # The events about one cluster or one tenant keep their order. Refusals need none.
        "stream": job.uid if job else key if isinstance(event, Refused) else route,
        "task": task,
        "type": event.__struct_config__.tag,
        "key": key,
        "routing_key": route,
        "subject": getattr(event, "job_id", None) or getattr(event, "cluster", None),
        "traceparent": job and job.traceparent,
        "time": event.time.timestamp(),
        "body": msgspec.json.encode(event),
    }


# What a query must select for `bodies`.
BODY = (events.c.job, events.c.task, events.c.body)
_NO_LABELS = b'"labels":{}'


def bodies(db: sa.Connection, stored: Sequence[sa.Row[*tuple[Any, ...]]]) -> list[bytes]:
    """The bodies of these events. Tasks' events are stored without their job's labels, which can be 33 KB."""
    arrays = jobs.by_pk(db, list({row.job for row in stored if row.task is not None and row.job}))
    labels = {job.pk: b'"labels":' + msgspec.json.encode(job.labels) for job in arrays if job.labels}

    def whole(body: bytes, pk: int) -> bytes:
        # A quote inside a string is escaped, and `result` comes later, so the first match is the field.
        at = body.find(b'"labels":')
        return body.replace(_NO_LABELS, labels[pk], 1) if body.startswith(_NO_LABELS, at) else body

    return [whole(row.body, row.job) if row.job in labels else row.body for row in stored]


_INSERT = sa.insert(events)


def add(db: sa.Connection, new: Sequence[dict[str, Any]]) -> None:
    if new:
        sql.execute_many(db, _INSERT, new)
        sql.wake(db, wakeups.OUTBOX)


_OF_TENANT = events.c.tenant == sa.bindparam("tenant")
# Adding "" keeps the database to the small index of refused events, and out of the tenant's history.
_DELAYED = (
    sa.select(events.c.stream)
    .where(sa.text(tables.DELAYED), events.c.tenant.concat("") == sa.bindparam("tenant"))
    .correlate(None)
)
_LONGEST_DELAYED = _DELAYED.group_by(events.c.stream).order_by(sa.func.max(events.c.refused_at))
_OLDEST = (
    sa.select(*(events.c[name] for name in Outgoing.__struct_fields__), events.c.job)
    .where(sa.text(tables.UNSENT), _OF_TENANT)
    .order_by(events.c.id)
    .limit(sa.bindparam("limit"))
)
_UNSENT = _OLDEST.where(events.c.stream.not_in(_DELAYED))
_REFUSED = _OLDEST.where(events.c.stream.in_(_LONGEST_DELAYED.limit(sa.bindparam("limit"))))
# This jumps through the index from one tenant to the next, where DISTINCT would read every unsent event.
_TENANTS_WAITING = sa.text(f"""
    WITH RECURSIVE waiting (name) AS (
        SELECT min(tenant) FROM events WHERE {tables.UNSENT}
        UNION ALL
        SELECT (SELECT min(tenant) FROM events WHERE {tables.UNSENT} AND tenant > name)
        FROM waiting WHERE name IS NOT NULL
    )
    SELECT name FROM waiting WHERE name IS NOT NULL
""")


def tenants_waiting(db: sa.Connection) -> list[str]:
    """The tenants that have unsent events."""
    return list(db.execute(_TENANTS_WAITING).scalars())


def unsent(db: sa.Connection, tenant: str, limit: int) -> list[Outgoing]:
    """The oldest unsent events, except those of a stream in which one was refused."""
    return _outgoing(db, _UNSENT, tenant, limit)


def refused(db: sa.Connection, tenant: str, limit: int) -> list[Outgoing]:
    """The oldest unsent events of the streams that have waited longest for a retry."""
    return _outgoing(db, _REFUSED, tenant, limit)


def _outgoing(db: sa.Connection, query: sa.Executable, tenant: str, limit: int) -> list[Outgoing]:
    stored = db.execute(query, {"tenant": tenant, "limit": limit}).all()
    found = [Outgoing(*row[:-1]) for row in stored]
    for event, body in zip(found, bodies(db, stored), strict=True):
        event.body = body
    return found


def settle(db: sa.Connection, sent: Sequence[int], refused: Sequence[int], refused_at: float) -> None:
    for ids in sql.chunks(sent):
        db.execute(sa.update(events).where(events.c.id.in_(ids)).values(sent=True, refused_at=None))
    for ids in sql.chunks(refused):
        db.execute(sa.update(events).where(events.c.id.in_(ids)).values(refused_at=refused_at))


def still_has(db: sa.Connection, published: Sequence[Outgoing]) -> bool:
    """Whether the database still has these events. After a restore, an id may be missing or reused."""
    query = sa.select(events.c.id, events.c.key, events.c.time)
    stored = db.execute(query.where(events.c.id.in_([one.id for one in published])))
    return set(stored) == {(one.id, one.key, one.time) for one in published}


def history(
    db: sa.Connection, tenant: str | None, job: int | None, since: float | None, after: int | None, limit: int
) -> list[tuple[int, bytes]]:
    query = sa.select(events.c.id, *BODY).order_by(events.c.id).limit(limit)
    if job is not None:
        query = query.where(events.c.job == job)
    elif tenant is not None:
        query = query.where(events.c.tenant == tenant)
    if since is not None:
        query = query.where(events.c.time >= since)
        if after is None and job is None:
            # Adding 0 makes the database use the index on time, rather than walk up from the oldest id.
            first = db.execute(sa.select(sa.func.min(events.c.id + 0)).where(events.c.time >= since)).scalar()
            if first is None:
                return []
            after = first - 1
    if after is not None:
        query = query.where(events.c.id > after)
    stored = db.execute(query).all()
    return [(row.id, body) for row, body in zip(stored, bodies(db, stored), strict=True)]


def backlog(db: sa.Connection) -> tuple[int, float | None]:
    """How many events are unsent, and the time of the oldest."""
    count, oldest = db.execute(
        sa.select(sa.func.count(), sa.func.min(events.c.time + 0)).where(sa.text(tables.UNSENT))
    ).one()
    return count, oldest
