"""Jobs, their requests and their tasks."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from broker.database import dependencies, sql, tables, wakeups
from broker.database.tables import jobs, labels, specs, tasks
from broker.jobs.model import JobRecord, Task
from broker.messages.job import After, Job

Key = tuple[str, str]  # A tenant and a job's id.

encode = msgspec.msgpack.Encoder().encode
_JOB = msgspec.msgpack.Decoder(JobRecord)
_TASK = msgspec.msgpack.Decoder(Task)
_SPEC = msgspec.msgpack.Decoder(Job)


def decode(pk: int, data: bytes) -> JobRecord:
    job = _JOB.decode(data)
    job.pk = pk
    # A lease holder may have a million jobs, which should share these few strings.
    job.tenant, job.site = sys.intern(job.tenant), sys.intern(job.site)
    job.cluster = job.cluster and sys.intern(job.cluster)
    return job


def select(db: sa.Connection, query: sa.Select[*tuple[Any, ...]], **values: object) -> list[JobRecord]:
    return [decode(pk, data) for pk, data in db.execute(query, values)]


ROWS = sa.select(jobs.c.id, jobs.c.data)


def native_number(native_id: str | None) -> str | None:
    return native_id and native_id.partition(".")[0].removesuffix("[]")


def columns(job: JobRecord) -> dict[str, Any]:
    """The columns that change during a job's life."""
    return {
        "state": job.state.value,
        "phase": job.phase.value,
        "site": job.site,
        "cluster": job.cluster,
        "admitted": job.admitted,
        "native_number": native_number(job.shown_id(job)),
        "slots": job.slots,
        "ended": job.time if job.state.final else None,
        "data": encode(job),
    }


class Arrival(msgspec.Struct):
    job: JobRecord
    spec: Job
    digest: str


_INSERT_NEW = {
    name: insert(jobs).on_conflict_do_nothing().returning(jobs.c.id, jobs.c.tenant, jobs.c.job_id)
    for name, insert in (("postgresql", postgresql.insert), ("sqlite", sqlite.insert))
}
_INSERT_SPEC, _INSERT_LABEL = sa.insert(specs), sa.insert(labels)


def add(db: sa.Connection, arrivals: Sequence[Arrival]) -> list[JobRecord]:
    """Insert those whose key is free, set their `pk`, and return them. Keys must differ."""
    if not arrivals:
        return []
    by_key = {(new.job.tenant, new.job.job_id): new for new in arrivals}
    # Every worker inserts in the same order, so that no two deadlock.
    rows = [
        {"tenant": tenant, "job_id": job_id, "digest": new.digest, "accepted": new.job.accepted_at}
        | {"name": new.job.name or None}
        | columns(new.job)
        for (tenant, job_id), new in sorted(by_key.items())
    ]
    for pk, tenant, job_id in sql.insert_returning(db, _INSERT_NEW[db.dialect.name], rows):
        by_key[tenant, job_id].job.pk = pk
    added = [new for new in arrivals if new.job.pk]
    if added:
        sql.execute_many(db, _INSERT_SPEC, [{"job": new.job.pk, "data": encode(new.spec)} for new in added])
        dependencies.add(db, ((new.job, new.spec) for new in added))
        sql.wake(db, *(wakeups.site(new.job.site) for new in added))
    label_rows = [
        {"job": job.pk, "key": key, "value": value, "tenant": job.tenant, "accepted": job.accepted_at}
        for job in (new.job for new in added)
        for key, value in job.labels.items()
    ]
    sql.execute_many(db, _INSERT_LABEL, label_rows)
    return [new.job for new in added]


