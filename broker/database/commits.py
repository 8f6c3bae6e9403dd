"""Writing a lease holder's changes and their events as one transaction."""

from typing import Any

import msgspec
import sqlalchemy as sa

from broker.database import costs, jobs, leases, outbox, sql, tables, wakeups
from broker.jobs import usage, views
from broker.jobs.lifecycle import ChangeSet
from broker.jobs.model import JobRecord, Phase


class Commit:
    """A journal as rows. It is made in one go, so later changes to the jobs cannot slip into it."""

    def __init__(self, journal: ChangeSet) -> None:
        self.jobs = [{"pk": pk, **jobs.columns(job)} for pk, job in journal.jobs.items()]
        self.tasks = [
            {"job": pk, "number": index, "data": jobs.encode(task)}
            for (pk, index), task in journal.tasks.items()
        ]
        self.events = outbox.rows(journal.events)
        for position, traceparent in journal.causes.items():
            self.events[position]["traceparent"] = traceparent
        self.endings = [
            {"job": job.pk, "tenant": job.tenant, "job_id": job.job_id, "state": job.state.value}
            for job in journal.ended
        ]
        self.costs = [_cost(job) for job in journal.measured]
        self.controls_done = journal.controls_done
        self.handed_to = {job.site for job in journal.jobs.values() if job.phase is Phase.NEW}


def _cost(job: JobRecord) -> dict[str, Any]:
    assert job.usage
    return {
        "job": job.pk,
        "tenant": job.tenant,
        "cluster": job.cluster,
        "account": job.record and job.record.account,
        "day": views.moment(job.time).date().isoformat(),
        "ended": job.time,
        **msgspec.structs.asdict(usage.cost(job.usage, job.record.node_count if job.record else None)),
    }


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
