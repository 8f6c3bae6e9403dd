"""The audit trail: who sent which control request, and how it was answered."""

from collections.abc import Collection, Sequence

import msgspec
import sqlalchemy as sa

from broker.config import ALL_TENANTS
from broker.database import reports
from broker.database.jobs import Key
from broker.database.tables import audit, audit_jobs
from broker.messages.operations import AuditEntry
from broker.messages.requests import ReadAudit

# An entry may be about a thousand jobs, so few are removed at a time.
_TRIMMED_AT_ONCE = 100


def add(db: sa.Connection, entries: Sequence[tuple[AuditEntry, Collection[Key]]]) -> None:
    """Store each entry, with the jobs that it is about."""
    if not entries:
        return
    rows = [
        {
            "time": entry.time.timestamp(),
            "tenant": entry.tenant,
            "sender": entry.user,
            "type": entry.request["type"],
            "data": msgspec.json.encode(entry),
        }
        for entry, _ in entries
    ]
    ids = db.execute(sa.insert(audit).returning(audit.c.id, sort_by_parameter_order=True), rows).scalars()
    if links := [
        {"entry": number, "tenant": tenant, "job_id": job_id}
        for number, (_, jobs) in zip(ids, entries, strict=True)
        for tenant, job_id in jobs
    ]:
        db.execute(sa.insert(audit_jobs), links)


def page(
    db: sa.Connection, tenant: str | None, request: ReadAudit, before: int | None, limit: int
) -> list[tuple[int, bytes]]:
    """The id and JSON of each entry, newest first. A tenant's include those that are about all tenants."""
    query = sa.select(audit.c.id, audit.c.data).order_by(audit.c.id.desc()).limit(limit)
    if request.job_id:
        linked = sa.select(audit_jobs.c.entry).where(audit_jobs.c.job_id == request.job_id)
        query = query.where(audit.c.id.in_(linked.where(audit_jobs.c.tenant == tenant) if tenant else linked))
    elif tenant:
        query = query.where(audit.c.tenant.in_([tenant, ALL_TENANTS]))
    if request.user:
        query = query.where(audit.c.sender == request.user)
    if request.request:
        query = query.where(audit.c.type == request.request)
    if request.since:
        query = query.where(audit.c.time >= reports.seconds(request.since))
    if request.until:
        query = query.where(audit.c.time < reports.seconds(request.until))
    if before is not None:
        query = query.where(audit.c.id < before)
    return [(number, data) for number, data in db.execute(query)]


def trim(db: sa.Connection, before: float) -> bool:
    """Remove a batch of entries from before that time. Returns whether there may be more."""
    old = sa.select(audit.c.id).where(audit.c.time < before).limit(_TRIMMED_AT_ONCE)
    if ids := db.execute(old).scalars().all():
        db.execute(sa.delete(audit_jobs).where(audit_jobs.c.entry.in_(ids)))
        db.execute(sa.delete(audit).where(audit.c.id.in_(ids)))
    return len(ids) == _TRIMMED_AT_ONCE
