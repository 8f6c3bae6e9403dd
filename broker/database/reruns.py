"""Which job each rerun was made from, and the searches that a rerun needs.

This is not kept in the old job's record, because a site's lease holder may still be writing that.
"""

from collections.abc import Collection, Mapping

import sqlalchemy as sa

from broker.database import jobs as job_rows
from broker.database import reports, sql, tables
from broker.database.tables import jobs, reruns
from broker.jobs.model import PLANNER, JobRecord
from broker.messages.states import FINAL_STATES, State


def add(db: sa.Connection, tenant: str, new_ids: Mapping[str, str], key: str | None) -> None:
    rows = [
        {"tenant": tenant, "job_id": old, "rerun_as": new, "request": key} for old, new in new_ids.items()
    ]
    if rows:
        db.execute(sa.insert(reruns), rows)


def of(db: sa.Connection, tenant: str, job_ids: Collection[str]) -> dict[str, str]:
    """The id of the rerun of each of these jobs that has one."""
    query = sa.select(reruns.c.job_id, reruns.c.rerun_as).where(reruns.c.tenant == tenant)
    return {
        old: new
        for some in sql.chunks(list(job_ids))
        for old, new in db.execute(query.where(reruns.c.job_id.in_(some)))
    }


def origin(db: sa.Connection, tenant: str, job_id: str) -> str | None:
    """The id of the job that this one is a rerun of."""
    query = sa.select(reruns.c.job_id).where(reruns.c.tenant == tenant, reruns.c.rerun_as == job_id)
    return db.execute(query).scalars().first()


def chains(db: sa.Connection, tenant: str, job_ids: Collection[str]) -> dict[str, str]:
    """As `of`, and with the reruns of those reruns."""
    found: dict[str, str] = {}
    while job_ids:
        step = of(db, tenant, job_ids)
        found |= step
        job_ids = set(step.values()) - found.keys()
    return found


def made_by(db: sa.Connection, tenant: str, key: str) -> list[str]:
    query = sa.select(reruns.c.rerun_as).where(reruns.c.tenant == tenant, reruns.c.request == key)
    return list(db.execute(query).scalars())


def not_rerun(tenant: str) -> sa.ColumnElement[bool]:
    return ~sa.exists().where(reruns.c.tenant == tenant, reruns.c.job_id == jobs.c.job_id)


def not_completed(db: sa.Connection, tenant: str, labels: Mapping[str, str]) -> list[JobRecord]:
    """The finished jobs with all these labels that neither completed nor have been rerun."""
    states = [state.value for state in FINAL_STATES - {State.COMPLETED}]
    query = job_rows.ROWS.where(jobs.c.tenant == tenant, jobs.c.state.in_(states), not_rerun(tenant))
    return job_rows.select(db, query.where(*reports.has_labels(jobs.c.id, labels)))


def cancelled_since(db: sa.Connection, tenant: str, since: float) -> list[JobRecord]:
    """The jobs that were cancelled at the planner, still have their requests, and have not been rerun."""
    query = job_rows.ROWS.where(
        jobs.c.tenant == tenant, jobs.c.state == State.CANCELLED.value, sa.text(tables.ENDED)
    )
    unsent = jobs.c.site.concat("") == PLANNER  # The `concat` keeps the database to the index of ends.
    return job_rows.select(
        db, query.where(jobs.c.ended >= since, unsent, jobs.c.trimmed.is_(None), not_rerun(tenant))
    )


def waiting(db: sa.Connection, tenant: str) -> list[JobRecord]:
    """The jobs that the planner has, which may be about to be cancelled."""
    query = job_rows.ROWS.where(jobs.c.site == PLANNER, *tables.UNFINISHED)
    return job_rows.select(db, query.where(jobs.c.tenant.concat("") == tenant, not_rerun(tenant)))
