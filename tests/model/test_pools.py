"""Pools under limits and across a change of worker, in virtual time and without faults."""

import asyncio

import pytest
from msgspec.structs import replace

from broker import config
from broker.database import sites
from tests.model import actions, pools
from tests.model.actions import QUEUED, RUNNING
from tests.model.scheduler import Scheduler
from tests.model.test_long_runs import calm_site, seconds_until, submit
from tests.model.test_operators import give_budget

POOLS = {pools.NAME: pools.SETTINGS | {"max_allocations": 8}}


async def work_off(scenario):
    """Let each pooled job run for 2 seconds. Returns the job ids of those that ran together each time."""
    scheduler, rounds = scenario.sites["alpha"].scheduler, []
    while set(scenario.truth.unfinished()) - {"held"}:
        assert len(rounds) < 200, "the jobs never end"
        for allocation in scheduler.where(QUEUED):
            scheduler.start(allocation)
        for allocation in scheduler.where(RUNNING):
            scheduler.step(allocation)
        rounds.append([job_id for (job_id, _), one in scenario.truth.scripts.items() if one.running])
        await asyncio.sleep(2)
        for allocation in scheduler.where(RUNNING):
            scheduler.runners.finish(allocation.submission.uid, 0, None)
        await asyncio.sleep(3)
    return rounds


@pytest.mark.parametrize("whose", ["site", "tenant"])
def test_an_array_runs_as_many_tasks_as_max_active_jobs_has_room_for(log, whose):
    async def story():
        submit(scenario, "held", pool=pools.NAME, hold=True)
        await seconds_until(scenario, "held", "held")
        submit(scenario, "sweep", pool=pools.NAME, array={"end": 29})
        return await work_off(scenario)

    with calm_site(log, pools=POOLS, max_active_jobs=6 if whose == "site" else None) as (scenario, run):
        if whose == "tenant":
            tenant = config.Tenant(clusters=["alpha"], max_active_jobs=6)
            scenario.configure(scenario.config, tenants={config.DEFAULT_TENANT: tenant})
        rounds = run(story())
    assert scenario.truth.state("sweep") == "completed"
    assert max(map(len, rounds)) == 5


def test_an_array_leaves_another_tenant_its_share_of_the_sites_limit(log):
    async def story():
        submit(scenario, "long", pool=pools.NAME, array={"end": 59})
        await seconds_until(scenario, "long", "queued")
        await asyncio.sleep(5)
        submit(scenario, "short", "other", pool=pools.NAME, array={"end": 11})
        return await work_off(scenario)

    with calm_site(log, pools=POOLS, max_active_jobs=6) as (scenario, run):
        tenants = {name: config.Tenant(clusters=["alpha"]) for name in (config.DEFAULT_TENANT, "other")}
        scenario.configure(scenario.config, tenants=tenants)
        rounds = run(story())
    shares = [(one.count("long"), one.count("short")) for one in rounds]
    assert max(map(sum, shares)) == 6
    assert (6, 0) in shares[shares.index((3, 3)) :]


def test_a_budget_counts_a_job_without_a_walltime_for_the_pools(log):
    async def story():
        submit(scenario, "fits", pool=pools.NAME)
        submit(scenario, "over", pool=pools.NAME)
        await seconds_until(scenario, "fits", "queued")
        await seconds_until(scenario, "over", "waiting")
        assert "it may use 0.25 core-hours" in scenario.truth.changes["over", None][-1]["message"]
        await work_off(scenario)

    with calm_site(log, pools=POOLS) as (scenario, run):
        give_budget(scenario, 0.4)
        run(story())
    assert scenario.truth.state("over") == "completed"


def test_a_failing_pools_pauses_outlast_its_worker_but_not_its_settings(log, monkeypatch):
    asked, accept = [], Scheduler.accept

    def fail_at_start(scheduler, submission):
        asked.append(submission)
        native_id = accept(scheduler, submission)
        scheduler.fail_node(scheduler.jobs[-1])
        return native_id

    def problem():
        return scenario.database.transaction(sites.statuses)["alpha"].pools[pools.NAME].problem

    async def story():
        submit(scenario, "j", pool=pools.NAME)
        while len(asked) < 7:
            await asyncio.sleep(1)
        await asyncio.sleep(20)
        actions.the_worker_dies(scenario, None)
        await asyncio.sleep(60)
        assert len(asked) == 7
        assert "its last 7 allocations failed" in problem()
        alpha = scenario.config.clusters["alpha"]
        mended = replace(alpha, pools={pools.NAME: replace(alpha.pools[pools.NAME], account="other")})
        scenario.configure(scenario.config, clusters={"alpha": mended})
        actions.the_worker_dies(scenario, None)
        await asyncio.sleep(5)
        assert len(asked) > 7

    monkeypatch.setattr(Scheduler, "accept", fail_at_start)
    with calm_site(log, pools=POOLS) as (scenario, run):
        run(story())
