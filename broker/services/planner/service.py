"""The planner, whose lease holds the jobs that wait for their parents, or for a cluster to be chosen."""

import asyncio
import time
from collections.abc import Collection, Iterator

from broker.config import Config
from broker.database import endings as ending_rows
from broker.database import jobs, wakeups
from broker.database.engine import Database
from broker.database.jobs import Key
from broker.database.leases import Lease
from broker.database.serials import Written
from broker.database.wakeups import BACKSTOP, Wakeup
from broker.executors import launch_plan
from broker.executors.registry import executor_for
from broker.jobs import endings, faults
from broker.jobs.changes import Handoffs
from broker.jobs.dependencies import Graph
from broker.jobs.model import JobRecord
from broker.jobs.phases import Phase
from broker.messages.job import Job
from broker.messages.states import Refusal, State
from broker.services.arrivals import Arrivals
from broker.services.planner import restored
from broker.services.planner.placing import Placing
from broker.services.planner.requests import pages
from broker.services.table import PersistentJobTable, after_replay


class Dependencies:
    """Gives each job to `placing` once its parents have ended as it asks."""

    def __init__(self, config: Config, table: PersistentJobTable, placing: Placing) -> None:
        self._table, self._database, self._placing = table, table.database, placing
        self._graph = Graph(config.arrival_window)
        self._period = min(BACKSTOP, config.arrival_window / 4)
        # A parent may have lain in RabbitMQ while no worker ran, so waits count from now at the earliest.
        self._began = time.time()
        self._arrived: list[JobRecord] = []
        self._ended: list[JobRecord] = []
        self._waiting: dict[Key, JobRecord] = {}
        self._wakeup = Wakeup()

    def add(self, job: JobRecord) -> None:
        """Take up a job that has arrived, or learn that one has ended while it waited here."""
        (self._arrived if job.phase is Phase.PLANNING else self._ended).append(job)
        self._wakeup.notify()

    async def run(self) -> None:
        due = 0.0
        with self._database.wakeups.listen(wakeups.ENDINGS) as self._wakeup:
            while True:
                arrived, self._arrived = self._arrived, []
                for page in pages(arrived):
                    await self._admit(page)
                periodic = time.monotonic() >= due
                # While no job waits, endings only need to be deleted, and that can be done now and then.
                if self._graph or periodic:
                    await self._read_endings()
                if periodic:
                    await self._expire()
                    self._graph.reject_cycles(surely=True)
                    due = time.monotonic() + self._period
                await self._table.in_steps(self._settle())
                await self._wakeup.wait(max(0, due - time.monotonic()))

    async def _admit(self, page: list[JobRecord]) -> None:
        after = await self._database.read(jobs.parents, [job.pk for job in page])
        page = [job for job in page if self._table.has(job, Phase.PLANNING)]
        parents: set[Key] = set()
        for job in page:
            with faults.planning(self._table, job):
                if after[job.pk]:
                    self._waiting[_key(job)] = job
                    since = max(job.accepted_at, self._began)
                    # A job that an earlier planner let wait is not refused now.
                    limited = job.state is State.ACCEPTED
                    parents.update(self._graph.add(_key(job), after[job.pk], since, limited=limited))
                else:
                    self._placing.offer(job)
        # The edges are in by now, so a parent's end comes either with this answer or as a later ending.
        await self._look_up(parents)
        self._graph.reject_cycles(surely=False)
        await self._table.in_steps(self._settle())
        for job in page:
            if _key(job) in self._graph and self._table.has(job, Phase.PLANNING):
                self._table.move(job, job, State.WAITING, self._graph.awaited(_key(job)))

    async def _look_up(self, parents: Collection[Key]) -> None:
        if parents:
            for key, state in (await self._database.read(ending_rows.states, parents)).items():
                self._graph.seen(key, state)

    async def _read_endings(self) -> None:
        more = await self._database.read(ending_rows.any_waiting)
        while more:
            page = await self._database.write(ending_rows.take, self._table.lease)
            for key, state in page.items():
                self._graph.seen(key, state)
            more = len(page) == ending_rows.PAGE

    async def _expire(self) -> None:
        now = time.time()
        overdue = self._graph.overdue(now)
        await self._look_up(overdue)
        self._graph.expire(overdue, now)

    def _settle(self) -> Iterator[None]:
        ended, self._ended = self._ended, []
        for over in ended:
            self._waiting.pop(_key(over), None)
            self._graph.seen(_key(over), over.state)
        for key, outcome in self._graph.settled():
            job = self._waiting.pop(key, None)
            if job and self._table.has(job, Phase.PLANNING):
                if outcome:
                    endings.end(self._table, job, job, outcome)
                else:
                    self._placing.offer(job)
            yield


def _key(job: JobRecord) -> Key:
    return job.tenant, job.job_id


def _validate(placing: Placing, job: JobRecord, request: Job) -> Collection[int] | None:
    """A change is good if some cluster in question can take the job with it."""
    refusals = []
    for site in placing.view.matching(job.tenant, request):
        try:
            return launch_plan.validate(executor_for(site.settings), request)
        except Refusal as refusal:
            refusals.append(refusal)
    if refusals:
        raise refusals[0]
    return request.array.values() if request.array else None


async def serve(
    config: Config, database: Database, written: Written, lease: Lease, stop: asyncio.Event
) -> None:
    if not (recovery := await after_replay(database, stop)):
        return
    table = PersistentJobTable(database, lease, written)
    placing = Placing(config, table)
    dependencies = Dependencies(config, table, placing)
    arrivals = Arrivals(table, Phase.PLANNING, lambda job, request: _validate(placing, job, request))

    def route(handoffs: Handoffs) -> Iterator[None]:
        """What happens next here: `Dependencies` gives a job to `Placing`, which sends it to a site."""
        for job in handoffs.jobs.values():
            if job.phase in (Phase.PLANNING, Phase.DONE):
                dependencies.add(job)
            arrivals.resume(job)
            yield

    await table.load()
    async with asyncio.TaskGroup() as group:
        services = (table.keep(route), arrivals.receive(), dependencies.run(), placing.run())
        tasks = [group.create_task(service) for service in services]
        if recovery.number:
            tasks.append(group.create_task(restored.run(config, database, lease, recovery.number)))
        await stop.wait()
        await table.flush()
        for task in tasks:
            task.cancel()
