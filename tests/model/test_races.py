"""A job changes while a service waits for the cluster, at moments that seeded faults seldom reach."""

import asyncio

from broker.jobs import moves
from broker.jobs.model import Move
from broker.messages.job import Changes
from broker.messages.requests import Cancel, Hold, Release
from broker.services.site import controller
from tests.model.actions import QUEUED
from tests.model.scheduler import Executor
from tests.model.test_long_runs import calm_site, seconds_until, submit


def test_a_hold_follows_a_job_that_the_broker_moves_while_the_scheduler_is_asked(log, monkeypatch):
    real = controller._Round._hold

    async def hold_slowly(round, action, jobs):
        context, control = round._context, round._context.executor.control

        async def answer_late(*arguments):
            monkeypatch.setattr(context.executor, "control", control)
            answer = await control(*arguments)
            moves.begin(context.table, jobs[0], Move(Changes(cluster="beta"), "it waited too long"))
            await asyncio.sleep(30)
            return answer

        if jobs and jobs[0].cluster == "alpha":
            monkeypatch.setattr(context.executor, "control", answer_late)
        await real(round, action, jobs)

    async def story():
        submit(scenario, "j")
        await seconds_until(scenario, "j", "queued")
        scenario.request(Hold(job_id="j"))
        await asyncio.sleep(120)

    monkeypatch.setattr(controller._Round, "_hold", hold_slowly)
    with calm_site(log, others=["beta"]) as (scenario, run):
        run(story())

    seen = [(event["state"], event["cluster"]) for event in scenario.truth.changes["j", None]]
    assert seen[-1] == ("held", "beta")
    assert len(scenario.sites["beta"].scheduler.jobs) == 1
    assert [one.native_id for one in scenario.database.allocations("j") if one.open] == ["1"]


def test_a_release_does_not_overtake_an_earlier_cancel_of_a_task(log, monkeypatch):
    real = Executor.control

    async def control(executor, run, action, targets):
        if action == "cancel":
            await asyncio.sleep(5)
        answer = await real(executor, run, action, targets)
        scheduler = scenario.sites["alpha"].scheduler
        for job in scheduler.where(QUEUED):
            started.append(job.index)
            scheduler.start(job)
        return answer

    async def story():
        submit(scenario, "j", array={"start": 1, "end": 3}, hold=True)
        await seconds_until(scenario, "j", "held")
        scenario.truth.cancelled.add(("j", 2))
        scenario.request(Cancel(job_id="j", indexes=[2]))
        scenario.truth.released.add("j")
        scenario.request(Release(job_id="j"))
        await seconds_until(scenario, "j", "running")

    started = []
    monkeypatch.setattr(Executor, "control", control)
    with calm_site(log) as (scenario, run):
        run(story())

    assert started == [1, 3]
