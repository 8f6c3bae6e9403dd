"""Work on many jobs or tasks is done in bounded pieces. The database is a real SQLite file."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
import sqlalchemy as sa

from broker.api import controls as api_controls
from broker.api.calls import Caller, Command
from broker.database import commits, controls, event_order, jobs, outbox, schema
from broker.database.engine import open_database
from broker.jobs import allocations, cancels, changes, closing, polls, submissions, views
from broker.jobs.evidence import Exit, RunLock, SchedulerRow, SchedulerState, WrapperRecord
from broker.jobs.model import BROKER, Numbering
from broker.jobs.phases import Phase
from broker.messages.records import Record
from broker.messages.requests import Cancel, Hold
from broker.messages.states import State
from broker.services import arrivals
from broker.services.table import PAGE, PersistentJobTable
from tests.integration.database import rows
from tests.support import until
from tests.support.records import accepted, queued, send


@pytest.fixture
async def database(tmp_path):
    database = open_database(f"sqlite:///{tmp_path}/broker.db")
    await database.write(schema.migrate)
    yield database
    await database.close()


async def holder(database):
    table = PersistentJobTable(database, await database.write(rows.lease), {})
    await table.load()
    return table


@asynccontextmanager
async def receiving(table):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(arrivals.Arrivals(table, Phase.READY, lambda *_: None).receive())
        yield
        task.cancel()


def array(table, job, size):
    allocations.adopt(table, job, allocation := send(table, job, Numbering(), range(size)), "1")
    return allocation


def pending(job, size, **record):
    row = SchedulerRow(
        native_id="1", tag=job.uid, state=SchedulerState.QUEUED, indexes=range(size), record=Record(**record)
    )
    return polls.group([row], "")


async def test_cancelling_an_array_with_large_labels_makes_small_commits_that_survive_a_crash(
    database, monkeypatch
):
    monkeypatch.setattr(changes, "FULL_ROWS", 200)
    labels = {f"k{number}": "v" * 512 for number in range(64)}
    (job,) = await database.write(rows.add, [rows.job("j", labels=labels, phase=Phase.READY, admitted=True)])
    table = await holder(database)
    job, sizes, real = table.jobs[job.pk], [], commits.write
    allocations.apply_lock(table, job, array(table, job, 600), RunLock(BROKER))
    cancels.request(table, job, None, None)

    def write(db, lease, commit):
        sizes.append(sum(len(event["body"]) for event in commit.events))
        if len(sizes) == 3:
            raise ConnectionAbortedError
        real(db, lease, commit)

    monkeypatch.setattr(commits, "write", write)
    with pytest.raises(Exception, match="ConnectionAborted"):
        await table.in_steps(cancels.unstarted_task_steps(table, job))
    table = await holder(database)
    job = table.jobs[job.pk]
    assert 0 < job.counts["cancelled"] == 600 - len(table.unended(job)) < 600
    await table.in_steps(cancels.unstarted_task_steps(table, job))
    cancels.end_if_unstarted(table, job, job.allocations[0], 60)
    await table.flush()
    assert (job.state, job.counts) == (State.CANCELLED, {"cancelled": 600})
    assert {task.seq for task in table.tasks[job.pk].values()} == {1}
    assert max(sizes) < 200_000, "the labels of tasks' events are not stored"

    sent = [event.body for event in await database.read(outbox.unsent, "a", 1000)]
    history = await database.read(outbox.history, "a", job.pk, None, None, 1000)
    streamed = await database.read(event_order.between, "a", 0, 10**6, 1000)
    assert sent == [row[-1] for row in history] == [row[-1] for row in streamed]
    assert len(sent) > 600
    assert all(json.loads(body)["labels"] == labels for body in sent)


def test_a_poll_stops_judging_an_allocation_that_was_acted_on_between_its_steps():
    table, job = accepted(hold=True)
    allocation, findings = array(table, job, 10), polls.Findings()
    steps = polls.poll_steps(table, table.begin_poll(), 0, pending(job, 10), {}, 120, findings)
    for number, _ in enumerate(steps):
        if number == 5:  # One step looks at the row as a whole, and then each task has one.
            table.acted_on(allocation)
    assert (job.counts, findings.unsettled) == ({"queued": 4, "held": 6}, True)


def test_a_new_priority_is_stored_once_for_an_array_and_shown_for_each_task():
    table, job = accepted()
    array(table, job, 100)
    polls.apply_poll(table, table.begin_poll(), 0, pending(job, 100, priority=1), {}, 120)
    stored, table.changes = jobs.encode(table.tasks[job.pk][7]), changes.ChangeSet()
    polls.apply_poll(table, table.begin_poll(), 0, pending(job, 100, priority=2), {}, 120)
    assert (len(table.changes.jobs), len(table.changes.tasks)) == (1, 0)
    assert views.status(job, jobs._TASK.decode(stored)).record.priority == 2
    polls.apply_poll(table, table.begin_poll(), 0, pending(job, 100, priority=2, queue="other"), {}, 120)
    assert len(table.changes.tasks) == 100


def test_a_finished_job_does_not_wait_for_ever_for_accounting_that_fails():
    now = [0.0]
    table, job = queued(lambda: now[0])
    polls.apply_records(table, [WrapperRecord(job.uid, "1", None, 1, 0, Exit(0, 0))])
    (ending,) = polls.apply_poll(table, table.begin_poll(), 0, {}, None, 120).endings
    polls.conclude(table, ending, None)
    for now[0], waits in ((closing.USAGE_TIMEOUT, True), (closing.USAGE_TIMEOUT + 1, False)):
        list(closing.usage_timeout_steps(table, [(job, ending.allocation)]))
        assert closing.awaits_usage(table, job, ending.allocation) is waits


async def test_jobs_behind_a_limit_stay_in_the_database_and_hold_up_nobody(database, monkeypatch):
    monkeypatch.setattr(arrivals, "MAX_UNADMITTED", PAGE)
    many = await database.write(rows.add, [rows.job(f"j{n:04}") for n in range(2 * PAGE + 1)], False)
    (quiet,) = await database.write(rows.add, [rows.job("quiet", tenant="b")])
    await database.write(controls.add, 0, [("a", many[-1].job_id, Cancel(job_id=many[-1].job_id), None)])
    async with receiving(table := await holder(database)):
        await until(lambda: quiet.pk in table.jobs, "the other tenant's job")
        assert len(table.unadmitted["a"]) == PAGE
        await table.flush()
        assert (await database.read(jobs.by_pk, [many[-1].pk]))[0].state is State.CANCELLED
        submissions.admit(table, table.jobs[many[0].pk])
        await until(lambda: len(table.unadmitted["a"]) == 2 * PAGE - 1, "the next page")


async def test_admitted_jobs_that_cannot_be_sent_stay_in_the_database_too(database, monkeypatch):
    monkeypatch.setattr(arrivals, "MAX_UNADMITTED", 10)
    monkeypatch.setattr(arrivals, "MAX_READY", 20)
    ready = [rows.job(f"r{n}", phase=Phase.READY, admitted=True) for n in range(20)]
    *_, later, quiet = await database.write(
        rows.add, [*ready, rows.job("later"), rows.job("quiet", tenant="b")], False
    )
    async with receiving(table := await holder(database)):
        await until(lambda: quiet.pk in table.jobs, "the other tenant's job")
        assert later.pk not in table.jobs
        for job in ready[:2]:
            send(table, table.jobs[job.pk])
        await until(lambda: later.pk in table.jobs, "the job that waited in the database")


async def test_a_tenants_limit_is_checked_without_reading_its_waiting_jobs(database):
    def plan(db):
        statements = []
        sa.event.listen(db, "before_cursor_execute", lambda *call: statements.append(call[2:4]))
        jobs.admit(db, "a", 0, [1])
        statement, values = statements[0]
        return str(db.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values).all())

    assert "COVERING INDEX jobs_admitted" in await database.read(plan)


async def test_a_cancel_by_labels_is_refused_if_it_selects_too_many_jobs(database, monkeypatch):
    async def cancel():
        request = Cancel(labels={"k": "v"})
        batch = [(Command(Caller("a", None), request), request)]
        return (await database.write(api_controls.record, None, None, batch))[0].reply

    await database.write(rows.add, [rows.job(f"j{n}", labels={"k": "v"}) for n in range(3)])
    monkeypatch.setattr(api_controls, "MAX_LABELLED", 2)
    assert "over 2 jobs" in (await cancel()).message
    assert not await database.read(controls.pending, "alpha", ())
    monkeypatch.setattr(api_controls, "MAX_LABELLED", 3)
    assert [job.job_id for job in (await cancel()).jobs] == ["j2", "j1", "j0"]
    assert len(await database.read(controls.pending, "alpha", ())) == 3


async def test_a_new_job_comes_with_all_its_requests_however_many_others_wait(database):
    many = await database.write(rows.add, [rows.job(f"j{n:04}") for n in range(PAGE + 500)], False)
    requests = [kind(job_id=job.job_id) for kind in (Hold, Cancel) for job in many]
    await database.write(controls.add, 0, [("a", one.job_id, one, None) for one in requests])
    found, more, recorded = await database.read(
        arrivals._read_new, "alpha", (), lambda db: jobs.new_at(db, "alpha", PAGE)
    )
    assert more and len(found) == PAGE
    for kind in (Hold, Cancel):
        assert sorted(one.job for one in recorded if isinstance(one.request, kind)) == sorted(found)
