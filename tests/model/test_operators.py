"""Drains, pauses and budgets in virtual time: among every kind of fault, and at the turn of a month."""

import asyncio
from datetime import UTC, datetime

import pytest

from broker import config
from broker.database import restrictions, wakeups
from broker.messages.requests import Drain, Pause, Resume
from tests.model import actions, clock, test_model
from tests.model.scenario import Scenario
from tests.model.test_long_runs import calm_site, seconds_until, submit


def give_budget(scenario, core_hours):
    tenant = config.Tenant(clusters=list(scenario.sites), budget=config.Budget(core_hours=core_hours))
    scenario.configure(scenario.config, tenants={config.DEFAULT_TENANT: tenant})


class Operated(Scenario):
    """The budget has room for one large array or a few jobs, so jobs often wait for each other."""

    async def _faults_and_calm(self):
        self.spawn(self._operate())
        await super()._faults_and_calm()

    async def run(self):
        give_budget(self, 7)
        await super().run()

    async def _operate(self):
        for _ in range(5):
            cluster = self.random.choice([*self.sites, None])
            await asyncio.sleep(self.random.uniform(1, 5))
            self.request(Drain(cluster=cluster) if cluster else Pause(tenant="default"))
            await asyncio.sleep(self.random.uniform(1, 6))
            self.request(Resume(cluster=cluster, tenant=None if cluster else "default"))


@pytest.mark.parametrize("seed", range(*map(int, (test_model.SEEDS or "4").split(":"))))
def test_no_job_is_forgotten_or_run_twice(log, monkeypatch, seed):
    monkeypatch.setattr(test_model, "Scenario", Operated)
    test_model.play(seed, log)


def test_a_drain_outlasts_its_worker(log):
    async def story():
        scenario.request(Drain(cluster="alpha"))
        submit(scenario, "j")
        await seconds_until(scenario, "j", "waiting")
        actions.the_worker_dies(scenario, None)
        await asyncio.sleep(60)
        assert not scenario.sites["alpha"].scheduler.jobs
        scenario.request(Resume(cluster="alpha"))
        assert await seconds_until(scenario, "j", "queued") < 5

    with calm_site(log) as (scenario, run):
        run(story())


def test_an_idle_site_reads_no_restrictions_and_catches_up_on_a_lost_resume(log, monkeypatch):
    reads, read, notify = [], restrictions.read, wakeups.Wakeups.notify
    monkeypatch.setattr(restrictions, "read", lambda db: reads.append(db) or read(db))

    def lossy(self, topic):
        if topic != wakeups.RESTRICTIONS:
            notify(self, topic)

    async def story():
        scenario.request(Drain(cluster="alpha"))
        await asyncio.sleep(30)
        monkeypatch.setattr(wakeups.Wakeups, "notify", lossy)
        scenario.request(Resume(cluster="alpha"))
        await asyncio.sleep(30)
        reads.clear()
        await asyncio.sleep(300)
        assert not reads
        submit(scenario, "j")
        assert await seconds_until(scenario, "j", "queued") < wakeups.BACKSTOP + 5
        assert "waiting" in [change["state"] for change in scenario.truth.changes["j", None]]

    with calm_site(log) as (scenario, run):
        run(story())


def test_a_spent_budget_lets_jobs_go_when_the_month_turns(log, monkeypatch):
    turn = datetime(2027, 2, 1, tzinfo=UTC).timestamp()
    monkeypatch.setattr(clock, "_START", turn - 1000 - 400)

    async def story():
        scheduler = scenario.sites["alpha"].scheduler
        submit(scenario, "first", resources={"walltime": "5m"})
        await seconds_until(scenario, "first", "queued")
        scheduler.start(scheduler.jobs[0])
        submit(scenario, "second", resources={"walltime": "5m"})
        await asyncio.sleep(200)
        scheduler.finish(scheduler.jobs[0], 0)
        await seconds_until(scenario, "first", "completed")
        actions.the_worker_dies(scenario, None)
        await seconds_until(scenario, "second", "queued")

    with calm_site(log) as (scenario, run):
        give_budget(scenario, 0.1)
        run(story())
        queued = datetime.fromisoformat(scenario.truth.changes["second", None][-1]["time"])
    assert 0 <= queued.timestamp() - turn < 10
