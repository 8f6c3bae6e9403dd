"""Rows as the release stored them. `tests/integration/upgrade` has the release itself write them."""

import time

import msgspec
import pytest
import sqlalchemy as sa
from alembic import command

from broker.database import dependencies, jobs, reports, schema, spools, tables
from broker.database.engine import DatabaseUnavailable
from broker.jobs import views
from broker.messages.requests import List
from broker.services.site import home

TASKS = 450  # This takes more than two pages of the migration.
RAN = {"start": 2, "requeued": 1, "started_at": 5.0, "exit": {"code": 3, "time": 6.0}}
SENT = {"tries": 2, "sent_at": 1.0, "record": {"queue": "short"}}
RELEASED = {
    "unsent": {"phase": "ready", "state": "accepted", "dropped": [1]},
    "deferred": {"phase": "ready", "state": "waiting", "message": "full", **SENT},
    "unconfirmed": {"phase": "doubt", "state": "accepted", "doubt_until": 9.0, "unclear": 2, **SENT},
    "running": {
        "phase": "live",
        "state": "running",
        "native_id": "7",
        "mark": "7",
        "name": "chr1",
        **SENT,
        **RAN,
    },
    "collecting": {
        "phase": "collecting",
        "state": "collecting",
        "outcome": {"state": "failed"},
        "native_id": "8",
    },
    "array": {
        "phase": "live",
        "state": "running",
        "native_id": "9",
        "numbering": {},
        "counts": {"running": TASKS},
    },
}


def store_as_released(db):
    command.upgrade(schema._config(db), "0001")
    for pk, (job_id, fields) in enumerate(RELEASED.items(), 1):
        columns = {"tenant": "a", "job_id": job_id, "site": "alpha", "cluster": "alpha"}
        data = msgspec.msgpack.encode({"uid": f"uid{pk}", "accepted_at": 0.0, **columns, **fields})
        columns |= {"id": pk, "digest": "", "accepted": 0, "admitted": True, "data": data}
        db.execute(sa.insert(tables.jobs).values(state=fields["state"], phase=fields["phase"], **columns))
    tasks = (msgspec.msgpack.encode({"index": index, "state": "running", **RAN}) for index in range(TASKS))
    db.execute(
        sa.insert(tables.tasks), [{"job": pk, "number": n, "data": one} for n, one in enumerate(tasks)]
    )


async def test_each_released_job_gets_the_allocation_and_attempts_that_it_had(url, opened):
    await (database := opened(url)).write(store_as_released)
    await database.write(schema.migrate)
    found = {job.job_id: job for job in await database.read(jobs.open_at, "alpha", 0, 99)}

    def shape(job):
        allocations = [(one.uid, one.phase, one.submissions, one.may_exist) for one in job.allocations]
        return allocations, [(one.allocation, one.start, bool(one.outcome)) for one in job.attempts]

    assert {job_id: shape(job) for job_id, job in found.items()} == {
        "unsent": ([], []),
        "deferred": ([("uid2", "ready", 2, False)], []),
        "unconfirmed": ([("uid3", "doubt", 2, True)], []),
        "running": ([("uid4", "live", 2, True)], [("uid4", 2, False)]),
        "collecting": ([("uid5", "closing", 0, True)], [("uid5", 0, True)]),
        "array": ([("uid6", "live", 0, True)], []),
    }
    status = views.status(found["running"])
    assert (status.native_id, status.record.queue, status.record.ended_at) == ("7", "short", views.moment(6))
    for request in (List(name="chr1"), List(native_id="7")):
        assert [job.job_id for job in await database.read(reports.page, "a", request, None)] == ["running"]
    tasks = await database.read(jobs.tasks_of, found["array"].pk)
    assert [(task.latest.allocation, task.latest.exit.code) for task in tasks.values()] == [
        ("uid6", 3)
    ] * TASKS


async def test_a_released_job_that_waits_for_parents_is_found_by_them(url, opened):
    def wait(db):
        after = [{"job_id": "running"}, {"job_id": "array", "on": "ended"}]
        db.execute(sa.insert(tables.specs).values(job=1, data=msgspec.msgpack.encode({"after": after})))
        db.execute(sa.update(tables.jobs).where(tables.jobs.c.id == 1).values(site="_planner"))

    await (database := opened(url)).write(store_as_released)
    await database.write(wait)
    await database.write(schema.migrate)
    edges = await database.read(dependencies.to_children, "a", ["running", "array"], 9)
    assert sorted(edges) == [("array", "unsent", "ended"), ("running", "unsent", "completed")]


async def test_nothing_is_migrated_while_a_worker_of_the_release_is_alive(url, opened):
    await (database := opened(url)).write(store_as_released)
    alive = sa.insert(tables.workers).values(name="old-1", expires=time.time() + 600, sites="")
    await database.write(lambda db: db.execute(alive))

    with pytest.raises(DatabaseUnavailable, match="old workers have stopped: old-1"):
        await database.write(schema.migrate)
    assert await database.read(schema.revision) == "0001"


async def test_a_check_finds_the_same_live_jobs_before_the_migration_as_after_it(url, opened):
    await (database := opened(url)).write(store_as_released)
    before = await database.read(spools.open_jobs_in_any_schema, "alpha")
    assert {job.job_id for job in home.sent(before)} == {"unconfirmed", "running", "collecting", "array"}
    await database.write(schema.migrate)
    assert await database.read(spools.open_jobs_in_any_schema, "alpha") == before
