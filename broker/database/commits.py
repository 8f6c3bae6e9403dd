"""Writing a lease holder's changes and their events as one transaction."""

from typing import Any

import msgspec
import sqlalchemy as sa

from broker.database import costs, jobs, leases, outbox, sql, tables, wakeups
from broker.jobs import usage, views
from broker.jobs.changes import ChangeSet
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase


class Commit:
    """A change set as rows. It is made in one go, so later changes to the jobs cannot slip into it."""

    def __init__(self, changes: ChangeSet) -> None:
        self.jobs = [{"pk": pk, **jobs.columns(job)} for pk, job in changes.jobs.items()]
        self.tasks = [
            {"job": pk, "number": index, "data": jobs.encode(task)}
            for (pk, index), task in changes.tasks.items()
        ]
        self.events = outbox.rows(changes.events)
        for position, traceparent in changes.causes.items():
            self.events[position]["traceparent"] = traceparent
        self.endings = [
            {"job": job.pk, "tenant": job.tenant, "job_id": job.job_id, "state": job.state.value}
            for job in changes.ended
        ]
        self.costs = [row for job in changes.measured for row in _costs(job)]
        self.controls_done = changes.controls_done
        self.handed_to = {job.site for job in changes.jobs.values() if job.phase is Phase.NEW}


def _costs(job: JobRecord) -> list[dict[str, Any]]:
    return [
        {
            "job": job.pk,
            "part": part,
            "tenant": job.tenant,
            "cluster": cluster,
            "account": account,
            "day": views.moment(job.time).date().isoformat(),
            "ended": job.time,
            **msgspec.structs.asdict(cost),
        }
        for part, ((cluster, account), cost) in enumerate(usage.costs_of(job).items())
    ]


def write(db: sa.Connection, lease: leases.Lease, commit: Commit) -> None:
    leases.fence(db, lease)
    jobs.update(db, commit.jobs)
    sql.upsert(db, tables.tasks, commit.tasks)
    costs.put(db, commit.costs)
    outbox.add(db, commit.events)
    if commit.endings:
        db.execute(sa.insert(tables.endings), commit.endings)
        sql.wake(db, wakeups.ENDINGS)
    for ids in sql.chunks(commit.controls_done):
        db.execute(sa.delete(tables.controls).where(tables.controls.c.id.in_(ids)))
    sql.wake(db, *map(wakeups.site, commit.handed_to))