def update(db: sa.Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Each row has a job's `pk` and its `columns`."""
    sql.update_by_id(db, jobs, rows)


def digests(db: sa.Connection, pks: Sequence[int]) -> dict[int, str]:
    return dict(db.execute(sa.select(jobs.c.id, jobs.c.digest).where(jobs.c.id.in_(pks))).all())


_BY_KEY = sa.select(jobs.c.id, jobs.c.data, jobs.c.digest).where(
    jobs.c.tenant == sa.bindparam("tenant"), jobs.c.job_id.in_(sa.bindparam("ids", expanding=True))
)


def find_with_digests(db: sa.Connection, keys: Collection[Key]) -> dict[Key, tuple[JobRecord, str]]:
    found = {}
    for tenant in {tenant for tenant, _ in keys}:
        for ids in sql.chunks([job_id for owner, job_id in keys if owner == tenant]):
            for pk, data, digest in db.execute(_BY_KEY, {"tenant": tenant, "ids": ids}):
                job = decode(pk, data)
                found[tenant, job.job_id] = job, digest
    return found


def find(db: sa.Connection, keys: Collection[Key]) -> dict[Key, JobRecord]:
    return {key: job for key, (job, _) in find_with_digests(db, keys).items()}


_OF_SITE = ROWS.where(jobs.c.site == sa.bindparam("site"), jobs.c.id > sa.bindparam("after"))
_OPEN = (
    _OF_SITE.add_columns(jobs.c.admitted)
    .where(sa.text(tables.OPEN), sa.text(f"NOT ({tables.RESTORED})"))
    .order_by(jobs.c.id)
    .limit(sa.bindparam("limit"))
)
_NEW = _OF_SITE.where(sa.text(tables.NEW)).order_by(jobs.c.id).limit(sa.bindparam("limit"))


def open_at(
    db: sa.Connection, site: str, after: int, limit: int, *, with_new: bool = True
) -> list[JobRecord]:
    """A page of the jobs that the site still has work on."""
    found, query = [], _OPEN if with_new else _OPEN.where(sa.text(f"NOT ({tables.NEW})"))
    for pk, data, admitted in db.execute(query, {"site": site, "after": after, "limit": limit}):
        found.append(job := decode(pk, data))
        job.share_equal_parts()
        job.admitted = admitted  # `admit` writes only the column, and its caller may have died just then.
    return found


_NEW_OF_TENANT = _NEW.where(jobs.c.tenant == sa.bindparam("tenant"))
_NEXT_TENANT = (
    sa.select(jobs.c.tenant)
    .where(jobs.c.site == sa.bindparam("site"), sa.text(tables.NEW), jobs.c.tenant > sa.bindparam("tenant"))
    .order_by(jobs.c.tenant)
    .limit(1)
)


def new_at(
    db: sa.Connection, site: str, limit: int, but: Collection[str] = (), *, shared: bool = False
) -> tuple[list[JobRecord], bool]:
    """A page of the jobs that the site has not seen, and whether there may be more.

    The tenants in `but` are left out. With `shared`, each of the others gets an equal part of the page.
    """
    if not but and not shared:
        found = select(db, _NEW, site=site, after=0, limit=limit)
        return found, len(found) == limit
    # Stepping from one tenant to the next in the index avoids reading past each job that is left out.
    tenant, wanted = "", []
    while tenant := db.execute(_NEXT_TENANT, {"site": site, "tenant": tenant}).scalar() or "":
        if tenant not in but:
            wanted.append(tenant)
    share = math.ceil(limit / max(1, len(wanted)))
    parts = [select(db, _NEW_OF_TENANT, site=site, tenant=name, after=0, limit=share) for name in wanted]
    return [job for part in parts for job in part], share in map(len, parts)


_SPECS = sa.select(specs).where(specs.c.job.in_(sa.bindparam("pks", expanding=True)))


def requests(db: sa.Connection, pks: Sequence[int]) -> dict[int, Job]:
    """What each job asked for, before any update. Retention removes those of long-finished jobs."""
    return {pk: _SPEC.decode(data) for pk, data in _stored_requests(db, pks)}


def _stored_requests(db: sa.Connection, pks: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    return ((pk, data) for some in sql.chunks(pks) for pk, data in db.execute(_SPECS, {"pks": some}))


class _OnlyAfter(msgspec.Struct):
    after: msgspec.Raw = msgspec.Raw(encode([]))


_ONLY_AFTER = msgspec.msgpack.Decoder(_OnlyAfter)
# The jobs of one stage of a pipeline come together and have the same long `after`, which is decoded once.
_decode_after = lru_cache(4)(msgspec.msgpack.Decoder(tuple[After, ...]).decode)


def parents(db: sa.Connection, pks: Sequence[int]) -> dict[int, tuple[After, ...]]:
    """The `after` of each job's request."""
    return {
        pk: _decode_after(bytes(_ONLY_AFTER.decode(data).after)) for pk, data in _stored_requests(db, pks)
    }


def by_pk(db: sa.Connection, pks: Sequence[int]) -> list[JobRecord]:
    return [job for some in sql.chunks(pks) for job in select(db, ROWS.where(jobs.c.id.in_(some)))]


def tasks_of(db: sa.Connection, pk: int) -> dict[int, Task]:
    query = sa.select(tasks.c.number, tasks.c.data).where(tasks.c.job == pk).order_by(tasks.c.number)
    return {number: _TASK.decode(data) for number, data in db.execute(query)}


def task(db: sa.Connection, pk: int, index: int) -> Task | None:
    data = db.execute(sa.select(tasks.c.data).where(tasks.c.job == pk, tasks.c.number == index)).scalar()
    return None if data is None else _TASK.decode(data)


def _room(db: sa.Connection, tenant: str, limit: int, without: Sequence[int]) -> int:
    """What the tenant's other jobs leave of its limit. No other site takes any until the transaction ends."""
    sql.lock(db, f"admit {tenant}")
    others = sa.select(sa.func.sum(jobs.c.slots)).where(
        sa.text(tables.ADMITTED), jobs.c.tenant == tenant, jobs.c.id.not_in(without)
    )
    return max(0, limit - (db.execute(others).scalar() or 0))


def widen(db: sa.Connection, tenant: str, limit: int, pk: int, held: int, wanted: int) -> int:
    """Give an admitted array up to `wanted` slots in all, and return how many it now has."""
    slots = max(held, min(wanted, _room(db, tenant, limit, [pk])))
    db.execute(sa.update(jobs).where(jobs.c.id == pk).values(slots=slots))
    return slots


def admit(db: sa.Connection, tenant: str, limit: int, wanted: Sequence[int]) -> Sequence[int]:
    """Mark jobs of `wanted` as admitted, up to the tenant's limit over all sites, and return them."""
    chosen = wanted[: _room(db, tenant, limit, wanted)]
    if chosen:
        db.execute(sa.update(jobs).where(jobs.c.id.in_(chosen)).values(admitted=True))
    return chosen
