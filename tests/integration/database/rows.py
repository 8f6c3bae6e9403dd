"""Filling a database through the broker's own functions."""

import secrets

import sqlalchemy as sa

from broker.database import commits, jobs, leases, outbox, tables
from broker.jobs import endings
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import Allocation, Attempt, JobRecord, Outcome
from broker.jobs.phases import Phase
from broker.jobs.table import JobTable
from broker.messages.job import Job
from broker.messages.states import State

SPEC = Job(script="true")


def job(job_id, at=1000.0, usage=None, record=None, **fields):
    defaults = {
        "tenant": "a",
        "state": State.ACCEPTED,
        "phase": Phase.NEW,
        "site": "alpha",
        "cluster": "alpha",
    }
    uid = secrets.token_hex(8)
    if usage:
        defaults["attempts"] = (Attempt(allocation=uid, usage=usage),)
        defaults["allocations"] = (Allocation(uid=uid, phase=Phase.DONE, record=record),)
    return JobRecord(uid=uid, job_id=job_id, accepted_at=at, time=at, **defaults | fields)


def add(db, new, announced=True):
    """Returns those that were added."""
    life = Lifecycle(lambda: 0)
    for one in new if announced else ():
        life.accept(one)
    added = jobs.add(db, [jobs.Arrival(one, SPEC, f"digest of {one.job_id}") for one in new])
    outbox.add(db, outbox.rows(pair for pair in life.changes.events if pair[0].pk))
    return added


def lease(db, worker="w"):
    return leases.renew(db, worker, [["alpha"]], 60).held[0]


def end(db, ended, at):
    """Reject the jobs at that time. Those with a `usage` are accounted for."""
    table = JobTable(lambda: at)
    for one in ended:
        table.add(one)
        endings.end(table, one, one, Outcome(State.REJECTED, message="no"))
    table.changes.measured = [one for one in ended if one.attempts]
    commits.write(db, lease(db), commits.Commit(table.changes))


def send_all(db):
    unsent = [event for tenant in outbox.tenants_waiting(db) for event in outbox.unsent(db, tenant, 10**6)]
    outbox.settle(db, [event.id for event in unsent], [], 0)


def dump(db):
    return {
        table.name: [tuple(row) for row in db.execute(sa.select(table).order_by(*table.primary_key))]
        for table in tables.metadata.sorted_tables
    }
