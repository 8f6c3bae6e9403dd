"""Sweeps and waits that would take too long on a real cluster, in virtual time and without faults."""

import asyncio
import time
from contextlib import contextmanager

import msgspec
import pytest

from broker.config import DEFAULT_TENANT
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.messages.requests import Submit
from broker.ssh.shell import KILLED, Answer
from tests.model import clock
from tests.model.actions import QUEUED, RUNNING
from tests.model.login_node import Script
from tests.model.scenario import Scenario
from tests.model.scheduler import Scheduler

HOUR = 3600


@contextmanager
def calm_site(log, *, cap=1000, others=(), **settings):
    """Gives a scenario, and a function that runs a coroutine in it."""
    with (
        pytest.MonkeyPatch.context() as patch,
        asyncio.Runner(loop_factory=lambda: clock.virtual_loop(patch)) as runner,
    ):
        runner.get_loop()
        scenario = Scenario(0, ["alpha", *others], {"max_active_jobs": None, **settings})
        site = scenario.sites["alpha"]
        runners = site.scheduler.runners
        site.scheduler = Scheduler(site.spool, scenario.truth, accounting=True, abrupt=False, cap=cap)
        site.scheduler.runners = runners
        yield scenario, lambda story: runner.run(scenario.run_without_faults(story))
    assert not [entry for entry in log if entry["log_level"] == "error"]


def submit(scenario, job_id, tenant=DEFAULT_TENANT, **fields):
    job = msgspec.convert({"script": "true", "cluster": "alpha", **fields}, Job)
    scenario.truth.requests[job_id] = job
    scenario.request(Submit(job_id=job_id, job=job), tenant)


def record_calls(monkeypatch, owner, name):
    """Returns a list that gets the result of each call."""
    results, real = [], getattr(owner, name)

    def recorded(*arguments):
        results.append(real(*arguments))
        return results[-1]

    monkeypatch.setattr(owner, name, recorded)
    return results


async def seconds_until(scenario, job_id, state):
    began = time.monotonic()
    while scenario.truth.state(job_id) != state:
        assert time.monotonic() < began + HOUR, f"{job_id} is never {state}"
        await asyncio.sleep(0.1)
    return time.monotonic() - began


def test_the_inbox_is_listed_rarely_while_nothing_happens_and_news_still_comes_soon(log, monkeypatch):
    listings = record_calls(monkeypatch, Script, "inbox")

    async def listings_in(seconds):
        listings.clear()
        await asyncio.sleep(seconds)
        return len(listings)

    async def story():
        scheduler, seen = scenario.sites["alpha"].scheduler, {}
        submit(scenario, "patient")
        await seconds_until(scenario, "patient", "queued")
        seen["first hour queued"] = await listings_in(HOUR)
        await asyncio.sleep(HOUR)
        seen["third hour queued"] = await listings_in(HOUR)
        scheduler.start(scheduler.jobs[0])
        seen["late start"] = await seconds_until(scenario, "patient", "running")
        seen["hour running"] = await listings_in(HOUR)
        scheduler.finish(scheduler.jobs[0], 0)
        seen["end"] = await seconds_until(scenario, "patient", "completed")
        await asyncio.sleep(60)
        seen["hour empty"] = await listings_in(HOUR)
        submit(scenario, "prompt")
        await seconds_until(scenario, "prompt", "queued")
        await asyncio.sleep(60)
        scheduler.start(scheduler.jobs[1])
        seen["start after a minute"] = await seconds_until(scenario, "prompt", "running")
        return seen

    with calm_site(log, poll_interval=300, queries_per_minute=2) as (scenario, run):
        seen = run(story())

    print(seen)
    # Twice a second would make 7,200 in an hour. The counts include the listings of the health probe.
    assert 100 < seen["first hour queued"] < 300
    assert 12 <= seen["third hour queued"] <= 40
    assert 720 <= seen["hour running"] < 900
    assert seen["hour empty"] <= 15
    assert seen["late start"] <= 301
    assert seen["start after a minute"] <= 4
    assert seen["end"] <= 6


def test_500_tasks_go_through_a_cap_of_8_four_at_a_time(log, monkeypatch):
    """The promises check that no task runs twice, and that no more than four run at once."""
    answers, task_seconds = record_calls(monkeypatch, Scheduler, "has_room"), 10

    async def story():
        scheduler, began, ends = scenario.sites["alpha"].scheduler, time.monotonic(), {}
        submit(scenario, "sweep", array={"start": 0, "end": 499, "max_running": 4})
        while scenario.truth.unfinished():
            await asyncio.sleep(1)
            now = time.monotonic()
            assert now < began + 2 * HOUR, "the sweep never ends"
            for task in scheduler.where(RUNNING):
                if now >= ends.setdefault(task, now + task_seconds - 1):
                    scheduler.finish(task, 0)
            for task in scheduler.where(QUEUED):
                scheduler.start(task)
        return time.monotonic() - began

    with calm_site(log, cap=8, poll_interval=300, queries_per_minute=120) as (scenario, run):
        took = run(story())

    print(f"{took:.0f} s, {answers.count(True)} pieces, {answers.count(False)} refusals")
    assert scenario.truth.state("sweep") == "completed"
    assert [scenario.truth.scripts["sweep", index].starts for index in range(500)] == [1] * 500
    assert 0 < answers.count(False) <= 20
    assert took < 1.3 * 500 * task_seconds / 4


def test_finished_jobs_are_let_go_where_a_call_has_time_for_only_a_few_folders(log, monkeypatch):
    real, job_ids = Script.execute, [f"j{number}" for number in range(40)]

    async def execute(script):
        too_many = script._text.count("\nkeep_result ") > 5
        return Answer([], KILLED) if too_many else await real(script)

    async def story():
        scheduler = scenario.sites["alpha"].scheduler
        for job_id in job_ids:
            submit(scenario, job_id)
        for job_id in job_ids:
            await seconds_until(scenario, job_id, "queued")
        for job in scheduler.where(QUEUED):
            scheduler.start(job)
            scheduler.finish(job, 0)
        await asyncio.sleep(HOUR / 4)

    monkeypatch.setattr(Script, "execute", execute)
    with calm_site(log) as (scenario, run):
        run(story())

    phases = {one.phase for job_id in job_ids for one in scenario.database.allocations(job_id)}
    assert phases == {Phase.DONE}
