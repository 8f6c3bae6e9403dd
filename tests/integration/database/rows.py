"""Filling a store through its own functions."""

import secrets

import sqlalchemy as sa

from broker.database import commits, jobs, leases, outbox, tables
from broker.jobs.lifecycle import Lifecycle
from broker.jobs.model import JobRecord, Outcome, Phase
from broker.messages.job import Job
from broker.messages.states import State

SPEC = Job(script="true")


def job(job_id, at=1000.0, **fields):
    defaults = {
        "tenant": "a",
        "state": State.ACCEPTED,
        "phase": Phase.NEW,
        "site": "alpha",
        "cluster": "alpha",
    }
    return JobRecord(uid=secrets.token_hex(8), job_id=job_id, accepted_at=at, time=at, **defaults | fields)


def add(db, new, announced=True):
    """Returns those that were added."""
    life = Lifecycle(lambda: 0)
    for one in new if announced else ():
        life.accept(one)
    added = jobs.add(db, [jobs.Arrival(one, SPEC, f"digest of {one.job_id}") for one in new])
    outbox.add(db, outbox.rows(pair for pair in life.journal.events if pair[0].pk))
    return added


def lease(db, worker="w"):
    return leases.renew(db, worker, [["alpha"]], 60).held[0]


def end(db, ended, at):
    """Reject the jobs at that time. Those with a `usage` are accounted for."""
    life = Lifecycle(lambda: at)
    for one in ended:
        life.end(one, one, Outcome(State.REJECTED, message="no"))
    life.journal.measured = [one for one in ended if one.usage]
    commits.write(db, lease(db), commits.Commit(life.journal))


def send_all(db):
    unsent = [event for tenant in outbox.tenants_waiting(db) for event in outbox.unsent(db, tenant, 10**6)]
    outbox.settle(db, [event.id for event in unsent], [], 0)


def dump(db):
    return {
        table.name: [tuple(row) for row in db.execute(sa.select(table).order_by(*table.primary_key))]
        for table in tables.metadata.sorted_tables
    }
