"""Operators' requests, through the API on SQLite."""

import shutil
import time

import pytest
import sqlalchemy as sa

from broker import config
from broker.api.calls import Caller, Command
from broker.api.service import Api
from broker.database import commits, jobs, reruns, restrictions, schema
from broker.database.engine import open_database
from broker.jobs import endings
from broker.jobs.model import IN_POOL, PLANNER, Allocation, Attempt, Outcome
from broker.jobs.table import JobTable
from broker.messages.job import After, Job
from broker.messages.requests import Bulk, Cancel, CountJobs, Drain, Filter, List, Rerun, Resume
from broker.messages.states import Reason, State
from tests.integration.database import rows

CLUSTER = {"scheduler": "slurm", "host": "login"}
SETTINGS = config.parse({"clusters": {"alpha": CLUSTER, "beta": CLUSTER}, "tenants": {"a": {}, "b": {}}})
OPERATOR = Caller(config.ALL_TENANTS, operator=True)


@pytest.fixture(scope="module")
def migrated(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "broker.db"
    with sa.create_engine(f"sqlite:///{path}", poolclass=sa.NullPool).begin() as db:
        schema.migrate(db)
    return path


@pytest.fixture
async def database(migrated, tmp_path):
    database = open_database(f"sqlite:///{shutil.copy(migrated, tmp_path)}")
    yield database
    await database.close()


@pytest.fixture
def api(database):
    return Api(SETTINGS, database, None, None, None, {})


async def test_a_list_of_all_tenants_shows_each_job_its_own_tenants_rerun(api, database):
    def fill(db):
        new = [rows.job(job_id, tenant=tenant) for tenant in "ab" for job_id in "xy"]
        rows.end(db, rows.add(db, new), 2000)
        reruns.add(db, "a", {"x": "x-rerun1"}, None)
        reruns.add(db, "b", {"y": "y-rerun1"}, None)

    await database.write(fill)
    listed = (await api.query(OPERATOR, List())).jobs
    shown = {(job.tenant, job.job_id): job.rerun_as for job in listed if job.rerun_as}
    assert shown == {("a", "x"): "x-rerun1", ("b", "y"): "y-rerun1"}


async def test_a_request_id_repeats_only_the_same_action_on_the_same_subject(api, database):
    await database.write(rows.add, [rows.job("x")])
    requests = [
        *(Drain(cluster=name, request_id="ticket-7") for name in ("alpha", "beta")),
        Resume(cluster="alpha"),
        Drain(cluster="alpha", request_id="ticket-7"),
        *(Bulk(action=one, filter=Filter(), request_id="ticket-7") for one in ("rerun", "cancel")),
    ]
    *_, rerun, cancel = await api.execute([Command(OPERATOR, request) for request in requests])
    assert list((await database.read(restrictions.read)).drains) == ["beta"]
    assert (rerun.done, cancel.done) == (0, 1)


async def test_a_drain_is_not_taken_for_an_earlier_one_whose_delivery_was_forgotten(api, database):
    drain = Drain(cluster="alpha")
    await api.execute(
        [Command(OPERATOR, drain, delivery_key="same"), Command(OPERATOR, Resume(cluster="alpha"))]
    )
    await api.forget_deliveries([(OPERATOR.tenant, "same")])
    await api.execute([Command(OPERATOR, drain, delivery_key="same", redelivered=True)])
    assert list((await database.read(restrictions.read)).drains) == ["alpha"]


async def test_count_and_list_both_find_a_pooled_job_by_its_allocations_id(api, database):
    job = rows.job("x")
    job.allocations = (Allocation(uid=job.uid, native_id=IN_POOL),)
    job.attempts = (Attempt(allocation=job.uid, native_id="7.server"),)
    await database.write(rows.add, [job])
    listed = await api.query(OPERATOR, List(native_id="7.server"))
    counted = await api.query(OPERATOR, CountJobs(filter=Filter(native_id="7.server")))
    assert len(listed.jobs) == counted.matched == 1


async def test_a_rerun_finds_a_child_that_is_cancelled_between_its_reads(api, database, monkeypatch):
    """On PostgreSQL each statement sees what the planner has committed since the one before."""
    child = rows.job("child", site=PLANNER)

    def fill(db):
        rows.end(db, rows.add(db, [rows.job("parent")]), time.time())
        jobs.add(db, [jobs.Arrival(child, Job(script="true", after=[After(job_id="parent")]), "digest")])

    def then_cancel(read):
        def changed(db, *arguments):
            found = read(db, *arguments)
            if not child.outcome:
                table = JobTable(time.time)
                table.add(child)
                endings.end(table, child, child, Outcome(State.CANCELLED, reason=Reason.DEPENDENCY.value))
                commits.write(db, rows.lease(db), commits.Commit(table.changes))
            return found

        return changed

    await database.write(fill)
    for name in ("waiting", "cancelled_since"):
        monkeypatch.setattr(reruns, name, then_cancel(getattr(reruns, name)))
    (made,) = await api.execute([Command(Caller("a"), Rerun(job_id="parent"))])
    assert {job.job_id for job in made.jobs} == {"parent-rerun1", "child-rerun1"}


async def test_a_repeated_cancel_by_labels_does_not_claim_jobs_that_came_later(api, database):
    cancel = Command(Caller("a"), Cancel(labels={"run": "7"}, request_id="once"))
    await database.write(rows.add, [rows.job("early", labels={"run": "7"})])
    (first,) = await api.execute([cancel])
    await database.write(rows.add, [rows.job("late", labels={"run": "7"})])
    (repeat,) = await api.execute([cancel])
    assert [(job.job_id, job.cancel_requested) for job in first.jobs] == [("early", True)]
    assert [job.cancel_requested for job in repeat.jobs if job.job_id == "late"] == [False]
