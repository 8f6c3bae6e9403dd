"""Split each job into job, attempt and allocation. Add what it takes to notice a restore, to remember where
jobs live, and to list jobs by their end, name or native id. Add drains, budgets and the audit trail.

Records are read and written here as plain maps, so that later changes to the structs cannot change this step.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
import sqlalchemy as sa
from alembic import op

from broker.database import sql
from broker.database.engine import DatabaseUnavailable

revision = "0002"
down_revision = "0001"

_EMPTY_STRUCT = b"\x80"
_PAGE = 200
_COST_FIGURES = ("core_seconds", "gpu_seconds", "cpu_used", "cpu_given", "memory_used", "memory_given")

_Map = dict[str, Any]
_JOBS = sa.table(
    "jobs", sa.column("id"), sa.column("data", sa.LargeBinary), sa.column("name"), sa.column("native_number")
)
_TASKS = sa.table("tasks", sa.column("job"), sa.column("number"), sa.column("data", sa.LargeBinary))

# The fields of a job or a task that move to its attempt.
_ATTEMPT = (
    "start",
    "requeued",
    "started_at",
    "exit",
    "cancel_taken",
    "gone_since",
    "gone_polls",
    "record",
    "usage",
)
# The fields of a job that move to its allocation, with their new names.
_ALLOCATION = {
    "tries": "submissions",
    "sent_at": "sent_at",
    "doubt_until": "unconfirmed_until",
    "unclear": "unclear",
    "sent_held": "sent_held",
    "native_id": "native_id",
    "mark": "lock_holder",
    "numbering": "numbering",
    "cancel_taken": "cancel_taken",
}
# An allocation's phase, by that of its job. In any other phase it waits for its next submission.
_ALLOCATION_PHASES = {
    "sending": "sending",
    "doubt": "doubt",
    "live": "live",
    "collecting": "closing",
    "closing": "closing",
    "done": "done",
    "swept": "done",
}


def _partial_index(name: str, columns: list[str], condition: str) -> None:
    op.create_index(
        name, "jobs", columns, sqlite_where=sa.text(condition), postgresql_where=sa.text(condition)
    )


def _add_cost_parts() -> None:
    """SQLite cannot change a primary key, so the table is made anew."""
    op.execute("CREATE TABLE old_costs AS SELECT * FROM costs")
    op.drop_table("costs")
    op.create_table(
        "costs",
        sa.Column(
            "job", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True, autoincrement=False
        ),
        sa.Column("part", sa.Integer(), primary_key=True, server_default="0"),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("cluster", sa.Text()),
        sa.Column("account", sa.Text()),
        sa.Column("day", sa.Text(), nullable=False),
        sa.Column("ended", sa.Double(), nullable=False),
        *(sa.Column(name, sa.Double()) for name in _COST_FIGURES),
    )
    columns = ", ".join(("job", "tenant", "cluster", "account", "day", "ended", *_COST_FIGURES))
    op.execute(f"INSERT INTO costs ({columns}) SELECT {columns} FROM old_costs")
    op.drop_table("old_costs")
    op.create_index("costs_by_time", "costs", ["tenant", "ended"])


def _add_cost_totals() -> None:
    op.create_table(
        "cost_totals",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("hour", sa.BigInteger(), primary_key=True),
        sa.Column("day", sa.Text(), primary_key=True),
        sa.Column("cluster", sa.Text(), primary_key=True),
        sa.Column("account", sa.Text(), primary_key=True),
        sa.Column("known", sa.Integer(), primary_key=True),
        sa.Column("jobs", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Double()) for name in _COST_FIGURES),
    )
    known = " + ".join(
        f"CASE WHEN {name} IS NULL THEN 0 ELSE {1 << bit} END" for bit, name in enumerate(_COST_FIGURES)
    )
    op.execute(f"""
        INSERT INTO cost_totals
        SELECT tenant, floor(floor(ended) / 3600), day, coalesce(cluster, ''), coalesce(account, ''),
            {known}, count(*), {", ".join(f"sum({name})" for name in _COST_FIGURES)}
        FROM costs GROUP BY 1, 2, 3, 4, 5, 6
    """)


def _add_dashboard(db: sa.Connection) -> None:
    """Of the jobs that are there, only those that still wait for a parent get their dependencies copied."""
    op.create_table(
        "sessions",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("token", sa.LargeBinary(), nullable=False),
        sa.Column("expires", sa.Double(), nullable=False),
    )
    stuck = sa.text("type = 'job.stuck'")
    op.create_index("events_stuck", "events", ["subject"], sqlite_where=stuck, postgresql_where=stuck)
    dependencies = op.create_table(
        "dependencies",
        sa.Column("job", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("parent", sa.Text(), primary_key=True),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("condition", sa.Text(), nullable=False),
    )
    op.create_index("dependencies_by_parent", "dependencies", ["tenant", "parent"])
    waiting = "SELECT id, tenant FROM jobs WHERE site = '_planner' AND phase NOT IN ('done', 'swept')"
    for pk, tenant in db.execute(sa.text(waiting)).all():
        for (data,) in db.execute(sa.text("SELECT data FROM specs WHERE job = :pk"), {"pk": pk}).all():
            after = msgspec.msgpack.decode(data).get("after", [])[:200]
            parents = {edge["job_id"]: edge.get("on", "completed") for edge in after}
            rows = [
                {"job": pk, "parent": one, "tenant": tenant, "condition": on} for one, on in parents.items()
            ]
            op.bulk_insert(dependencies, rows)


def _add_operator_tables() -> None:
    key = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    op.add_column("request_keys", sa.Column("reply", sa.LargeBinary()))
    op.create_table(
        "restrictions",
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "audit",
        sa.Column("id", key, primary_key=True),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("sender", sa.Text()),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_index("audit_by_time", "audit", ["time"])
    op.create_table(
        "audit_jobs",
        sa.Column("entry", key, primary_key=True),
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.Text(), primary_key=True),
    )
    op.create_index("audit_jobs_by_job", "audit_jobs", ["job_id"])
    op.create_table(
        "reservations",
        sa.Column("job", key, primary_key=True, autoincrement=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        *(sa.Column(name, sa.Double(), nullable=False) for name in (*_COST_FIGURES[:2], "cpus", "gpus")),
    )
    op.create_index("reservations_by_tenant", "reservations", ["tenant"])
    op.create_table(
        "extra_costs",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("day", sa.Text(), primary_key=True),
        *(sa.Column(name, sa.Double(), nullable=False) for name in _COST_FIGURES[:2]),
    )
    op.create_table(
        "budget_alerts",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("period", sa.Text(), primary_key=True),
        sa.Column("resource", sa.Text(), primary_key=True),
        sa.Column("hours", sa.Double(), primary_key=True),
        sa.Column("percent", sa.Integer(), primary_key=True),
    )


def _take_attempt(run: _Map, job: _Map) -> _Map:
    attempt = {name: run.pop(name) for name in _ATTEMPT if name in run}
    return attempt | {"allocation": job["uid"], "cluster": job.get("cluster"), "outcome": run.get("outcome")}


def split_job(job: _Map) -> _Map:
    """Release 0.1.0 gave a job at most one allocation, with the job's uid, and at most one attempt."""
    allocation = {new: job.pop(old) for old, new in _ALLOCATION.items() if old in job}
    attempt = _take_attempt(job, job)
    taken = "native_id" in allocation
    if taken or "submissions" in allocation:
        phase = _ALLOCATION_PHASES.get(job["phase"], "ready")
        allocation |= {"uid": job["uid"], "phase": phase, "record": attempt.get("record")}
        if phase == "closing":
            allocation["closed_at"] = job.get("time")
        elif not taken:
            allocation["message"] = job.get("message")
        job["allocations"] = [allocation]
    if job.get("counts"):
        job["array_usage"] = attempt.get("usage")
    elif taken:
        job["attempts"] = [attempt]
    return job


