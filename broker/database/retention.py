"""Removing old details. A job's id, digest and final state stay for good, so that a repeat never runs."""

from collections.abc import Sequence

import sqlalchemy as sa

from broker.database import budgets, costs, leases, sql, tables
from broker.database import jobs as job_rows
from broker.database.tables import (
    controls,
    events,
    jobs,
    labels,
    outputs,
    request_keys,
    specs,
    tasks,
    workers,
)
from broker.jobs import closing
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase

BATCH = 500


def trim(db: sa.Connection, before: float) -> bool:
    """Remove a batch of details from before that time. Returns whether there may be more."""
    query = job_rows.ROWS.where(
        sa.text(tables.UNTRIMMED), jobs.c.ended < before, sa.text(f"NOT ({tables.OPEN})")
    )
    # A job with unsent events is left until they have been sent, so that they can be deleted along with its
    # other details.
    owed = sa.exists().where(events.c.job == jobs.c.id, events.c.sent.is_(None))
    old = job_rows.select(db, query.where(~owed).limit(BATCH))
    if old:
        budgets.keep_costs(db, [job.pk for job in old])
        costs.remove(db, [job.pk for job in old])
        for table in (specs, outputs, labels, tables.dependencies, tasks, events):
            db.execute(sa.delete(table).where(table.c.job.in_([job.pk for job in old])))
        rows = [
            {
                "pk": job.pk,
                "data": job_rows.encode(closing.without_details(job)),
                "name": None,
                "trimmed": before,
            }
            for job in old
        ]
        db.execute(sa.update(jobs).where(jobs.c.id == sa.bindparam("pk")), rows)
    # Changes of state go with their job, so that an unfinished job's history is whole.
    loose = sa.select(events.c.id).where(events.c.time < before, events.c.job.is_(None), events.c.sent)
    removed = db.execute(sa.delete(events).where(events.c.id.in_(loose.limit(BATCH * 10)))).rowcount
    db.execute(sa.delete(request_keys).where(request_keys.c.time < before))
    return len(old) == BATCH or removed == BATCH * 10


def drop_strays(db: sa.Connection, now: float, arrival_window: float) -> None:
    """Remove cancels whose job never came, and what dead workers left."""
    arrived = sa.exists().where(jobs.c.tenant == controls.c.tenant, jobs.c.job_id == controls.c.job_id)
    db.execute(sa.delete(controls).where(controls.c.time < now - arrival_window, ~arrived))
    db.execute(sa.delete(workers).where(workers.c.expires < sql.now(db) - 600))


def to_sweep(db: sa.Connection, site: str, before: float) -> list[JobRecord]:
    """A batch of long-finished jobs whose folder may still be in the site's spool."""
    query = job_rows.ROWS.where(sa.text(tables.DONE), jobs.c.site == site, jobs.c.ended < before)
    return job_rows.select(db, query.limit(BATCH))


def mark_swept(db: sa.Connection, lease: leases.Lease, pks: Sequence[int]) -> None:
    leases.fence(db, lease)
    db.execute(sa.update(jobs).where(jobs.c.id.in_(pks)).values(phase=Phase.SWEPT.value))


def swept_among(db: sa.Connection, tenant: str, job_ids: Sequence[str]) -> dict[str, float]:
    """When those of these jobs ended that are past retention and have left the spool, by their ids."""
    query = sa.select(jobs.c.job_id, jobs.c.ended).where(
        jobs.c.tenant == tenant, jobs.c.job_id.in_(job_ids), jobs.c.phase == Phase.SWEPT.value
    )
    return {row.job_id: row.ended for row in db.execute(query)}
