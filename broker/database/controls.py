"""Control requests, from being recorded until a site has applied them."""

from collections.abc import Collection, Sequence

import msgspec
import sqlalchemy as sa

from broker.database import sql
from broker.database.tables import RESTORED, controls, jobs, request_keys
from broker.messages.job import Job
from broker.messages.requests import Cancel, Control

_DECODER = msgspec.msgpack.Decoder(Control)


class Recorded(msgspec.Struct):
    """A control request that is stored and has yet to be applied. `job` is its job's primary key."""

    id: int
    job: int
    request: Control
    traceparent: str | None = None
    spec: Job | None = None  # The job's submitted request, where applying this one needs it.
    repeat: bool = False  # It was passed to the scheduler before, and no answer came.
    # How often the scheduler has failed it while answering polls, and when it first did.
    failures: int = 0
    failing_since: float | None = None


def add(db: sa.Connection, now: float, requests: Sequence[tuple[str, str, Control, str | None]]) -> None:
    """Record requests, each with its tenant, job_id and traceparent, in this order."""
    for some in sql.chunks(requests):
        rows = [
            {
                "tenant": tenant,
                "job_id": job_id,
                "time": now,
                "traceparent": traceparent,
                "data": msgspec.msgpack.encode(request),
            }
            for tenant, job_id, request, traceparent in some
        ]
        db.execute(sa.insert(controls), rows)


# The subquery makes the database walk the few controls, rather than the site's many jobs.
_THEIRS = (
    sa.select(jobs.c.id)
    .where(jobs.c.tenant == controls.c.tenant, jobs.c.job_id == controls.c.job_id)
    .where(jobs.c.site.concat("") == sa.bindparam("site"), sa.text(f"NOT ({RESTORED})"))
    .scalar_subquery()
)
_PENDING = (
    sa.select(controls.c.id, _THEIRS, controls.c.data, controls.c.traceparent)
    .where(_THEIRS.is_not(None))
    .order_by(controls.c.id)
)


def pending(db: sa.Connection, site: str, known: Collection[int], limit: int | None = None) -> list[Recorded]:
    """The requests for the site's jobs in the order recorded, except those with the ids in `known`."""
    found = db.execute(_PENDING if limit is None else _PENDING.limit(len(known) + limit), {"site": site})
    return [
        Recorded(id, job, _DECODER.decode(data), trace) for id, job, data, trace in found if id not in known
    ]


def later(db: sa.Connection, pks: Sequence[int], after: int) -> list[Recorded]:
    """The requests for these jobs that were recorded after the one with the id `after`, in order."""
    found = []
    for some in sql.chunks(pks):
        keys = sa.select(jobs.c.id, jobs.c.tenant, jobs.c.job_id).where(jobs.c.id.in_(some))
        pk_of = {(tenant, job_id): pk for pk, tenant, job_id in db.execute(keys)}
        theirs = controls.c.job_id.in_([job_id for _, job_id in pk_of])
        for row in db.execute(
            sa.select(controls).where(controls.c.id > after, theirs).order_by(controls.c.id)
        ):
            if pk := pk_of.get((row.tenant, row.job_id)):
                found.append(Recorded(row.id, pk, _DECODER.decode(row.data), row.traceparent))
    return found


def cancelled(db: sa.Connection, pks: Sequence[int]) -> set[int]:
    """Which of these jobs have a pending cancel of the whole job, without `if_seq`."""
    same = (jobs.c.tenant == controls.c.tenant) & (jobs.c.job_id == controls.c.job_id)
    rows = db.execute(sa.select(jobs.c.id, controls.c.data).join(controls, same).where(jobs.c.id.in_(pks)))
    requests = ((pk, _DECODER.decode(data)) for pk, data in rows)
    return {pk for pk, one in requests if isinstance(one, Cancel) and not one.indexes and not one.if_seq}


def record_keys(db: sa.Connection, now: float, keys: Collection[tuple[str, str]]) -> set[tuple[str, str]]:
    """Store the keys by which repeated requests are recognised, and return those that are new.

    Each is a pair of a tenant and a key.
    """
    if not keys:
        return set()
    insert = (
        sql.insert(db, request_keys)
        .on_conflict_do_nothing()
        .returning(request_keys.c.tenant, request_keys.c.key)
    )
    rows = [{"tenant": tenant, "key": key, "time": now} for tenant, key in sorted(keys)]
    return {(tenant, key) for tenant, key in db.execute(insert, rows)}


def forget(db: sa.Connection, keys: Collection[tuple[str, str]]) -> None:
    if keys:
        same = (request_keys.c.tenant == sa.bindparam("t")) & (request_keys.c.key == sa.bindparam("k"))
        db.execute(
            sa.delete(request_keys).where(same), [{"t": tenant, "k": key} for tenant, key in sorted(keys)]
        )


def keep_reply(db: sa.Connection, tenant: str, key: str, reply: bytes) -> None:
    db.execute(
        sa.update(request_keys).where(request_keys.c.tenant == tenant, request_keys.c.key == key),
        {"reply": reply},
    )


def kept_reply(db: sa.Connection, tenant: str, key: str) -> bytes | None:
    query = sa.select(request_keys.c.reply).where(request_keys.c.tenant == tenant, request_keys.c.key == key)
    return db.execute(query).scalar()