def _searchable(job: _Map) -> _Map:
    """The new columns of a job that has not been split yet."""
    number = (job.get("native_id") or "").partition(".")[0].removesuffix("[]")
    return {"name": job.get("name") or None, "native_number": number or None}


def _split_task(task: _Map, job: _Map) -> _Map:
    task["attempts"] = [_take_attempt(task, job)]
    return task


def _pages(
    db: sa.Connection, query: sa.Select[Any, Any], key: sa.ColumnClause[Any]
) -> Iterator[dict[int, _Map]]:
    """The records that a query finds, by key. Only one page is in memory at a time."""
    after = -1
    while rows := db.execute(query.where(key > after).order_by(key).limit(_PAGE)).all():
        yield {number: msgspec.msgpack.decode(data) for number, data in rows}
        after = rows[-1][0]


def _split_records(db: sa.Connection) -> None:
    encode, key = msgspec.msgpack.encode, sa.bindparam("key", type_=sa.BigInteger)
    for jobs in _pages(db, sa.select(_JOBS.c.id, _JOBS.c.data), _JOBS.c.id):
        rows = [{"key": pk, **_searchable(job), "data": encode(split_job(job))} for pk, job in jobs.items()]
        db.execute(sa.update(_JOBS).where(_JOBS.c.id == key), rows)
        for pk, job in jobs.items():
            if not job.get("counts"):
                continue
            theirs = _TASKS.c.job == sa.literal(pk, sa.BigInteger)
            query = sa.select(_TASKS.c.number, _TASKS.c.data).where(theirs)
            for tasks in _pages(db, query, _TASKS.c.number):
                rows = [{"key": index, "data": encode(_split_task(one, job))} for index, one in tasks.items()]
                db.execute(sa.update(_TASKS).where(theirs, _TASKS.c.number == key), rows)


