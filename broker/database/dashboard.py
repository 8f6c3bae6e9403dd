"""What only the dashboard asks. No statement here reads the rows of all jobs."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import msgspec
import sqlalchemy as sa

from broker.database import jobs as job_rows
from broker.database import tables
from broker.database.tables import events, jobs, labels, tasks
from broker.jobs.model import JobRecord
from broker.jobs.transitions import PENDING_STATES
from broker.messages.states import UNFINISHED_STATES, State

# No index can find text in the middle of a name, so that is looked for only in a tenant's newest jobs.
SEARCHED_IN_FULL = 10_000
_TASKS_AT_ONCE = 5000


def activity(
    db: sa.Connection, tenants: Sequence[str], start: int, interval: int, count: int
) -> dict[str, list[int]]:
    """How many jobs were `accepted` in each interval, and how many ended in each final state.

    Each figure is the length of one range of an index, which is much quicker than grouping the jobs.
    """
    first = sa.select(sa.cast(sa.literal(start), sa.Double).label("low")).cte("intervals", recursive=True)
    later = sa.select(first.c.low + interval).where(first.c.low < start + interval * (count - 1))
    low = first.union_all(later).c.low

    def counted(time: sa.Column[Any], *conditions: sa.ColumnElement[bool]) -> sa.ScalarSelect[int]:
        within = (jobs.c.tenant.in_(tenants), time >= low, time < low + interval)
        return sa.select(sa.func.count()).select_from(jobs).where(*within, *conditions).scalar_subquery()

    figures = {"accepted": counted(jobs.c.accepted)} | {
        state.value: counted(jobs.c.ended, jobs.c.state == state.value, jobs.c.ended.is_not(None))
        for state in State
        if state.final
    }
    rows = db.execute(sa.select(low, *figures.values()).order_by(low)).all()
    return {name: [row[column] for row in rows] for column, name in enumerate(figures, 1)}


def unfinished_counts(db: sa.Connection, tenants: Sequence[str]) -> dict[str, int]:
    query = sa.select(jobs.c.state, sa.func.count()).where(
        jobs.c.tenant.in_(tenants), jobs.c.state.in_(UNFINISHED_STATES)
    )
    return dict(db.execute(query.group_by(jobs.c.state)).all())


def search(db: sa.Connection, tenant: str, text: str, limit: int) -> list[tuple[bool, float, str]]:
    """For each job that matches: whether it does so exactly, when it was accepted, and its id."""
    own = sa.select(jobs.c.accepted, jobs.c.job_id).where(jobs.c.tenant == tenant)
    exact = (
        own.where(jobs.c.job_id == text),
        own.where(jobs.c.name == text).order_by(jobs.c.accepted.desc()),
        own.where(jobs.c.native_number == job_rows.native_number(text)),
    )
    found = [(True, at, job_id) for query in exact for at, job_id in db.execute(query.limit(limit))]
    for column in (jobs.c.job_id, jobs.c.name):
        # PostgreSQL can use its index for this, but not for LIKE, unless the database's collation is "C".
        following = own.add_columns(column).where(column >= text).order_by(column).limit(limit)
        found += [
            (False, at, job_id) for at, job_id, value in db.execute(following) if value.startswith(text)
        ]
    newest = own.add_columns(jobs.c.id, jobs.c.name).order_by(jobs.c.accepted.desc())
    recent = newest.limit(SEARCHED_IN_FULL).subquery()

    def has(column: sa.ColumnElement[str]) -> sa.ColumnElement[bool]:
        return column.icontains(text, autoescape=True)

    # As a count, this is looked up by each job's key. As EXISTS, PostgreSQL may read all labels instead.
    labelled = sa.select(sa.func.count()).where(labels.c.job == recent.c.id, has(labels.c.value))
    inside = sa.select(recent.c.accepted, recent.c.job_id).where(
        has(recent.c.job_id) | has(recent.c.name) | (labelled.scalar_subquery() > 0)
    )
    return found + [(False, at, job_id) for at, job_id in db.execute(inside.limit(limit))]


def stuck_jobs(db: sa.Connection, tenants: Sequence[str], limit: int) -> list[JobRecord]:
    """The queued or held jobs that were last announced as stuck, and still are."""
    announced = sa.select(events.c.tenant, events.c.subject).where(sa.text(tables.STUCK)).subquery()
    state = sa.select(jobs.c.state).where(
        jobs.c.tenant == announced.c.tenant, jobs.c.job_id == announced.c.subject
    )
    query = sa.select(announced).where(
        # Adding "" keeps the database to the small index of such events, and out of the tenant's history.
        announced.c.tenant.concat("").in_(tenants),
        state.scalar_subquery().in_(PENDING_STATES),
    )
    found = job_rows.find(db, {(tenant, job_id) for tenant, job_id in db.execute(query.limit(limit))})
    return sorted((job for job in found.values() if job.stuck), key=lambda job: job.accepted_at)


def timeline(db: sa.Connection, pk: int, index: int | None, limit: int) -> list[bytes]:
    query = sa.select(events.c.body).where(events.c.job == pk, events.c.task == index)
    # Adding 0 keeps PostgreSQL from walking back through all jobs' events in the order of their ids.
    return list(db.execute(query.order_by((events.c.id + 0).desc()).limit(limit)).scalars())[::-1]


class _TaskState(msgspec.Struct):
    """Decoding only this field of a task is several times quicker than decoding all of it."""

    state: State


_TASK_STATE = msgspec.msgpack.Decoder(_TaskState)


def task_states(
    db: sa.Connection, pk: int, start: int, state: State | None, limit: int
) -> list[tuple[int, State]]:
    def each(start: int) -> Iterator[tuple[int, State]]:
        query = sa.select(tasks.c.number, tasks.c.data).where(tasks.c.job == pk).order_by(tasks.c.number)
        query = query.limit(_TASKS_AT_ONCE if state else limit)
        while rows := db.execute(query.where(tasks.c.number >= start)).all():
            yield from ((index, _TASK_STATE.decode(data).state) for index, data in rows)
            start = rows[-1][0] + 1

    return list(islice((task for task in each(start) if state in (None, task[1])), limit))
