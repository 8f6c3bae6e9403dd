"""Counting the jobs that pass a filter, and walking through them in the order of their acceptance."""

from collections.abc import Collection

import sqlalchemy as sa

from broker.database import jobs as job_rows
from broker.database import reports, tables
from broker.database.reports import Position
from broker.database.reruns import not_rerun
from broker.database.tables import jobs
from broker.jobs.model import JobRecord
from broker.jobs.transitions import UNSENT_STATES
from broker.messages.requests import Action, Filter
from broker.messages.states import UNFINISHED_STATES, State

# A job that is held before it is sent keeps its state, so a release applies to those states too.
APPLIES_TO: dict[Action, Collection[State]] = {
    "cancel": UNFINISHED_STATES,
    "hold": {*UNSENT_STATES, State.QUEUED},
    "release": {*UNSENT_STATES, State.HELD},
    "rerun": {State.FAILED, State.CANCELLED, State.REJECTED},
}


def _conditions(tenant: str, wanted: Filter, action: Action | None) -> list[sa.ColumnElement[bool]]:
    conditions = [jobs.c.tenant == tenant, *reports.has_labels(jobs.c.id, wanted.labels)]
    states = set(wanted.states or State).intersection(APPLIES_TO[action] if action else State)
    if wanted.job_ids is not None:
        # Adding "" keeps the database to the index of ids, and out of that of states.
        conditions += [jobs.c.job_id.in_(wanted.job_ids), jobs.c.state.concat("").in_(sorted(states))]
    elif action or wanted.states:
        conditions.append(jobs.c.state.in_(sorted(states)))
    if action == "rerun":
        conditions += [jobs.c.trimmed.is_(None), not_rerun(tenant)]
    if wanted.cluster:
        conditions.append(jobs.c.cluster == wanted.cluster)
    if wanted.name is not None:
        conditions.append(sa.func.coalesce(jobs.c.name, jobs.c.job_id) == wanted.name)
    for column, since, until in (
        (jobs.c.accepted, wanted.since, wanted.until),
        (jobs.c.ended, wanted.ended_since, wanted.ended_until),
    ):
        conditions += [column >= reports.seconds(since)] if since else []
        conditions += [column < reports.seconds(until)] if until else []
    return conditions


def _with_native_id(db: sa.Connection, tenant: str, wanted: Filter) -> list[sa.ColumnElement[bool]]:
    """The column has only the number, so the few jobs that have it are read to compare the whole id."""
    if not wanted.native_id:
        return []
    number = job_rows.native_number(wanted.native_id)
    found = job_rows.select(db, job_rows.ROWS.where(jobs.c.tenant == tenant, jobs.c.native_number == number))
    return [jobs.c.id.in_([job.pk for job in found if wanted.native_id in (job.shown_id(job), number)])]


def count(db: sa.Connection, tenant: str, wanted: Filter, action: Action | None) -> dict[str, int]:
    """How many of the jobs are in each state."""
    query = sa.select(jobs.c.state, sa.func.count()).group_by(jobs.c.state)
    query = query.where(*_conditions(tenant, wanted, action), *_with_native_id(db, tenant, wanted))
    return dict(db.execute(query).all())


def page(
    db: sa.Connection,
    tenant: str,
    wanted: Filter,
    action: Action,
    after: Position | None,
    limit: int,
    *,
    oldest_first: bool,
) -> list[JobRecord]:
    query = job_rows.ROWS.where(*_conditions(tenant, wanted, action), *_with_native_id(db, tenant, wanted))
    if after:
        position = sa.tuple_(jobs.c.accepted, jobs.c.id)
        bound = sa.tuple_(sa.literal(after[0]), sa.literal(after[1], tables.Id))
        query = query.where(position > bound if oldest_first else position < bound)
    order = (column if oldest_first else column.desc() for column in (jobs.c.accepted, jobs.c.id))
    return job_rows.select(db, query.order_by(*order).limit(limit))