def _require_stopped_workers(db: sa.Connection) -> None:
    """A worker of release 0.1.0 would take a migrated job for one that was never sent."""
    alive = sa.text("SELECT name FROM workers WHERE expires > :now")
    if names := db.execute(alive, {"now": sql.now(db)}).scalars().all():
        raise DatabaseUnavailable(
            f"the database cannot be migrated until the old workers have stopped: {', '.join(names)}"
        )


def upgrade() -> None:
    _require_stopped_workers(op.get_bind())
    op.add_column("jobs", sa.Column("name", sa.Text()))
    op.add_column("jobs", sa.Column("native_number", sa.Text()))
    _split_records(op.get_bind())
    _add_cost_parts()
    _add_cost_totals()
    _add_dashboard(op.get_bind())
    _add_operator_tables()
    op.drop_table("asks")  # Queries for a site now travel through RabbitMQ.
    op.drop_index("events_unsent", "events")
    unsent = sa.text("sent IS NULL")
    _partial_index("jobs_new_by_tenant", ["site", "tenant", "id"], "phase = 'new'")
    op.create_index("events_unsent", "events", ["tenant", "id"], sqlite_where=unsent, postgresql_where=unsent)
    _partial_index("jobs_by_end", ["tenant", "state", "ended", "id"], "ended IS NOT NULL")
    _partial_index("jobs_by_name", ["tenant", "name", "accepted", "id"], "name IS NOT NULL")
    _partial_index("jobs_by_native_number", ["tenant", "native_number"], "native_number IS NOT NULL")
    _partial_index("jobs_restored", ["id"], "phase IN ('restored', 'returned')")
    op.add_column("jobs", sa.Column("slots", sa.Integer(), nullable=False, server_default="1"))
    admitted = "admitted AND phase NOT IN ('done', 'swept')"
    _partial_index("jobs_admitted", ["tenant", "slots", "admitted", "phase", "id"], admitted)
    op.add_column("events", sa.Column("request", sa.Text()))
    op.create_table(
        "reruns",
        sa.Column("tenant", sa.Text(), primary_key=True),
        sa.Column("job_id", sa.Text(), primary_key=True),
        sa.Column("rerun_as", sa.Text(), nullable=False),
        sa.Column("request", sa.Text()),
    )
    op.create_index("reruns_by_new_id", "reruns", ["tenant", "rerun_as"])
    op.create_index("reruns_by_request", "reruns", ["tenant", "request"])
    op.create_table(
        "serials",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("value", sa.BigInteger(), nullable=False),
        sa.Column("spooled", sa.BigInteger(), nullable=False),
        sa.Column("spooled_at", sa.Double()),
    )
    recovery = op.create_table(
        "recovery",
        sa.Column("id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.bulk_insert(recovery, [{"id": 1, "data": _EMPTY_STRUCT}])
    op.create_table(
        "spools",
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
    op.create_table("submit_queues", sa.Column("tenant", sa.Text(), primary_key=True))
    op.create_table(
        "folders",
        sa.Column("uid", sa.Text(), primary_key=True),
        sa.Column("site", sa.Text(), primary_key=True),
        sa.Column("data", sa.LargeBinary(), nullable=False),
    )
