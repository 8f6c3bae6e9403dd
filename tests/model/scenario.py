"""One seeded story: a time of faults, and then a calm in which every job must end."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from msgspec.structs import replace

from broker import config
from broker.api.calls import Caller, Command
from broker.api.service import Api
from broker.executors.requirements_cache import RequirementsCache
from broker.messages.requests import Release
from broker.messages.states import FINAL_STATES
from tests.model import actions, database
from tests.model.login_node import SUBMIT_FAULTS, SUBMIT_TIMEOUT
from tests.model.pools import NAME as POOL
from tests.model.pools import SETTINGS as POOL_SETTINGS
from tests.model.pools import Runners
from tests.model.promises import Truth
from tests.model.scheduler import Scheduler
from tests.model.spool import Spool
from tests.model.worker import Worker

GRACE = 12
SETTINGS = {"poll_interval": 4, "queries_per_minute": 60, "submit_timeout": SUBMIT_TIMEOUT}
# The highest chance of each fault that strikes a single call.
CHANCES = {
    "an SSH call is cut": 0.08,
    "a database call is cut": 0.005,
    "the scheduler's answer is lost": 0.15,
    "a call is slow": 0.06,
    "a record lags": 1,
    "a submit command fails": 1,
    "any call": 0.2,
    "an action": 0.15,
}
_FAULTY_SECONDS, _CALM_SECONDS = 60, 600


@dataclass
class Site:
    name: str
    spool: Spool
    scheduler: Scheduler
    late: list = field(default_factory=list)  # submissions that have yet to reach the scheduler


class Scenario:
    """Each seed draws its own mix of faults, since some bugs show only when other faults are absent."""

    def __init__(self, seed, clusters=None, settings=None, restores=False, pools=False):
        self.pools = pools
        self.random = random = Random(seed)
        clusters = clusters or random.choice([("alpha",), ("alpha", "beta")])
        self.reached, self.sites, self.former_workers = Counter(), {}, []
        self.truth = Truth(self.sites)
        self._chances = {name: most * random.choice([0, 0.3, 1, 1]) for name, most in CHANCES.items()}
        self._actions = actions.WEIGHTS | (actions.RESTORE_WEIGHTS if restores else {})
        self._actions |= actions.POOL_WEIGHTS if pools else {}
        self._weights = [weight * random.choice([0.1, 1, 2]) for weight in self._actions.values()]
        self._submit_faults = [None, *random.sample(SUBMIT_FAULTS, random.choice([1, 2, 5]))]
        # Only a late submission puts the run lock to the test, so it gets a larger share.
        self._submit_faults += ["lands late"] * random.choice([0, 1, 3])
        for name in clusters:
            spool = Spool(lambda: self.happens("a record lags") and random.uniform(0, GRACE / 2))
            traits = {"accounting": random.random() < 0.5, "abrupt": random.random() < 0.5}
            traits["cap"] = random.choice([3, 4, 1000, 1000])
            self.sites[name] = Site(name, spool, Scheduler(spool, self.truth, **traits))
            self.sites[name].scheduler.runners = Runners(self, spool)
        tables = {name: {"scheduler": "model", "host": name, "grace_period": GRACE} for name in clusters}
        for table in tables.values():
            table["max_active_jobs"] = random.choice([4, None, None])
            table["pools"] = {POOL: POOL_SETTINGS} if pools else {}
            table.update(SETTINGS | (settings or {}))
        self.database = database.Server(self._announced)
        self.configure(config.parse({"clusters": tables}))

    def configure(self, settings, **changes):
        """Workers that start from now on have these settings."""
        self.config = replace(settings, **changes)
        connection = database.Connection(self.database, lambda: asyncio.sleep(0))
        self._api = Api(self.config, connection, None, lambda site, job: None, RequirementsCache(), {})

    async def run(self):
        await self._with_worker(self._faults_and_calm())
        self._count_situations()

    async def run_without_faults(self, story):
        """Only what the coroutine does happens, and the promises are still checked. Returns its result."""
        self._chances = {}
        return await self._with_worker(story)

    async def _with_worker(self, story):
        async with asyncio.TaskGroup() as self._tasks:
            self._breach = asyncio.get_running_loop().create_future()
            self.spawn(asyncio.wait_for(self._breach, None))
            self.worker = Worker(self)
            result = await story
            for worker in (self.worker, *self.former_workers):
                worker.kill()
            self._breach.set_result(None)
        return result

    async def _faults_and_calm(self):
        actions.submit(self, self._any_site())
        end = time.monotonic() + _FAULTY_SECONDS
        while time.monotonic() < end:
            await asyncio.sleep(self.random.expovariate(1.5))
            self._act()
        await self._settle()

    def spawn(self, coroutine):
        """Run it beside the scenario, which fails if it does."""
        return self._tasks.create_task(coroutine)

    def request(self, request, tenant=config.DEFAULT_TENANT):
        self.spawn(self._api.execute([Command(Caller(tenant), request)]))

    def check_stored(self, submission, number):
        """A submission is committed before it is sent, or the next worker would not know to look for it."""
        # The record of a pool's allocation has its uid for a job id.
        is_pool = submission.job_id.startswith("pool-")
        stored = self.database.allocations(submission.uid if is_pool else submission.job_id)
        known = any(one.uid == submission.uid and one.submissions >= number for one in stored)
        assert known or self.reached["a restore"], f"it was sent before it was stored: {submission}"

    def pick(self, items):
        """A list with one of the items, if there are any."""
        return self.random.sample(items, min(1, len(items)))

    def happens(self, fault):
        return bool(self._chances) and self.random.random() < self._chances[fault]

    def submit_fault(self):
        return self.happens("a submit command fails") and self.random.choice(self._submit_faults)

    def latency(self):
        return self.random.uniform(0, 1.5 if self.happens("a call is slow") else 0.01)

    def meanwhile(self):
        if self.happens("an action"):
            self._check(self._act)

    def _act(self):
        (action,) = self.random.choices(list(self._actions), self._weights)
        action(self, self._any_site())

    def _any_site(self):
        return self.random.choice(list(self.sites.values()))

    def _announced(self, body):
        self._check(self.truth.announced, body)

    def _check(self, function, *arguments):
        """A broken promise fails the scenario directly, where the broker's code cannot catch it."""
        try:
            function(*arguments)
        except AssertionError as error:
            if not self._breach.done():
                self._breach.set_exception(error)

    async def _settle(self):
        """Once the faults stop, every job ends, and the broker leaves nothing in the scheduler."""
        self._chances, deadline = {}, time.monotonic() + _CALM_SECONDS
        while self.truth.events_lag:
            await asyncio.sleep(1)
        while left := self.truth.unfinished() + [job for site in self.sites.values() for job in _left(site)]:
            assert time.monotonic() < deadline, f"these never end: {left}"
            await asyncio.sleep(3)
            for job_id in self.truth.unfinished():
                self.truth.released.add(job_id)
                self.request(Release(job_id=job_id))
            for site in self.sites.values():
                actions.a_submission_lands_late(self, site)
                for job in site.scheduler.where(actions.RUNNING):
                    site.scheduler.finish(job, 0)
                for job in site.scheduler.where(actions.QUEUED):
                    site.scheduler.start(job)
        assert all(self.truth.state(*key) in FINAL_STATES for key in self.truth.changes), self.truth.changes

    def _count_situations(self):
        for site in self.sites.values():
            firsts = [job for job in site.scheduler.jobs if not job.index]
            pieces = {(job.submission.job_id, job.submission.uid) for job in site.scheduler.jobs}
            self.reached["an array in pieces"] += len(pieces) - len({job_id for job_id, _ in pieces})
            for (_, index), copies in Counter((job.submission.uid, job.index) for job in firsts).items():
                self.reached["two copies of a job" if index is None else "two copies of an array"] += (
                    copies > 1
                )
        for changes in self.truth.changes.values():
            self.reached[changes[-1]["state"]] += 1
            steps = [event for event in changes if event["state"] == "waiting"]
            self.reached["a retry"] += any(event["previous"] == "running" for event in steps)
            self.reached["a move"] += any(event["previous"] in ("queued", "held") for event in steps)
            ran_on = {event["cluster"] for event in changes if event["state"] == "running"}
            self.reached["a retry elsewhere" if "index" not in changes[0] else "a task goes elsewhere"] += (
                len(ran_on) > 1
            )
            self.reached["a rerun"] += changes[-1]["job_id"].endswith("-rerun1")
            self.reached["a second attempt"] += changes[-1].get("attempt", 0) > 1


def _left(site):
    return site.late + [job for job in site.scheduler.jobs if not job.over]
