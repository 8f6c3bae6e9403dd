"""How the planner learns that a parent has ended.

The `endings` table only saves the planner from polling every parent. Losing a row is harmless when the lease
changes hands, because a new planner reads the parents' states from `jobs`.
"""

from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sa

from broker.database import leases, sql
from broker.database.jobs import Key
from broker.database.tables import endings, jobs
from broker.messages.states import State

PAGE = 5000


def any_waiting(db: sa.Connection) -> bool:
    return db.execute(sa.select(endings.c.job).limit(1)).first() is not None


def take(db: sa.Connection, lease: leases.Lease) -> dict[Key, State]:
    """Remove a page of endings, and return it."""
    leases.fence(db, lease)
    some = sa.delete(endings).where(endings.c.job.in_(sa.select(endings.c.job).limit(PAGE)))
    rows = db.execute(some.returning(endings.c.tenant, endings.c.job_id, endings.c.state))
    return {(tenant, job_id): State(state) for tenant, job_id, state in rows}


_STATES = sa.select(jobs.c.job_id, jobs.c.state).where(
    jobs.c.tenant == sa.bindparam("tenant"), jobs.c.job_id.in_(sa.bindparam("ids", expanding=True))
)


def states(db: sa.Connection, keys: Collection[Key]) -> dict[Key, State]:
    """The state of each of these jobs that exists. Retention never removes it."""
    by_tenant = defaultdict(list)
    for tenant, job_id in keys:
        by_tenant[tenant].append(job_id)
    return {
        (tenant, job_id): State(state)
        for tenant, wanted in by_tenant.items()
        for ids in sql.chunks(wanted)
        for job_id, state in db.execute(_STATES, {"tenant": tenant, "ids": ids})
    }
