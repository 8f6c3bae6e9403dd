"""Which job comes after which, so that a job's children can be found. The planner does not use this."""

from collections.abc import Collection, Iterable

import sqlalchemy as sa

from broker.database import sql
from broker.database.tables import dependencies, jobs
from broker.jobs.model import JobRecord
from broker.messages.job import Job

# Between two stages of a pipeline there may be millions of edges, which no graph could show.
MAX_PARENTS = 200
_INSERT = sa.insert(dependencies)


def add(db: sa.Connection, new: Iterable[tuple[JobRecord, Job]]) -> None:
    rows = [
        {"job": job.pk, "parent": parent, "tenant": job.tenant, "condition": on}
        for job, spec in new
        if spec.after
        for parent, on in {edge.job_id: edge.on for edge in spec.after[:MAX_PARENTS]}.items()
    ]
    sql.execute_many(db, _INSERT, rows)


_EDGES = sa.select(dependencies.c.parent, jobs.c.job_id, dependencies.c.condition).join(
    jobs, jobs.c.id == dependencies.c.job
)


def to_parents(db: sa.Connection, tenant: str, of: Collection[str], limit: int) -> list[tuple[str, str, str]]:
    """Each edge is the parent's id, the child's id, and how the parent must end."""
    query = _EDGES.where(jobs.c.tenant == tenant, jobs.c.job_id.in_(of))
    return [(parent, child, on) for parent, child, on in db.execute(query.limit(limit))]


def to_children(
    db: sa.Connection, tenant: str, of: Collection[str], limit: int
) -> list[tuple[str, str, str]]:
    query = _EDGES.where(dependencies.c.tenant == tenant, dependencies.c.parent.in_(of))
    return [(parent, child, on) for parent, child, on in db.execute(query.limit(limit))]
