"""The database is lost at a chosen moment, together with the events that it had yet to publish."""

import asyncio

import pytest

from broker.messages.job import Changes
from broker.messages.requests import Cancel, Release, Update
from tests.model import actions, pools
from tests.model.test_long_runs import calm_site, seconds_until, submit

ARRAY, POOLED = {"array": {"end": 2}}, {"pool": pools.NAME}
KINDS = pytest.mark.parametrize("fields", [{}, ARRAY, POOLED, ARRAY | POOLED], ids=str)


def two_sites(log):
    return calm_site(log, others=["beta"], pools={pools.NAME: pools.SETTINGS})


def stop_publishing(scenario):
    scenario.database.back_up()
    scenario.truth.events_lag, scenario.database.publishing = True, False


async def moment_when(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.001)


async def work_until(scenario, condition, code=None):
    """Start all that is queued, and end all that runs with this code, if one is given."""
    for _ in range(600):
        if condition():
            return
        for scheduler in (site.scheduler for site in scenario.sites.values()):
            for job in scheduler.where(actions.RUNNING):
                if code is not None:
                    scheduler.finish(job, code)
                elif job.is_pool:
                    scheduler.step(job)
            for job in scheduler.where(actions.QUEUED):
                scheduler.start(job)
        await asyncio.sleep(0.5)
    raise AssertionError(f"it never happens: {scenario.truth.changes}")


def scripts(scenario, fields):
    return [scenario.truth.scripts["j", index] for index in (range(3) if "array" in fields else [None])]


@KINDS
@pytest.mark.parametrize("arrives", [False, True])
def test_a_move_that_a_restore_cuts_short_cancels_nothing(log, fields, arrives):
    async def story():
        submit(scenario, "j", hold=True, **fields)
        await seconds_until(scenario, "j", "held")
        stop_publishing(scenario)
        scenario.request(Update(job_id="j", changes=Changes(cluster="beta")))
        (old,) = scenario.sites["alpha"].spool.folders.values()
        await moment_when(lambda: old.lock)
        await asyncio.sleep(30 * arrives)
        actions.the_backup_is_restored(scenario, None)
        await asyncio.sleep(60)
        assert scenario.truth.state("j") == "held"
        scenario.truth.released.add("j")
        scenario.request(Release(job_id="j"))
        await work_until(scenario, lambda: not scenario.truth.unfinished(), 0)

    with two_sites(log) as (scenario, run):
        run(story())
    end = scenario.truth.changes["j", None][-1]
    assert (end["state"], end["cluster"]) == ("completed", "beta" if arrives else "alpha")
    assert {script.starts for script in scripts(scenario, fields)} == {1}


@pytest.mark.parametrize("state", ["queued", "running"])
def test_a_cancel_that_has_reached_the_cluster_holds_through_a_restore(log, state):
    async def story():
        submit(scenario, "j")
        await seconds_until(scenario, "j", "queued")
        await work_until(scenario, lambda: scenario.truth.state("j") == state)
        stop_publishing(scenario)
        scenario.truth.cancelled.add(("j", None))
        scenario.request(Cancel(job_id="j"))
        (folder,) = scenario.sites["alpha"].spool.folders.values()
        await moment_when(lambda: folder.locked_as or "cancel" in folder.result)
        actions.the_backup_is_restored(scenario, None)
        await work_until(scenario, lambda: not scenario.truth.unfinished())

    with two_sites(log) as (scenario, run):
        run(story())
    assert scenario.truth.state("j") == "cancelled"
    assert scenario.truth.scripts["j", None].starts == (state == "running")


@KINDS
@pytest.mark.parametrize("lost", ["the wait for a retry", "two attempts", "the end too"])
def test_every_attempt_is_announced(log, fields, lost):
    def have_started(count):
        return lambda: all(script.starts >= count for script in scripts(scenario, fields))

    async def story():
        submit(scenario, "j", retry={"max": 2, "exit_codes": [3], "delay": "60s"}, **fields)
        await seconds_until(scenario, "j", "queued")
        stop_publishing(scenario)
        await work_until(scenario, have_started(1 if lost == "the wait for a retry" else 3), 3)
        if lost != "two attempts":
            await work_until(scenario, lambda: not any(one.running for one in scripts(scenario, fields)), 3)
            await asyncio.sleep(30)
        actions.the_backup_is_restored(scenario, None)
        await work_until(scenario, lambda: not scenario.truth.unfinished(), 3)

    with two_sites(log) as (scenario, run):
        run(story())
    events = scenario.truth.changes["j", 0 if "array" in fields else None]
    assert [event["attempt"] for event in events if event["state"] == "running"] == [1, 2, 3]
    assert [event["attempt"] for event in events if event["state"] == "waiting"] == [2, 3]
    assert (events[-1]["state"], events[-1]["exit_code"]) == ("failed", 3)


@KINDS
def test_attempts_that_only_the_journal_knows_are_not_announced_again(log, fields):
    index = 0 if "array" in fields else None

    def attempts(state):
        events = scenario.truth.changes.get(("j", index), [])
        return [event["attempt"] for event in events if event["state"] == state]

    async def story():
        submit(scenario, "j", retry={"max": 2, "exit_codes": [3], "delay": "60s"}, **fields)
        await seconds_until(scenario, "j", "queued")
        scenario.database.back_up()
        await work_until(scenario, lambda: attempts("waiting") == [2, 3], 3)
        actions.the_backup_is_restored(scenario, None)
        await work_until(scenario, lambda: not scenario.truth.unfinished(), 3)

    with two_sites(log) as (scenario, run):
        run(story())
    assert (attempts("running"), attempts("waiting")) == ([1, 2, 3], [2, 3])
